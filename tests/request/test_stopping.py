"""What the app sees of a disconnect, and for how long its work keeps the permit."""

import asyncio
import inspect
import subprocess
import sys
import threading
import time

import pytest
from a2wsgi import WSGIMiddleware
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.responses import Response, StreamingResponse
from starlette.routing import Mount, Route

from asgi_admission import AdmissionMiddleware, current_request
from tests.harness import CHAT, DONE, Call, chunk, client_of, event, start, token, turns, until

from .test_clean_up import gated
from .test_endings import LAST, Stage, forever, sends, until_disconnect

pytestmark = pytest.mark.anyio
CANCELS = {"on_disconnect": "cancel", "disconnect_grace": 0}


def starlette(endpoint):
    return Starlette(routes=[Route("/{path:path}", endpoint, methods=["POST"])])


class Stubborn:
    """Blocking work that ignores the flag."""

    def __init__(self):
        self.running, self.may_return = asyncio.Event(), threading.Event()
        self._loop = asyncio.get_running_loop()

    def __call__(self):
        self._loop.call_soon_threadsafe(self.running.set)
        assert self.may_return.wait(30)


async def assert_permit_kept_until(stage, let_go):
    waiter = Call(stage.app, "b")
    await turns()
    assert stage.others.started == []
    let_go()
    await waiter.got_bytes.wait()
    stage.others.finish("b")
    await waiter


@pytest.mark.parametrize("interruption", ["disconnect", "server cancel"])
@pytest.mark.parametrize(
    "in_thread",
    [
        run_in_threadpool,
        lambda work: asyncio.ensure_future(run_in_threadpool(work)),
        asyncio.to_thread,
        lambda work: asyncio.get_running_loop().run_in_executor(None, work),
    ],
)
async def test_a_thread_that_ignores_the_flag_keeps_the_permit(log, in_thread, interruption):
    work = Stubborn()
    stage = Stage(sends(lambda _: in_thread(work), forever), **CANCELS)
    call = Call(stage.app)
    await work.running.wait()
    (call.leave if interruption == "disconnect" else call.task.cancel)()
    await turns()
    assert log.all(request_id="a") == []
    await assert_permit_kept_until(stage, work.may_return.set)
    await asyncio.wait([call.task])
    line = await log.wait(request_id="a")
    assert line["outcome"] == ("disconnected" if interruption == "disconnect" else "failed")
    await stage.assert_clean()


async def test_a_thread_keeps_the_permit_when_starlette_itself_cancels_the_stream(log):
    work = Stubborn()

    async def tokens():
        yield await asyncio.to_thread(work)

    stage = Stage(starlette(lambda _: StreamingResponse(tokens())), on_disconnect="wait")
    call = Call(stage.app)
    await work.running.wait()
    call.leave()
    await call
    await assert_permit_kept_until(stage, work.may_return.set)


@pytest.mark.parametrize(("mode", "spec"), [("cancel", "2.3"), ("auto", "2.3"), ("auto", "2.4")])
@pytest.mark.parametrize("mounted", [False, True])
async def test_a_wsgi_thread_runs_to_its_end_and_then_gives_the_permit_back(
    log, mounted, mode, spec
):
    work = Stubborn()

    def wsgi(environ, start_response):
        start_response("200 OK", [])
        work()
        yield from [token()] * 30  # more than the bridge's queue holds

    bridge = WSGIMiddleware(wsgi)
    stage = Stage(Mount("", bridge) if mounted else bridge, on_disconnect=mode, disconnect_grace=0)
    call = Call(stage.app, http_version="1.1", asgi={"spec_version": spec})
    await work.running.wait()
    call.leave()
    await assert_permit_kept_until(stage, work.may_return.set)
    await call
    assert (await log.wait(request_id="a"))["outcome"] == "disconnected"


@pytest.mark.skipif(
    "spec_version" not in inspect.getsource(StreamingResponse),
    reason="this Starlette cancels a stream whatever the server says",
)
async def test_on_litserve_a_stream_keeps_the_permit_until_its_worker_is_done(log, monkeypatch):
    monkeypatch.setenv("LITSERVE_WORKER_ID", "0")
    worker_is_done = asyncio.Event()

    async def tokens():
        yield token()
        await worker_is_done.wait()

    stage = Stage(starlette(lambda _: StreamingResponse(tokens())), disconnect_grace=0)
    call = Call(stage.app)
    await call.got_bytes.wait()
    call.leave()
    await assert_permit_kept_until(stage, worker_is_done.set)
    await call
    assert (await log.wait(request_id="a"))["outcome"] == "disconnected"


async def test_a_background_task_in_a_pool_does_not_keep_the_permit(log):
    work = Stubborn()
    background = BackgroundTask(asyncio.to_thread, work)
    stage = Stage(starlette(lambda _: Response(background=background)))
    call = Call(stage.app)
    await work.running.wait()
    await Call(stage.app, "b").got_bytes.wait()
    assert (await log.wait(request_id="a"))["outcome"] == "completed"
    work.may_return.set()
    stage.others.finish_all()
    await call


def test_the_limit_holds_for_threads_whichever_request_comes_first():
    program = """
import asyncio, threading
from starlette.responses import Response
from asgi_admission import AdmissionMiddleware
from tests.harness import Call

async def app(scope, receive, send):
    asyncio.get_running_loop().run_in_executor(None, may_return.wait)
    await Response(status_code=504)(scope, receive, send)

async def main():
    gated = AdmissionMiddleware(app, max_concurrent=1, max_queue=0)
    statuses = [(await Call(gated, path="/predict")).status for _ in range(2)]
    may_return.set()
    assert statuses == [504, 503]

may_return = threading.Event()
asyncio.run(main())
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("path", "settings", "cancelled"),
    [
        (CHAT, {}, False),
        ("/mine", {"routes": "/mine"}, False),
        ("/login", {"on_disconnect": "cancel"}, True),
        (CHAT, {"on_disconnect": "wait"}, False),
    ],
)
async def test_which_apps_are_cancelled(log, path, settings, cancelled):
    may_finish, finished = asyncio.Event(), []

    async def finish(_):
        await may_finish.wait()
        finished.append(True)

    call = Call(Stage(sends(finish), disconnect_grace=0, **settings).app, path=path)
    await turns()
    call.leave()
    await turns()
    may_finish.set()
    await call
    assert bool(finished) != cancelled
    assert log.only()["outcome"] == "disconnected"


async def test_within_its_grace_the_app_keeps_running_and_keeps_the_permit(log):
    cleaned_up = asyncio.Event()
    stage = Stage(sends(until_disconnect, lambda _: cleaned_up.wait()), disconnect_grace="1h")
    call = Call(stage.app)
    await turns()
    call.leave()
    await assert_permit_kept_until(stage, cleaned_up.set)
    await call


async def test_release_gives_the_permit_back_at_the_disconnect(log):
    may_finish = asyncio.Event()
    stage = Stage(sends(lambda _: may_finish.wait()), on_disconnect="release")
    call, waiter = Call(stage.app), Call(stage.app, "b")
    await turns()
    call.leave()
    await waiter.got_bytes.wait()
    assert not call.task.done()
    may_finish.set()
    stage.others.finish("b")
    await asyncio.gather(call.task, waiter.task)
    await stage.assert_clean()
    assert log.only(request_id="a")["overrun_ms"] is not None


async def test_a_generator_is_closed_at_once_when_its_blocked_client_leaves(log):
    closed = []

    async def tokens():
        try:
            call.reading.clear()
            while True:
                yield token()
                await asyncio.sleep(0)
        finally:
            closed.append(True)

    async def endpoint(_):
        return StreamingResponse(generator)

    generator = tokens()  # held here, so that only a cancel inside it can close it
    call = Call(AdmissionMiddleware(starlette(endpoint)))
    await turns()
    call.leave()
    await call
    assert closed == [True]


async def test_a_generator_that_never_awaits_nor_looks_is_still_cancelled(log):
    async def tokens():
        call.leave()
        while True:
            yield token()

    app = AdmissionMiddleware(starlette(lambda _: StreamingResponse(tokens())), disconnect_grace=0)
    call = Call(app)
    await call
    assert log.only()["outcome"] == "disconnected"


@pytest.mark.parametrize("position", ["alone", "inside", "outside"])
@pytest.mark.parametrize("mode", ["cancel", "wait"])
async def test_a_generator_that_never_awaits_is_closed_when_its_blocked_client_leaves(
    log, mode, position
):
    closed = asyncio.Event()

    async def tokens():
        try:
            call.reading.clear()
            while True:
                yield token()
        finally:
            await asyncio.sleep(0)
            closed.set()

    async def endpoint(_):
        return StreamingResponse(tokens())

    call = Call(gated(endpoint, position, disconnect_grace="10ms", on_disconnect=mode))
    await turns()
    call.leave()
    await turns()
    call.reading.set()  # as a server's blocked send returns
    await closed.wait()
    await call
    assert log.only()["outcome"] == "disconnected"


async def test_the_flag_the_callbacks_and_the_waiters(log):
    seen = []

    async def later():
        seen.append("async")

    async def endpoint(http):
        request = current_request()
        assert http.state.admission is request
        await http.body()
        seen.append(await http.is_disconnected())
        request.on_disconnect(lambda: 1 / 0)
        request.on_disconnect(lambda: seen.append(current_request().disconnected))
        request.on_disconnect(later)
        call.leave()
        await request.wait_disconnected()
        request.on_disconnect(lambda: seen.append("at once"))
        seen.append(await http.is_disconnected())
        await turns()
        return Response()

    call = Call(AdmissionMiddleware(starlette(endpoint)))
    await call
    assert seen == [False, True, "at once", True, "async"]
    assert log.only("warning")["error_type"] == "ZeroDivisionError"


async def test_a_hold_keeps_the_permit_past_the_response(log):
    holds = []

    async def take_two(_):
        holds.extend(current_request().hold() for _ in range(2))

    stage = Stage(sends(take_two, start(), LAST))
    await Call(stage.app)
    line = log.only(request_id="a")
    assert (line["outcome"], line["peak_in_flight"]) == ("completed", 1)
    with holds[0]:
        holds[0].release()
    await assert_permit_kept_until(stage, threading.Thread(target=holds[1].release).start)
    holds[1].release()
    await stage.assert_clean()


async def test_report_wins_over_the_response_field_by_field(log):
    async def report(_):
        current_request().report(completion_tokens=1, finish_reason="max_tokens")
        current_request().report(completion_tokens=80, reasoning_tokens=0, prompt_tokens=-1)

    usage = chunk(event(choices=[], usage={"prompt_tokens": 12, "completion_tokens": 5}))
    await Call(Stage(sends(report, start(), usage, LAST)).app)
    line = log.only()
    names = ("prompt_tokens", "completion_tokens", "reasoning_tokens", "finish_reason")
    assert [line[name] for name in names] == [12, 80, 0, "length"]
    assert line["tokens_exact"]
    assert log.only("warning")["code"] == "bad_report"


async def test_outside_a_gated_request_it_is_inert():
    request = current_request()
    request.report(prompt_tokens=1)
    request.on_disconnect(pytest.fail)
    with request.hold():
        waiting = asyncio.ensure_future(request.wait_disconnected())
        await turns()
    assert waiting.cancel()
    assert (request.id, request.disconnected) == (None, False)


@pytest.mark.parametrize("status", [504, 408, 200])
@pytest.mark.parametrize("in_thread", [asyncio.to_thread, run_in_threadpool])
async def test_a_thread_that_the_app_gave_up_on_keeps_the_permit(log, in_thread, status):
    work = Stubborn()

    async def give_up(_):
        job = asyncio.ensure_future(in_thread(work))
        await work.running.wait()
        job.cancel()
        await turns()  # not for the job: since anyio 4.17, that ends only with its thread

    stage = Stage(sends(give_up, start(status), LAST))
    await Call(stage.app)
    assert log.only()["status"] == status
    await assert_permit_kept_until(stage, work.may_return.set)


async def test_at_shutdown_a_request_whose_thread_still_runs_gets_its_line(log):
    work = Stubborn()

    async def endpoint(_):
        await asyncio.to_thread(work)

    app = AdmissionMiddleware(starlette(endpoint), **CANCELS)
    async with client_of(app):
        call = Call(app)
        await work.running.wait()
        call.leave()
        await call
    assert (log.only()["outcome"], log.only()["overrun_ms"]) == ("disconnected", None)
    work.may_return.set()


@pytest.mark.parametrize(("more", "outcome"), [(token(), "disconnected"), (b":\n\n", "completed")])
async def test_an_app_that_goes_on_sending_after_its_end_marker_is_stopped(log, more, outcome):
    async def app(scope, receive, send):
        await sends(start(), chunk(token()), chunk(DONE), until_disconnect)(scope, receive, send)
        while not current_request().disconnected:
            await send(chunk(more))

    call = Call(AdmissionMiddleware(app, disconnect_grace=0))
    await turns()
    call.leave()
    await call
    assert log.only()["outcome"] == outcome


async def test_clients_that_left_while_an_endpoint_blocked_the_loop_are_heard(log):
    async def block(_):
        await turns()
        call.leave()
        waiter.leave()
        time.sleep(0.03)  # the blocking work itself

    stage = Stage(sends(block, start(), LAST))
    call, waiter = Call(stage.app), Call(stage.app, "b")
    await asyncio.gather(call.task, waiter.task)
    assert (len(log.all(outcome="disconnected")), stage.others.started) == (2, [])


async def test_a_base_http_middleware_on_a_parent_app_gets_its_response(log):
    outside = Middleware(BaseHTTPMiddleware, dispatch=lambda request, call_next: call_next(request))
    inner = Starlette(routes=[Mount("", Stage(sends(until_disconnect)).app)])
    call = Call(Starlette(routes=[Mount("", inner)], middleware=[outside]))
    await turns()
    call.leave()
    assert ((await call).status, log.only()["status"]) == (499, None)


async def test_requests_that_share_a_state_each_see_their_own(log):
    both_started, seen = asyncio.Event(), []

    async def endpoint(http):
        if current_request().id == "b":
            both_started.set()
        await both_started.wait()
        seen.append(http.state.admission is current_request())
        return Response()

    async with client_of(AdmissionMiddleware(starlette(endpoint))) as client:
        await asyncio.gather(*(client.post("/", headers={"x-request-id": name}) for name in "ab"))
    assert seen == [True, True]


@pytest.mark.parametrize("position", ["alone", "inside", "outside"])
async def test_a_plain_generator_is_closed_before_its_permit_comes_back(log, position):
    kept, closed, closing, may_close = [], [], threading.Event(), threading.Event()

    def tokens():
        try:
            while True:
                yield token()
        finally:
            closing.set()
            may_close.wait(10)
            closed.append(current_request().id)

    def endpoint(_):
        kept.append(tokens())  # so that no collector can do it
        return StreamingResponse(kept[0])

    call = Call(gated(endpoint, position, disconnect_grace=0))
    await call.got_bytes.wait()
    call.leave()
    await until(closing.is_set)
    await turns()
    assert log.all("request") == []
    may_close.set()
    await call
    assert ((await log.wait())["outcome"], closed) == ("disconnected", ["a"])
