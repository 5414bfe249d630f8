import os
import threading

import pytest

from asgi_admission.gpu.neighbours import eviction
from tests.gpu.neighbours.stand_ins import resident
from tests.processes import eventually

from .stand_ins import MIB

BOUND = 0.2


def need(street, mib):
    return lambda: max(mib * MIB - street.sample().reading.free, 0)


def leave_free(street, mib):
    street.free = mib * MIB + sum(street.processes().values())


@pytest.mark.parametrize("kind", ["systemd", "http", "comfyui", "ollama", "vllm"])
def test_an_idle_consumer_that_someone_else_started_makes_room(street, watch, events, kind):
    street.add("whisper", kind, holds=1996 * MIB, delay=0.02)
    leave_free(street, 10_590)
    neighbours = watch()
    assert neighbours.describe()["consumers"]["whisper"]["resident_bytes"] == 1996 * MIB

    neighbours.evict_for(need(street, 11_000))

    assert need(street, 11_000)() == 0
    assert resident(neighbours) == {"whisper": 0}
    (event,) = events.all()
    assert 0 < event.pop("duration_ms") < 5000
    assert event == {
        "time": event["time"],
        "event": "evicted",
        "consumer": "whisper",
        "kind": kind,
        "holder": "self",
        "missing_bytes": 410 * MIB,
        "bytes_before": 1996 * MIB,
        "bytes_after": 0,
        "free_before": 10_590 * MIB,
        "free_after": 12_586 * MIB,
        "result": "freed",
        "detail": None,
    }


def test_nothing_is_evicted_if_it_still_would_not_fit(street, watch, events):
    whisper = street.add("whisper", "systemd", holds=1996 * MIB)
    street.others[os.getppid()] = 3000 * MIB
    leave_free(street, 10_590)
    neighbours = watch()

    neighbours.evict_for(need(street, 13_000))

    assert whisper.running
    assert events.all() == street.systemctl.calls("stop") == []
    assert neighbours.plan(need(street, 13_000)()).reason == (
        "2,410 MiB is missing, and evicting whisper would free only 1,996 MiB; "
        "processes that are not listed hold 3,000 MiB."
    )


def test_each_kind_is_told_in_its_own_way(street, watch):
    voice = street.add("voice", "http", holds=MIB)
    comfy = street.add("comfy", "comfyui", holds=MIB)
    ollama = street.add("ollama", "ollama", holds=MIB)
    street.add("whisper", "systemd", {"user": True}, holds=MIB)
    leave_free(street, 0)

    watch().evict_for(need(street, 4))

    assert voice.requests() == [("/unload", {}, None)]
    assert comfy.requests() == [("/free", {"unload_models": True, "free_memory": True}, None)]
    assert ollama.requests() == [("/api/generate", {"model": "big", "keep_alive": 0}, None)]
    assert street.systemctl.calls("stop") == ["--user --no-ask-password stop -- whisper.service"]


@pytest.mark.parametrize(
    ("kind", "manner", "result", "detail"),
    [
        ("http", "hang", "timeout", "did not answer in time"),
        ("http", "error", "failed", "status 500"),
        ("http", "ignore", "unchanged", "no memory came free"),
        ("systemd", "hang", "timeout", "did not answer in time"),
        ("systemd", "error", "failed", "Access denied"),
    ],
)
def test_the_next_is_tried_after_one_that_does_not_let_go(
    street, watch, events, monkeypatch, kind, manner, result, detail
):
    monkeypatch.setattr(eviction, "EVICTION_SECONDS", 10 if result == "failed" else BOUND)
    stubborn = street.add("stubborn", kind, holds=2000 * MIB, on_unload=manner)
    street.systemctl.on("stop", "stubborn.service", manner)
    willing = street.add("willing", holds=2000 * MIB)
    leave_free(street, 0)
    neighbours = watch()

    def missing():
        if events.all():  # only the first is to run into the bound, however slow this machine is
            monkeypatch.setattr(eviction, "EVICTION_SECONDS", 10)
        return need(street, 1000)()

    neighbours.evict_for(missing)

    assert willing.holds == 0
    assert events.results() == [("stubborn", result), ("willing", "freed")]
    first = events.all()[0]
    assert detail in first["detail"]
    assert first["duration_ms"] < (BOUND + 1) * 1000
    assert first["bytes_after"] == stubborn.holds == 2000 * MIB
    assert "stubborn holds 2,000 MiB but is cooling down" in neighbours.plan(MIB).reason


def test_after_a_failure_the_rest_are_spared_if_they_are_not_enough(street, watch, events):
    street.add("broken", holds=1000 * MIB, on_unload="error")
    street.add("willing", holds=1000 * MIB)
    leave_free(street, 0)
    watch().evict_for(need(street, 1500))
    assert events.results() == [("broken", "failed")]


def test_memory_that_comes_free_counts_although_the_call_hangs(street, watch, events):
    street.add("voice", holds=MIB, on_unload="obey_and_hang")
    leave_free(street, 0)
    watch().evict_for(need(street, 1))
    assert events.results() == [("voice", "freed")]
    assert events.all()[0]["duration_ms"] < 5000


def test_one_that_exits_without_answering_is_waited_for(street, watch, events):
    voice = street.add("voice", holds=MIB, on_unload="exit")
    full, late = street.sample(), iter(range(3))

    def sample():  # the driver takes a while to see that it has gone
        return full if voice.running or next(late, None) is not None else street.sample()

    watch(sample).evict_for(lambda: MIB)
    assert events.results() == [("voice", "freed")]


def test_one_that_keeps_its_context_is_not_waited_for_until_the_bound(
    street, watch, events, monkeypatch
):
    monkeypatch.setattr(eviction, "EVICTION_SECONDS", 2)
    street.add("first", holds=2000 * MIB, keeps=400 * MIB)
    street.add("second", holds=2000 * MIB)
    leave_free(street, 0)
    watch().evict_for(need(street, 1900))
    assert events.results() == [("first", "freed"), ("second", "freed")]
    assert events.all()[0]["bytes_after"] == 400 * MIB
    assert events.all()[0]["duration_ms"] < 2000


def test_a_consumers_word_is_not_enough_while_the_card_is_still_full(
    street, watch, events, monkeypatch
):
    monkeypatch.setattr(eviction, "EVICTION_SECONDS", BOUND)
    street.add("ollama", "ollama", holds=MIB)
    frozen = street.sample()
    watch(lambda: frozen).evict_for(lambda: MIB)
    assert events.results() == [("ollama", "unchanged")]


def test_one_that_loads_again_is_left_alone_for_the_cool_down(street, watch, events, monkeypatch):
    voice = street.add("voice", holds=MIB)
    leave_free(street, 0)
    for cool_down, evictions in ((60, 1), (0, 3)):
        monkeypatch.setattr(eviction, "COOL_DOWN_SECONDS", cool_down)
        neighbours = watch()
        for _ in range(2):
            voice.set(holds=MIB)
            neighbours.evict_for(need(street, 1))
        assert events.results() == [("voice", "freed")] * evictions


def test_one_that_became_busy_since_the_last_snapshot_is_spared(street, watch):
    comfy = street.add("comfy", "comfyui", holds=MIB)
    neighbours = watch()
    assert neighbours.plan(MIB).evict == ("comfy",)
    comfy.set(queue={"queue_pending": [[1, "render"]]})
    neighbours.evict_for(lambda: MIB)
    assert comfy.requests() == []


def test_nobody_more_is_evicted_once_the_waiter_has_left(street, watch, events):
    first = street.add("first", holds=MIB)
    street.add("second", holds=MIB)
    watch().evict_for(lambda: 0 if first.requests() else 2 * MIB)
    assert events.results() == [("first", "freed")]


def test_nobody_more_is_evicted_once_the_server_only_observes(street, watch, events):
    street.add("first", holds=MIB)
    second = street.add("second", holds=MIB)
    neighbours = watch()
    neighbours.is_observing = lambda: bool(events.all())
    neighbours.evict_for(lambda: MIB if events.all() else 2 * MIB)
    assert (events.results(), second.requests()) == ([("first", "freed")], [])


def test_a_lease_spares_its_consumer(street, watch, events):
    for name in ("asking", "leased", "other"):
        street.add(name, holds=MIB)
    leave_free(street, 0)
    neighbours = watch()
    neighbours.protected = lambda: ["leased"]
    neighbours.evict_for(need(street, 1), holder="asking")
    assert [(e["consumer"], e["holder"]) for e in events.all()] == [("other", "asking")]


def test_closing_ends_the_wait(street, watch, events):
    stubborn = street.add("stubborn", holds=MIB, on_unload="hang")
    street.add("willing", holds=MIB)
    neighbours = watch(closed=(closed := threading.Event()))
    evicting = threading.Thread(target=neighbours.evict_for, args=[lambda: MIB])
    evicting.start()
    eventually(stubborn.requests)
    assert neighbours.describe()["consumers"]["stubborn"]["resident_bytes"] == MIB
    closed.set()
    evicting.join(5)
    assert events.results() == [("stubborn", "interrupted")]
