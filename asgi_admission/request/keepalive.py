"""Keeps a stream's connection from falling silent until the first bytes of its answer.

That can take sending a 200 before anybody knows the answer. So this stands in for the server's
`send`, and turns whatever the real response is into events of that stream.
"""

import asyncio
import contextlib
import re
from collections.abc import Awaitable, Callable

from starlette.types import Message, Send

from ..protocols.refusal import Headers
from .account import Account
from .headers import read_headers
from .response import is_last

_BODY = "http.response.body"
_EVENT_STREAM = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)
# Strict clients reject an event that their API lacks, so only those who need one get one.
_AS_COMMENT = b": keep-alive\n\n"
_AS_EVENT = b'event: keepalive\ndata: {"type": "keepalive"}\n\n'
_EVENT = re.compile(rb"(data|event|id|retry)?:")
_MAX_KEPT_BYTES = 16 << 20


class KeepAlive:
    def __init__(
        self,
        send: Send,
        account: Account,
        make_start: Callable[[int, Headers], Awaitable[Message]],
        interval: float,
    ) -> None:
        self.has_output = False
        self._server_send, self._account, self._make_start = send, account, make_start
        self._has_started = False
        self._status = 200
        self._kept: bytearray | None = None  # a response that is no event stream, until its end
        self._sending = asyncio.Lock()
        self.task = asyncio.create_task(self._keep_sending(interval))

    async def send(self, message: Message) -> None:
        if self.has_output:
            return await self._server_send(message)
        async with self._sending:
            if message["type"] == "http.response.start":
                await self._send_start(message)
            else:
                await self._send_body(message)
        return None

    async def _keep_sending(self, interval: float) -> None:
        account = self._account
        body = _AS_EVENT if account.caller.ignores_comments() else _AS_COMMENT
        with contextlib.suppress(OSError, RuntimeError):  # `receive()` reports a lost client too
            while True:
                await asyncio.sleep(interval)
                async with self._sending:
                    if not self._has_started:
                        headers = account.with_own_headers(list(_EVENT_STREAM))
                        start = await self._make_start(200, headers)
                        self._has_started = account.kept_alive = True
                        await self._server_send(start)
                    await self._server_send({"type": _BODY, "body": body, "more_body": True})

    async def _send_start(self, start: Message) -> None:
        headers = read_headers(start["headers"])
        is_events = start["status"] == 200 and b"event-stream" in headers.get(b"content-type", b"")
        if self._account.kept_alive:
            self._status, self._kept = start["status"], None if is_events else bytearray()
            return
        # It is in time to have its own status and headers.
        self._has_started = True
        if not is_events or b"content-length" in headers or b"content-encoding" in headers:
            self._end()
        await self._server_send(start)

    async def _send_body(self, message: Message) -> None:
        body = message.get("body", b"")
        if self._status == 200 and not self._kept and _EVENT.match(body):
            self._kept = None  # events that the app has not labelled as such
        if self._kept is not None:
            self._kept += body[: _MAX_KEPT_BYTES - len(self._kept)]
            if not is_last(message):
                return
            events = self._account.closing_events(self._status, bytes(self._kept))
            message = {"type": _BODY, "body": events}
        if body or is_last(message):
            self._end()  # a comment within one of the app's events would break it
        await self._server_send(message)

    def _end(self) -> None:
        self.has_output = True
        self.task.cancel()
