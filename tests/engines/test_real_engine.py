"""Against a real vLLM or SGLang. Run by `tests/engines/run`."""

import os
import signal
import socket
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.processes import RawClient, eventually

from .launch import BATCH, HOME, MODEL

CHAT = "/v1/chat/completions"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ENDLESS = {"max_tokens": 200, "ignore_eos": True}
only_vllm = pytest.mark.skipif(os.environ["ENGINE"] != "vllm", reason="vLLM's")
only_sglang = pytest.mark.skipif(os.environ["ENGINE"] != "sglang", reason="SGLang's")


def chat(**options):
    return {"model": MODEL, "messages": QUESTION, "temperature": 0, "max_tokens": 12, **options}


def ask(engine, path, body, **headers):
    request_id = uuid.uuid4().hex
    response = engine.client.post(path, json=body, headers={"x-request-id": request_id, **headers})
    return response, engine.line(request_id)


def start(engine, request_id, **options):
    return RawClient(engine.port, CHAT, chat(**{**ENDLESS, **options}), request_id)


def counts(line):
    return line["prompt_tokens"], line["completion_tokens"], line["tokens_exact"]


def assert_stopped(engine, request_id):
    """Its line comes once the permit is back, so by then the engine must have let go."""
    line = engine.line(request_id)
    assert line["outcome"] == "disconnected"
    assert (line["completion_tokens"] or 0) < ENDLESS["max_tokens"] / 2
    print(f"{request_id}: overrun_ms={line['overrun_ms']} tokens={counts(line)}")
    return line


def test_installing_the_package_moved_no_version(engine):
    before, after = (
        set((HOME / engine.name / f"{name}-admission.txt").read_text().split())
        for name in ("without", "with")
    )
    assert before < after


def test_the_started_line_says_what_was_found(engine):
    for started in engine.lines("started"):
        found = started["engine"]
        assert (found["name"], found["missing"]) == (engine.name, [])
        assert (found["batch_size"], found["api_processes"]) == (BATCH, engine.processes)
        assert found["kv_cache_tokens"] >= 1024
        assert started["sources"]["max_concurrent"] == "engine"
        assert started["settings"]["max_concurrent"] == BATCH // engine.processes + found["slack"]


def test_our_metrics_are_on_the_engines_page_and_our_routes_answer(engine):
    page = engine.client.get("/metrics", follow_redirects=True)
    names = {family.name for family in text_string_to_metric_families(page.text)}
    assert "admission_in_flight" in names
    assert any(name.startswith(f"{engine.name}:") for name in names)
    assert engine.client.get("/admission/status").json()["engine"] == engine.name


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, chat()),
        (CHAT, chat(max_tokens=3)),
        (CHAT, chat(stop=["France"])),
        (CHAT, chat(n=2, temperature=0.5, max_tokens=4, ignore_eos=True)),
        ("/v1/completions", {"model": MODEL, "prompt": ["A b", "C"], "temperature": 0}),
        ("/invocations", chat()),
    ],
)
def test_a_stream_without_usage_is_logged_with_the_usage_of_the_plain_request(engine, path, body):
    plain, plain_line = ask(engine, path, body)
    stream, stream_line = ask(engine, path, {**body, "stream": True})
    usage = plain.json()["usage"]
    assert "completion_tokens" not in stream.text
    expected = (usage["prompt_tokens"], usage["completion_tokens"], True)
    assert counts(plain_line) == counts(stream_line) == expected
    assert plain_line["outcome"] == stream_line["outcome"] == "completed"
    assert stream_line["bytes_sent"] == len(stream.content)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/messages", chat()),
        ("/v1/responses", {"model": MODEL, "input": "Hi", "max_output_tokens": 6}),
    ],
)
def test_the_other_apis_are_logged_with_their_usage(engine, path, body):
    body = {"temperature": 0, **body}
    plain, plain_line = ask(engine, path, body)
    _, stream_line = ask(engine, path, {**body, "stream": True})
    usage = plain.json()["usage"]
    prompt = usage["input_tokens"] + (usage.get("cache_read_input_tokens") or 0)
    assert counts(plain_line) == counts(stream_line) == (prompt, usage["output_tokens"], True)


@pytest.mark.parametrize("options", [{"stream": True}, {"stream": False}, {"stream": True, "n": 2}])
def test_an_abandoned_request_stops_and_has_exact_counts(engine, options):
    request_id = "abandoned-" + "-".join(map(str, options.values()))
    client = start(engine, request_id, temperature=0.5, **options)
    if options["stream"]:
        client.read_until(b"data:", times=8)
    else:
        eventually(lambda: engine.gauges()[0] == 1)
    client.leave()
    line = assert_stopped(engine, request_id)
    assert line["tokens_exact"]
    assert line["prompt_tokens"] == 37
    assert line["completion_tokens"] >= (5 if options["stream"] else 1)
    eventually(lambda: engine.gauges() == (0, 0), timeout=3)


def test_a_request_in_the_engines_own_queue_is_taken_out(engine):
    if engine.processes > 1:
        pytest.skip("which process a connection reaches is not ours to choose")
    batch = [start(engine, f"batch-{i}", stream=True) for i in range(BATCH)]
    for client in batch:
        client.read_until(b"data:", times=3)
    for stream in (True, False):
        waiter = start(engine, f"in-engine-queue-{stream}", stream=stream)
        eventually(lambda: (engine.gauges()[0], engine.own_queue()) == (BATCH, 1))
        waiter.leave()
        assert assert_stopped(engine, f"in-engine-queue-{stream}")["completion_tokens"] == 0
        eventually(lambda: engine.gauges() == (BATCH, 0), timeout=10)
    for client in batch:
        client.leave()


def test_a_client_that_had_stopped_reading_is_stopped_too(engine):
    # Each event repeats the id, so a long one fills the socket's buffers within a few tokens.
    field = "request_id" if engine.name == "vllm" else "rid"
    body = chat(**ENDLESS, stream=True, **{field: "x" * 1_000_000})
    client = RawClient(engine.port, CHAT, body, "", small_window=True)
    client.socket.recv(1, socket.MSG_PEEK)
    eventually(lambda: engine.gauges()[0] == 1)
    # Nothing outside the server shows that its send is blocked, so another request counts steps.
    ask(engine, CHAT, chat(max_tokens=30, ignore_eos=True))
    known = len(engine.lines())
    client.leave()
    line = assert_stopped(engine, eventually(lambda: engine.lines()[known:])[0]["request_id"])
    assert line["completion_tokens"] > line["bytes_sent"] / 1_000_000 + 2, "it was not blocked"
    eventually(lambda: engine.gauges() == (0, 0), timeout=3)


@pytest.mark.parametrize("other_id", ["req-1", "req-10"])
def test_one_clients_id_never_aborts_anothers_request(engine, other_id):
    def with_id(chosen, **options):
        # vLLM takes the header, SGLang the field.
        rid = {"rid": chosen} if engine.name == "sglang" else {}
        return start(engine, chosen, stream=True, **rid, **options).read_until(b"data:", times=3)

    leaving, staying = with_id("req-1"), with_id(other_id, max_tokens=40)
    leaving.leave()
    staying.read_until(b"[DONE]")
    assert b'"finish_reason":"length"' in staying.received
    assert f'{other_id}",'.encode() in staying.received
    assert b"~adm" not in staying.received
    staying.leave()
    eventually(lambda: engine.gauges() == (0, 0), timeout=3)


@only_sglang
def test_abort_request_still_takes_the_id_that_the_client_chose(engine):
    client = start(engine, "by-hand", stream=True, rid="mine").read_until(b"data:", times=3)
    engine.client.post("/abort_request", json={"rid": "mine"})
    client.read_until(b"[DONE]").leave()
    assert engine.line("by-hand")["finish_reason"] == "abort"


@only_sglang
def test_a_sessions_turns_still_name_one_another(engine):
    session = engine.client.post("/open_session", json={"capacity_of_str_len": 1000}).json()
    earlier, prompts = None, []
    for rid in ("turn-1", None, "turn-10"):
        body = {"text": "One two", "rid": rid, "sampling_params": {"max_new_tokens": 2}}
        response, _ = ask(
            engine, "/generate", {**body, "session_params": {"id": session, "rid": earlier}}
        )
        meta = response.json()["meta_info"]
        assert meta["id"] == (rid or meta["id"][:32])
        earlier = meta["id"]
        prompts.append(meta["prompt_tokens"])
    engine.client.post("/close_session", json={"session_id": session})
    assert prompts == sorted(set(prompts)), "each turn builds on the one before"


def test_with_the_kv_cache_full_requests_wait_with_us_and_the_batch_stays_busy(engine):
    def long_request(number):
        # Over half of the cache, so that only one runs at a time.
        prompt = [1000 + number] * 680
        body = {"model": MODEL, "prompt": prompt, "max_tokens": 12, "ignore_eos": True}
        return ask(engine, "/v1/completions", body)[1]

    seen = []
    with ThreadPoolExecutor(8) as pool:
        results = [pool.submit(long_request, number) for number in range(8)]
        while not all(result.done() for result in results):
            seen.append(engine.own_queue())
            time.sleep(0.25)
    lines = [result.result() for result in results]
    assert {line["outcome"] for line in lines} == {"completed"}
    assert "engine" in {line["waited_for"] for line in lines}
    assert 1 <= max(seen) <= 3 * engine.processes


def test_control_routes_answer_while_requests_wait(engine):
    clients = [start(engine, f"crowd-{i}", stream=True) for i in range(12)]
    eventually(lambda: engine.gauges()[0] == BATCH, 60)
    known = len(engine.lines())
    assert engine.client.post("/tokenize", json={"model": MODEL, "prompt": "Hi"}).is_success
    assert engine.client.get("/v1/models").is_success
    assert len(engine.lines()) == known
    for client in clients:
        client.leave()
    assert "queued" in {engine.line(f"crowd-{i}")["phase"] for i in range(12)}


def test_a_refusal_has_the_engines_cors_headers(engine):
    origin = {"origin": "http://app.example"}
    served, _ = ask(engine, CHAT, chat(max_tokens=1), **origin)
    refused = engine.client.post(CHAT, content=b" " * (129 << 20), headers=origin)
    assert refused.status_code == 413
    name = "access-control-allow-origin"
    assert refused.headers[name] == served.headers[name]


@only_vllm
def test_a_wrong_key_gets_vllms_401_and_no_place(engine):
    response, line = ask(engine, CHAT, chat(), authorization="Bearer wrong")
    assert (response.status_code, response.json()) == (401, {"error": "Unauthorized"})
    assert (line["status"], line["phase"], line["queue_depth"]) == (401, "receiving", None)
    # vLLM asks no key on this route, so a missing one must not lead past the gate.
    response, line = ask(engine, "/invocations", chat(), authorization="")
    assert (response.status_code, line["peak_in_flight"]) == (200, 1)


def test_last_of_all_sigterm_refuses_the_waiters(engine):
    if engine.processes > 1:
        pytest.skip("the engine's parent process decides when its workers hear of it")
    clients = [start(engine, f"drained-{i}", stream=True) for i in range(9)]
    eventually(lambda: engine.gauges()[0] == BATCH, 60)
    engine.process.send_signal(signal.SIGTERM)
    assert clients[-1].status() == 503
    assert engine.line("drained-8")["reason"] == "draining"
    for client in clients:
        client.leave()
    engine.process.wait(120)
