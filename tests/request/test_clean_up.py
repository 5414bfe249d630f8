"""Under ON_DISCONNECT=cancel, an app's clean-up runs, and work that goes on is cancelled."""

import asyncio
import time
from importlib.metadata import version

import anyio
import pytest
import uvloop
from packaging.version import Version
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from asgi_admission import AdmissionMiddleware, current_request
from tests.harness import CHAT, Call, chunk, start, token, turns

from .test_endings import forever, until_disconnect

pytestmark = pytest.mark.anyio
VIRTUAL_TIME = True
POSITIONS = ["alone", "inside", "twice inside", "outside", "wrapped"]
# Before 4.2, anyio's cancel reaches an endpoint in another task only through that task's group.
CANCELLED_ONCE = POSITIONS if Version(version("anyio")) >= Version("4.2") else ["alone", "outside"]


def gated(endpoint, position="alone", **settings):
    """The position is that of a BaseHTTPMiddleware, which runs the endpoint in another task."""
    settings = {"on_disconnect": "cancel", **settings}
    ours = Middleware(AdmissionMiddleware, **settings)
    base = Middleware(BaseHTTPMiddleware, dispatch=lambda request, call_next: call_next(request))
    layers = {
        "alone": [ours],
        "inside": [ours, base],
        "twice inside": [ours, base, base],
        "outside": [base, ours],
        "wrapped": [base],
    }[position]
    app = Starlette(routes=[Route("/{path:path}", endpoint, methods=["POST"])], middleware=layers)
    return AdmissionMiddleware(app, **settings) if position == "wrapped" else app


def cancelling(app):
    return AdmissionMiddleware(app, on_disconnect="cancel")


def now():
    return asyncio.get_running_loop().time()


async def seconds_after_leaving(app, path=CHAT):
    call = Call(app, path=path)
    await asyncio.sleep(0.55)
    call.leave()
    left = now()
    await call
    return round(now() - left, 1)


async def tokens():
    while True:
        yield token()
        await asyncio.sleep(0.1)


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_an_app_that_blocks_the_loop_past_its_grace_still_hears_the_disconnect_first(run, log):
    aborted = []

    async def abort():
        await turns(5)
        aborted.append(True)

    async def main():
        async def chunks():
            call.send_error = OSError()
            yield token()
            time.sleep(0.005)  # a step of the model
            await asyncio.Event().wait()

        async def endpoint(_):
            return StreamingResponse(chunks(), background=BackgroundTask(abort))

        call = Call(gated(endpoint, disconnect_grace="1ms"))
        await call

    run(main())
    assert aborted == [True]


async def test_the_background_task_of_a_thread_that_outlasts_the_grace_is_left_to_finish(log):
    aborted = []

    async def abort():
        await asyncio.sleep(2)
        aborted.append(True)

    async def endpoint(_):
        with anyio.CancelScope(shield=True):  # as around a `def` endpoint's thread
            await asyncio.sleep(3)
        return Response(background=BackgroundTask(abort))

    await seconds_after_leaving(gated(endpoint))
    assert (aborted, log.only()["outcome"]) == ([True], "disconnected")


@pytest.mark.parametrize("position", POSITIONS)
async def test_a_streams_background_task_is_left_to_finish(log, position):
    aborted = []

    async def abort():
        await asyncio.sleep(2)
        aborted.append(True)

    async def endpoint(_):
        return StreamingResponse(tokens(), background=BackgroundTask(abort))

    await seconds_after_leaving(gated(endpoint, position))
    assert (aborted, log.only()["outcome"]) == ([True], "disconnected")


@pytest.mark.parametrize("position", CANCELLED_ONCE)
async def test_clean_up_can_await_after_our_cancel(log, position):
    aborted = []

    async def endpoint(_):
        try:
            await asyncio.sleep(100)
        finally:
            await asyncio.sleep(1)
            await asyncio.sleep(1)
            aborted.append(True)

    assert await seconds_after_leaving(gated(endpoint, position)) == 1 + 2
    assert (aborted, log.only()["outcome"]) == ([True], "disconnected")
    assert log.only()["error_type"] is None


@pytest.mark.parametrize("position", CANCELLED_ONCE)
async def test_clean_up_that_never_ends_is_cancelled_again(log, position):
    async def endpoint(_):
        try:
            await asyncio.sleep(100)
        finally:
            await asyncio.sleep(100)

    assert await seconds_after_leaving(gated(endpoint, position)) == 1 + 30


async def test_behind_base_http_our_cancel_still_respects_a_shield(log):
    async def endpoint(_):
        with anyio.CancelScope(shield=True):
            await asyncio.sleep(5.55)
        await asyncio.sleep(100)

    assert await seconds_after_leaving(gated(endpoint, "inside")) == 5


@pytest.mark.parametrize("position", POSITIONS)
async def test_a_shield_does_not_cover_the_children_of_a_group_around_it(log, position):
    fed = asyncio.Event()

    async def feed():
        try:
            with anyio.move_on_after(200):
                await asyncio.sleep(100)
        finally:
            fed.set()

    async def endpoint(_):
        async with anyio.create_task_group() as group:
            group.start_soon(feed)
            with anyio.CancelScope(shield=True):  # as around a thread that reads what is fed
                await fed.wait()
        await asyncio.sleep(100)

    assert await seconds_after_leaving(gated(endpoint, position)) == 1
    assert (log.only()["outcome"], log.only()["error_type"]) == ("disconnected", None)


async def polls(receive):
    while not current_request().disconnected:
        await asyncio.sleep(0.05)


@pytest.mark.parametrize(
    "hear", [until_disconnect, polls, lambda _: current_request().wait_disconnected()]
)
@pytest.mark.parametrize(("clean_up", "ends_after"), [(20, 20), (1000, 1 + 30)])
async def test_an_app_that_has_heard_has_30_seconds(log, hear, clean_up, ends_after):
    async def app(scope, receive, send):
        await hear(receive)
        await asyncio.sleep(clean_up)

    assert await seconds_after_leaving(cancelling(app)) == pytest.approx(ends_after, 0.01)


async def test_an_app_that_has_heard_and_goes_on_sending_is_cancelled(log):
    async def app(scope, receive, send):
        await send(start())
        await until_disconnect(receive)
        async for body in tokens():
            await send(chunk(body))

    assert await seconds_after_leaving(cancelling(app)) <= 1.5


async def test_an_app_that_swallows_the_cancel_and_goes_on_sending_gets_another(log):
    async def app(scope, receive, send):
        await send(start())
        try:
            await forever(receive)
        except asyncio.CancelledError:
            async for body in tokens():
                await send(chunk(body))

    assert await seconds_after_leaving(cancelling(app)) <= 1.5


async def test_clean_up_that_an_on_disconnect_callback_has_begun_is_not_cancelled(log):
    aborted = []

    async def abort():
        await asyncio.sleep(5)
        aborted.append(True)

    async def endpoint(_):
        current_request().on_disconnect(abort)
        await asyncio.sleep(100)
        return Response()

    assert await seconds_after_leaving(gated(endpoint)) == 1
    await asyncio.sleep(5)
    assert aborted == [True]
