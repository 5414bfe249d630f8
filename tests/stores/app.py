"""The app of the real workers. It writes down when each request ran, for the tests to judge by.

`app` takes its settings from the environment. `gates` builds a middleware for each `PUT /gate`,
so that a test gets new settings without waiting for new processes.
"""

import asyncio
import contextlib
import json
import os
import time
from pathlib import Path

from asgi_lifespan import LifespanManager

from asgi_admission import AdmissionMiddleware, Demand, MemoryReading, current_request

FOLDER = Path(os.environ["SEEN"])
SSE = [(b"content-type", b"text/event-stream")]
TOKEN = b'data: {"choices": [{"index": 0, "text": "token"}]}\n\n'
STEP_SECONDS = 0.01


def note(event):
    entry = {"id": current_request().id, "event": event, "at": time.monotonic(), "pid": os.getpid()}
    with (FOLDER / "seen").open("a") as seen:
        seen.write(json.dumps(entry) + "\n")


async def answer(send, body=b""):
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": body})


async def generate(scope, receive, send):
    """Streams for the body's `seconds`; without them, until a file has the request's name."""
    if scope["type"] == "lifespan":
        for phase in ("startup", "shutdown"):
            await receive()
            await send({"type": f"lifespan.{phase}.complete"})
        return
    if scope["method"] == "GET":
        await answer(send, str(os.getpid()).encode())
        return
    note("start")
    try:
        seconds = json.loads((await receive()).get("body", b"{}")).get("seconds", 600)
        request, end = current_request(), time.monotonic() + seconds
        await send({"type": "http.response.start", "status": 200, "headers": SSE})
        while not request.disconnected:
            await send({"type": "http.response.body", "body": TOKEN, "more_body": True})
            if time.monotonic() >= end or (FOLDER / request.id).exists():
                break
            await asyncio.sleep(STEP_SECONDS)
    finally:
        note("end")
    await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


def classify(scope, body):
    return Demand(**json.loads(body).get("demand", {}))


class Gates:
    def __init__(self):
        self._app = generate
        self._lifespan = contextlib.AsyncExitStack()

    async def __call__(self, scope, receive, send):
        if scope.get("path") != "/gate":
            await self._app(scope, receive, send)
            return
        await self._lifespan.aclose()
        self._app = generate
        if scope["method"] == "PUT":
            settings = json.loads((await receive())["body"])
            if free := settings.pop("free_memory", None):
                settings["memory_monitor"] = lambda: MemoryReading(total=free, free=free)
            self._app = AdmissionMiddleware(generate, classify=classify, **settings)
            await self._lifespan.enter_async_context(LifespanManager(self._app, 30, 30))
        await answer(send)


gates = Gates()


def app():
    return AdmissionMiddleware(generate)
