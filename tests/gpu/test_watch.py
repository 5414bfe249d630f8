"""The threads behind the readings, and a driver that is slow to start."""

import asyncio
import gc
import threading

import pynvml
import pytest
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.responses import Response
from starlette.routing import Route
from starlette.testclient import TestClient

from asgi_admission import AdmissionMiddleware, MemoryReading, middleware
from asgi_admission.gpu import watch
from tests.harness import Call, HeldApp, client_of, until
from tests.processes import eventually

from .fake_card import GIB

pytestmark = pytest.mark.anyio


def finished_app():
    held = HeldApp()
    held.finish_all()
    return held


@pytest.fixture
def nobody(tmp_path):
    (tmp_path / "consumers.toml").touch()
    return tmp_path / "consumers.toml"


async def test_all_readings_are_taken_in_one_thread(log):
    threads = []

    def monitor():
        threads.append(threading.current_thread())
        return MemoryReading(total=24 * GIB, free=10 * GIB)

    app = AdmissionMiddleware(finished_app(), memory_monitor=monitor, request_memory=1)
    async with client_of(app):
        while len(threads) < 4:
            assert (await Call(app)).status == 200
    assert len(set(threads)) == 1


def test_the_threads_end_with_an_app_that_had_no_lifespan(log, nobody):
    class Server:
        """Its hooks lead back to its app."""

        def __init__(self):
            admission = Middleware(
                AdmissionMiddleware,
                memory_monitor=self.read,
                on_memory_pressure=self.shed,
                consumers=nobody,
                admin_token="token",
            )
            self.app = Starlette(routes=[Route("/", Response())], middleware=[admission])

        def read(self):
            return MemoryReading(total=24 * GIB, free=10 * GIB)

        def shed(self, missing):
            pass

    earlier = set(threading.enumerate())
    names = {f"admission-{name}" for name in ("device", "memory", "reclaim", "neighbours", "lease")}

    def running():
        gc.collect()
        return names & {thread.name for thread in set(threading.enumerate()) - earlier}

    client = TestClient(Server().app, headers={"authorization": "Bearer token"})
    lease = {"name": "render", "memory": "1GiB", "ttl": "1h"}
    assert client.post("/admission/leases", json=lease).status_code == 201
    assert running() == names
    del client
    eventually(lambda: not running())


@pytest.fixture
def slow_driver(card, monkeypatch):
    """NVML starts once this event is set."""
    may_start, start = threading.Event(), pynvml.nvmlInit

    def slow_start():
        assert threading.current_thread() is not threading.main_thread()
        may_start.wait(30)
        start()

    monkeypatch.setattr(pynvml, "nvmlInit", slow_start)
    monkeypatch.setattr(middleware, "HUNG_SECONDS", 0.01)
    monkeypatch.setattr(middleware, "STARTING_PATIENCE", 0.01)
    monkeypatch.setattr(watch, "HUNG_SECONDS", 0.05)
    yield may_start
    may_start.set()


async def test_without_a_lifespan_a_driver_that_hangs_at_its_start_is_a_lost_reading(
    slow_driver, log
):
    app = AdmissionMiddleware(finished_app(), memory="nvml", request_memory=1)
    assert (await Call(app)).status == 200
    await log.wait("warning", code="memory_unreadable")
    slow_driver.set()
    await until(lambda: app._runtime.controller.limits.memory.reading)
    await app._runtime.stop()


@pytest.mark.parametrize("memory", ["nvml", "off"])
async def test_a_server_starts_although_the_driver_hangs(slow_driver, log, nobody, memory):
    app = AdmissionMiddleware(finished_app(), memory=memory, consumers=nobody)
    async with client_of(app) as client:
        assert (await Call(app)).status == 200
        slow_driver.set()

        async def free():
            return ((await client.get("/admission/status")).json()["memory"] or {}).get(
                "free_bytes"
            )

        assert await until(free) == 24 * GIB


async def test_consumers_alone_need_no_driver(card, log, nobody):
    card.set(init_error=pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
    app = AdmissionMiddleware(finished_app(), consumers=nobody, admin_token="token")
    async with client_of(app) as client:
        status = await client.get("/admission/status", headers={"authorization": "Bearer token"})
    assert (status.json()["memory"], log.all("warning", code="memory_unreadable")) == (None, [])


async def test_on_a_loop_a_missing_driver_still_stops_the_start_up(card):
    card.set(init_error=pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
    app, sent = AdmissionMiddleware(HeldApp(), memory="nvml"), asyncio.Queue()

    async def receive():
        return {"type": "lifespan.startup"}

    with pytest.raises(ValueError, match=r"ADMISSION_MEMORY: .*Driver Not Loaded"):
        await app({"type": "lifespan"}, receive, sent.put)
    assert sent.get_nowait()["type"] == "lifespan.startup.failed"
