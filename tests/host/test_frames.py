"""What we read of Starlette's and anyio's insides. These fail when a release changes them."""

import asyncio

import anyio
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


async def test_a_shield_is_seen_from_outside_its_task_and_so_is_what_the_task_awaits():
    inside, outside = asyncio.Future(), asyncio.Future()

    async def app():
        with anyio.CancelScope():
            with anyio.CancelScope(shield=True), anyio.CancelScope():
                await inside
            await outside

    task = asyncio.create_task(app())
    await turns(1)
    assert (frames.is_shielded(task), frames.awaited_by(task)) == (True, inside)
    inside.set_result(None)
    await turns(1)
    assert (frames.is_shielded(task), frames.awaited_by(task)) == (False, outside)
    outside.set_result(None)
    await task


async def test_a_task_group_is_found_around_its_hosts_shield():
    done, groups = asyncio.Event(), []

    async def child():
        with anyio.CancelScope():
            await done.wait()

    async def app():
        async with anyio.create_task_group() as group:
            groups.append(group.cancel_scope)
            group.start_soon(child)
            with anyio.CancelScope(), anyio.CancelScope(shield=True):
                await done.wait()

    task = asyncio.create_task(app())
    await turns()
    assert list(frames.groups_around_the_shield(task)) == groups
    done.set()
    await task


@pytest.mark.parametrize(("may_clean_up", "expected"), [(True, [1, 2, 3, 5]), (False, [1, 2, 3])])
async def test_a_cancel_waits_for_the_end_of_a_shield_and_for_a_result(may_clean_up, expected):
    steps, result, shielded = [], asyncio.Future(), asyncio.Event()

    async def app():
        steps.append(await result)
        try:
            with anyio.CancelScope(shield=True):
                await turns(3)
                await shielded.wait()
                steps.append(2)
            steps.append(3)
            await turns(1)
            steps.append(4)
        finally:
            await turns(5)
            steps.append(5)

    run = AppRun(steps.append, may_clean_up=may_clean_up)
    run.task = asyncio.create_task(run.run(app))
    await turns(1)
    result.set_result(1)
    run.cancel()
    await turns()
    shielded.set()
    await run.task
    run.spare()
    assert steps == [*expected, None]


async def test_where_nothing_may_clean_up_neither_does_a_task_that_the_app_awaits():
    async def work():
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.Event().wait()

    run = AppRun(lambda _: None, may_clean_up=False)
    run.task = asyncio.create_task(run.run(lambda: asyncio.gather(work())))
    await turns(2)
    run.cancel()
    await turns()
    assert (run.task.done(), run.error) == (True, None)


async def test_our_cancel_before_the_apps_first_step_is_not_taken_for_the_servers():
    """On uvloop, a timer can fire before a task that was made earlier has begun."""
    endings = []
    run = AppRun(endings.append)
    run.task = asyncio.create_task(run.run(asyncio.Event().wait))
    run.cancel()
    await asyncio.wait([run.task])
    run.note_end()
    run.spare()
    assert endings == [None]
