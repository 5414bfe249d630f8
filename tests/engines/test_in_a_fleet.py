"""What routers, autoscalers and operators rely on, on a real engine. Run by `tests/engines/run`."""

import contextlib
import json
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.processes import RawClient, eventually

from .launch import BATCH, MODEL, RealEngine

NAME, PROCESSES = os.environ["ENGINE"], int(os.environ["ENGINE_PROCESSES"])
FLAGS = {
    "vllm": ("--scheduling-policy", "priority", "--enable-server-load-tracking"),
    "sglang": (
        *("--enable-priority-scheduling", "--disable-priority-preemption"),
        *("--enable-response-store", "--decode-log-interval", 1),
    ),
}[NAME]
VARIABLES = {
    "VLLM_SERVER_DEV_MODE": "1",  # for /sleep
    "VLLM_ENABLE_RESPONSES_API_STORE": "1",
    "SGLANG_HEALTH_CHECK_TIMEOUT": "10",
}
WAITING = 16
only_vllm = pytest.mark.skipif(NAME != "vllm", reason="vLLM's")
one_process = pytest.mark.skipif(PROCESSES > 1, reason="it needs every request in one process")


def real_engine(folder, **options):
    return RealEngine(
        NAME, folder, processes=PROCESSES, flags=FLAGS, variables=VARIABLES, **options
    )


@pytest.fixture(scope="module")
def bare_reports(tmp_path_factory):
    with real_engine(tmp_path_factory.mktemp("bare"), gated=False) as bare:
        return reports_under_load(bare)


@pytest.fixture(scope="module")
def running_engine(tmp_path_factory):
    # Whole crowds leave here, which would pass for overload and change the next test's order.
    with real_engine(tmp_path_factory.mktemp(NAME), overload="off") as engine:
        eventually(lambda: len(engine.lines("started")) == PROCESSES, 300)
        yield engine


@pytest.fixture
def engine(running_engine):
    eventually(lambda: running_engine.gauges() == (0, 0), 60)
    return running_engine


def completion(max_tokens=600, **options):
    body = {"model": MODEL, "prompt": "One two", "max_tokens": max_tokens, "ignore_eos": True}
    return {"stream": True, **body, **options}


def start(engine, request_id, **options):
    return RawClient(engine.port, "/v1/completions", completion(**options), request_id)


@contextlib.contextmanager
def crowd(engine, name, running=BATCH, waiting=0):
    clients = [start(engine, f"{name}-{i}").read_until(b"data:") for i in range(running)]
    try:
        clients += [start(engine, f"{name}-{running + i}") for i in range(waiting)]
        yield clients
    finally:
        for client in clients:
            client.leave()


def samples(engine):
    page = engine.client.get("/metrics", follow_redirects=True).text
    return [each for family in text_string_to_metric_families(page) for each in family.samples]


def in_flight(engine):
    return sum(each.value for each in samples(engine) if each.name == "admission_in_flight")


def reports(engine):
    gauges = "vllm:num_requests_waiting", "sglang:num_queue_reqs"
    found = {
        (each.name, each.labels.get("reason")): each.value
        for each in samples(engine)
        if each.name.startswith(gauges) and not each.labels.get("priority")
    }
    if NAME == "sglang":
        (load,) = engine.client.get("/v1/loads").json()["loads"]
        found["/v1/loads"] = load["num_waiting_reqs"], load["queues"]["waiting"]
        text = engine.client.get("/v1/loads?format=prometheus").text
        found["as text"] = re.findall(r"^sglang_num_waiting_reqs.*", text, re.MULTILINE)
    elif PROCESSES == 1:  # with more, it is that of whichever answers
        found["/load"] = engine.client.get("/load").json()
    return found


def reports_under_load(engine):
    with crowd(engine, "load", waiting=WAITING):
        eventually(lambda: engine.gauges() == (BATCH, WAITING), 60)
        eventually(lambda: WAITING in reports(engine).values(), 60)
        return [reports(engine) for _ in range(8)]  # enough to hear from each process


def test_the_reports_of_its_load_equal_a_bare_engines(bare_reports, engine):
    print(bare_reports[0])
    assert reports_under_load(engine) == bare_reports
    assert "queued" in {engine.line(f"load-{i}")["phase"] for i in range(BATCH + WAITING)}


@only_vllm
@one_process
def test_the_orca_header_counts_our_waiters(engine):
    body, wanted = completion(40, stream=False), {"endpoint-load-metrics-format": "JSON"}
    with ThreadPoolExecutor() as pool, crowd(engine, "orca", running=BATCH - 1) as clients:
        asking = pool.submit(engine.client.post, "/v1/completions", json=body, headers=wanted)
        eventually(lambda: engine.gauges()[0] == BATCH)
        clients += [start(engine, f"orca-waiter-{i}") for i in range(WAITING)]
        report = json.loads(asking.result().headers["endpoint-load-metrics"].removeprefix("JSON "))
    # The engine may already have given the free place to one.
    assert report["named_metrics"]["num_requests_waiting"] in (WAITING - 1, WAITING)


@one_process
def test_an_urgent_request_passes_our_waiters(engine):
    with crowd(engine, "usual", waiting=WAITING) as clients:
        eventually(lambda: engine.gauges() == (BATCH, WAITING), 60)
        clients.append(urgent := start(engine, "urgent", priority=-1 if NAME == "vllm" else 1))
        eventually(lambda: engine.gauges() == (BATCH, WAITING + 1))
        # The first place goes to one that is in the engine's queue, and its permit to ours.
        clients[0].leave()
        eventually(lambda: engine.gauges() == (BATCH, WAITING))
        clients[1].leave()
        urgent.socket.settimeout(10)
        urgent.read_until(b"data:")
    assert engine.line(f"usual-{BATCH + WAITING - 1}")["phase"] == "queued"


@one_process
@pytest.mark.parametrize("ending", ["finished", "cancelled"])
def test_a_response_in_the_background_keeps_its_permit(engine, ending):
    eventually(lambda: in_flight(engine) == 0)
    body = {"model": MODEL, "input": "Tell a very long story.", "background": True, "store": True}
    length = {"max_output_tokens": 60 if ending == "finished" else 600, "temperature": 0}
    answer = engine.client.post("/v1/responses", json={**body, **length}).json()
    url = f"/v1/responses/{answer['id']}"
    eventually(lambda: engine.gauges() == (1, 0))
    assert in_flight(engine) == 1
    if ending == "cancelled":
        assert engine.client.post(f"{url}/cancel").json()["status"] == "cancelled"
    eventually(lambda: in_flight(engine) == 0, 60 if ending == "finished" else 5)
    ended = ("cancelled",) if ending == "cancelled" else ("completed", "incomplete")
    assert engine.client.get(url).json()["status"] in ended
    eventually(lambda: engine.gauges() == (0, 0), 3)
    assert engine.lines("warning") == []


@only_vllm
def test_after_an_operators_sleep_requests_wait_here_until_it_is_woken(engine):
    assert engine.client.post("/sleep").is_success
    clients = [start(engine, f"asleep-{i}", max_tokens=2) for i in range(6)]
    eventually(lambda: engine.gauges() == (0, 6))
    time.sleep(7)  # longer than an evicted engine would sleep
    assert engine.client.get("/is_sleeping").json()["is_sleeping"]
    assert engine.client.get("/admission/live").is_success
    assert engine.client.post("/wake_up").is_success
    for number, client in enumerate(clients):
        client.read_until(b"[DONE]").leave()
        line = engine.line(f"asleep-{number}")
        assert (line["waited_for"], line["queue_ms"] > 7000) == ("engine", True)


@only_vllm
def test_after_an_eviction_it_wakes_for_its_next_request(engine):
    assert engine.client.post("/sleep?mode=wait", headers={"x-admission-evicted": "1"}).is_success
    assert engine.client.get("/is_sleeping").json()["is_sleeping"]
    start(engine, "after-eviction", max_tokens=2).read_until(b"[DONE]").leave()
    assert engine.line("after-eviction")["waited_for"] == "engine"


def scheduler_of(engine):
    children = psutil.Process(engine.process.pid).children(recursive=True)
    (found,) = (c for c in children if re.search("EngineCore|::scheduler", " ".join(c.cmdline())))
    return found


def deaths(engine):
    return [line for line in engine.lines("warning") if line["code"] == "engine_unavailable"]


@pytest.mark.skipif(NAME != "sglang", reason="SGLang's")
@one_process
def test_a_scheduler_that_hangs_has_its_waiters_refused_until_it_goes_on(engine):
    with crowd(engine, "hung", waiting=WAITING) as clients:
        eventually(lambda: engine.gauges() == (BATCH, WAITING), 60)
        (scheduler := scheduler_of(engine)).suspend()
        try:
            time.sleep(1)  # for its last outputs, which would pass for an answer
            assert engine.client.get("/health").status_code == 503
            assert clients[-1].status() == 503
            assert engine.client.get("/admission/live").status_code == 503
        finally:
            scheduler.resume()
    assert engine.line(f"hung-{BATCH + WAITING - 1}")["reason"] == "engine_unavailable"
    eventually(lambda: engine.gauges() == (0, 0), 60)
    assert engine.client.post("/v1/completions", json=completion(2)).status_code == 200
    assert len(deaths(engine)) == 1


@only_vllm
def test_last_of_all_a_dead_engines_waiters_are_refused(engine):
    with crowd(engine, "dead", waiting=WAITING) as clients:
        eventually(lambda: engine.gauges() == (BATCH, WAITING), 60)
        scheduler_of(engine).kill()
        assert clients[-1].status() == 503
        line = engine.line(f"dead-{BATCH + WAITING - 1}")
    assert (line["outcome"], line["phase"]) == ("rejected", "queued")
    if PROCESSES == 1:  # with more, their parent's SIGTERM may come first
        assert (line["reason"], len(deaths(engine))) == ("engine_unavailable", 1)
