"""Under OBSERVE nothing waits, or is refused, stopped or timed out, whatever else is set."""

import asyncio

import pytest
from starlette.responses import StreamingResponse

from asgi_admission import AdmissionMiddleware, admit, current_request
from asgi_admission.config.settings import Settings
from tests.harness import DONE, QUESTION, Call, HeldApp, chunk, start, token, turns
from tests.test_classes import ask, serving

from .test_clean_up import gated, tokens
from .test_endings import LAST, ending, sends, until_disconnect
from .test_uploads import counts_bytes

pytestmark = pytest.mark.anyio
VIRTUAL_TIME = True
STRICT = {
    **dict.fromkeys(("max_concurrent", "tenant_max_concurrent", "token_budget", "keepalive"), 1),
    **dict.fromkeys(("run_timeout", "body_timeout", "send_timeout", "queue_timeout"), 1),
    **{"max_queue": 0, "max_body": 1000, "max_buffered": 2000, "on_disconnect": "cancel"},
    "tenants": {"t": {"tokens_per_minute": 1}},
}


def observing(app):
    return AdmissionMiddleware(app, observe=True, **STRICT)


async def test_nobody_waits_and_nothing_is_cut_or_added(log):
    async with serving(observe=True, **STRICT) as app:
        await app.client.post("/admission/drain")
        await app.client.post("/admission/pause?class=default")
        asked = {"body": {**QUESTION, "stream": True}, "headers": {"x-request-timeout": "0.1"}}
        calls = [await ask(app, name, **asked) for name in "abc"]
        assert (await app.client.delete("/admission/requests/a")).status_code == 404
        await asyncio.sleep(100)
        assert app.app.running == set("abc")
    assert {call.body for call in calls} == {token() + DONE}
    assert set(calls[0].headers) == {"content-type", "x-request-id"}
    assert [line["queue_ms"] for line in log.all(outcome="completed")] == [0] * 3


@pytest.mark.parametrize("pause", [0, 100])
@pytest.mark.parametrize("size", [10, 900, 5000])
async def test_any_upload_reaches_the_app_whole(log, size, pause):
    app = observing(counts_bytes)
    calls = [Call(app, name, body=b"x" * size, more=True) for name in "abc"]
    for more in (True, False):
        await asyncio.sleep(pause)
        for call in calls:
            call.upload(b"x" * size, more)
    assert [int((await call).body) for call in calls] == [3 * size] * 3
    assert (len(log.all(outcome="completed")), app._runtime.services.budget.taken) == (3, 0)


async def test_a_client_may_leave_while_the_app_reads_its_upload(log):
    call = Call(observing(sends(until_disconnect)), body=b"x" * 5000, more=True)
    await asyncio.sleep(1)
    call.leave()
    await call
    assert log.only()["outcome"] == "disconnected"


async def thinks(scope, body):
    await asyncio.sleep(1)


@pytest.mark.parametrize("hook", [None, thinks])
async def test_the_app_gets_the_body_of_a_client_that_sent_it_and_left(log, hook):
    bodies, has_left, unread = [], asyncio.Event(), [b"{}"]

    async def receive_as_uvicorn():
        if unread and not has_left.is_set():
            return {"type": "http.request", "body": unread.pop()}
        await has_left.wait()
        return {"type": "http.disconnect"}

    async def app(scope, receive, send):
        if scope["method"] == "POST":
            bodies.append((await receive()).get("body"))
            await until_disconnect(receive)

    async def server(scope, _, send):
        asyncio.get_running_loop().call_soon(has_left.set)
        await middleware(scope, receive_as_uvicorn, send)

    middleware = AdmissionMiddleware(app, observe=True, classify=hook)
    await Call(middleware, method="GET")  # starts it
    await Call(server, headers={"content-length": "2"})
    assert (bodies, log.only()["outcome"]) == ([b"{}"], "disconnected")


async def test_a_chunked_upload_may_wait_for_the_app_to_answer_first(log):
    async def server(scope, _, send):
        await observing(sends(start(), LAST))(scope, asyncio.Event().wait, send)

    assert (await Call(server, headers={"transfer-encoding": "chunked"})).status == 200


async def test_a_stream_that_begins_for_nobody_fails_no_middleware_outside(log):
    async def endpoint(request):
        await asyncio.sleep(2)
        return StreamingResponse(tokens())

    call = Call(gated(endpoint, "outside", observe=True))
    await asyncio.sleep(1)
    call.leave()
    await call
    assert log.only()["outcome"] == "disconnected"


async def test_switched_on_it_spares_work_whose_client_has_already_left(log):
    async def work(_):
        await asyncio.sleep(50)

    steps = sends(start(), work, chunk(token()), chunk(token()), work, LAST)
    call = Call(app := AdmissionMiddleware(steps, run_timeout=10))
    await asyncio.sleep(1)
    call.leave()
    await turns()
    app._runtime.reload(Settings(observe=True, run_timeout=10))
    await call
    assert log.only()["overrun_ms"] == pytest.approx(99_000, rel=0.01)


async def test_a_slow_reader_is_waited_for(log):
    call = Call(observing(sends(start(), chunk(token()), LAST)))
    call.reading.clear()
    await asyncio.sleep(100)
    call.reading.set()
    await call
    assert ending(log.only()) == ("completed", None, 200)


async def test_the_flag_turns_and_the_app_runs_and_sends_to_its_end(log):
    flags = []

    async def work(_):
        await asyncio.sleep(50)
        flags.append(current_request().disconnected)

    call = Call(observing(sends(start(), work, chunk(token()), work, chunk(token()), LAST)))
    await asyncio.sleep(1)
    call.leave()
    await call
    assert (flags, call.body) == ([True, True], token() * 2)
    assert log.only()["overrun_ms"] == pytest.approx(99_000, rel=0.01)


async def test_a_block_is_admitted_at_once_and_never_interrupted(log, monkeypatch):
    monkeypatch.setattr("asgi_admission.middleware._started", {})  # by earlier tests

    async def block():
        async with admit():
            await asyncio.sleep(100)

    async with serving(observe=True, **STRICT):
        await asyncio.gather(block(), block())
    assert len(log.all(outcome="completed", queue_ms=0)) == 2


async def test_switched_on_it_frees_those_under_way_and_switched_off_it_gates_again(log):
    limits = {"max_concurrent": 1, "run_timeout": 10, "on_disconnect": "cancel"}
    app = AdmissionMiddleware(held := HeldApp(), **limits)
    calls = [Call(app, name) for name in "ab"]
    await turns()
    app._runtime.reload(Settings(observe=True, **limits))
    await turns()
    calls[0].leave()
    await asyncio.sleep(100)
    assert held.running == set("ab")
    app._runtime.reload(Settings(**limits))
    calls.append(Call(app, "c"))
    await asyncio.sleep(5)
    assert held.running == set("ab")
    held.finish_all()
    await asyncio.gather(*(call.task for call in calls))
    assert [line["outcome"] for line in log.all()] == ["disconnected", "completed", "completed"]
