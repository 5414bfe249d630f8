import base64
import json
import logging
import socket
import threading
import time

from asgi_admission.gpu.neighbours import Neighbours, calls, eviction, load_consumers
from tests.processes import eventually

from .stand_ins import MIB


def entry(neighbours, name):
    return neighbours.describe()["consumers"][name]


def probing():
    return {t for t in threading.enumerate() if t.name.startswith("admission-neighbour")}


def test_before_the_first_refresh_all_is_unknown(street):
    street.entries["whisper"] = {"kind": "systemd", "unit": "whisper.service"}
    neighbours = Neighbours(load_consumers(street.write()), street.sample)
    whisper = {"kind": "systemd", "resident_bytes": None, "busy": None, "idle_ms": None}
    assert json.loads(json.dumps(neighbours.describe())) == {
        "consumers": {"whisper": whisper | {"reason": "it has not been measured yet"}},
        "not_reclaimable_bytes": None,
    }
    assert neighbours.plan(MIB).evict == ()
    assert street.systemctl.calls("show") == []


def test_anything_but_false_or_zero_means_busy(street, watch, monkeypatch):
    monkeypatch.setattr(calls, "MAX_REPLY", 100)
    voice = street.add("voice", holds=MIB)
    neighbours = watch()
    idle = ["false", "0", " false\n"]
    for answer in [*idle, "true", "2", "null", '"false"', "[]", "", "no", "0" + " " * 100]:
        voice.set(busy=answer)
        neighbours.refresh()
        assert entry(neighbours, "voice")["busy"] is (answer not in idle), answer
        assert bool(neighbours.plan(MIB).evict) is (answer in idle)
    for manner, status in (("error", 500), ("redirect", 307)):
        voice.set(busy=False, on_get=manner)
        neighbours.refresh()
        assert f"may be busy (it answered with status {status})" in neighbours.plan(MIB).reason


def test_the_busy_signal_of_each_kind(street, watch):
    street.add("comfy", "comfyui", holds=MIB, queue={"queue_running": [[0, "render"]]})
    street.add("whisper", "systemd", {"busy": "/busy"}, holds=MIB, busy=True)
    street.add("silent", "http", {"busy": None}, holds=MIB)
    neighbours = watch()
    busy = {name: each["busy"] for name, each in neighbours.describe()["consumers"].items()}
    assert busy == {"comfy": True, "whisper": True, "silent": None}
    assert neighbours.plan(MIB).evict == ("silent",)


def test_another_program_on_the_port_is_not_taken_for_the_consumer(street, watch):
    street.add("ollama", "ollama", holds=MIB, on_get="nonsense")
    street.add("comfy", "comfyui", holds=MIB, on_get="nonsense")
    neighbours = watch()
    assert "not Ollama's list of models" in entry(neighbours, "ollama")["reason"]
    assert "not ComfyUI's queue" in entry(neighbours, "comfy")["reason"]
    assert neighbours.plan(MIB).evict == ()


def test_any_sign_of_use_ends_the_idle_time(street, watch):
    ollama = street.add("ollama", "ollama", holds=MIB)
    voice = street.add("voice", holds=MIB)
    neighbours = watch()
    assert neighbours.plan(MIB).evict == ("ollama",)

    ollama.set(expires_at="later")
    neighbours.refresh()
    assert neighbours.plan(MIB).evict == ("voice",)

    voice.set(holds=2 * MIB)
    neighbours.refresh()
    assert neighbours.plan(MIB).evict == ("ollama",)

    voice.set(busy=True)
    ollama.set(expires_at="later still")
    neighbours.refresh()
    assert entry(neighbours, "voice")["idle_ms"] is None
    voice.set(busy=False)
    neighbours.refresh()
    assert entry(neighbours, "voice")["idle_ms"] < entry(neighbours, "ollama")["idle_ms"]


def test_slow_consumers_share_one_deadline_and_leave_no_thread(street, watch, monkeypatch):
    monkeypatch.setattr(eviction, "PROBE_SECONDS", 0.4)
    for manner in ("hang", "drip"):
        slow = street.add(manner, "ollama", holds=MIB, on_get=manner)
        for path in "abc":
            street.entries[manner + path] = {"kind": "ollama", "url": f"{slow.url}/{path}"}
    before, started = probing(), time.monotonic()
    consumers = watch().describe()["consumers"].values()
    assert time.monotonic() - started < 0.4 * len(consumers) / 2
    assert {each["reason"] for each in consumers} == {"it did not answer in time"}
    eventually(lambda: probing() <= before, 5)


def test_one_that_no_deadline_reaches_gets_no_second_thread(street, watch, monkeypatch):
    monkeypatch.setattr(eviction, "PROBE_SECONDS", 0.01)
    street.entries["voice"] = {"kind": "comfyui", "url": "127.0.0.1:1"}
    asked, let_go = [], threading.Event()

    def stuck(*arguments, **keywords):
        asked.append(arguments)
        let_go.wait()
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", stuck)
    neighbours = watch()
    neighbours.refresh()
    neighbours.refresh()
    let_go.set()
    assert len(asked) == 1
    assert entry(neighbours, "voice")["reason"] == "it did not answer in time"


def test_a_credential_goes_to_the_consumer_and_nowhere_else(
    street, watch, events, caplog, monkeypatch
):
    caplog.set_level(logging.DEBUG)
    voice, proxy = street.add("voice", holds=MIB, on_unload="error"), street.start()
    monkeypatch.setenv("http_proxy", proxy.url)
    monkeypatch.setenv("no_proxy", "")
    street.entries["voice"] |= {"url": f"me:secret@127.0.0.1:{voice.port}", "unload": "/?k=secret"}
    neighbours = watch()
    neighbours.evict_for(lambda: MIB)

    basic = base64.b64encode(b"me:secret").decode()
    assert voice.requests() == [("/?k=secret", {}, f"Basic {basic}")]
    assert proxy.requests() == proxy.requests("GET") == []
    assert events.results() == [("voice", "failed")]
    told = f"{events.all()} {neighbours.describe()} {neighbours.plan(MIB)} {caplog.text}"
    assert "secret" not in told
    assert basic not in told
