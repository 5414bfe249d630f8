"""An engine without a model, as an ASGI app. Its steps cost what a real card's do.

Like the real ones, it has a number of seats, reads prompts in chunks between the tokens of the
others, preempts when its cache is full, queues without bound, and drops a request whose client has
left. It keeps the loop's time, so it also runs on a virtual clock.
"""

import asyncio
import json
from collections import deque
from dataclasses import dataclass
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Router
from starlette.types import Receive, Scope, Send

from ..config.routes import route_path

CHAT = "/v1/chat/completions"
CHARACTERS_A_TOKEN = 4
_WORDS = ("The", "permit", "covers", "the", "work", "and", "not", "the", "headers.")
_NATURAL_LENGTH = 27
_MAX_TOKENS = 100_000
_PROMPT_BUDGET = 2048  # tokens in one step


@dataclass(frozen=True)
class Card:
    """In milliseconds. These are fitted to NVIDIA's aiconfigurator tables for Llama-3.1-8B."""

    decode: tuple[float, float, float]  # for a step, each sequence, and each token of context
    prefill: tuple[float, float, float]  # for a step, each prompt token, and their square

    def step_seconds(self, sequences: int, context: int, prompt: int) -> float:
        decode, prefill = self.decode, self.prefill
        fixed = decode[0] if sequences else prefill[0]  # the weights are read once
        decoding = decode[1] * sequences + decode[2] * context
        return (fixed + decoding + prefill[1] * prompt + prefill[2] * prompt**2) / 1000


A100 = Card((11.57, 0.0327, 0.0000806), (7.49, 0.0546, 0.00000153))
H100 = Card((6.29, 0.0109, 0.0000429), (4.67, 0.0174, 0.00000052))


class _Sequence:
    __slots__ = ("cached", "is_dropped", "length", "made", "prompt", "streams", "wake")

    def __init__(self, prompt: int, length: int, streams: bool) -> None:
        self.prompt, self.length, self.streams = prompt, length, streams
        self.made = self.cached = 0
        self.is_dropped = False
        self.wake: asyncio.Future[None] | None = None

    def tell(self) -> None:
        if self.wake is not None and not self.wake.done():
            self.wake.set_result(None)


class SimulatedEngine:
    def __init__(self, card: Card = A100, seats: int = 256, cache_tokens: int = 420_000) -> None:
        self.card, self.speed = card, 1.0
        self.tokens_made = 0
        self._seats, self._cache_tokens = seats, cache_tokens
        self._waiting: deque[_Sequence] = deque()
        self._batch: list[_Sequence] = []
        self._stepper: asyncio.Task[None] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await Router()(scope, receive, send)
        if (scope["method"], route_path(scope)) != ("POST", CHAT):
            return await Response(status_code=200 if route_path(scope) == "/health" else 404)(
                scope, receive, send
            )
        try:
            sequence, cap = self._read(await Request(scope, receive).json())
        except ClientDisconnect:
            return None
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
            message = f"Send JSON with `messages`, and a `max_tokens` from 1 to {_MAX_TOKENS}."
            error = {"error": {"type": "invalid_request_error", "message": message}}
            return await JSONResponse(error, 400)(scope, receive, send)
        self._waiting.append(sequence)
        if self._stepper is None or self._stepper.done():
            self._stepper = asyncio.create_task(self._step_while_busy())

        def drop(_: object) -> None:
            sequence.is_dropped = True
            sequence.tell()

        client_left = asyncio.ensure_future(receive())
        client_left.add_done_callback(drop)
        try:
            reason = "length" if sequence.length == cap else "stop"
            await (_stream if sequence.streams else _reply)(sequence, reason, send)
        finally:
            sequence.is_dropped = True
            client_left.cancel()

    def _read(self, body: Any) -> tuple[_Sequence, int]:
        characters = sum(len(str(message["content"])) for message in body["messages"])
        prompt = max(1, characters // CHARACTERS_A_TOKEN)
        cap = int(body.get("max_tokens") or _MAX_TOKENS)
        natural = int(body.get("reply_tokens") or _NATURAL_LENGTH)  # unknown to the gate
        length = cap if body.get("ignore_eos") else min(cap, natural)
        if not 0 < cap <= _MAX_TOKENS or natural <= 0 or prompt + length > self._cache_tokens:
            raise ValueError
        return _Sequence(prompt, length, bool(body.get("stream"))), cap

    async def _step_while_busy(self) -> None:
        loop = asyncio.get_running_loop()
        due = loop.time()
        while self._batch or self._waiting:
            producing, seconds = self._plan_step()
            due += seconds / self.speed  # by the clock, so that a busy loop costs no capacity
            await asyncio.sleep(due - loop.time())
            self.tokens_made += len(producing)
            for sequence in producing:
                sequence.made += 1
                if sequence.streams or sequence.made == sequence.length:
                    sequence.tell()

    def _plan_step(self) -> tuple[list[_Sequence], float]:
        """Those that will have one more token after it, and how long it takes."""
        batch = self._batch = [s for s in self._batch if s.made < s.length and not s.is_dropped]
        held = sum(sequence.prompt + sequence.made for sequence in batch)
        while held + len(batch) > self._cache_tokens and len(batch) > 1:
            newest = batch.pop()
            held, newest.cached = held - newest.prompt - newest.made, 0
            self._waiting.appendleft(newest)
        producing, context, budget, place = [], 0, _PROMPT_BUDGET, 0
        while place < len(batch) or (budget and self._seat_next(held)):
            sequence = batch[place]
            size, place = sequence.prompt + sequence.made, place + 1
            if not sequence.cached:
                held += size
            if sequence.made and sequence.cached == size - 1:
                sequence.cached, context = size, context + size
            else:
                chunk = min(size - sequence.cached, budget)
                sequence.cached, budget = sequence.cached + chunk, budget - chunk
            if sequence.cached == size:
                producing.append(sequence)
        seconds = self.card.step_seconds(
            len(producing) if context else 0, context, _PROMPT_BUDGET - budget
        )
        return producing, seconds if batch else 0

    def _seat_next(self, held: int) -> bool:
        waiting, batch = self._waiting, self._batch
        while waiting and waiting[0].is_dropped:
            waiting.popleft()
        if not waiting or len(batch) >= self._seats:
            return False
        if batch and held + waiting[0].prompt + waiting[0].made + len(batch) >= self._cache_tokens:
            return False
        batch.append(waiting.popleft())
        return True


async def _has_made(sequence: _Sequence, tokens: int) -> bool:
    """False if its client has left."""
    while sequence.made < tokens and not sequence.is_dropped:
        sequence.wake = asyncio.get_running_loop().create_future()
        await sequence.wake
    return not sequence.is_dropped


async def _reply(sequence: _Sequence, reason: str, send: Send) -> None:
    if await _has_made(sequence, sequence.length):
        text = "".join(f" {_WORDS[place % len(_WORDS)]}" for place in range(sequence.length))
        message = {"role": "assistant", "content": text}
        choice = {"index": 0, "message": message, "finish_reason": reason}
        reply = {"object": "chat.completion", "choices": [choice], "usage": _usage(sequence)}
        response = JSONResponse(reply)
        await send({"type": "http.response.start", "status": 200, "headers": response.raw_headers})
        await send({"type": "http.response.body", "body": response.body})


async def _stream(sequence: _Sequence, reason: str, send: Send) -> None:
    headers = [(b"content-type", b"text/event-stream")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": _ROLE, "more_body": True})
    for place in range(sequence.length):
        if not await _has_made(sequence, place + 1):
            return
        token = _TOKENS[place % len(_TOKENS)]
        await send({"type": "http.response.body", "body": token, "more_body": True})
    finish = _event([{"index": 0, "delta": {}, "finish_reason": reason}])
    for body in (finish, _event([], usage=_usage(sequence)), b"data: [DONE]\n\n"):
        await send({"type": "http.response.body", "body": body, "more_body": True})
    await send({"type": "http.response.body", "body": b""})


def _usage(sequence: _Sequence) -> dict[str, int]:
    return {"prompt_tokens": sequence.prompt, "completion_tokens": sequence.length}


def _event(choices: list[dict[str, Any]], **more: object) -> bytes:
    chunk = {"object": "chat.completion.chunk", "choices": choices, **more}
    return f"data: {json.dumps(chunk)}\n\n".encode()


_ROLE = _event([{"index": 0, "delta": {"role": "assistant"}}])
_TOKENS = [_event([{"index": 0, "delta": {"content": f" {word}"}}]) for word in _WORDS]
