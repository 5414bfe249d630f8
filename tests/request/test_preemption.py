"""A preemptible request gives way, and its client sees only a later answer."""

import asyncio
import json
import subprocess
import sys
import threading

import pytest
from fastapi import FastAPI, Request
from starlette.responses import JSONResponse, PlainTextResponse

from asgi_admission import AdmissionMiddleware, current_request
from tests.harness import QUESTION, Call, HeldApp, chunk, start, turns, until
from tests.test_classes import BATCH, IS_BATCH, ask, serving, status, virtual

CLASSES = {"batch": {**IS_BATCH, "preemptible": True}}


class PlainApp(HeldApp):
    """Sends nothing until the test lets it finish."""

    most = 0

    async def __call__(self, scope, receive, send):
        if scope["type"] == "lifespan":
            return await super().__call__(scope, receive, send)
        name = dict(scope["headers"])[b"x-request-id"].decode()
        self.started.append(name)
        self.running.add(name)
        self.most = max(self.most, len(self.running))
        try:
            body = json.loads((await receive())["body"])
            if not self._open:
                await self._finish.setdefault(name, asyncio.Event()).wait()
        finally:
            self.running.remove(name)
        return await JSONResponse(body)(scope, receive, send)


def yielding(inner=None, **settings):
    return serving(inner or PlainApp(), **{"max_concurrent": 1, "classes": CLASSES, **settings})


async def chat(app, name):
    """It comes, has time to be let in, and ends."""
    call = await ask(app, name)
    await asyncio.sleep(2)
    app.app.finish(name)
    await turns()
    return call


@pytest.mark.parametrize("mode", ["auto", "cancel", "wait", "release"])
@virtual
async def test_it_gives_way_and_is_next_with_one_answer_and_one_line(log, mode):
    async with yielding(on_disconnect=mode) as app:
        batch = await ask(app, "batch", headers=BATCH)
        await ask(app, "later", headers=BATCH)
        assert (await chat(app, "chat")).status == 200
        assert batch.sent == []
    assert (app.app.started, app.app.most) == (["batch", "chat", "batch", "later"], 1)
    assert (len(batch.sent), json.loads(batch.body)) == (2, QUESTION)
    line = log.only(request_id="batch")
    assert (line["outcome"], line["preemptions"], line["error_type"]) == ("completed", 1, None)


@virtual
async def test_it_happens_at_most_twice(log):
    async with yielding() as app:
        batch = await ask(app, "batch", headers=BATCH)
        for name in "xyz":
            await chat(app, name)
        assert app.app.started == ["batch", "x", "batch", "y", "batch"]
        assert (await status(app))["buffered_bytes"] == len(json.dumps(QUESTION))  # only z's
    assert (log.only(request_id="batch")["preemptions"], json.loads(batch.body)) == (2, QUESTION)


@virtual
async def test_one_that_has_begun_to_answer_is_left_alone_and_its_body_let_go(log):
    async with yielding(HeldApp()) as app:
        await ask(app, "batch", headers=BATCH)
        assert (await status(app))["buffered_bytes"] == 0
        await chat(app, "chat")
        assert app.app.started == ["batch"]


@virtual
async def test_with_a_target_it_is_stopped_only_when_that_is_at_risk(log):
    async with yielding(ttft_target=20, disconnect_grace=0) as app:
        await ask(app, "batch", headers=BATCH)
        await ask(app, "chat")
        await asyncio.sleep(2)
        assert app.app.running == {"batch"}
        await asyncio.sleep(17)
        assert app.app.running == {"chat"}


@virtual
async def test_its_kept_body_counts_against_max_buffered(log):
    large = {**QUESTION, "user": "x" * 600}
    async with yielding(max_concurrent=4, max_buffered=1000) as app:
        await ask(app, "plain", body=large)
        await ask(app, "kept", headers=BATCH, body=large)
        assert (await ask(app, "surplus", body=large)).error_code == "queue_full"
        app.app.finish("kept")
        await turns()
        assert (await status(app))["buffered_bytes"] == 0


@pytest.mark.parametrize("after", [0.5, 2], ids=["while it stops", "while it waits again"])
@pytest.mark.parametrize("ending", ["disconnected", "failed"])
@virtual
async def test_it_can_end_on_the_way(log, after, ending):
    async with yielding() as app:
        batch = await ask(app, "batch", headers=BATCH)
        await ask(app, "chat")
        await asyncio.sleep(after)
        if ending == "disconnected":
            batch.leave()
        else:
            await app.client.delete("/admission/requests/batch")
        await batch
        await chat(app, "chat-2")
        app.app.finish("chat")
        await turns()
        seen = await status(app)
    assert (app.app.started, app.app.most) == (["batch", "chat", "chat-2"], 1)
    assert (seen["in_flight"], seen["queued"], seen["buffered_bytes"]) == (0, 0, 0)
    assert log.only(request_id="batch")["outcome"] == ending
    assert batch.sent == [] if ending == "disconnected" else batch.error_code == "cancelled"


@virtual
async def test_what_the_stopped_call_sends_or_raises_goes_nowhere(log):
    class Talkative(PlainApp):
        async def __call__(self, scope, receive, send):
            if scope["type"] == "lifespan" or self.started:
                return await super().__call__(scope, receive, send)
            self.started.append("batch")
            await receive(), await receive()
            await send(start(499))
            await send(chunk(b"gone", more=False))
            raise RuntimeError

    async with yielding(Talkative()) as app:
        batch = await ask(app, "batch", headers=BATCH)
        await chat(app, "chat")
    assert (batch.status, json.loads(batch.body)) == (200, QUESTION)
    assert log.only(request_id="batch", outcome="completed")["error_type"] is None


@virtual
async def test_a_refused_request_is_not_kept(log):
    async with yielding(max_queue=1, queue_timeout=1) as app:
        calls = [await ask(app, name, headers=BATCH) for name in "abc"]
        assert [(await each).error_code for each in calls[1:]] == ["queue_timeout", "queue_full"]
        assert len(app._runtime.controller._on_preempt) == 1


@pytest.mark.anyio
async def test_a_thread_is_waited_for_and_fastapi_routes_it_again(log):
    inner, outer, calls, may_return = FastAPI(), FastAPI(), [], threading.Event()
    outer.mount("/v1", inner)

    @inner.post("/jobs/{name}")
    def job(name: str, body: dict, request: Request):
        calls.append((name, getattr(request.state, "seen", False)))
        request.state.seen = True
        assert may_return.wait(30)
        return body

    async with yielding(outer, disconnect_grace=0) as app:
        request = {"headers": {"content-type": "application/json"}}
        batch = await ask(app, "b", headers=request["headers"] | BATCH, path="/v1/jobs/batch")
        await until(lambda: calls)
        urgent = await ask(app, "c", path="/v1/jobs/chat", **request)
        assert len(calls) == 1
        may_return.set()
        await urgent, await batch
    assert calls == [("batch", False), ("chat", False), ("batch", False)]
    assert json.loads(batch.body) == QUESTION


def test_a_pools_thread_is_waited_for_also_under_release():
    script = """
import asyncio, threading
from tests.request.test_preemption import *

async def main():
    may_return = threading.Event()

    class Threaded(PlainApp):
        async def __call__(self, scope, receive, send):
            if scope["type"] == "http" and not self.started:
                self.started.append("thread")
                await asyncio.to_thread(may_return.wait, 30)
            await super().__call__(scope, receive, send)

    async with yielding(Threaded(), on_disconnect="release", disconnect_grace=0) as app:
        await ask(app, "batch", headers=BATCH), await ask(app, "chat")
        print(app.app.started)
        may_return.set()
        await until(lambda: "chat" in app.app.started)

asyncio.run(main())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout, done.returncode) == ("['thread']\n", 0), done.stderr


@pytest.mark.anyio
async def test_a_cancel_between_a_preemption_and_queueing_again_is_answered(log):
    holds = []

    async def model(scope, receive, send):
        if not holds:
            holds.append(current_request().hold())
            await current_request().wait_disconnected()
        await PlainTextResponse("done")(scope, receive, send)

    classes = {"batch": {"routes": ["POST /batch"], "priority": 9, "preemptible": True}}
    app = AdmissionMiddleware(model, max_concurrent=1, classes=classes)
    job = Call(app, "job", "/batch")
    await until(lambda: holds)
    (handler,) = (await app.started({})).services.live.requests
    chat = Call(app, "chat")
    await until(lambda: handler._life.state == "PREEMPTED")
    await turns()
    holds[0].release()
    assert handler.cancel_if("job", None)
    assert ((await job).status, job.error_code, (await chat).status) == (503, "cancelled", 200)
    assert log.only(request_id="job")["reason"] == "cancelled"
