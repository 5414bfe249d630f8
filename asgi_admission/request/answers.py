"""What we send in the app's place: refusals, the end of a request that we stop, and keep-alives."""

import asyncio
import contextlib
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from ..protocols.layers import is_behind_base_http
from ..protocols.refusal import as_event, quota_headers, refusal
from .headers import read_headers
from .receive import Receiver
from .record import Account
from .response import is_last
from .send import Sender
from .services import Services

_BODY = "http.response.body"
_EVENT_STREAM = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)
_EVENT = re.compile(rb"(data|event|id|retry)?:")
_MAX_KEPT_BYTES = 16 << 20


@dataclass
class Answers:
    _services: Services
    _scope: Scope
    _account: Account
    _receiver: Receiver
    sender: Sender
    _on_close: Callable[[], None]
    retry_after: float | None = None
    _keepalive: asyncio.Task[None] | None = None
    _events: "_AsEvents | None" = None

    @property
    def has_only_kept_alive(self) -> bool:
        return self._events is not None and not self._events.has_output

    def keep_scope(self) -> None:
        """As it is before routers change it, to find the way to a mounted app's CORS later."""
        self._scope = dict(self._scope)

    async def refuse(self, code: str) -> None:
        await self.send(await self._messages(code))

    async def send(self, messages: list[Message]) -> None:
        """If a body is still arriving, the answer goes first and ends only after that."""
        receiver, send = self._receiver, self.sender.send
        receiver.release_body()
        if not receiver.body_ended and self._account.is_http:
            if self._scope.get("http_version", "1.1") < "2":
                messages[0]["headers"] = [*messages[0]["headers"], (b"connection", b"close")]
            # To read would only invite an upload that has not begun.
            if receiver.heard_at is not None or not self._account.caller.waits_to_upload():
                if "granian.asgi" in sys.modules:  # it closes once the declared length has gone
                    headers = messages[0]["headers"]
                    messages[0]["headers"] = [h for h in headers if h[0] != b"content-length"]
                for message in messages:
                    await send({**message, "more_body": True} if "body" in message else message)
                await receiver.discard_body(self._on_close)
                messages = [{"type": _BODY}]
        for message in messages:
            await send(message)

    async def break_in(self, code: str) -> None:
        """Past the app's muted `send`. A response that has begun can only be broken off, unless it
        is a stream of events."""
        start, end = await self._messages(code)
        if not self.sender.has_begun or self.has_only_kept_alive:
            start["headers"] = [*start["headers"], *self._own_headers()]
            await self._forward(start)
        elif self._account.response.is_plain_event_stream:
            event = as_event(self._account.record.path, start["status"], end["body"])
            end["body"] = b"\n\n" + event  # the app may have been in the middle of one
        else:
            return
        await self._forward(end)

    async def answer_nobody(self, server_receive: Receive) -> None:
        """BaseHTTPMiddleware raises if nothing is sent, even to a client that has left."""
        is_silent = self._account.is_http and not self._account.kept_alive
        if is_silent and is_behind_base_http(self._scope, server_receive):
            await Response(status_code=499)(self._scope, server_receive, self._forward)

    def keep_alive(self, interval: float) -> None:
        if not self._account.kept_alive:
            self._keepalive = asyncio.create_task(self._keep_sending(interval))

    def stop_keeping_alive(self) -> asyncio.Task[None] | None:
        """Returns the task that is yet to end."""
        return self._keepalive if self._keepalive and self._keepalive.cancel() else None

    async def _keep_sending(self, interval: float) -> None:
        await asyncio.sleep(interval)
        scope, send = self._scope, self.sender.server_send
        start = await self._services.cors.start_of(
            scope, 200, [*_EVENT_STREAM, *self._own_headers()]
        )
        # It will be too late to say that the stream is compressed.
        scope["headers"] = [each for each in scope["headers"] if each[0] != b"accept-encoding"]
        self._account.kept_alive = True
        self._events = _AsEvents(send, scope["path"], self.stop_keeping_alive)
        self.sender.server_send = self._events.send
        with contextlib.suppress(OSError, RuntimeError):  # `receive()` reports a lost client too
            await send(start)
            while True:
                await send({"type": _BODY, "body": b": keep-alive\n\n", "more_body": True})
                await asyncio.sleep(interval)

    async def _messages(self, code: str) -> list[Message]:
        account, reject_status = self._account, self._services.settings.reject_status
        refused = refusal(code, self._scope["path"], reject_status, account.ticket.retry_after)
        self.retry_after = refused.retry_after
        headers = Response(refused.body, headers=refused.headers).raw_headers
        start = await self._services.cors.start_of(self._scope, refused.status, headers)
        return [start, {"type": _BODY, "body": refused.body}]

    def _own_headers(self) -> list[tuple[bytes, bytes]]:
        record, quota = self._account.record, self._account.ticket.quota
        of_quota = quota_headers(record.path, quota) if quota else []
        return [(b"x-request-id", record.request_id.encode()), *of_quota]

    async def _forward(self, message: Message) -> None:
        await self.sender.forward(message, self._services.now())


@dataclass
class _AsEvents:
    """A keep-alive takes sending a 200 before anybody knows the answer. So this stands in for the
    server's `send`, and turns whatever the real response is into events of that stream."""

    _server_send: Send
    _path: str
    _on_body: Callable[[], object]
    has_output: bool = False
    _status: int = 200
    _kept: bytearray | None = None  # a response that is no event stream, until its end

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            kind = read_headers(message["headers"]).get(b"content-type", b"")
            self._status = message["status"]
            self._kept = None if self._status == 200 and b"event-stream" in kind else bytearray()
            return
        if self._status == 200 and not self._kept and _EVENT.match(message.get("body", b"")):
            self._kept = None  # events that the app has not labelled as such
        if self._kept is not None:
            self._kept += message.get("body", b"")[: _MAX_KEPT_BYTES - len(self._kept)]
            if not is_last(message):
                return
            message = {"type": _BODY, "body": as_event(self._path, self._status, bytes(self._kept))}
        self.has_output = True
        self._on_body()  # a comment within one of the app's events would break it
        await self._server_send(message)
