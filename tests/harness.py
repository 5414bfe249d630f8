"""Plays the server's part in process, so that a test decides what happens in which loop turn."""

import asyncio
import contextlib
import inspect
import json
import logging
import time

import httpx
from asgi_lifespan import LifespanManager
from starlette.applications import Starlette

from asgi_admission.telemetry import log as log_module

CHAT = "/v1/chat/completions"
QUESTION = {"model": "m", "messages": [{"role": "user", "content": "What is a permit?"}]}
SSE = [(b"content-type", b"text/event-stream")]
DONE = b"data: [DONE]\n\n"


def start(status=200, headers=SSE):
    return {"type": "http.response.start", "status": status, "headers": list(headers)}


def chunk(body=b"", more=True):
    return {"type": "http.response.body", "body": body, "more_body": more}


def event(**fields):
    return f"data: {json.dumps(fields, ensure_ascii=False)}\n\n".encode()


def token(text="Hi"):
    return event(choices=[{"index": 0, "delta": {"content": text}}])


async def turns(count=200):
    """Lets all that is ready run. No time has to pass."""
    for _ in range(count):
        await asyncio.sleep(0)


def block_the_loop(seconds):
    asyncio.get_running_loop()._skipping.now += seconds


async def until(look):
    """Polls what a thread of the middleware does, which has no event to wait on."""
    give_up = time.monotonic() + 20
    while not (seen := await found if inspect.isawaitable(found := look()) else found):
        assert time.monotonic() < give_up, "still not so after 20 s"
        await asyncio.sleep(0.002)
    return seen


class LogLines(logging.Handler):
    def __init__(self):
        super().__init__()
        self._entries = []
        self._listeners = []

    def emit(self, record):
        self._entries.append(json.loads(record.getMessage()))
        for wake in list(self._listeners):
            wake()

    def flush_all(self):
        for log in list(log_module._logs):
            log.flush()

    def all(self, event="request", **fields):
        self.flush_all()
        wanted = {"event": event, **fields}
        return [e for e in self._entries if all(e.get(k) == v for k, v in wanted.items())]

    def only(self, event="request", **fields):
        (entry,) = self.all(event, **fields)
        return entry

    async def wait(self, event="request", **fields):
        written, loop = asyncio.Event(), asyncio.get_running_loop()

        def wake():
            loop.call_soon_threadsafe(written.set)

        self._listeners.append(wake)
        try:
            while not self.all(event, **fields):
                await written.wait()
                written.clear()
        finally:
            self._listeners.remove(wake)
        return self.only(event, **fields)


class Call:
    """One request. Like hypercorn, it delivers a disconnect once, also after a success."""

    def __init__(self, app, name="a", path=CHAT, body=QUESTION, headers=(), more=False, **scope):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"x-request-id": name, **dict(headers)}
        self.scope = {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "method": "POST",
            "path": path,
            "query_string": b"",
            "headers": [(k.encode(), v.encode()) for k, v in headers.items()],
            "client": ("192.0.2.1", "5000"),
            **scope,
        }
        self.sent = []
        self.reading = asyncio.Event()
        self.reading.set()
        self.send_error = None
        self.got_bytes = asyncio.Event()
        self._incoming = asyncio.Queue()
        self.upload(body, more)
        self.task = asyncio.create_task(app(self.scope, self._incoming.get, self._send))

    def __await__(self):
        yield from self.task.__await__()
        return self

    def upload(self, body, more=False):
        self._incoming.put_nowait({"type": "http.request", "body": body, "more_body": more})

    def leave(self):
        self._incoming.put_nowait({"type": "http.disconnect"})

    @property
    def status(self):
        return self.sent[0]["status"]

    @property
    def headers(self):
        return httpx.Headers(self.sent[0]["headers"])

    @property
    def body(self):
        return b"".join(message.get("body", b"") for message in self.sent)

    @property
    def error_code(self):
        return json.loads(self.body)["error"]["code"]

    async def _send(self, message):
        if self.send_error:
            raise self.send_error
        await self.reading.wait()
        self.sent.append(message)
        if message.get("body"):
            self.got_bytes.set()
        if message["type"] != "http.response.start" and not message.get("more_body"):
            self.leave()


class HeldApp:
    """Sends headers and a token for each request, then waits until the test lets it finish."""

    def __init__(self):
        self.started = []
        self.bodies = {}
        self.running = set()
        self._finish = {}
        self._open = False

    def finish(self, name):
        self._finish.setdefault(name, asyncio.Event()).set()

    def finish_all(self):
        self._open = True
        for finished in self._finish.values():
            finished.set()

    async def __call__(self, scope, receive, send):
        if scope["type"] == "lifespan":
            await Starlette()(scope, receive, send)
            return
        name = dict(scope["headers"])[b"x-request-id"].decode()
        self.started.append(name)
        self.running.add(name)
        try:
            self.bodies[name] = (message := await receive()).get("body")
            while message.get("more_body"):
                self.bodies[name] += (message := await receive())["body"]
            await send(start())
            await send(chunk(token()))
            if not self._open:
                await self._finish.setdefault(name, asyncio.Event()).wait()
        finally:
            self.running.remove(name)
        await send(chunk(DONE, more=False))


@contextlib.asynccontextmanager
async def client_of(app, **transport):
    # No timeouts: in virtual time they would pass while a thread flushes the log.
    async with LifespanManager(app, None, None) as manager:
        asgi = httpx.ASGITransport(manager.app, **transport)
        async with httpx.AsyncClient(transport=asgi, base_url="http://test") as client:
            yield client
