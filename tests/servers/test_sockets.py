"""Real servers and real sockets."""

import signal
import sys
import time
from types import SimpleNamespace

import openai
import pytest

from tests.processes import RawClient, ServerProcess, eventually

from .app import STEP_SECONDS
from .conftest import COMMANDS, PLAIN_HTTP, Server

KINDS = ("async_generator", "sync_generator", "blocking_generator", "def_endpoint", "thread")


def occupy(server, prefix, name):
    return RawClient(server.port, f"{prefix}/async_generator", request_id=name).read_until(b"token")


@pytest.mark.parametrize("position", ["alone", "inside", "outside"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_flag_turns_within_100_ms_of_the_apps_steps(server, position, kind):
    name = f"{position}-{kind}"
    client = RawClient(server.port, f"/{position}/{kind}", request_id=name)
    server.saw("started", name)
    if "generator" in kind:
        client.read_until(b"token")
    client.leave()
    (server.folder / name).touch()
    assert server.saw("flag", name)["late_steps"] * STEP_SECONDS <= 0.1
    assert server.line(name)["outcome"] == "disconnected"


@pytest.mark.parametrize("position", ["alone", "inside", "outside"])
def test_a_success_never_turns_the_flag(server, position):
    names = [f"success-{position}-{number}" for number in range(10)]
    for name in names:
        RawClient(server.port, f"/{position}/echo_size", b"{}", name).read_until(b"size=2;").leave()
    assert {server.line(name)["outcome"] for name in names} == {"completed"}
    assert not server.seen("flag").keys() & names


@pytest.mark.parametrize("position", ["twenty", "outside"])
def test_nineteen_of_twenty_waiters_leave(server, position):
    holder, path = occupy(server, f"/{position}", f"{position}-holder"), f"/{position}/echo_size"
    names = [f"{position}-leaver-{number}" for number in range(19)]
    survivor = RawClient(server.port, path, b"x" * 2_000_000, f"{position}-survivor")
    leavers = [RawClient(server.port, path, b"x" * 200_000, name) for name in names]
    server.http.get("/health")
    for leaver in leavers:
        leaver.leave()
    assert {server.line(name)["outcome"] for name in names} == {"disconnected"}
    probe = RawClient(server.port, path, b"", f"{position}-probe")
    server.http.get("/health")
    assert f"{position}-survivor" not in server.seen("started")
    holder.leave()
    survivor.read_until(b"size=2000000;").leave()
    probe.read_until(b"size=0;").leave()
    assert server.line(f"{position}-probe")["queue_depth"] <= 1
    assert not server.seen("started").keys() & names


def test_a_client_that_stops_reading_loses_its_permit(server):
    stuck = RawClient(server.port, "/strict/flood", request_id="stuck", small_window=True)
    server.saw("flag", "stuck")
    assert server.line("stuck")["reason"] == "slow_client"
    assert RawClient(server.port, "/strict/echo_size", request_id="after-stuck").status() == 200
    stuck.leave()


@pytest.mark.parametrize(
    "content", [b"x" * 8_000_000, [b"x" * 100_000] * 80], ids=["sized", "chunked"]
)
def test_a_large_body_gets_its_413(server, content):
    content = content if isinstance(content, bytes) else iter(content)
    response = server.http.post("/strict/echo_size", content=content)
    assert (response.status_code, response.json()["error"]["code"]) == (413, "body_too_large")


def test_a_client_that_uploads_it_all_before_it_reads_gets_its_413(server):
    client = RawClient(server.port, "/strict/echo_size", length=10 << 20)
    for _ in range(10):
        time.sleep(STEP_SECONDS)  # the upload's own pace
        client.socket.sendall(b"x" * (1 << 20))
    assert client.read_until(b"body_too_large").status() == 413


@pytest.mark.parametrize("mode", ["cancels", "waits"])
@pytest.mark.parametrize("query", ["awaits", "never"])
def test_clean_up_runs_when_a_client_stops_reading_and_resets(server, mode, query):
    name = f"{mode}-{query}"
    client = RawClient(server.port, f"/{mode}/cleans_up?{query}", b"", name, small_window=True)
    client.read_until(b"xxx").leave()  # with bytes unread, which makes it a reset
    server.saw("closed", name)
    server.saw("aborted", name)
    assert server.line(name)["outcome"] == "disconnected"


@pytest.mark.parametrize("kind", ["def_endpoint", "thread"])
def test_run_timeout_answers_504(server, kind):
    assert RawClient(server.port, f"/brief/{kind}", request_id=f"brief-{kind}").status() == 504
    assert server.line(f"brief-{kind}")["reason"] == "run_timeout"


def test_a_waiter_is_kept_alive(server):
    holder, body = occupy(server, "/kept", "kept-holder"), {"model": "m", "stream": True}
    waiter = RawClient(server.port, "/kept/api/v1/chat/completions", body, "kept")
    assert waiter.read_until(b": keep-alive", 2).status() == 200
    holder.leave()
    waiter.read_until(b"Hello")
    assert server.line("kept")["outcome"] == "completed"


def test_a_declared_length_past_the_limit_is_refused_without_the_body(server):
    assert RawClient(server.port, "/strict/echo_size", length=10**12).status() == 413


def test_the_openai_client_streams_and_succeeds_by_its_own_retry(server, monkeypatch):
    holder, responses, pauses = occupy(server, "/strict", "before-openai"), [], []

    def pause(seconds):
        pauses.append(seconds)
        holder.leave()
        server.line("before-openai")

    monkeypatch.setattr(
        "openai._base_client.time", SimpleNamespace(**vars(time) | {"sleep": pause})
    )
    http = openai.DefaultHttpxClient(event_hooks={"response": [responses.append]}, **PLAIN_HTTP)
    with openai.OpenAI(base_url=server.url + "/strict/v1", api_key="k", http_client=http) as client:
        stream = client.chat.completions.create(
            model="m", messages=[{"role": "user", "content": "Hi"}], max_tokens=3, stream=True
        )
        text = "".join(c.choices[0].delta.content or "" for c in stream if c.choices)
    assert ([each.status_code for each in responses], text) == ([503, 200], " The permit covers")
    assert pauses == [int(responses[0].headers["retry-after-ms"]) / 1000]
    line = server.line(stream.response.headers["x-request-id"])
    assert (line["outcome"], line["completion_tokens"]) == ("completed", 3)


# hypercorn's workers never see the signal.
@pytest.mark.parametrize("name", [name for name in COMMANDS if name != "hypercorn"])
def test_sigterm_refuses_waiters_and_lets_the_running_request_finish(name, tmp_path):
    with Server(name, tmp_path, app="alone") as server:
        running = RawClient(server.port, "/until_told", request_id="running").read_until(b"token")
        waiter = RawClient(server.port, "/echo_size", request_id="waiter")
        server.http.get("/health")
        server.process.send_signal(signal.SIGTERM)
        assert waiter.status() == 503
        (tmp_path / "running").touch()
        running.read_until(b"[DONE]")
        server.process.wait(20)
    endings = {line["request_id"]: (line["outcome"], line["reason"]) for line in server.lines()}
    assert endings == {"running": ("completed", None), "waiter": ("rejected", "draining")}


# It never gets as far as parsing HTTP, so one uvicorn stands for both.
@pytest.mark.parametrize("name", [name for name in COMMANDS if name != "uvicorn-h11"])
def test_a_bad_setting_stops_the_server(name, tmp_path):
    command = [sys.executable, "-m", *COMMANDS[name].split(), "tests.servers.app:alone"]
    server = ServerProcess(command, tmp_path, {"ADMISSION_MAX_QUEUE": "lots"})
    try:
        eventually(lambda: server.process.poll() is not None)
    finally:
        server.stop()
    assert "ADMISSION_MAX_QUEUE is 'lots'. It accepts a whole number" in server.output
