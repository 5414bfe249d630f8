"""The soak's app. It ends each request as its plan says, and counts the work that is running."""

import asyncio
import json
import threading
import time
from collections import Counter

from starlette.responses import StreamingResponse

from asgi_admission import current_request

_TOKEN = b'data: {"choices":[{"index":0,"delta":{"content":" word"}}]}\n\n'
_ERROR = b'data: {"error":{"type":"engine_error"}}\n\n'
_DONE = b"data: [DONE]\n\n"
_REPLY = json.dumps({"choices": [{"message": {"content": "word"}}]}).encode()
_FLOOD = b":" + b"x" * 70_000 + b"\n\n"  # an SSE comment, above uvicorn's high-water mark


class PlannedError(Exception):
    pass


class RunningWork:
    """Requests with any work under way, in a task or in a thread."""

    def __init__(self):
        self.peak = 0
        self._parts = Counter()
        self._lock = threading.Lock()

    def begin(self, request_id):
        with self._lock:
            self._parts[request_id] += 1
            self.peak = max(self.peak, len(self._parts))

    def end(self, request_id):
        with self._lock:
            self._parts[request_id] -= 1
            if not self._parts[request_id]:
                del self._parts[request_id]

    def __len__(self):
        return len(self._parts)


class App:
    def __init__(self):
        self.work = RunningWork()

    async def __call__(self, scope, receive, send):
        await _Reply(self.work, scope, receive, send).serve()


class _Reply:
    """Has a method for each `app` of a plan."""

    def __init__(self, work, scope, receive, send):
        self._work, self._scope, self._receive, self._send = work, scope, receive, send
        self._plan = scope["plan"]
        self._working = False

    async def serve(self):
        self._work.begin(self._plan.id)
        self._working = True
        try:
            while (await self._receive()).get("more_body"):
                pass
            await getattr(self, self._plan.app)()
        finally:
            self._stop_working()

    async def answers(self, status=200):
        for _ in range(self._plan.steps):
            await self._step()
        await self._start(status, b"application/json", (b"content-length", b"%d" % len(_REPLY)))
        await self._body(_REPLY, more=False)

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
                yield _TOKEN
            yield _DONE

        response = StreamingResponse(chunks(), media_type="text/event-stream")
        await response(self._scope, self._receive, self._deliver)

    async def truncates(self):
        if self._plan.point > 0.3:
            await self._tokens(int(self._plan.point * self._plan.steps))

    async def raises(self):
        await self.truncates()
        raise PlannedError

    async def is_cancelled(self):
        """By the server, at any point from its arrival on."""
        await (self.uses_a_thread() if self._plan.steps % 2 else self.streams())

    async def uses_a_thread(self):
        def generate():
            self._work.begin(self._plan.id)
            time.sleep(self._plan.steps * 0.003)
            self._work.end(self._plan.id)

        await asyncio.to_thread(generate)
        await self.answers()

    async def holds_on(self):
        hold = current_request().hold()

        def finish(work=self._work, request_id=self._plan.id):
            work.end(request_id)
            hold.release()

        self._work.begin(self._plan.id)
        threading.Timer(self._plan.point * 0.03, finish).start()
        await self.answers()

    async def floods(self):
        await self._tokens(1)
        for _ in range(4):
            await self._body(_FLOOD)
        await self._body(_DONE, more=False)

    async def keeps_its_permit(self):
        await self._tokens(1)
        await current_request().wait_disconnected()

    async def _tokens(self, count):
        await self._start(200, b"text/event-stream")
        for _ in range(count):
            await self._step()
            await self._body(_TOKEN)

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
            self._work.end(self._plan.id)
