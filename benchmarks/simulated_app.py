import asyncio
import os

from asgi_admission import AdmissionMiddleware
from asgi_admission.cli.simulator import SimulatedEngine

BATCH = 8
STEP_SECONDS = 0.01


def bare():
    return SimulatedEngine(BATCH, STEP_SECONDS).app()


def gated():
    return AdmissionMiddleware(bare())


def tokenizing():
    """A batch of 32 behind some API processes, each of which takes 50 ms to submit a request."""
    engine = SimulatedEngine(32, STEP_SECONDS).app()

    async def submit(scope, receive, send):
        await asyncio.sleep(0.05)
        await engine(scope, receive, send)

    processes = [AdmissionMiddleware(submit) for _ in range(int(os.environ["PROCESSES"]))]

    async def app(scope, receive, send):
        process = int(dict(scope.get("headers", ())).get(b"x-process", 0))
        await processes[process](scope, receive, send)

    return app
