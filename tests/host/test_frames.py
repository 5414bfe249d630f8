"""What we read of Starlette's and anyio's insides. These fail when a release changes them."""

import asyncio

import pytest
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.responses import StreamingResponse

from asgi_admission.host import frames
from asgi_admission.host.app_run import AppRun
from asgi_admission.host.layers import is_behind_base_http
from tests.harness import Call, token, turns

pytestmark = pytest.mark.anyio


def behind_base_http(app):
    return BaseHTTPMiddleware(app, lambda request, call_next: call_next(request))


async def tokens():
    yield token()
    await asyncio.Event().wait()


@pytest.mark.parametrize("layers", [0, 1, 2])
async def test_the_endpoints_task_and_its_generator_are_found(layers):
    tasks, generator = [], tokens()

    async def endpoint(scope, receive, send):
        tasks.append(asyncio.current_task())
        assert is_behind_base_http(scope, receive) == bool(layers)
        await StreamingResponse(generator)(scope, receive, send)

    app = endpoint
    for _ in range(layers):
        app = behind_base_http(app)
    call = Call(app)
    await call.got_bytes.wait()
    assert frames.chain_of_base_http(call.task)[-1] is tasks[0]
    assert frames.generator_of(tasks[0]) is generator
    call.task.cancel()
    await asyncio.wait([call.task])


async def test_from_within_send_a_plain_generator_is_found():
    plain, found = (token() for _ in range(1)), []

    async def send(message):
        if message.get("body"):
            found.append(frames.plain_generator_in(frames.generator_being_sent()))

    await StreamingResponse(plain).stream_response(send)
    assert found == [plain]


async def test_base_http_still_says_so_when_its_endpoint_sends_nothing():
    with pytest.raises(RuntimeError, match=frames.NO_RESPONSE):
        await Call(behind_base_http(lambda *_: asyncio.sleep(0)))


async def test_anyio_cancels_through_the_tasks_own_method_so_that_we_can_stop_at_one():
    steps = []

    async def app():
        try:
            await asyncio.Event().wait()
        finally:
            await turns(5)
            steps.append("cleaned up")

    run = AppRun(steps.append)
    run.task = asyncio.create_task(run.run(app))
    await turns(1)
    run.cancel()
    await run.task
    run.spare()
    assert steps[0] == "cleaned up"
