"""A request ends at the very moment when the store is being asked or told about it."""

import asyncio
import threading

import pytest
from asgi_lifespan import LifespanManager
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Mount

from asgi_admission import AdmissionMiddleware
from tests.harness import Call, turns
from tests.processes import eventually

from .members import ask, entry

pytestmark = pytest.mark.anyio


class Pause:
    """Stops the first `settle` that has something in `field`, until the test lets it go on."""

    def __init__(self, monkeypatch, store_class, field):
        self.reached, self.go_on, self.done = (threading.Event() for _ in range(3))
        settle = store_class.settle

        def paused(store, change):
            if self.reached.is_set() or not getattr(change, field):
                return settle(store, change)
            self.reached.set()
            self.go_on.wait(30)
            answer = settle(store, change)
            self.done.set()
            return answer

        monkeypatch.setattr(store_class, "settle", paused)


@pytest.mark.parametrize("ending", ["cancel", "disconnect"])
@pytest.mark.parametrize("during", ["ask", "release"])
async def test_nothing_leaks(members, log, monkeypatch, during, ending):
    neighbour, started = members.join(pool="default"), []
    pause = Pause(monkeypatch, type(neighbour), during)

    async def answer_and_linger(scope, receive, send):
        started.append(scope["path"])
        await Response()(scope, receive, send)
        await asyncio.to_thread(pause.go_on.wait, 30)

    app = Starlette(routes=[Mount("", answer_and_linger)])
    gated = AdmissionMiddleware(app, shared=members.url, max_concurrent=1, shared_lease="10m")
    async with LifespanManager(gated, 30, 30):
        call = Call(gated)
        assert await asyncio.to_thread(pause.reached.wait, 30)
        call.task.cancel() if ending == "cancel" else call.leave()
        await turns()
        pause.go_on.set()
        await asyncio.wait([call.task])
        assert await asyncio.to_thread(pause.done.wait, 30)

        wanted = entry()
        await asyncio.to_thread(eventually, lambda: ask(neighbour, wanted) == ["granted"])
        assert neighbour.census().permits == 1
    assert len(started) == (during == "release")
    assert len(log.all()) == 1
