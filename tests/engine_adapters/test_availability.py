"""An engine that is dead, asleep or evicted."""

from types import SimpleNamespace as Fields

import pytest

from asgi_admission import MemoryReading
from asgi_admission.engines import vllm_sleep
from tests.harness import Call, turns, until

from . import sglang_double
from .inside import link_of
from .vllm_double import Double

pytestmark = pytest.mark.anyio
EVICTED = {"x-admission-evicted": "1"}
GIB = 1 << 30


@pytest.fixture
def looks(monkeypatch):
    """Waits until the middleware has had several chances to wake the engine."""
    monkeypatch.setattr(vllm_sleep, "SHORTEST_EVICTION", 0)
    done, look = [], vllm_sleep.Sleeper.look

    async def counted(self, is_needed):
        await look(self, is_needed)
        done.append(is_needed)

    async def several():
        done.clear()
        await until(lambda: len(done) >= 3)

    monkeypatch.setattr(vllm_sleep.Sleeper, "look", counted)
    return several


class Card:
    """Of 80 GiB."""

    def __init__(self, while_awake=60, **shape):
        self.while_awake, self.neighbour = while_awake, 0
        self.engine = Double(memory_monitor=self.read, **shape)

    def read(self):
        used = (0 if self.engine.asleep else self.while_awake) + self.neighbour
        return MemoryReading(total=80 * GIB, free=int((80 - used) * GIB))


def order(engine, path, headers=(), **arguments):
    return engine.call(path=path, headers=headers, body={"arguments": arguments})


async def test_a_dead_engine_gets_no_waiter_and_is_logged_once(log):
    engine = Double(max_concurrent=1)
    holder, *waiters = (engine.call(name) for name in ("holder", "b", "c"))
    await turns()
    assert not link_of(engine).is_dead
    engine.errored = True
    await engine.finish(holder)
    for call in (*waiters, engine.call("late")):
        assert ((await call).status, call.error_code) == (503, "engine_unavailable")
    assert (link_of(engine).is_dead, next(engine.numbers)) == (True, 1)
    assert log.only("warning")["code"] == "engine_unavailable"


async def test_sglang_is_dead_from_a_failed_health_check_until_its_next_output(log, monkeypatch):
    engine = sglang_double.Double(monkeypatch, max_concurrent=1)
    holder, waiter = Call(engine.app), Call(engine.app)
    await turns()
    engine.server_status = Fields(name="UnHealthy")
    assert (await waiter).error_code == "engine_unavailable"
    await engine.finish(holder)
    await engine.finish(late := Call(engine.app))
    assert late.status == 200


@pytest.mark.parametrize("name", ["vllm", "sglang"])
async def test_progress_grows_only_with_the_engines_output(log, monkeypatch, name):
    engine = Double() if name == "vllm" else sglang_double.Double(monkeypatch)
    call = Call(engine.app, path="/invocations")
    await turns()
    before = link_of(engine).progress()
    assert link_of(engine).progress() == before
    engine.step(1)
    assert link_of(engine).progress() > before
    await engine.finish(call)


async def test_progress_for_another_api_process_counts(log):
    idle, busy = Double(processes=2), Double(processes=2)
    await order(idle, "/wake_up")
    call = busy.call()
    await turns()
    busy.step(1)
    await until(link_of(idle).progress)
    await busy.finish(call)


@pytest.mark.parametrize(
    "sleeps",
    [
        [({}, 1)],
        [({"x-admission-evicted": "0"}, 1)],
        [(EVICTED, 2)],
        [({}, 1), (EVICTED, 1)],
        [(EVICTED, 1), ({}, 1)],
    ],
)
@pytest.mark.parametrize("at_once", [False, True])
async def test_any_sleep_but_an_eviction_lasts_until_a_whole_wake_up(log, looks, sleeps, at_once):
    engine = Card().engine
    await order(engine, "/wake_up")
    orders = (order(engine, "/sleep", headers, level=level) for headers, level in sleeps)
    for sent in list(orders) if at_once else orders:
        await sent
    call = engine.call()
    await order(engine, "/wake_up", tags=["weights"])
    await looks()
    assert (engine.asleep, call.sent) == (True, [])
    await order(engine, "/wake_up")
    await call.got_bytes.wait()
    await engine.finish(call)
    assert log.only()["waited_for"] == "engine"


async def test_an_evicted_engine_wakes_for_a_request_once_its_memory_is_free(log, looks):
    card = Card()
    engine = card.engine
    await order(engine, "/sleep", EVICTED)
    await looks()
    assert engine.asleep, "nobody needs it"
    card.neighbour = 21
    call = engine.call()
    await looks()
    assert (engine.asleep, call.sent) == (True, [])
    card.neighbour = 20
    await call.got_bytes.wait()
    assert not engine.asleep
    await engine.finish(call)


@pytest.mark.parametrize(
    ("fills_card", "context", "wakes"), [(True, 0.5, True), (True, 1.5, False), (False, 0.5, False)]
)
async def test_a_neighbours_context_may_stay_in_the_margin_or_gets_a_warning(
    log, looks, monkeypatch, fills_card, context, wakes
):
    monkeypatch.setattr(vllm_sleep, "LONG_WAIT_FOR_MEMORY", 0)
    card = Card(while_awake=79.75)
    engine = card.engine
    engine.config.cache_config.enable_extensible_kv_cache = fills_card
    await order(engine, "/sleep", EVICTED)
    card.neighbour = context
    call = engine.call()
    await until(lambda: call.sent or log.all("warning", code="engine_unavailable"))
    assert engine.asleep != wakes
    card.neighbour = 0
    await call.got_bytes.wait()
    await engine.finish(call)


@pytest.mark.parametrize("on_startup", [False, True])
async def test_requests_wait_from_a_checkpoint_until_it_is_restored(log, looks, on_startup):
    engine = Double()
    engine.config.model_config = Fields(checkpoint_prepare_on_startup=on_startup)
    engine.asleep = on_startup
    await order(engine, "/checkpoint_prepare")
    call = engine.call()
    await looks()
    assert call.sent == []
    engine.asleep = False
    await call.got_bytes.wait()
    await engine.finish(call)


async def test_a_checkpoint_that_was_refused_does_not_prolong_an_eviction(log, looks):
    engine = Card().engine
    await order(engine, "/sleep", EVICTED)
    await order(engine, "/checkpoint_prepare")
    await engine.finish(call := engine.call())
    assert call.status == 200


async def test_the_evictor_gets_time_to_take_the_memory(log, looks, monkeypatch):
    monkeypatch.setattr(vllm_sleep, "SHORTEST_EVICTION", 3600)
    engine = Card().engine
    await order(engine, "/sleep", EVICTED)
    call = engine.call()
    await looks()
    assert engine.asleep
    call.leave()
    await call


async def test_a_sleep_and_a_waking_hold_for_every_api_process(log, looks):
    told, other = Double(processes=2), Double(processes=2)
    other.is_sleeping = told.is_sleeping
    await order(told, "/sleep")
    call = other.call()
    await looks()
    assert call.sent == []
    await order(told, "/wake_up")
    await call.got_bytes.wait()
    await other.finish(call)


async def test_a_sleep_that_was_ended_another_way_holds_nobody(log):
    engine = Double()
    await order(engine, "/sleep")
    call = engine.call()
    engine.asleep = False
    await call.got_bytes.wait()
    await engine.finish(call)
    assert call.status == 200


async def liveness(engine):
    return (await Call(engine.app, path="/admission/live", method="GET", body=b"")).status


async def test_a_paused_vllm_is_live_and_holds_newcomers_until_it_resumes(log):
    engine = Double(stall_warning="1ms")
    running = engine.call()
    await until(lambda: log.all("stalled"))
    await order(engine, "/pause_generation")
    newcomer = engine.call()
    assert (await liveness(engine), newcomer.sent) == (200, [])
    engine.asleep = False
    await engine.finish(running)
    await newcomer.got_bytes.wait()
    await engine.finish(newcomer)


async def test_a_paused_sglang_is_not_dead_though_its_health_check_fails(log, monkeypatch):
    engine = sglang_double.Double(monkeypatch, stall_warning="1ms")
    running = Call(engine.app)
    await until(lambda: log.all("stalled"))
    engine.is_pause, engine.server_status = True, Fields(name="UnHealthy")
    assert await liveness(engine) == 200
    engine.is_pause = False
    await engine.finish(running, late := Call(engine.app))
    assert late.status == 200
