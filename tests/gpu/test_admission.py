"""Memory through the whole middleware: the real NVML bindings, the real MLX, and a monitor."""

import asyncio
import json
import os
import threading
from types import SimpleNamespace

import pytest

from asgi_admission import AdmissionMiddleware, Demand, MemoryReading
from asgi_admission.gpu import reclaim, watch
from tests.harness import QUESTION, Call, HeldApp, client_of, until

from .fake_card import GIB, MIB, NO_SUCH_PID
from .fake_torch import use_fake_torch

pytestmark = pytest.mark.anyio
US, STRANGER = os.getpid(), os.getppid()


class Allocating(HeldApp):
    """Tells `allocate` how many requests hold memory."""

    def __init__(self, allocate=lambda count: None):
        super().__init__()
        self.allocate, self.holding, self.peak = allocate, 0, 0

    async def __call__(self, scope, receive, send):
        async def freeing_send(message):
            if scope["type"] == "http" and message.get("more_body") is False:
                self._change(-1)
            await send(message)

        self._change(scope["type"] == "http")
        await super().__call__(scope, receive, freeing_send)

    def _change(self, by):
        self.holding += by
        self.peak = max(self.peak, self.holding)
        self.allocate(self.holding)


async def status(client):
    return (await client.get("/admission/status")).json()


async def queued(client, count):
    async def look():
        return (await status(client))["queued"] == count

    await until(look)


async def assert_two_at_a_time(held, app):
    async with client_of(app) as client:
        calls = [Call(app, str(number)) for number in range(8)]
        for left in (6, 4, 2, 0):
            await until(lambda: len(held.running) == 2)
            await queued(client, left)
            pair = list(held.running)
            for name in pair:
                held.finish(name)
            await asyncio.gather(*(calls[int(name)].task for name in pair))
        assert (await status(client))["memory"]["promised_bytes"] == 0
    assert (held.peak, [call.status for call in calls]) == (2, [200] * 8)


@pytest.mark.parametrize("takes", [4 * GIB, 0], ids=["taken", "only promised"])
async def test_nvml_eight_of_4_gib_in_10_run_two_at_a_time(card, log, takes):
    held = Allocating(lambda count: card.set(processes={US: 14 * GIB + count * takes}))
    held.allocate(0)
    await assert_two_at_a_time(
        held, AdmissionMiddleware(held, memory="nvml", request_memory="4GiB")
    )
    assert len(log.all(waited_for="memory")) == 6


@pytest.fixture
def mlx(monkeypatch):
    mx = pytest.importorskip("mlx.core")
    # The arrays are small and real. The machine need not have 10 GiB to spare.
    plenty = SimpleNamespace(total=64 * GIB, available=64 * GIB)
    monkeypatch.setattr("psutil.virtual_memory", lambda: plenty)
    mx.clear_cache()
    limit = mx.get_memory_limit()
    yield mx
    mx.set_memory_limit(limit)
    mx.clear_cache()


@pytest.mark.parametrize(("unit", "takes"), [(GIB, 0), (MIB, 4 * MIB)], ids=["promised", "taken"])
async def test_mlx_eight_of_4_in_10_run_two_at_a_time(mlx, log, unit, takes):
    arrays = []

    def allocate(count):
        del arrays[count:]
        arrays.extend(mlx.zeros(takes, mlx.uint8) for _ in range(count - len(arrays)))
        mlx.eval(arrays)

    mlx.set_memory_limit(mlx.get_active_memory() + 10 * unit)
    held = Allocating(allocate)
    app = AdmissionMiddleware(held, memory="mlx", request_memory=4 * unit, headroom=unit)
    await assert_two_at_a_time(held, app)


async def served(**settings):
    held = HeldApp()
    held.finish_all()
    app = AdmissionMiddleware(held, **settings)
    async with client_of(app):
        return await Call(app)


async def test_mlx_an_idle_server_whose_cache_fills_the_memory_admits(mlx, log):
    mlx.set_memory_limit(mlx.get_active_memory() + 10 * MIB)
    mlx.eval(mlx.zeros(9 * MIB, mlx.uint8))
    mlx.synchronize()
    assert mlx.get_cache_memory() >= 9 * MIB
    call = await served(memory="mlx", request_memory=4 * MIB, headroom=MIB, max_queue=0)
    assert call.status == 200


async def test_nvml_an_idle_server_whose_cache_fills_the_card_admits(card, log, monkeypatch):
    card.set(processes={US: 24 * GIB})
    use_fake_torch(monkeypatch, {"allocated": 8 * GIB, "reserved": 23 * GIB})
    assert (await served(memory="nvml", request_memory="4GiB", max_queue=0)).status == 200


async def test_a_blocked_driver_call_delays_no_other_request(card, log):
    held = HeldApp()
    held.finish_all()
    app = AdmissionMiddleware(held, memory="nvml", request_memory="4GiB")
    async with client_of(app) as client:
        card.set(delay=30)
        assert (await Call(app)).status == 200
        await until(lambda: card.is_blocked)
        assert (await client.get("/health", headers={"x-request-id": "h"})).status_code == 200
        assert card.is_blocked


@pytest.mark.parametrize("fault", [{"error": 15}, {"delay": 30}], ids=["fails", "hangs"])
async def test_a_lost_reading_warns_once_and_the_permits_still_hold(card, log, monkeypatch, fault):
    card.set(processes={STRANGER: 22 * GIB})
    held = HeldApp()
    app = AdmissionMiddleware(held, memory="nvml", request_memory="4GiB", max_concurrent=1)
    async with client_of(app) as client:
        monkeypatch.setattr(watch, "HUNG_SECONDS", 0.05)
        calls = [Call(app, name) for name in "ab"]
        await queued(client, 2)
        card.set(**fault)
        await calls[0].got_bytes.wait()
        now = await status(client)
        assert (now["in_flight"], now["memory"]["free_bytes"]) == (1, None)

        card.set(error=0, delay=0)

        async def is_read_again():
            return (await status(client))["memory"]["free_bytes"] == 2 * GIB

        await until(is_read_again)
        held.finish("a")
        await calls[0]
        assert (await status(client))["queued"] == 1
        calls[1].leave()
        await calls[1]
    assert log.only("warning")["code"] == "memory_unreadable"


async def test_a_waiter_wakes_when_a_stranger_frees_memory(card, log):
    card.set(processes={STRANGER: 22 * GIB})
    held = HeldApp()
    held.finish_all()
    app = AdmissionMiddleware(held, memory="nvml", request_memory="4GiB")
    async with client_of(app) as client:
        call = Call(app)
        await queued(client, 1)
        card.set(processes={})
        assert (await call).status == 200


async def test_waiters_that_leave_or_time_out_leave_nothing_reserved(card, log):
    card.set(processes={US: 14 * GIB})
    held = HeldApp()
    app = AdmissionMiddleware(held, memory="nvml", request_memory="8GiB", queue_timeout="300ms")
    async with client_of(app) as client:
        running, left, cancelled, late = (Call(app, name) for name in "abcd")
        await running.got_bytes.wait()
        left.leave()
        cancelled.task.cancel()
        assert ((await late).status, late.error_code) == (503, "insufficient_memory")
        held.finish_all()
        await running
        assert (await status(client))["memory"]["promised_bytes"] == 0
        assert (await Call(app, "e")).status == 200
    assert held.started == ["a", "e"]


async def test_a_need_that_can_never_be_met_is_refused_at_once(card, log):
    card.set(processes={US: 14 * GIB})
    call = await served(memory="nvml", classify=lambda scope, body: Demand(memory=10 * GIB))
    assert (call.status, call.error_code, "retry-after" in call.headers) == (
        413,
        "too_large",
        False,
    )


def test_nvml_without_a_driver_stops_the_start_up(card):
    card.set(init_error=9)
    with pytest.raises(ValueError, match=r"ADMISSION_MEMORY: .*driver"):
        AdmissionMiddleware(HeldApp(), memory="nvml")


class Free:
    def __init__(self, free):
        self.free = free

    def __call__(self):
        assert threading.current_thread() is not threading.main_thread()
        return MemoryReading(total=24 * GIB, free=self.free)


LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "hidden_size": 4096,
}


@pytest.mark.parametrize(
    ("settings", "need"),
    [
        ({"request_memory": 77}, 77),
        ({"kv_bytes_per_token": 1000}, 2 * 1000 * 1000),
        ({"kv_bytes_per_token": 1000, "request_memory": 77}, 2 * 1000 * 1000 + 77),
        ({"model": True}, 2 * 1000 * 131_072),
        ({"model": True, "kv_bytes_per_token": 1}, 2 * 1000),
        ({"kv_bytes_per_token": 10, "classify": lambda *_: Demand(tokens=300)}, 3000),
        ({"request_memory": 77, "classify": lambda *_: Demand(memory=5)}, 5),
    ],
)
async def test_the_need_of_a_request(log, tmp_path, settings, need):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    settings = {**settings, "model": tmp_path if settings.get("model") else None}
    held = HeldApp()
    app = AdmissionMiddleware(held, memory_monitor=Free(20 * GIB), **settings)
    async with client_of(app) as client:
        call = Call(app, body={"prompt": [7] * 600, "max_tokens": 400, "n": 2})
        await call.got_bytes.wait()
        assert (await status(client))["memory"]["promised_bytes"] == need
        held.finish_all()
        await call


def test_an_architecture_that_is_not_understood_names_the_override(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "rwkv", "num_hidden_layers": 2}')
    with pytest.raises(ValueError, match=r"ADMISSION_MODEL: .*ADMISSION_KV_BYTES_PER_TOKEN"):
        AdmissionMiddleware(HeldApp(), memory_monitor=Free(0), model=tmp_path)


@pytest.mark.parametrize("is_async", [False, True])
async def test_the_pressure_hook_is_told_what_is_missing_and_memory_is_read_again(log, is_async):
    monitor, calls = Free(2 * GIB), []

    def drop_cache(missing):
        calls.append((missing, threading.current_thread() is threading.main_thread()))
        monitor.free += missing

    async def drop_cache_async(missing):
        drop_cache(missing)

    hook = drop_cache_async if is_async else drop_cache
    call = await served(memory_monitor=monitor, request_memory="4GiB", on_memory_pressure=hook)
    assert (call.status, calls) == (200, [(3 * GIB, is_async)])


async def test_a_slow_hook_is_never_called_beside_itself(log, monkeypatch):
    monkeypatch.setattr(reclaim, "HOOK_SECONDS", 0.01)
    monitor, calls, may_return = Free(0), [], threading.Event()

    def hang(missing):
        calls.append(missing)
        may_return.wait(30)

    app = AdmissionMiddleware(
        HeldApp(), memory_monitor=monitor, on_memory_pressure=hang, queue_timeout="100ms"
    )
    async with client_of(app):
        for name in "abc":
            assert (await Call(app, name)).error_code == "insufficient_memory"
    may_return.set()
    assert calls == [GIB]
    assert log.only("warning", code="pressure_hook_failed")


async def test_with_no_queue_a_refusal_still_calls_the_hook(log):
    monitor, held = Free(0), HeldApp()
    held.finish_all()
    app = AdmissionMiddleware(
        held,
        memory_monitor=monitor,
        on_memory_pressure=lambda missing: setattr(monitor, "free", missing),
        max_queue=0,
    )
    async with client_of(app):
        assert (await Call(app)).error_code == "insufficient_memory"
        await until(lambda: monitor.free)
        assert (await Call(app, body=QUESTION)).status == 200


async def test_settings_that_need_a_reading_say_so_when_there_is_none(log):
    await served(request_memory="4GiB")
    assert "REQUEST_MEMORY" in log.only("warning", code="memory_not_used")["message"]


async def test_a_hook_that_once_frees_nothing_is_not_the_last_word(card, log):
    card.set(processes={US: 20 * GIB})
    calls = []

    def drop_cache(missing):
        calls.append(missing)
        if len(calls) == 2:
            card.set(processes={US: 8 * GIB})

    call = await served(memory="nvml", request_memory="6GiB", on_memory_pressure=drop_cache)
    assert (call.status, len(calls)) == (200, 2)


async def test_after_too_large_the_hook_still_gets_its_chance(card, log):
    card.set(processes={US: 20 * GIB})
    held, pinned = HeldApp(), [True]
    held.finish_all()

    def drop_cache(missing):
        if not pinned:
            card.set(processes={US: 8 * GIB})

    async def is_served():
        return (await Call(app)).status == 200

    app = AdmissionMiddleware(
        held, memory="nvml", request_memory="6GiB", on_memory_pressure=drop_cache
    )
    async with client_of(app):
        assert (await Call(app)).error_code == "too_large"
        pinned.clear()
        await until(is_served)


async def test_without_a_lifespan_only_gated_requests_wait_for_the_first_reading(card, log):
    card.set(processes={STRANGER: 24 * GIB}, delay=30)
    held = HeldApp()
    held.finish_all()
    app = AdmissionMiddleware(held, memory="nvml", request_memory=1, max_queue=0)
    gated = Call(app)
    assert (await Call(app, "health", "/health")).status == 200
    card.set(delay=0)
    assert (await gated).error_code == "insufficient_memory"


@pytest.mark.parametrize(
    ("settings", "named"),
    [({}, "REQUEST_MEMORY"), ({"headroom": "1TB", "request_memory": 1}, "HEADROOM")],
)
async def test_settings_that_cannot_work_as_meant_get_a_warning(log, settings, named):
    await served(memory_monitor=Free(9 * GIB), **settings)
    assert named in log.only("warning", code="memory_not_used")["message"]


def test_an_async_monitor_stops_the_start_up():
    with pytest.raises(ValueError, match="memory_monitor is async"):
        AdmissionMiddleware(HeldApp(), memory_monitor=status)


async def test_a_need_beyond_the_whole_card_does_not_cost_the_app_its_cache(log):
    told, needs = [], [25 * GIB, 4 * GIB]
    app = AdmissionMiddleware(
        HeldApp(),
        memory_monitor=Free(0),
        classify=lambda scope, body: Demand(memory=needs.pop(0)),
        on_memory_pressure=told.append,
        max_queue=0,
    )
    async with client_of(app):
        assert (await Call(app)).error_code == "too_large"
        assert app._runtime.services.memory._turned_away is None
        assert (await Call(app)).error_code == "insufficient_memory"
        assert await until(lambda: told) == [5 * GIB]


@pytest.mark.parametrize(
    "listed",
    [lambda size: {NO_SUCH_PID: size}, lambda size: {US: None}, lambda size: {}],
    ids=["by the host's PID", "with no figure", "not at all"],
)
async def test_what_the_server_keeps_is_no_strangers_however_it_is_listed(card, log, listed):
    def hold(size):
        card.set(used=size * GIB, processes=listed(size * GIB))

    hold(14)
    held = Allocating(lambda count: hold(20) if count else None)
    held.finish_all()
    app = AdmissionMiddleware(held, memory="nvml", request_memory="6GiB", queue_timeout="2s")
    async with client_of(app):
        assert [(await Call(app, name)).status for name in "abc"] == [200] * 3


@pytest.mark.parametrize("total", [2**64 - 1, float("inf")])
async def test_a_monitor_that_passes_on_all_ones_gives_no_reading(log, total):
    await served(memory_monitor=lambda: MemoryReading(total, GIB), request_memory=1)
    assert "impossible" in (await log.wait("warning", code="memory_unreadable"))["message"]
