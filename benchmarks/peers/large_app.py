"""An app that does next to nothing with huge bodies, so that a pause is the middleware's.

Asked to, it parses the body first, as every real server does.
"""

import asyncio
import time

from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from ..load import CHAT
from .model_app import chunks

START_WATCH, STOP_WATCH = "/watch/start", "/watch/stop"
_TICK_SECONDS = 0.002
_PIECE = b"The permit covers the work and not the headers. " * 1365  # 64 KiB
_OPENING = b'{"choices":[{"index":0,"finish_reason":"length","message":{"content":"'
_CLOSING = b'"}}],"usage":{"prompt_tokens":512,"completion_tokens":1000}}'


class PauseWatch:
    async def start(self):
        self._longest, self._last = 0, time.perf_counter()
        self._tick()

    async def stop(self):
        self._timer.cancel()
        return max(self._longest, time.perf_counter() - self._last)

    def _tick(self):
        now = time.perf_counter()
        self._longest, self._last = max(self._longest, now - self._last), now
        self._timer = asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)


def add_routes(app, gated):
    watch = PauseWatch()
    app.post(CHAT)(gated(chat))
    app.get(START_WATCH)(watch.start)
    app.get(STOP_WATCH)(watch.stop)


async def chat(request: Request, reply: str = "whole", size: int = 0, parse: bool = False):
    if parse:
        await request.json()
    async for _ in request.stream():
        pass
    if reply == "stream":
        head = {"id": "chatcmpl-0", "created": 0, "model": "model"}
        return StreamingResponse(chunks(head, size), media_type="text/event-stream")
    pieces = [_OPENING, *[_PIECE] * (size // len(_PIECE)), _CLOSING]
    if reply == "whole":
        body = await asyncio.to_thread(b"".join, pieces)  # a large join lets go of the GIL
        return Response(body, media_type="application/json")
    return StreamingResponse(_one_at_a_time(pieces), media_type="application/json")


async def _one_at_a_time(pieces):
    for piece in pieces:
        await asyncio.sleep(0)
        yield piece
