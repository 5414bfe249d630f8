"""The app that the real servers run. It writes what it saw to a file, for the tests to judge by."""

import asyncio
import json
import os
import time

from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Mount, Route

from asgi_admission import AdmissionMiddleware, current_request
from asgi_admission.simulation.batch import H100, Batch
from asgi_admission.simulation.engine import SimulatedEngine

STEP_SECONDS = 0.01
MAX_STEPS = 2000


class Generation:
    """Steps until the flag turns. It counts the steps made after the client's socket closed."""

    def __init__(self):
        self.request = current_request()
        self.steps = self.late_steps = 0
        self.note("started")
        self.request.on_disconnect(lambda: self.note("flag", late_steps=self.late_steps))

    def note(self, event, **fields):
        with open(os.path.join(os.environ["SEEN"], "seen"), "a") as seen:
            seen.write(json.dumps({"id": self.request.id, "event": event, **fields}) + "\n")

    def goes_on(self):
        self.steps += 1
        self.late_steps += os.path.exists(os.path.join(os.environ["SEEN"], self.request.id))
        return not self.request.disconnected and self.steps < MAX_STEPS

    def run(self):
        while self.goes_on():
            time.sleep(STEP_SECONDS)


async def async_generator(request):
    async def chunks(generation):
        while generation.goes_on():
            await asyncio.sleep(STEP_SECONDS)
            yield b"token"

    return StreamingResponse(chunks(Generation()))


async def sync_generator(request):
    def chunks(generation):
        while generation.goes_on():
            time.sleep(STEP_SECONDS)
            yield b"token"

    return StreamingResponse(chunks(Generation()))


async def blocking_generator(request):
    async def chunks(generation):
        while generation.goes_on():
            time.sleep(STEP_SECONDS)
            yield b"token"

    return StreamingResponse(chunks(Generation()))


def def_endpoint(request):
    Generation().run()
    return Response()


async def thread(request):
    await asyncio.to_thread(lambda: Generation().run())
    return Response()


async def echo_size(request):
    Generation()
    return Response(f"size={len(await request.body())};")


async def flood(request):
    async def chunks(generation):
        while generation.goes_on():
            yield b"x" * 100_000

    return StreamingResponse(chunks(Generation()))


async def until_told(request):
    """The test creates a file. It then goes on for longer than a server takes to stop."""

    async def chunks(generation):
        while generation.goes_on() and generation.late_steps < 30:
            await asyncio.sleep(STEP_SECONDS)
            yield b"token"
        yield b"[DONE]"

    return StreamingResponse(chunks(Generation()))


async def cleans_up(request):
    generation = Generation()

    async def chunks():
        try:
            while True:
                yield b"x" * 100_000
                if "awaits" in request.query_params:
                    await asyncio.sleep(STEP_SECONDS)
        finally:
            generation.note("closed")

    async def abort():
        await asyncio.sleep(10 * STEP_SECONDS)
        generation.note("aborted")

    return StreamingResponse(chunks(), background=BackgroundTask(abort))


async def api(request):
    """Answers each API's client with one word, or with a 400 for a model that it does not have."""
    path = request.url.path
    if (await request.json())["model"] != "m":
        error = {"type": "invalid_request_error", "message": "No such model."}
        return JSONResponse({"type": "error", "error": error}, 400)
    if path.endswith("/messages"):
        event = {"type": "content_block_delta", "delta": {"type": "text_delta", "text": "Hello"}}
    elif path.endswith("/responses"):
        event = {"type": "response.output_text.delta", "delta": "Hello"}
    else:
        event = {"choices": [{"index": 0, "delta": {"content": "Hello"}}]}
    name = f"event: {event['type']}\n" if "type" in event else ""
    return Response(f"{name}data: {json.dumps(event)}\n\n", media_type="text/event-stream")


async def pass_on(request, call_next):
    return await call_next(request)


def gated(position=None, **settings):
    endpoints = (async_generator, sync_generator, blocking_generator, def_endpoint, thread)
    endpoints += (echo_size, flood, until_told, cleans_up)
    routes = [Route(f"/{e.__name__}", e, methods=["POST"]) for e in endpoints]
    routes.append(Route("/api/v1/{name:path}", api, methods=["POST"]))
    routes.append(Mount("", SimulatedEngine(Batch(H100, seats=8))))
    ours = Middleware(AdmissionMiddleware, **{"max_concurrent": 1, **settings})
    base = Middleware(BaseHTTPMiddleware, dispatch=pass_on)
    layers = {None: [ours], "inside": [ours, base], "outside": [base, ours]}[position]
    return Starlette(routes=routes, middleware=layers)


alone = gated()
app = Starlette(
    routes=[
        Mount("/inside", gated("inside")),
        Mount("/outside", gated("outside")),
        Mount("/strict", gated(max_queue=0, max_body="1MB", send_timeout="200ms")),
        Mount("/twenty", gated(max_queue=20)),
        Mount("/cancels", gated(on_disconnect="cancel", disconnect_grace="20ms")),
        Mount("/waits", gated(on_disconnect="wait", disconnect_grace="20ms")),
        Mount("/brief", gated(run_timeout="100ms", disconnect_grace=0)),
        Mount("/kept", gated(keepalive="50ms")),
        Mount("/hasty", gated(keepalive="50ms", queue_timeout="200ms")),
        Mount("/alone", gated()),
        Route("/health", lambda _: Response()),
    ]
)
