"""Our own use of `Task.cancel` is never seen by the app or the server, whatever the task is."""

import asyncio
import contextlib
import sys

import pytest

from asgi_admission import AdmissionMiddleware
from tests.harness import Call, chunk, start, token

from .test_endings import LAST, sends

pytestmark = pytest.mark.anyio


def python_task(loop, coroutine, **options):
    return asyncio.tasks._PyTask(coroutine, loop=loop, **options)


@pytest.mark.parametrize("kind", ["eager", "python"])
async def test_an_app_that_raises_at_once_ends_its_request(log, kind):
    if kind == "eager" and sys.version_info < (3, 12):
        pytest.skip("eager tasks came with Python 3.12")
    loop = asyncio.get_running_loop()
    loop.set_task_factory(asyncio.eager_task_factory if kind == "eager" else python_task)
    try:
        with pytest.raises(KeyError):
            await Call(AdmissionMiddleware(sends(KeyError())))
    finally:
        loop.set_task_factory(None)
    assert log.only()["reason"] == "exception"


async def test_a_blocked_send_returns_to_an_app_that_once_swallowed_a_cancel(log):
    async def swallow_a_cancel(_):
        asyncio.current_task().cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        call.reading.clear()

    script = sends(start(), chunk(token()), swallow_a_cancel, chunk(token()), LAST)
    call = Call(AdmissionMiddleware(script, send_timeout="10ms"))
    await call
    assert log.only()["reason"] == "slow_client"


async def test_the_servers_cancel_is_not_taken_for_ours(log):
    async def be_cancelled(_):
        call.task.cancel()

    call = Call(AdmissionMiddleware(sends(be_cancelled)))
    await asyncio.wait([call.task])
    assert call.task.cancelled()
