"""With no setting, a client that leaves does to an app what it would have done without us."""

import asyncio

import pytest
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from asgi_admission import AdmissionMiddleware, current_request
from asgi_admission.host import app_run
from tests.harness import Call, chunk, start, token

from .test_clean_up import POSITIONS, gated, now, seconds_after_leaving, tokens
from .test_endings import Stage, sends

pytestmark = pytest.mark.anyio
VIRTUAL_TIME = True


@pytest.fixture(params=["bare", *POSITIONS])
def serve(request, log, monkeypatch):
    if request.param == "bare":
        return lambda endpoint: Starlette(
            routes=[Route("/{path:path}", endpoint, methods=["POST"])]
        )
    monkeypatch.setattr(app_run.AppRun, "cancel", pytest.fail)
    return lambda endpoint: gated(endpoint, request.param, on_disconnect="auto")


async def test_a_micro_batcher_answers_the_next_request(serve):
    jobs = asyncio.Queue()

    async def worker():
        while True:
            answer = await jobs.get()
            await asyncio.sleep(60)
            answer.set_result("done")  # which raises if its request was cancelled

    async def endpoint(_):
        jobs.put_nowait(answer := asyncio.get_running_loop().create_future())
        return Response(await answer)

    working, app = asyncio.create_task(worker()), serve(endpoint)
    await seconds_after_leaving(app)
    assert (await asyncio.wait_for(Call(app, "next"), 100)).body == b"done"
    working.cancel()


async def test_a_write_in_finally_is_done(serve):
    billed = []

    async def endpoint(_):
        try:
            await asyncio.sleep(1.4)
        finally:
            await asyncio.sleep(0.5)
            billed.append(True)
        return Response()

    await seconds_after_leaving(serve(endpoint))
    assert billed == [True]


@pytest.mark.parametrize("response", [Response, StreamingResponse])
@pytest.mark.parametrize("begins_after", [0, 10])
async def test_a_long_background_task_is_done(serve, response, begins_after):
    done = []

    async def bill():
        await asyncio.sleep(33)
        done.append(True)

    async def endpoint(_):
        await asyncio.sleep(begins_after)
        content = tokens() if response is StreamingResponse else "text"
        return response(content, background=BackgroundTask(bill))

    await seconds_after_leaving(serve(endpoint))
    assert done == [True]


async def test_a_plain_generator_that_outlives_the_request_stays_open(serve):
    shared = (b"%d" % number for number in range(10**9))

    async def endpoint(_):
        return StreamingResponse(shared)

    call = Call(serve(endpoint))
    await call.got_bytes.wait()
    call.leave()
    await call
    assert int(next(shared)) > 0


async def test_a_stream_still_stops_at_once(serve):
    async def endpoint(_):
        return StreamingResponse(tokens())

    assert await seconds_after_leaving(serve(endpoint)) == 0


@pytest.mark.parametrize(("spec", "seconds"), [("2.3", 1), ("2.4", 0)])
async def test_an_app_that_goes_on_sending_gets_an_os_error(log, spec, seconds):
    raised_at = []

    async def app(scope, receive, send):
        await send(start())
        try:
            async for body in tokens():
                await send(chunk(body))
        except OSError:
            raised_at.append(now())
            raise

    call = Call(AdmissionMiddleware(app), asgi={"spec_version": spec})
    await asyncio.sleep(5.05)
    call.leave()
    left = now()
    await call
    assert raised_at[0] - left == pytest.approx(seconds, abs=0.11)
    assert (log.only()["outcome"], log.only()["error_type"]) == ("disconnected", None)


async def test_work_that_goes_on_keeps_its_permit_and_the_log_says_for_how_long(log):
    flags = []

    async def work(_):
        await asyncio.sleep(100)
        flags.append(current_request().disconnected)

    stage, began = Stage(sends(work, start(), chunk(token(), more=False))), now()
    leaver, waiter = Call(stage.app), Call(stage.app, "b")
    await asyncio.sleep(10)
    leaver.leave()
    await waiter.got_bytes.wait()
    assert (round(now() - began), flags) == (100, [True])
    stage.others.finish("b")
    await asyncio.gather(leaver.task, waiter.task)
    assert log.only(request_id="a")["overrun_ms"] == pytest.approx(90_000, rel=0.01)


async def test_a_slow_reply_on_a_free_loop_is_sent_without_a_turn_of_the_loop(log):
    turned = []

    async def app(scope, receive, send):
        await asyncio.sleep(0.5)
        asyncio.get_running_loop().call_soon(turned.append, True)
        await Response()(scope, receive, send)
        assert turned == []

    await Call(AdmissionMiddleware(app))
    assert log.only()["outcome"] == "completed"
