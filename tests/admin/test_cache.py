"""What the status and the metrics say of agents on a simulated engine."""

import asyncio
import contextlib
import json
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from asgi_admission.admin.worker import MirrorStatus, sum_of_mirrors
from asgi_admission.simulation.batch import H100, Batch
from asgi_admission.simulation.engine import SimulatedEngine
from asgi_admission.simulation.traffic import Turn, agent
from benchmarks.playback import converse
from tests.engine_adapters.conftest import one_quick_server  # noqa: F401
from tests.engine_adapters.test_cache import llama_on_vllm
from tests.harness import until
from tests.test_classes import serving, status, virtual

from .test_status import metrics

CACHE, HISTORY, GROWTH = 200_000, 40_000, 512  # tokens: four conversations fit


@contextlib.asynccontextmanager
async def agents_done(count, turns=8, keeps=None, watch=lambda seen: None, **settings):
    """`watch` gets the status each second while they work."""
    engine = SimulatedEngine(Batch(H100, cache_tokens=CACHE, keeps_tokens=keeps), tokens_a_chunk=50)
    sizes = [HISTORY + GROWTH * turn for turn in range(turns)]
    conversation = [Turn(0, 1, size, size - GROWTH, 100) for size in sizes]
    clients = [agent({n + 1: conversation}, stream=True) for n in range(count)]
    async with serving(engine, **{"cache_tokens": CACHE, "max_concurrent": 16} | settings) as app:
        work = asyncio.create_task(converse(app, clients, until=3600))
        while not (await asyncio.wait([work], timeout=1))[0]:
            watch(await status(app))
        app.turns = work.result()
        yield app


@virtual
async def test_agents_that_fit_are_all_warm_and_cost_no_hold(log):
    async with agents_done(3) as app:
        cache, counted = (await status(app))["cache"], await metrics(app)
        await asyncio.sleep(60)
        later = (await status(app))["cache"]
    share = sum(each.cached for each in app.turns) / sum(each.prompt for each in app.turns)
    assert cache == {
        "tokens": CACHE,
        "declared_tokens": CACHE,
        "tokens_in_use": pytest.approx(3 * app.turns[-1].prompt, rel=0.02),
        "warm": 3,
        "waiting": 0,
        "cached_share": pytest.approx(share, abs=0.02),
        "not_holding": None,
    }
    for name in ("tokens", "tokens_in_use", "warm", "waiting", "cached_share"):
        assert counted[f"admission_cache_{name}",] == cache[name]
    for name in ("recomputed_tokens", "cache_holds", "cache_held_seconds"):
        assert counted[f"admission_{name}_total",] == 0
    assert (later["warm"], later["tokens_in_use"]) == (0, 0)


@virtual
async def test_agents_that_take_turns_are_counted_as_the_engine_and_the_log_saw_them(log):
    looks = []
    async with agents_done(8, watch=looks.append) as app:
        counted = await metrics(app)
    for seen in looks:
        held = [row for row in seen["requests"] if row["waiting_for"] == "cache"]
        assert seen["cache"]["waiting"] == len(held)
    fullest = max(looks, key=lambda seen: seen["cache"]["waiting"])
    assert (fullest["cache"]["waiting"] >= 3, fullest["idle"]["waiting_for"]) == (True, ["cache"])
    waits = [line["queue_ms"] / 1000 for line in log.all(waited_for="cache")]
    assert counted["admission_cache_holds_total",] == len(waits)
    assert counted["admission_cache_held_seconds_total",] == pytest.approx(sum(waits), rel=0.01)
    assert counted["admission_cached_tokens_total",] == sum(each.cached for each in app.turns)
    lost = sum(t.prompt - GROWTH - t.cached for t in app.turns if t.prompt > HISTORY)
    assert counted["admission_recomputed_tokens_total",] == pytest.approx(lost, rel=0.1)


@pytest.mark.parametrize(
    ("why", "arguments"),
    [
        ("observe", {"observe": True}),
        ("settings", {"policy": "fifo"}),
        ("settings", {"cache_wait": 0}),
        (None, {"policy": "fifo", "classes": {"agents": {"policy": "fair"}}}),
        ("no_conversations", {"turns": 1}),
        ("misses", {"keeps": 0, "turns": 6, "cache_tokens": "1M"}),
    ],
)
@virtual
async def test_it_says_why_nothing_is_held(log, why, arguments):
    async with agents_done(2, **{"turns": 3} | arguments) as app:
        seen, counted = await status(app), await metrics(app)
    assert seen["cache"]["not_holding"] == why
    raised = [at[1] for at, on in counted.items() if on and at[0] == "admission_cache_not_holding"]
    assert raised == ([why] if why else [])
    assert len(log.all("warning", code="cache_misses")) == (why == "misses")


@virtual
async def test_with_no_mirror_there_are_no_gauges_and_the_counters_are_at_zero(log):
    async with agents_done(1, turns=2, cache_tokens="off") as app:
        seen, counted = await status(app), await metrics(app)
    assert seen["cache"] is None
    assert {at[0]: value for at, value in counted.items() if "_cache_" in at[0]} == {
        "admission_cache_holds_total": 0,
        "admission_cache_held_seconds_total": 0,
    }


@pytest.mark.parametrize(
    ("shape", "connector", "tokens", "why"),
    [
        ({}, None, 100_000, "no_conversations"),
        ({"processes": 2}, None, 50_000, "several_processes"),
        ({}, "NixlConnector", 100_000, "disaggregated"),
    ],
)
@pytest.mark.anyio
async def test_an_engine_gives_the_size_and_may_rule_out_holds(log, shape, connector, tokens, why):
    engine = llama_on_vllm(**shape)
    engine.config.kv_transfer_config = connector and SimpleNamespace(
        kv_connector=connector, kv_role="kv_both", kv_connector_extra_config={}
    )
    cache = json.loads((await engine.get("/admission/status")).body)["cache"]
    assert (cache["tokens"], cache["cached_share"], cache["not_holding"]) == (tokens, None, why)


@pytest.mark.anyio
async def test_another_workers_mirror_comes_through_the_store(log, tmp_path):
    async def has_both():
        return (await status(one))["cache"]["tokens"] == 3000

    pool = {"shared": tmp_path.as_uri()}
    async with serving(**pool, cache_tokens=1000) as one, serving(**pool, cache_tokens=2000):
        await until(has_both)


def test_workers_mirrors_add_up_and_an_idle_one_does_not_speak_for_the_rest():
    idle = MirrorStatus(100, 100, 0, 0, 0, 0, 0, "no_conversations")
    busy = MirrorStatus(80, 100, 70, 3, 2, 900, 900, None)
    cold = replace(busy, recent_prompt_tokens=100, recent_cached_tokens=0)
    cache = sum_of_mirrors([idle, None, busy, cold])
    assert (cache.tokens, cache.warm, cache.waiting) == (260, 6, 4)
    assert (cache.cached_share, cache.not_holding) == (0.9, None)
