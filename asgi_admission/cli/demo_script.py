"""What the demo plays: real clients, the real middleware, a simulated engine."""

import asyncio
import contextlib
import json
import logging
import socket
from collections.abc import AsyncIterator
from typing import Any

import httpx
import uvicorn

from ..config.settings import Settings
from ..middleware import AdmissionMiddleware
from ..telemetry.log import tell_operator
from .simulator import SimulatedEngine

_PATH = "/v1/chat/completions"
_SHOWN = (
    *("status", "outcome", "reason", "phase", "finish_reason", "completion_tokens"),
    *("tokens_exact", "queue_ms", "overrun_ms"),
)


def run_demo(*, serve: bool, port: int) -> int:
    listener = socket.socket()
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    with listener, contextlib.suppress(KeyboardInterrupt):
        try:
            listener.bind(("127.0.0.1", port))
        except (OSError, OverflowError) as error:
            tell_operator(f"cannot listen on port {port}: {error}")
            return 2
        listener.listen()
        asyncio.run(_run(listener, serve))
    return 0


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

    async def show(self, story: str) -> None:
        line = await asyncio.wait_for(self._requests.get(), 10)
        entry = json.loads(line)
        gist = " ".join(f"{name}={entry[name]}" for name in _SHOWN if entry[name] is not None)
        print(f"\n# {story}\n#   {gist}\n{line}", flush=True)


async def _run(listener: socket.socket, serve: bool) -> None:
    lines, logger = _Lines(), logging.getLogger("asgi_admission")
    logger.addHandler(lines)
    logger.propagate = False
    # Every setting that the script relies on is given, whatever the environment says.
    settings: dict[str, Any] = {
        name: field.default for name, field in Settings.model_fields.items()
    }
    settings |= {"max_concurrent": 1, "max_queue": 1, "log": "logging"}
    settings |= {"routes": _PATH, "tenants": {"default": {"max_concurrent": 2}}}
    app = AdmissionMiddleware(SimulatedEngine(seats=1), **settings)
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none"))
    serving = asyncio.create_task(server.serve([listener]))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    print(f"# A simulated engine at {url}, with one permit and one place in the queue.")
    try:
        async with httpx.AsyncClient(base_url=url, trust_env=False) as client:
            await _play(client, lines)
        if serve:
            lines.scripted = False
            body = json.dumps({"messages": [{"role": "user", "content": "Hi"}], "stream": True})
            print(
                f"\n# Serving until Ctrl-C. Try:\n#   curl -N {url}{_PATH} -d '{body}'", flush=True
            )
            await serving
    finally:
        server.should_exit = True
        await serving


async def _play(client: httpx.AsyncClient, lines: _Lines) -> None:
    await _read_all(client)
    await lines.show("A stream that finishes.")
    await _read_all(client, max_tokens=8)
    await lines.show("One that hits its length cap.")

    async with _stream(client, max_tokens=2000, ignore_eos=True) as long_stream:
        await anext(long_stream)
        with contextlib.suppress(httpx.ReadTimeout):
            await client.post(_PATH, json=_body(), timeout=httpx.Timeout(10, read=0.3))
        await lines.show("A long stream has the permit. A client queues, then leaves.")

        rivals = [asyncio.create_task(_read_all(client)) for _ in range(2)]
        await lines.show("Two more come. One gets the place, and the other is refused.")
        for _ in range(60):
            await anext(long_stream)
    await lines.show("The long stream's client leaves, and its generation stops.")
    await asyncio.gather(*rivals)
    await lines.show("The one that waited gets the permit.")


def _body(**options: object) -> dict[str, object]:
    messages = [{"role": "user", "content": "What does a permit cover?"}]
    return {"model": "simulated", "messages": messages, "stream": True, **options}


@contextlib.asynccontextmanager
async def _stream(
    client: httpx.AsyncClient, **options: object
) -> AsyncIterator[AsyncIterator[str]]:
    async with client.stream("POST", _PATH, json=_body(**options)) as response:
        yield response.aiter_lines()


async def _read_all(client: httpx.AsyncClient, **options: object) -> None:
    await client.post(_PATH, json=_body(**options))
