"""Each ending of a request, through the middleware and a simulated engine, over real sockets."""

import asyncio
import contextlib
import json
import logging
import socket
from typing import Any

import httpx
import uvicorn

from ...config.settings import Settings
from ...middleware import AdmissionMiddleware
from ...simulation.batch import Batch
from ...simulation.engine import CHAT, SimulatedEngine

_SHOWN = (
    *("status", "outcome", "reason", "phase", "finish_reason", "completion_tokens"),
    *("waited_for", "queue_ms", "overrun_ms"),
)


def _gated(engine: SimulatedEngine, **settings: Any) -> AdmissionMiddleware:
    """Every setting is given, whatever the environment says."""
    defaults = {name: field.default for name, field in Settings.model_fields.items()}
    return AdmissionMiddleware(engine, **defaults | settings)


class _Lines(logging.Handler):
    """Prints each request's line as it comes, and lets the script wait for it."""

    def __init__(self) -> None:
        super().__init__()
        self._loop = asyncio.get_running_loop()
        self._requests: asyncio.Queue[str] = asyncio.Queue()
        self.scripted = True

    def emit(self, record: logging.LogRecord) -> None:
        line = record.getMessage()
        if not self.scripted:
            print(line, flush=True)
        elif json.loads(line)["event"] == "request":
            self._loop.call_soon_threadsafe(self._requests.put_nowait, line)

    async def show(self, story: str) -> str:
        line = await asyncio.wait_for(self._requests.get(), 10)
        entry = json.loads(line)
        gist = " ".join(f"{name}={entry[name]}" for name in _SHOWN if entry[name] is not None)
        print(f"\n# {story}\n  {gist}", flush=True)
        return line


async def show_endings(listener: socket.socket, serve: bool) -> None:
    lines, logger = _Lines(), logging.getLogger("asgi_admission")
    logger.addHandler(lines)
    logger.propagate = False
    app = _gated(
        SimulatedEngine(Batch(seats=1)),
        max_concurrent=1,
        max_queue=1,
        log="logging",
        routes=CHAT,
        tenants={"default": {"max_concurrent": 2}},
    )
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none"))
    serving = asyncio.create_task(server.serve([listener]))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    print(f"# Now the log. An engine at {url} has one permit and one place in the queue.")
    try:
        async with httpx.AsyncClient(base_url=url, trust_env=False) as client:
            await _play(client, lines)
        if serve:
            lines.scripted = False
            body = json.dumps({"messages": [{"role": "user", "content": "Hi"}], "stream": True})
            print(
                f"\n# Serving until Ctrl-C. Try:\n#   curl -N {url}{CHAT} -d '{body}'", flush=True
            )
            await serving
    finally:
        server.should_exit = True
        await serving


async def _play(client: httpx.AsyncClient, lines: _Lines) -> None:
    await client.post(CHAT, json=_body())
    await lines.show("A stream that finishes.")
    await client.post(CHAT, json=_body(max_tokens=8))
    await lines.show("One that hits its length cap.")

    async with client.stream("POST", CHAT, json=_body(max_tokens=2000, ignore_eos=True)) as reply:
        long_stream = reply.aiter_lines()
        await anext(long_stream)
        with contextlib.suppress(httpx.ReadTimeout):
            await client.post(CHAT, json=_body(), timeout=httpx.Timeout(10, read=0.3))
        await lines.show("A long stream has the permit. A client queues, then leaves.")

        rivals = [asyncio.create_task(client.post(CHAT, json=_body())) for _ in range(2)]
        await lines.show("Two more come. One gets the place, and the other is refused.")
        for _ in range(60):
            await anext(long_stream)
    await lines.show("The long stream's client leaves, and its generation stops.")
    await asyncio.gather(*rivals)
    line = await lines.show("The one that waited gets the permit.")
    print(f"\n# Its whole line in the log:\n{line}", flush=True)


def _body(**options: object) -> dict[str, object]:
    messages = [{"role": "user", "content": "What does a permit cover?"}]
    return {"model": "simulated", "messages": messages, "stream": True, **options}
