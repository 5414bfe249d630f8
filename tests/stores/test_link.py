"""Several middlewares in one process, so that a test can order their events."""

import asyncio
import contextlib
import os
import threading

import pytest

from asgi_admission import AdmissionMiddleware, MemoryReading
from asgi_admission.stores import link
from asgi_admission.stores.file import MUTEX, Descriptor
from tests.harness import Call, HeldApp, client_of, until

pytestmark = pytest.mark.anyio


@contextlib.asynccontextmanager
async def pool(url, count, **settings):
    apps = [
        AdmissionMiddleware(HeldApp(), shared=url, tenant_header="x-tenant", **settings)
        for _ in range(count)
    ]
    async with contextlib.AsyncExitStack() as stack:
        for app in apps:
            app.client = await stack.enter_async_context(client_of(app))
            stack.callback(app.app.finish_all)
        yield apps


async def running(app, name, tenant="t"):
    call = Call(app, name, headers={"x-tenant": tenant})
    await call.got_bytes.wait()
    assert call.status == 200
    return call


async def test_with_no_queue_one_tenants_burst_gets_no_other_refused(log, store_url):
    async with pool(store_url, 1, max_concurrent=4, tenant_max_concurrent=1, max_queue=0) as (app,):
        burst = [Call(app, f"x{n}", headers={"x-tenant": "x"}) for n in range(5)]
        await running(app, "y", "y")
        assert {(await call).error_code for call in burst[1:]} == {"tenant_limit"}
        assert not app._runtime.controller.limits.sharing.refused


async def test_with_no_queue_a_release_that_is_on_its_way_counts(log, store_url, monkeypatch):
    monkeypatch.setattr(link, "_SECOND_CHANCE", 2)
    async with pool(store_url, 2, max_concurrent=1, max_queue=0) as (one, other):
        await running(one, "first")
        second = Call(other, "second")
        await until(lambda: other._runtime._link._places)
        one.app.finish("first")
        await second.got_bytes.wait()
        assert second.status == 200


async def test_a_release_during_an_ask_is_not_missed(log, redis_server, monkeypatch):
    monkeypatch.setattr(link, "_ASK_AGAIN", 3600)
    settings = {"max_concurrent": 2, "shared_lease": "2h"}
    async with pool(redis_server.url, 2, **settings) as (one, other):
        ending = await running(one, "ending")
        await running(other, "staying")
        store, refused, may_go_on = one._runtime._link.store, threading.Event(), threading.Event()
        settle = store.settle

        def slow_settle(change):
            answer = settle(change)
            if change.ask:
                refused.set()
                assert may_go_on.wait(30)
            return answer

        store.settle = slow_settle
        waiter = Call(one, "waiter")
        await until(refused.is_set)
        one.app.finish("ending")
        await ending
        may_go_on.set()
        await waiter.got_bytes.wait()


async def test_tenants_that_are_held_starve_no_free_one(log, store_url, monkeypatch):
    monkeypatch.setattr(link, "_ASK_AGAIN", 0.001)  # far less than asking about them all takes
    async with pool(store_url, 2, max_concurrent=40, tenant_max_concurrent=1) as (one, other):
        await asyncio.gather(*(running(other, f"run{n}", str(n)) for n in range(30)))
        for n in range(30):
            Call(one, f"wait{n}", headers={"x-tenant": str(n)})
        await until(lambda: one._runtime.controller.gate.queued == 30)
        await running(one, "free", "free")


async def test_promises_of_another_worker_that_have_ended_keep_no_lease_out(log, tmp_path):
    settings = {"headroom": 0, "request_memory": 3, "admin_token": "t"}
    settings["memory_monitor"] = lambda: MemoryReading(total=10, free=10)
    async with pool(tmp_path.as_uri(), 2, **settings) as (one, other):
        calls = [await running(app, name) for app, name in ((other, "a"), (other, "b"), (one, "c"))]
        one.app.finish_all()
        await calls[2]

        async def is_granted():
            asked, token = {"name": "n", "memory": 6, "ttl": 60}, {"authorization": "Bearer t"}
            reply = await one.client.post("/admission/leases", json=asked, headers=token)
            return reply.status_code == 201

        assert not await is_granted()
        other.app.finish_all()
        await until(is_granted)


async def test_any_worker_renews_and_releases_a_lease(log, store_url, monkeypatch):
    monkeypatch.setattr(link, "_LONGEST_BEAT", 0.02)
    settings = {"admin_token": "t", "memory_monitor": lambda: MemoryReading(8 << 30, 8 << 30)}
    async with pool(store_url, 2, **settings) as (owner, other):
        for app in (owner, other):
            app.client.headers["authorization"] = "Bearer t"
        for outcome in ("released", "expired"):
            asked = {"name": outcome, "memory": 1, "ttl": "1h"}
            taken = await owner.client.post("/admission/leases", json=asked)
            url = f"/admission/leases/{taken.json()['id']}"
            if outcome == "released":
                assert (await other.client.delete(url)).status_code == 204
            else:
                assert (await other.client.put(url, json={"ttl": "1ms"})).status_code == 200
            assert (await log.wait("lease", name=outcome))["outcome"] == outcome


async def test_memory_promised_before_an_outage_is_not_promised_after_its_request(log, tmp_path):
    settings = {"headroom": 0, "request_memory": 6, "shared_lease": "500ms"}
    settings["memory_monitor"] = lambda: MemoryReading(total=10, free=10)
    async with pool(tmp_path.as_uri(), 1, **settings) as (one,):
        first = await running(one, "first")
        with Descriptor(tmp_path / MUTEX, os.O_RDONLY) as frozen:
            await until(frozen.try_lock)
            await log.wait("warning", code="shared_unavailable")
            one.app.finish_all()
            await first
        await until(lambda: one._runtime._link.is_reachable)
        async with pool(tmp_path.as_uri(), 1, queue_timeout="2s", **settings) as (other,):
            await running(other, "second")
