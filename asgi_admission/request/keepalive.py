"""Keeps the connection of a waiter that asked for an event stream from looking idle.

That takes sending a 200 before anybody knows the answer. So this stands in for the server's
`send`, and turns whatever the real response is into events of the stream that has begun.
"""

import asyncio
from collections.abc import Awaitable, Callable

from starlette.types import Message, Send

from ..protocols.refusal import as_event
from .headers import read_headers
from .response import is_last

_COMMENT = {"type": "http.response.body", "body": b": keep-alive\n\n", "more_body": True}
_MAX_KEPT_BYTES = 16 << 20


class KeepAlive:
    def __init__(self, server_send: Send, path: str) -> None:
        self.has_begun = False
        self._server_send, self._path = server_send, path
        self._task: asyncio.Task[None] | None = None
        self._status = 200
        self._kept: bytearray | None = None  # a response that is no event stream, until its end

    def start(self, interval: float, opening: Callable[[], Awaitable[Message]]) -> None:
        if self._task is None or not self.has_begun:
            self._task = asyncio.create_task(self._keep_sending(interval, opening))

    def wait_is_over(self) -> None:
        """If nothing has gone out, the response can still have its own status."""
        if not self.has_begun:
            self.stop()

    def stop(self) -> asyncio.Task[None] | None:
        """Returns the task that is yet to end."""
        return self._task if self._task is not None and self._task.cancel() else None

    async def send(self, message: Message) -> None:
        if not self.has_begun:
            return await self._server_send(message)
        if message["type"] == "http.response.start":
            kind = read_headers(message["headers"]).get(b"content-type", b"")
            self._status = message["status"]
            self._kept = None if self._status == 200 and b"event-stream" in kind else bytearray()
            return None
        self.stop()  # a comment within one of the app's events would break it
        if self._kept is None:
            return await self._server_send(message)
        self._kept += message.get("body", b"")[: _MAX_KEPT_BYTES - len(self._kept)]
        if is_last(message):
            event = as_event(self._path, self._status, bytes(self._kept))
            await self._server_send({"type": "http.response.body", "body": event})
        return None

    async def _keep_sending(
        self, interval: float, opening: Callable[[], Awaitable[Message]]
    ) -> None:
        await asyncio.sleep(interval)
        try:
            start, self.has_begun = await opening(), True
            await self._server_send(start)
            while True:
                await self._server_send(dict(_COMMENT))
                await asyncio.sleep(interval)
        except (OSError, RuntimeError):
            pass  # its client has left, which `receive()` reports too
