"""What we send in the app's place: refusals, the end of a request that we stop, and keep-alives."""

import functools
import sys
from dataclasses import dataclass

from starlette.responses import Response
from starlette.types import Message, Receive, Scope

from ..host.layers import is_behind_base_http
from ..protocols.refusal import refusal
from .account import Account
from .keepalive import KeepAlive
from .receive import Receiver
from .send import Sender
from .services import Services

_BODY = "http.response.body"


@dataclass
class Answers:
    _services: Services
    _scope: Scope  # as it was before routers changed it, to find the way to a mounted app's CORS
    _account: Account
    _receiver: Receiver
    sender: Sender
    retry_after: float | None = None
    keepalive: KeepAlive | None = None

    @property
    def has_only_kept_alive(self) -> bool:
        return self._account.kept_alive and not (self.keepalive and self.keepalive.has_output)

    def keep_alive(self, apps_scope: Scope, interval: float) -> None:
        account, services = self._account, self._services
        if self.keepalive is not None:  # it was preempted
            return
        # Once a keep-alive has gone out, it is too late to say that the stream is compressed.
        apps_scope["headers"] = [h for h in apps_scope["headers"] if h[0] != b"accept-encoding"]
        if services.settings.deadlines and services.now() + interval < account.ticket.answer_by:
            account.ticket.answer_by = account.arrived + account.caller.patience_when_kept_alive()
        make_start = functools.partial(services.cors.start_of, self._scope)
        self.keepalive = KeepAlive(self.sender.server_send, account, make_start, interval)
        self.sender.server_send = self.keepalive.send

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
                await receiver.discard_body()
                messages = [{"type": _BODY}]
        for message in messages:
            await send(message)

    async def break_in(self, code: str) -> None:
        """Past the app's muted `send`. A response that has begun can only be broken off, unless it
        is a stream of events."""
        account, (start, end) = self._account, await self._messages(code)
        if not self.sender.has_begun or self.has_only_kept_alive:
            await self._forward({**start, "headers": account.with_own_headers(start["headers"])})
        elif account.response.is_plain_event_stream:
            # The app may have been in the middle of one.
            end["body"] = b"\n\n" + account.closing_events(start["status"], end["body"])
        else:
            return
        await self._forward(end)

    async def answer_nobody(self, server_receive: Receive) -> None:
        """BaseHTTPMiddleware raises if nothing is sent, even to a client that has left."""
        is_silent = self._account.is_http and not self._account.kept_alive
        if is_silent and is_behind_base_http(self._scope, server_receive):
            await Response(status_code=499)(self._scope, server_receive, self._forward)

    async def _messages(self, code: str) -> list[Message]:
        account, reject_status = self._account, self._services.settings.reject_status
        refused = refusal(code, self._scope["path"], reject_status, account.ticket.retry_after)
        self.retry_after = refused.retry_after
        headers = Response(refused.body, headers=refused.headers).raw_headers
        start = await self._services.cors.start_of(self._scope, refused.status, headers)
        return [start, {"type": _BODY, "body": refused.body}]

    async def _forward(self, message: Message) -> None:
        await self.sender.forward(message, self._services.now())
