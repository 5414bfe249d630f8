"""Plays requests at an ASGI app in virtual time: an hour of traffic takes seconds."""

import asyncio
import csv
import functools
import gzip
import itertools
import json
import math
import os
import selectors
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path

from asgi_admission import AdmissionMiddleware
from asgi_admission.cli.simulator import CHARACTERS_A_TOKEN, CHAT, SimulatedEngine

PERMITS = 320  # what the middleware takes for an engine with 256 seats


class _SkippingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        if timeout is None:  # only a thread can wake the loop
            return super().select(None)
        self.now += timeout
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    """When nothing is ready, its clock jumps to the next timer."""

    def __init__(self):
        self._skipping = _SkippingSelector()
        super().__init__(self._skipping)

    def time(self):
        return self._skipping.now


def in_virtual_time(coroutine):
    loop = VirtualLoop()
    try:
        return loop.run_until_complete(coroutine)
    finally:
        if left := asyncio.all_tasks(loop):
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
    headers: dict = field(default_factory=dict)
    body: dict = field(default_factory=dict)
    # What its client saw.
    status: int | None = None
    refusal: str | None = None
    first_token_at: float | None = None
    ended_at: float | None = None

    @property
    def was_served(self):
        return self.status == 200 and self.ended_at is not None

    def is_within(self, ttft, tpot):
        if not self.was_served:
            return False
        first = self.first_token_at
        return first - self.at <= ttft and self.ended_at - first <= tpot * max(1, self.output - 1)


@functools.cache
def _rows(name):
    with gzip.open(Path(__file__).parent / "traces" / f"{name}.csv.gz", "rt") as file:
        rows = [
            (datetime.fromisoformat(when[:26]).timestamp(), int(prompt), max(1, int(output)))
            for when, prompt, output in itertools.islice(csv.reader(file), 1, None)
        ]
    return [(b[0] - a[0], *b[1:]) for a, b in itertools.pairwise(rows)]


def trace(name, start=0.0):
    """Gaps, prompts and outputs from that share of the way in, round and round."""
    rows = _rows(name)
    return itertools.islice(itertools.cycle(rows), int(start * len(rows)), None)


def arrivals(name, rate, seconds, start=0.0, after=0.0, **fields):
    """The trace's own arrivals, sped up to a mean of `rate` requests a second."""
    rows = list(itertools.islice(trace(name, start), round(rate * seconds)))
    scale = seconds / sum(gap for gap, _, _ in rows)
    times = itertools.accumulate(gap * scale for gap, _, _ in rows)
    return [Request(after + at, *row[1:], **fields) for at, row in zip(times, rows, strict=True)]


def gated(engine, **settings):
    defaults = {"max_concurrent": PERMITS, "log": os.devnull, "drain_on_sigterm": False}
    return AdmissionMiddleware(engine, **defaults | settings)


async def ask(app, request):
    loop = asyncio.get_running_loop()
    content = "x" * (CHARACTERS_A_TOKEN * request.prompt)
    body = {"messages": [{"content": content}], "reply_tokens": request.output, **request.body}
    incoming = [
        {"type": "http.request", "body": json.dumps(body | {"stream": request.stream}).encode()}
    ]
    closed = asyncio.Event()

    async def receive():
        if incoming:
            return incoming.pop()
        await closed.wait()
        return {"type": "http.disconnect"}

    async def send(message):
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


async def play(app, requests):
    """Each at its time, whatever became of the others. Returns copies that say what they saw."""
    loop, tasks = asyncio.get_running_loop(), []
    for request in sorted(requests, key=lambda request: request.at):
        if request.at > loop.time():
            await asyncio.sleep(request.at - loop.time())
        tasks.append(loop.create_task(ask(app, replace(request))))
    return await asyncio.gather(*tasks)


async def flood(app, clients, rows, seconds, **fields):
    """Each client sends its next request when it has its answer, and all leave at the end."""
    loop, asked = asyncio.get_running_loop(), []
    end = loop.time() + seconds

    async def client():
        while (now := loop.time()) < end:
            asked.append(request := Request(now, *next(rows)[1:], patience=end - now, **fields))
            if (await ask(app, request)).refusal:
                await asyncio.sleep(1)

    await asyncio.gather(*(client() for _ in range(clients)))
    return asked


def tokens_a_second(requests, start, end, with_prompts=False):
    served = (each for each in requests if each.was_served and start <= each.ended_at < end)
    return sum(each.output + with_prompts * each.prompt for each in served) / (end - start)


def capacity(card, requests, **engine):
    """Requests and output tokens a second of a bare engine that is kept full of these."""
    rows = itertools.cycle(
        [(0, each.prompt, each.output) for each in requests[:: len(requests) // 4000 + 1]]
    )
    served = in_virtual_time(flood(SimulatedEngine(card, **engine), PERMITS, rows, 460))
    count = sum(each.was_served and each.ended_at >= 60 for each in served)
    return count / 400, tokens_a_second(served, 60, 460)
