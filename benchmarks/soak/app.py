"""The soak's app. It ends each request as its plan says, and marks each piece that it sends."""

import asyncio
import contextlib
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from starlette.responses import PlainTextResponse, StreamingResponse

from asgi_admission import Demand, Refused, admit, current_request

from .settings import RUN_TIMEOUT_MS

_TOKEN = b'data: {"choices":[{"index":0,"delta":{"content":"%s"}}]}\n\n'
_ERROR = b'data: {"error":{"type":"engine_error"}}\n\n'
_DONE = b"data: [DONE]\n\n"
_REPLY = b'{"choices":[{"message":{"content":"%s"}}]}'
_FLOOD = b":%s" + b"x" * 70_000 + b"\n\n"  # an SSE comment, above uvicorn's high-water mark


class PlannedError(Exception):
    pass


class App:
    def __init__(self, work, has_threads):
        """Without threads, which virtual time would not wait for, timers stand in for them."""
        self.work, self.has_threads = work, has_threads

    async def __call__(self, scope, receive, send):
        await _Reply(self, scope, receive, send).serve()

    async def call(self, scope, receive, send):
        """Work that is no request of the gate's. Its name is the plan's id."""
        plan = scope["plan"]
        permits = 2 if plan.steps == 1 else 1
        demand = Demand(tenant=plan.tenant, request_class=plan.request_class, permits=permits)
        admission = admit(demand, name=plan.id)
        seconds = RUN_TIMEOUT_MS / 500 if plan.point > 0.97 else plan.steps * plan.step_ms / 1000

        @contextlib.contextmanager
        def working(granted_under=()):
            scope["admitted_as"].append(current_request().id)
            self.work.begin(plan.id, plan, permits, granted_under)
            try:
                yield
            finally:
                self.work.end(plan.id)
            if plan.point < 0.1:
                raise PlannedError

        def in_a_thread(limits):
            # It can be late to hear of its permit, so the limits on its arrival count too.
            with admission, working(limits):
                time.sleep(seconds)

        with contextlib.suppress(Refused):
            if plan.app == "calls_from_a_thread" and self.has_threads:
                await _in_its_own_thread(in_a_thread, self.work.limits)
            else:
                async with admission:
                    with working():
                        await asyncio.sleep(seconds)
        await PlainTextResponse()(scope, receive, send)


async def _in_its_own_thread(function, *arguments):
    """The default pool would fill up with waiters."""
    pool = ThreadPoolExecutor(1)
    done = asyncio.wrap_future(pool.submit(function, *arguments))
    pool.shutdown(wait=False)
    try:
        await asyncio.wait([done])
    finally:
        await done  # also after a cancel, which cannot stop it


class _Reply:
    """Has a method for each `app` of a plan."""

    def __init__(self, app, scope, receive, send):
        self._work, self._has_threads = app.work, app.has_threads
        self._scope, self._receive, self._send = scope, receive, send
        self._plan = scope["plan"]
        scope["admitted_as"].append(current_request().id)
        self._run = f"{self._plan.id} {len(scope['admitted_as'])}"  # a preempted one has several
        self._pieces = itertools.count()
        self._working = False

    async def serve(self):
        self._work.begin(self._run, self._plan)
        self._working = True
        try:
            await self._read_body()
            await getattr(self, self._plan.app)()
        finally:
            self._stop_working()

    async def _read_body(self):
        size = 0
        while (message := await self._receive())["type"] == "http.request":
            size += len(message.get("body", b""))
            if not message.get("more_body"):
                declared = int(dict(self._scope["headers"])[b"content-length"])
                assert size == declared, "the app was given another body than was sent"
                return

    def _marked(self, piece):
        return piece % f"<{self._run} {next(self._pieces)}>".encode()

    async def answers(self, status=200):
        for _ in range(self._plan.steps):
            await self._step()
        reply = self._marked(_REPLY)
        await self._start(status, b"application/json", (b"content-length", b"%d" % len(reply)))
        await self._body(reply, more=False)

    async def answers_500(self):
        await self.answers(500)

    async def streams(self, last=_DONE):
        await self._tokens(self._plan.steps)
        await self._body(last, more=False)

    async def streams_an_error(self):
        await self.streams(_ERROR)

    async def streams_through_starlette(self):
        async def chunks():
            for _ in range(self._plan.steps):
                await self._step()
                yield self._marked(_TOKEN)
            yield _DONE

        response = StreamingResponse(chunks(), media_type="text/event-stream")
        await response(self._scope, self._receive, self._deliver)

    async def truncates(self):
        if self._plan.point > 0.3:
            await self._tokens(int(self._plan.point * self._plan.steps))

    async def raises(self):
        await self.truncates()
        raise PlannedError

    async def hangs(self):
        await self.truncates()
        await asyncio.sleep(RUN_TIMEOUT_MS / 500)

    async def admits_within(self):
        async with admit():
            await self._step()
        await self.streams()

    async def uses_a_thread(self):
        def generate():
            self._work.begin(self._run, self._plan)
            time.sleep(seconds)
            self._work.end(self._run)

        seconds = self._plan.steps * 0.003
        await (asyncio.to_thread(generate) if self._has_threads else asyncio.sleep(seconds))
        await self.answers()

    async def holds_on(self):
        hold, seconds = current_request().hold(), self._plan.point * 0.03
        release = self._work.keep(self._run, self._plan, hold)
        if self._has_threads:
            threading.Timer(seconds, release).start()
        else:
            asyncio.get_running_loop().call_later(seconds, release)
        await self.answers()

    async def floods(self):
        await self._tokens(1)
        for _ in range(4):
            await self._body(self._marked(_FLOOD))
        await self._body(_DONE, more=False)

    async def keeps_its_permit(self):
        await self._tokens(1)
        await current_request().wait_disconnected()

    async def _tokens(self, count):
        await self._start(200, b"text/event-stream")
        for _ in range(count):
            await self._step()
            await self._body(self._marked(_TOKEN))

    async def _step(self):
        await asyncio.sleep(self._plan.step_ms / 1000)

    async def _start(self, status, content_type, *more_headers):
        headers = [(b"content-type", content_type), *more_headers]
        await self._deliver({"type": "http.response.start", "status": status, "headers": headers})

    async def _body(self, body, more=True):
        await self._deliver({"type": "http.response.body", "body": body, "more_body": more})

    async def _deliver(self, message):
        if message["type"] == "http.response.body" and not message["more_body"]:
            self._stop_working()  # the permit may go back within this send
        await self._send(message)

    def _stop_working(self):
        if self._working:
            self._working = False
            self._work.end(self._run)
