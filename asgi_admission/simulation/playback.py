"""Plays requests at an ASGI app in virtual time: minutes of traffic take seconds."""

import asyncio
import json
import math
import random
import selectors
from collections.abc import Coroutine, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from starlette.types import ASGIApp, Message

from .engine import CHARACTERS_A_TOKEN, CHAT

PERMITS = 320  # what the middleware takes for an engine with 256 seats
_LONGEST_TEXT = 60_000  # a larger body is parsed in a thread, which virtual time does not wait for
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


@dataclass
class Request:
    at: float
    prompt: int
    output: int
    stream: bool = False
    patience: float = math.inf  # for the whole reply
    headers: dict[str, object] = field(default_factory=dict)
    body: dict[str, object] = field(default_factory=dict)
    # What its client saw.
    status: int | None = None
    refusal: str | None = None
    first_token_at: float | None = None
    ended_at: float | None = None

    @property
    def was_served(self) -> bool:
        return self.status == 200 and self.ended_at is not None

    def is_within(self, ttft: float, tpot: float) -> bool:
        first, end = self.first_token_at, self.ended_at
        if self.status != 200 or first is None or end is None:
            return False
        return first - self.at <= ttft and end - first <= tpot * max(1, self.output - 1)


def chat_traffic(
    rate: float, seconds: float, patience: float = math.inf, seed: int = 1
) -> list[Request]:
    """Random arrivals, with prompts of about 1,100 tokens and replies of about 200."""
    rng, at, requests = random.Random(seed), 0.0, []
    while (at := at + rng.expovariate(rate)) < seconds:
        prompt, output = (math.ceil(rng.gammavariate(2, mean / 2)) for mean in (1100, 200))
        requests.append(Request(at, prompt, output, patience=patience))
    return requests


def _body(request: Request) -> bytes:
    # As with real text, the length tells the number of tokens only to within a quarter.
    error = hash((request.prompt, request.output)) % 51 / 100 - 0.25
    characters = min(round(CHARACTERS_A_TOKEN * request.prompt * (1 + error)), _LONGEST_TEXT)
    body = {"messages": [{"content": "TEXT"}], "stream": request.stream, **request.body}
    sizes = {"prompt_tokens": request.prompt, "reply_tokens": request.output}
    return json.dumps(sizes | body).encode().replace(b"TEXT", b"x" * characters, 1)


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
        if not message.get("more_body"):
            request.ended_at = loop.time()
            if request.status != 200:
                request.refusal = json.loads(message["body"])["error"]["code"]
            closed.set()

    headers = [(name.encode(), str(value).encode()) for name, value in request.headers.items()]
    scope = {"type": "http", "method": "POST", "path": CHAT, "headers": headers}
    timer = request.patience < math.inf and loop.call_later(request.patience, closed.set)
    await app(scope, receive, send)
    if timer:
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


def ended_between(requests: Iterable[Request], start: float, end: float) -> list[Request]:
    """Those whose whole reply reached their client."""
    return [
        each
        for each in requests
        if each.status == 200 and each.ended_at is not None and start <= each.ended_at < end
    ]


def tokens_a_second(
    requests: Iterable[Request], start: float, end: float, with_prompts: bool = False
) -> float:
    served = ended_between(requests, start, end)
    return sum(each.output + with_prompts * each.prompt for each in served) / (end - start)
