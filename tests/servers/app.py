"""The app that the real servers run. It writes what it saw to a file, for the tests to judge by."""

import asyncio
import json
import os
import time

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.responses import Response, StreamingResponse
from starlette.routing import Mount, Route

from asgi_admission import AdmissionMiddleware, current_request
from asgi_admission.cli.simulator import H100, SimulatedEngine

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


async def pass_on(request, call_next):
    return await call_next(request)


def gated(position=None, **settings):
    endpoints = (async_generator, sync_generator, blocking_generator, def_endpoint, thread)
    routes = [Route(f"/{e.__name__}", e, methods=["POST"]) for e in (*endpoints, echo_size, flood)]
    routes.append(Mount("", SimulatedEngine(H100, seats=8)))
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
        Mount("/alone", gated()),
        Route("/health", lambda _: Response()),
    ]
)
