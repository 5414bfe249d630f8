"""Classes, quotas, commands and `admit()` across the workers of one store."""

import asyncio
import contextlib
import functools

import pytest

from asgi_admission.stores import link
from tests.harness import turns, until
from tests.request.test_calls import run_script
from tests.request.test_preemption import CLASSES, PlainApp
from tests.test_classes import BATCH, IS_BATCH, ask, costing, serving, status

pytestmark = pytest.mark.anyio
QUOTA = {"tenants": {"t": {"tokens_per_minute": 1000}}, "classify": costing(400)}


@pytest.fixture(autouse=True)
def quick_beats(monkeypatch):
    monkeypatch.setattr(link, "_LONGEST_BEAT", 0.02)


@contextlib.asynccontextmanager
async def two(url, inner=lambda: None, **settings):
    worker = functools.partial(serving, shared=url, disconnect_grace=0, **settings)
    async with worker(inner()) as one, worker(inner()) as other:
        await until(lambda: one._runtime._link.processes == other._runtime._link.processes == 2)
        yield one, other


async def settled(app, name, *arguments, **request):
    """It runs, waits or has been answered."""

    async def is_decided():
        rows = (await status(app))["requests"]
        waits = any(row["request_id"] == name and row["waiting_for"] for row in rows)
        return waits or call.sent or name in app.app.started

    call = await ask(app, name, *arguments, **request)
    await until(is_decided)
    await turns()
    return call


@pytest.mark.parametrize(
    "classes",
    [{"batch": {**IS_BATCH, "max_concurrent": 2}}, {"batch": IS_BATCH, "default": {"reserved": 1}}],
    ids=["cap", "reserved"],
)
async def test_what_a_class_may_take_is_a_total(log, store_url, classes):
    async with two(store_url, max_concurrent=3, classes=classes) as (one, other):
        for app, name in ((one, "a"), (other, "b"), (other, "c")):
            await settled(app, name, headers=BATCH)
        await settled(other, "chat")
        assert other.app.started == ["b", "chat"]
        one.app.finish("a")
        await until(lambda: "c" in other.app.started)


async def test_a_quota_is_a_total_and_each_worker_shows_it(log, store_url):
    async def shows(app, low, high):
        return low <= (await status(app))["tenants"]["t"]["tokens_left"] < high

    async with two(store_url, max_concurrent=1, **QUOTA) as (one, other):
        await settled(one, "a")
        await until(lambda: shows(other, 600, 800))
        waiter, refused = await settled(other, "b"), await settled(one, "c")
        assert refused.error_code == "quota"
        assert 5 < int(refused.headers["retry-after"]) <= 13
        waiter.leave()
        await until(lambda: shows(one, 600, 800))
        assert (await settled(one, "d")).sent == []


async def test_a_cancel_and_a_pause_reach_the_other_worker(log, store_url):
    async def is_paused():
        return (await status(other))["classes"]["batch"]["paused"]

    async with two(store_url, classes={"batch": IS_BATCH}) as (one, other):
        calls = [await settled(other, "a"), await settled(other, "b", "night")]
        assert (await one.client.delete("/admission/requests/a")).status_code == 202
        await calls[0]
        assert other.app.running == {"b"}
        await one.client.delete("/admission/requests?tenant=night")
        await calls[1]
        await one.client.post("/admission/pause?class=batch")
        await until(is_paused)
        await settled(other, "c", "night", BATCH)
        assert other.app.running == set()
        await one.client.delete("/admission/pause?class=batch")
        await until(lambda: other.app.running == {"c"})
    assert [line["reason"] for line in log.all()] == ["cancelled", "cancelled", None]


async def test_a_request_gives_way_to_one_of_its_own_worker(log, store_url):
    async with two(store_url, PlainApp, max_concurrent=2, classes=CLASSES) as (one, other):
        await settled(other, "elsewhere")
        await settled(one, "batch", headers=BATCH)
        await ask(one, "chat")
        await until(lambda: one.app.running == {"chat"})
        one.app.finish("chat")
        await until(lambda: one.app.started == ["batch", "chat", "batch"])
    assert one.app.most == 1


async def test_in_an_outage_each_has_its_share_and_no_cancel_is_obeyed_twice(
    log, redis_server, monkeypatch
):
    monkeypatch.setattr(link, "_GRACE", 0)
    classes = {"batch": {**IS_BATCH, "max_concurrent": 2}}
    async with two(redis_server.url, classes=classes, shared_lease=1, **QUOTA) as (one, other):
        early = await settled(other, "early", "night")
        await one.client.delete("/admission/requests?tenant=night")
        await early
        await settled(other, "later", "night")
        one._runtime._link._rejoin = lambda: one._runtime._stopped.wait(0.01)  # it is back last
        redis_server.stop()
        await until(lambda: len(log.all("warning", code="shared_unavailable")) == 2)
        await turns()
        assert [(await settled(one, name)).status for name in "ab"] == [200, 429]
        for name in "cd":
            await settled(one, name, "u", BATCH)
        assert one.app.running == {"a", "c"}
        redis_server.start()
        await until(lambda: other._runtime._link.processes == 1)
        del one._runtime._link._rejoin
        await until(lambda: one.app.running == {"a", "c", "d"})
        assert other.app.running == {"later"}


async def test_a_queue_worker_shares_the_servers_limit_and_leaves_no_permit_behind(log, store_url):
    script = "from asgi_admission import admit\nwith admit(): print('ran')"

    async def queued():
        return (await status(app))["queued"]

    settings = {"shared": store_url, "max_concurrent": 1, "shared_lease": "1h"}
    async with serving(**settings) as app:
        await settled(app, "a")
        with run_script(script, **settings) as process:
            try:
                await until(queued)
            finally:
                app.app.finish("a")
            assert (await asyncio.to_thread(process.communicate))[0] == "ran\n"
        seen = await status(app)
        assert (seen["in_flight"], seen["workers"]) == (0, 1)
