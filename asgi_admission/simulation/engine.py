"""An engine without a model, as an ASGI app around a simulated batch.

Like the real ones, it drops a request whose client has left. It keeps the loop's time, so it also
runs on a virtual clock.
"""

import asyncio
import json
from typing import Any, cast

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Router
from starlette.types import Receive, Scope, Send

from ..config.routes import route_path
from .batch import Batch, Sequence

CHAT = "/v1/chat/completions"
CHARACTERS_A_TOKEN = 4
BLOCKS = "simulation.blocks"  # in a scope. The model has no tokenizer, so its client names them
_WORDS = ("The", "permit", "covers", "the", "work", "and", "not", "the", "headers.")
_NATURAL_LENGTH = 27
_MAX_TOKENS = 100_000


class _Sequence(Sequence):
    def __init__(self, prompt: int, length: int, streams: bool) -> None:
        super().__init__(prompt, length)
        self.streams = streams
        self.awaited = 0  # tokens
        self.wake: asyncio.Future[None] | None = None

    def tell(self) -> None:
        if self.wake is not None and not self.wake.done():
            self.wake.set_result(None)


class SimulatedEngine:
    def __init__(
        self, batch: Batch | None = None, reports_cached: bool = True, tokens_a_chunk: int = 1
    ) -> None:
        self.batch = batch or Batch()
        self._reports_cached, self._tokens_a_chunk = reports_cached, tokens_a_chunk
        self._streams: dict[_Sequence, None] = {}
        self._stepper: asyncio.Task[None] | None = None

    @property
    def tokens_made(self) -> int:
        return self.batch.tokens_made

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
        sequence.blocks = scope.get(BLOCKS, ())
        self.batch.waiting.append(sequence)
        if self._stepper is None or self._stepper.done():
            self._stepper = asyncio.create_task(self._step_while_busy())

        def drop(_: object) -> None:
            self.batch.drop(sequence)
            self._streams.pop(sequence, None)
            sequence.tell()

        client_left = asyncio.ensure_future(receive())
        client_left.add_done_callback(drop)
        try:
            reason = "length" if sequence.length == cap else "stop"
            await (self._stream if sequence.streams else self._reply)(sequence, reason, send)
        finally:
            drop(None)
            client_left.cancel()

    def _read(self, body: Any) -> tuple[_Sequence, int]:
        characters = sum(len(str(message["content"])) for message in body["messages"])
        # The gate knows neither `prompt_tokens` nor `reply_tokens`.
        prompt = max(1, int(body.get("prompt_tokens") or characters // CHARACTERS_A_TOKEN))
        cap = int(body.get("max_tokens") or _MAX_TOKENS)
        natural = int(body.get("reply_tokens") or _NATURAL_LENGTH)
        length = cap if body.get("ignore_eos") else min(cap, natural)
        if not 0 < cap <= _MAX_TOKENS or natural <= 0 or prompt + length > self.batch.cache_tokens:
            raise ValueError
        return _Sequence(prompt, length, bool(body.get("stream"))), cap

    async def _step_while_busy(self) -> None:
        loop = asyncio.get_running_loop()
        due = loop.time()
        while self.batch.is_busy:
            # By the clock, so that a busy loop costs no capacity.
            due += self.batch.begin_step()
            await asyncio.sleep(due - loop.time())
            begun, ended = cast("tuple[list[_Sequence], list[_Sequence]]", self.batch.end_step())
            self._streams |= {each: None for each in begun if each.streams}
            for sequence in (*self._streams, *ended):
                sequence.made = self.batch.made_by(sequence)
                if sequence.made >= sequence.awaited:
                    sequence.tell()

    async def _reply(self, sequence: _Sequence, reason: str, send: Send) -> None:
        if await _has_made(sequence, sequence.length):
            text = "".join(f" {_WORDS[place % len(_WORDS)]}" for place in range(sequence.length))
            message = {"role": "assistant", "content": text}
            choice = {"index": 0, "message": message, "finish_reason": reason}
            reply = {"object": "chat.completion", "choices": [choice], **self._counts(sequence)}
            response = JSONResponse(reply)
            headers = response.raw_headers
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send({"type": "http.response.body", "body": response.body})

    async def _stream(self, sequence: _Sequence, reason: str, send: Send) -> None:
        headers = [(b"content-type", b"text/event-stream")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": _ROLE, "more_body": True})
        for place in (*range(0, sequence.length - 1, self._tokens_a_chunk), sequence.length - 1):
            if not await _has_made(sequence, place + 1):
                return
            token = _TOKENS[place % len(_TOKENS)]
            await send({"type": "http.response.body", "body": token, "more_body": True})
        finish = _event([{"index": 0, "delta": {}, "finish_reason": reason}])
        for body in (finish, _event([], **self._counts(sequence)), b"data: [DONE]\n\n"):
            await send({"type": "http.response.body", "body": body, "more_body": True})
        await send({"type": "http.response.body", "body": b""})

    def _counts(self, sequence: _Sequence) -> dict[str, object]:
        usage: dict[str, object] = {
            "prompt_tokens": sequence.prompt,
            "completion_tokens": sequence.length,
        }
        if sequence.blocks and self._reports_cached:
            usage["prompt_tokens_details"] = {"cached_tokens": sequence.cached}
        # The gate does not read this.
        return {"simulated_hits": sequence.cached, "usage": usage}


async def _has_made(sequence: _Sequence, tokens: int) -> bool:
    """False if its client has left."""
    while sequence.made < tokens and not sequence.is_dropped:
        sequence.awaited, sequence.wake = tokens, asyncio.get_running_loop().create_future()
        await sequence.wake
    return not sequence.is_dropped


def _event(choices: list[dict[str, Any]], **more: object) -> bytes:
    chunk = {"object": "chat.completion.chunk", "choices": choices, **more}
    return f"data: {json.dumps(chunk)}\n\n".encode()


_ROLE = _event([{"index": 0, "delta": {"role": "assistant"}}])
_TOKENS = [_event([{"index": 0, "delta": {"content": f" {word}"}}]) for word in _WORDS]
