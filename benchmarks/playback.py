"""Plays requests at an ASGI app in virtual time: minutes of traffic take seconds."""

import asyncio
import itertools
import json
import math
import re
import selectors
from collections.abc import Coroutine, Iterable
from dataclasses import replace
from typing import Any, TypeVar

from starlette.types import ASGIApp, Message

from asgi_admission.simulation.engine import BLOCKS, CHARACTERS_A_TOKEN, CHAT
from asgi_admission.simulation.traffic import Request, seeming_tokens

_CACHED = re.compile(rb'"simulated_hits": ?(\d+)')
_Result = TypeVar("_Result")


class _SkippingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout is None:  # only a thread can wake the loop
            return super().select(None)
        self.now += timeout
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    """When nothing is ready, its clock jumps to the next timer."""

    def __init__(self) -> None:
        self._skipping = _SkippingSelector()
        super().__init__(self._skipping)

    def time(self) -> float:
        return self._skipping.now


def in_virtual_time(coroutine: Coroutine[Any, Any, _Result]) -> _Result:
    loop = VirtualLoop()
    try:
        return loop.run_until_complete(coroutine)
    finally:
        while left := asyncio.all_tasks(loop):
            for task in left:
                task.cancel()
            loop.run_until_complete(asyncio.wait(left))
        loop.close()


def _text(request: Request) -> str:
    if not request.blocks:
        return "x" * round(CHARACTERS_A_TOKEN * request.seeming_prompt)
    lengths = (round(CHARACTERS_A_TOKEN * seeming_tokens(block)) for block in request.blocks)
    return "".join(map(str.ljust, map(hex, request.blocks), lengths, itertools.repeat(".")))


def _body(request: Request) -> bytes:
    body = {"messages": [{"role": "user", "content": "TEXT"}], "stream": request.stream}
    sizes = {"prompt_tokens": request.prompt, "reply_tokens": request.output}
    return json.dumps(sizes | body | request.body).replace("TEXT", _text(request), 1).encode()


async def ask(app: ASGIApp, request: Request) -> Request:
    loop = asyncio.get_running_loop()
    incoming = [{"type": "http.request", "body": _body(request)}]
    closed = asyncio.Event()

    async def receive() -> Message:
        if incoming:
            return incoming.pop()
        await closed.wait()
        return {"type": "http.disconnect"}

    async def send(message: Message) -> None:
        if closed.is_set():
            return
        if message["type"] == "http.response.start":
            request.status = message["status"]
            return
        if request.first_token_at is None and b'"content"' in message["body"]:
            request.first_token_at = loop.time()
        if cached := _CACHED.search(message["body"]):
            request.cached = int(cached[1])
        if not message.get("more_body"):
            request.ended_at = loop.time()
            if request.status != 200:
                request.refusal = json.loads(message["body"])["error"]["code"]
            closed.set()

    def give_up_on_silence() -> None:
        if request.first_token_at is None:
            closed.set()

    named = dict(request.headers)
    if request.declares < math.inf:
        named["x-stainless-read-timeout"] = request.declares
    headers = [(name.encode(), str(value).encode()) for name, value in named.items()]
    scope = {"type": "http", "method": "POST", "path": CHAT, "headers": headers}
    limits = ((request.patience, closed.set), (request.silence, give_up_on_silence))
    timers = [loop.call_later(seconds, leave) for seconds, leave in limits if seconds < math.inf]
    await app(scope | {BLOCKS: request.blocks}, receive, send)
    for timer in timers:
        timer.cancel()
    return request


async def play(app: ASGIApp, requests: Iterable[Request], until: float = math.inf) -> list[Request]:
    """Each at its time, whatever became of the others. Returns copies that say what they saw."""
    loop, tasks = asyncio.get_running_loop(), []
    for request in sorted(requests, key=lambda request: request.at):
        if request.at > loop.time():
            await asyncio.sleep(request.at - loop.time())
        patience = min(request.patience, until - request.at)
        tasks.append(loop.create_task(ask(app, replace(request, patience=patience))))
    return await asyncio.gather(*tasks)


async def converse(
    app: ASGIApp, clients: Iterable[Iterable[Request]], until: float
) -> list[Request]:
    """As `replay` does. Returns all that were sent, with what each client saw."""
    loop, sent = asyncio.get_running_loop(), []

    async def send_each(requests: Iterable[Request]) -> None:
        for request in requests:
            await asyncio.sleep(max(request.at - loop.time(), request.pause))
            request.at = loop.time()
            sent.append(request)
            await ask(app, request)

    await asyncio.wait([loop.create_task(send_each(each)) for each in clients], timeout=until)
    return sent
