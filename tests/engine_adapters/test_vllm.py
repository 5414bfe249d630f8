"""The adapter against a double that has the shape of vLLM 0.32's API server."""

import asyncio
import json
from dataclasses import replace
from types import SimpleNamespace as Fields

import pytest
from prometheus_client import CollectorRegistry, Gauge, make_asgi_app
from prometheus_client.parser import text_string_to_metric_families
from starlette.responses import JSONResponse
from starlette.routing import Route

from asgi_admission import MemoryReading
from asgi_admission.engines import vllm
from tests.harness import CHAT, DONE, token, turns, until

from .inside import next_reading, services_of, started, until_its_queue_stands
from .vllm_double import Double

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("shape", "permits"),
    [
        ({"batch": 4}, 6),
        ({"batch": 256}, 320),
        ({"batch": 256, "engines": 4, "processes": 4}, 384),
        ({"batch": 256, "engines": 8, "local_engines": 2}, 640),
        ({"batch": 256, "max_concurrent": 3}, 3),
    ],
)
async def test_permits_come_from_the_engine(log, shape, permits):
    await Double(**shape).call(path="/sleep")
    started = log.only("started")
    assert started["settings"]["max_concurrent"] == permits
    assert started["sources"]["max_concurrent"] == ("keyword" if permits == 3 else "engine")
    assert (started["engine"]["name"], started["engine"]["batch_size"]) == ("vllm", shape["batch"])
    assert log.all() == [], "a control route is not gated"


async def test_a_cap_on_active_sequences_is_the_batch_size(log):
    engine = Double(batch=256)
    engine.config.scheduler_config.max_num_active_seqs = 32
    await started(engine)
    assert log.only("started")["settings"]["max_concurrent"] == 40


@pytest.mark.parametrize("choices", [1, 3])
async def test_tokens_are_exact_and_the_bytes_unchanged(log, choices):
    engine = Double()
    call = engine.call(body={"n": choices})
    await call.got_bytes.wait()
    engine.step(9, finish=True)
    assert (await call).body == token() + DONE
    names = ("prompt_tokens", "completion_tokens", "cached_tokens", "tokens_exact")
    assert [log.only()[name] for name in names] == [37, 9 * choices, 16, True]


@pytest.mark.parametrize("choices", [1, 2])
async def test_an_abort_hits_only_its_own_request_and_the_permit_waits_for_it(log, choices):
    engine = Double(max_concurrent=2, disconnect_grace="1h")
    leaver, same_id = engine.call(body={"n": choices}), engine.call()
    waiter = engine.call("waiter")
    await turns()
    engine.step(5)
    engine.between_steps.clear()
    leaver.leave()
    await turns()
    assert (len(engine.sequences), waiter.sent, same_id.task.done()) == (1, [], False)
    engine.between_steps.set()
    await waiter.got_bytes.wait()
    await engine.finish(leaver, same_id, waiter)
    line = log.only(outcome="disconnected")
    assert (line["completion_tokens"], line["tokens_exact"]) == (5 * choices, True)
    assert line["cached_tokens"] == 16


@pytest.mark.parametrize("prompts", [1, 2])
@pytest.mark.parametrize(("steps", "outcome"), [(5, "completed"), (3, "disconnected")])
async def test_beam_search_counts_each_prompt_once(log, prompts, steps, outcome):
    engine = Double(disconnect_grace="1h")
    search = {"use_beam_search": True, "n": 4, "max_tokens": 5}
    call = engine.call(body={"prompt": ["Hi"] * prompts, **search})
    for _ in range(steps):
        await until(lambda: engine.sequences)
        engine.step(1, finish=True)
    if outcome == "disconnected":
        await until(lambda: engine.sequences)
        call.leave()
    await call
    names = ("outcome", "prompt_tokens", "cached_tokens", "completion_tokens")
    made = 1 + 4 * (steps - 1)
    assert [log.only()[name] for name in names] == [
        outcome,
        37 * prompts,
        16 * prompts,
        made * prompts,
    ]


async def test_an_engine_that_dies_is_not_waited_for(log):
    engine = Double()
    call = engine.call()
    await call.got_bytes.wait()
    engine.between_steps.clear()
    call.leave()
    await turns()
    engine.errored = True
    await call
    assert (log.only()["outcome"], log.all("warning", code="engine_failed")) == ("disconnected", [])


async def test_a_wrong_key_takes_no_place_and_is_no_way_past_the_gate(log):
    engine = Double(max_concurrent=1, max_queue=0, max_buffered=100)
    holder = engine.call("holder")
    await holder.got_bytes.wait()
    wrong = await engine.call("wrong", headers={}, body=b"x" * 1000)
    assert (wrong.status, wrong.body) == (401, b'{"error":"Unauthorized"}')
    assert log.only(request_id="wrong")["queue_depth"] is None
    assert (await engine.call(headers={}, path="/invocations")).error_code == "queue_full"
    assert len(engine.sequences) == 1
    await engine.finish(holder)


@pytest.mark.parametrize("overtaken", [False, True])
async def test_requests_wait_with_us_while_the_engines_queue_stands(log, monkeypatch, overtaken):
    monkeypatch.setattr(vllm, "STANDING_SECONDS", 0)
    was_read, read = asyncio.Event(), vllm.VLLM.queue

    async def noting_read(self, capacity):
        was_read.set()
        return await read(self, capacity)

    monkeypatch.setattr(vllm.VLLM, "queue", noting_read)
    engine = Double(batch=16)
    calls = [engine.call(str(number)) for number in range(3)]
    await turns()
    engine.sequences["id-2" if overtaken else "id-0"].is_prefilling = False
    was_read.clear()
    await was_read.wait()
    late = engine.call("late")
    await turns()
    assert bool(late.sent) == overtaken
    engine.step(1)
    await late.got_bytes.wait()
    await engine.finish(*calls, late)
    assert log.only(request_id="late")["waited_for"] == (None if overtaken else "engine")


@pytest.mark.parametrize(
    ("connector", "stands"),
    [
        (None, True),
        ("OffloadingConnector", True),
        ("LMCacheMPConnector", True),
        ("MooncakeStoreConnector", False),
    ],
)
async def test_a_queue_stands_unless_it_may_be_waiting_for_a_remote_cache(
    log, monkeypatch, connector, stands
):
    monkeypatch.setattr(vllm, "STANDING_SECONDS", 0)
    engine = Double()
    engine.config.kv_transfer_config = Fields(kv_connector=connector, kv_role="kv_both")
    call = engine.call()
    await call.got_bytes.wait()
    assert (await next_reading(engine)).standing == stands
    await engine.finish(call)


@pytest.mark.parametrize(
    ("cache_tokens", "why_not", "backlog"), [(1000, None, 2), (None, None, 0), (1000, "ranks", 0)]
)
async def test_where_warm_waiters_go_first_the_mirror_or_the_engine_has_them_all(
    log, cache_tokens, why_not, backlog
):
    engine = Double(batch=16)
    engine.config.scheduler_config.cache_aware_admission_window = 64
    engine.config.cache_config.enable_prefix_caching = True
    calls = [engine.call(str(number)) for number in range(3)]
    await until(lambda: len(engine.sequences) == 3)
    controller = services_of(engine).controller
    mirror = {"cache_tokens": cache_tokens, "why_cache_holds_nothing": why_not}
    controller.resize(replace(controller.gate.rules, **mirror))
    engine.sequences["id-2"].is_prefilling = False
    assert (await next_reading(engine)).length == backlog
    await engine.finish(*calls)


@pytest.mark.parametrize("hook", ["output_processor", "scheduler_config"])
async def test_a_missing_hook_gives_one_warning_and_the_generic_behaviour(log, hook):
    engine = Double(disconnect_grace=0)
    delattr(engine if hasattr(engine, hook) else engine.config, hook)
    for name in "ab":
        call = engine.call(name, path=CHAT)
        await call.got_bytes.wait()
        call.leave()
        await call
    assert f"has no `{hook}`" in log.only("warning")["message"]
    assert [line["tokens_exact"] for line in log.all()] == [hook != "output_processor"] * 2
    assert log.only("started")["settings"]["max_concurrent"] == (8 if "config" in hook else 6)


async def test_a_full_card_does_not_shut_the_gate_and_the_kv_cache_is_the_budget(log):
    engine = Double(memory_monitor=lambda: MemoryReading(total=80 << 30, free=0))
    calls = [engine.call(name, body={"prompt": "Hi", "max_tokens": 60_000}) for name in "ab"]
    await calls[0].got_bytes.wait()
    await turns()
    await engine.finish(*calls)
    assert log.only(request_id="b")["waited_for"] == "tokens"
    assert log.only("started")["sources"]["token_budget"] == "engine"
    assert "100000 tokens" in log.only("warning", code="memory_not_used")["message"]


async def test_our_metrics_are_on_the_engines_own_page(log):
    engine, registry = Double(), CollectorRegistry()
    Gauge("vllm:num_requests_running", "Its own.", registry=registry)
    engine.app.routes.insert(0, Route("/metrics", JSONResponse({})))
    engine.app.routes[0].app = make_asgi_app(registry)
    asked = {"accept": "application/openmetrics-text", "accept-encoding": "gzip"}
    page = await engine.call(path="/metrics", method="GET", headers=asked, body=b"")
    names = {family.name for family in text_string_to_metric_families(page.body.decode())}
    assert {"vllm:num_requests_running", "admission_in_flight"} <= names


async def test_the_status_has_the_engines_count_so_far(log):
    engine = Double(admin_token="key")
    call = engine.call()
    await turns()
    engine.step(7)
    status = await engine.call("s", path="/admission/status", method="GET", body=b"")
    assert json.loads(status.body)["requests"][0]["completion_tokens"] == 7
    await engine.finish(call)


@pytest.mark.parametrize(("has_shut_down", "warnings"), [(True, 0), (False, 1)])
async def test_an_abort_that_fails_is_a_fault_only_in_a_live_engine(log, has_shut_down, warnings):
    async def no_reply():
        engine.errored = has_shut_down
        raise ConnectionError

    engine = Double()
    engine.is_sleeping = no_reply
    call = engine.call()
    await turns()
    call.leave()
    await call
    assert len(log.all("warning", code="engine_failed")) == warnings


async def test_releases_up_to_0_13_have_exact_counts_and_aborts(log):
    engine = Double(disconnect_grace="1h")

    async def abort(ids):
        for request_id in ids:
            engine.sequences.pop(request_id).ended.set()

    engine.abort = abort
    call = engine.call(body={"n": 2})
    await call.got_bytes.wait()
    for sequence in engine.sequences.values():
        sequence.detokenizer = Fields(output_token_ids=[1, 2, 3])
    call.leave()
    await call
    assert (log.only()["completion_tokens"], log.all("warning")) == (6, [])


async def test_a_hook_that_fails_while_serving_holds_nobody_back(log, monkeypatch):
    monkeypatch.setattr(vllm, "STANDING_SECONDS", 0)
    engine = Double(batch=16)
    calls = [engine.call(str(number)) for number in range(3)]
    await turns()
    await until_its_queue_stands(engine)
    calls += [engine.call(str(number)) for number in range(3, 9)]
    await turns()
    assert len(engine.sequences) == 3
    del engine.sequences["id-0"].is_prefilling
    await until(lambda: len(engine.sequences) == 9)
    await engine.finish(*calls)
    assert "has no `is_prefilling`" in log.only("warning")["message"]
