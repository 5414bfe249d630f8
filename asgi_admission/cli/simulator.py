"""A batching engine without a model: each step gives every request in the batch one token.

Like the real ones, it queues without bound, and drops a request whose client has left.
"""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

_WORDS = ("The", "permit", "covers", "the", "work", "and", "not", "the", "headers.")
_NATURAL_LENGTH = 27
_MAX_TOKENS = 100_000


class _Sequence:
    def __init__(self, length: int) -> None:
        self.length = length
        self.made = 0
        self.stepped = asyncio.Event()


class SimulatedEngine:
    def __init__(self, batch_size: int, step_seconds: float) -> None:
        self._batch_size = batch_size
        self._step_seconds = step_seconds
        self._sequences: dict[_Sequence, None] = {}  # the first `batch_size` are the batch
        self._stepper: asyncio.Task[None] | None = None

    def app(self) -> Starlette:
        return Starlette(
            routes=[
                Route("/v1/chat/completions", self._chat, methods=["POST"]),
                Route("/health", lambda _: Response()),
            ]
        )

    async def _step_while_busy(self) -> None:
        due = time.monotonic()
        while self._sequences:
            due += self._step_seconds  # by the clock, so that a busy loop costs no capacity
            await asyncio.sleep(due - time.monotonic())
            for sequence, _ in list(zip(self._sequences, range(self._batch_size), strict=False)):
                sequence.made += 1
                sequence.stepped.set()
                if sequence.made == sequence.length:
                    del self._sequences[sequence]

    async def _generate(self, length: int) -> AsyncGenerator[str, None]:
        sequence = _Sequence(length)
        self._sequences[sequence] = None
        if self._stepper is None or self._stepper.done():
            self._stepper = asyncio.create_task(self._step_while_busy())
        try:
            for position in range(length):
                while sequence.made <= position:
                    sequence.stepped.clear()
                    await sequence.stepped.wait()
                yield " " + _WORDS[position % len(_WORDS)]
        finally:
            self._sequences.pop(sequence, None)

    async def _chat(self, request: Request) -> Response:
        try:
            body = await request.json()
            prompt = sum(len(str(message["content"]).split()) for message in body["messages"])
            cap = int(body.get("max_tokens") or _MAX_TOKENS)
            natural = int(body.get("reply_tokens") or _NATURAL_LENGTH)  # unknown to the gate
            if not 0 < cap <= _MAX_TOKENS or natural <= 0:
                raise ValueError
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
            message = f"Send JSON with `messages`, and a `max_tokens` from 1 to {_MAX_TOKENS}."
            return JSONResponse(
                {"error": {"type": "invalid_request_error", "message": message}}, 400
            )
        length = cap if body.get("ignore_eos") else min(cap, natural)
        reason = "length" if length == cap else "stop"
        usage = {"prompt_tokens": prompt, "completion_tokens": length}
        if body.get("stream"):
            events = self._events(length, reason, usage)
            return StreamingResponse(events, media_type="text/event-stream")

        text = asyncio.create_task(self._text(length))
        client_left = asyncio.ensure_future(request.receive())
        try:
            await asyncio.wait([text, client_left], return_when=asyncio.FIRST_COMPLETED)
        finally:
            client_left.cancel()
            abandoned = text.cancel()
        if abandoned:
            return Response(status_code=499)
        reply = {"role": "assistant", "content": text.result()}
        choice = {"index": 0, "message": reply, "finish_reason": reason}
        return JSONResponse({"object": "chat.completion", "choices": [choice], "usage": usage})

    async def _text(self, length: int) -> str:
        return "".join([word async for word in self._generate(length)])

    async def _events(self, length: int, reason: str, usage: dict[str, int]) -> AsyncIterator[str]:
        yield _chunk([{"index": 0, "delta": {"role": "assistant"}}])
        async with contextlib.aclosing(self._generate(length)) as words:
            async for word in words:
                yield _chunk([{"index": 0, "delta": {"content": word}}])
        yield _chunk([{"index": 0, "delta": {}, "finish_reason": reason}])
        yield _chunk([], usage=usage)
        yield "data: [DONE]\n\n"


def _chunk(choices: list[dict[str, Any]], **more: object) -> str:
    return (
        f"data: {json.dumps({'object': 'chat.completion.chunk', 'choices': choices, **more})}\n\n"
    )
