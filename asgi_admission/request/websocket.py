"""A WebSocket, shown to the handler as one HTTP request whose tokens are those of all its turns."""

import asyncio
import functools
from collections.abc import Callable

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from ..protocols.reply import ReplyReader
from ..protocols.tokens import Usage
from .closing import served
from .context import LiveRequest, current
from .handler import Handler
from .send import ClientGone
from .services import Route, Services

_TRY_AGAIN_LATER = 1013
_BYTES_OF_ANY_MESSAGE = 300
_BYTES_A_TOKEN = 4


class Socket:
    """One WebSocket. It is read ahead of the app, or a disconnect would hide behind a message."""

    _READ_AHEAD_BYTES = 4 << 20

    def __init__(self, services: Services, scope: Scope, receive: Receive, send: Send) -> None:
        self._services, self._scope = services, scope
        self._server_receive, self._server_send = receive, send
        self._inbox: asyncio.Queue[Message] = asyncio.Queue()
        self._unread_bytes, self._was_read = 0, asyncio.Event()
        self._tally = TurnCounter()
        self._denied_with: int | None = None  # by the app, in place of the handshake
        self._goodbye: Message | None = None
        self._servers_error: OSError | None = None
        self._has_asked = self._has_app = self._is_closed = self._is_accepted = False

    async def serve(self, route: Route) -> None:
        scope = {**self._scope, "method": "WS"}
        route = Route(route.name, route.on_disconnect, self._run_app)
        self._handler = Handler(self._services, route, scope, self._receive, self._send)
        await self._handler.serve()

    async def _receive(self) -> Message:
        if not self._has_asked:
            self._has_asked = True
            return {"type": "http.request"}
        while (message := await self._server_receive())["type"] != "websocket.disconnect":
            self._inbox.put_nowait(message)
            self._unread_bytes += _size_of(message)
            while self._unread_bytes > self._READ_AHEAD_BYTES:
                self._was_read.clear()
                await self._was_read.wait()
        self._goodbye = message
        if self._is_closed:  # the app has said goodbye first
            self._wake_app()
            await asyncio.Event().wait()
        # Its code says nothing: uvicorn gives a lost connection 1005, hypercorn a goodbye 1006.
        if self._is_accepted:
            self._handler.account.leaving_is_success = True
        return {"type": "http.disconnect"}

    async def _send(self, message: Message) -> None:
        if not message["type"].startswith("websocket."):
            return await self._refuse(message)
        try:
            return await self._server_send(message)
        except OSError as error:
            self._servers_error = error
            raise

    async def _refuse(self, message: Message) -> None:
        """Once the app has the socket, only being told to stop is worth a word."""
        is_start = message["type"] == "http.response.start"
        is_over = self._is_closed or self._denied_with
        if is_over or (self._has_app and message.get("status", 200) == 200):
            return
        if not self._has_app and "websocket.http.response" in (self._scope.get("extensions") or ()):
            await self._server_send({**message, "type": f"websocket.{message['type']}"})
        elif is_start:
            self._is_closed, reason = True, self._handler.refusal[0]
            if not self._is_accepted:  # else the server would answer 403, with no code
                await self._server_send({"type": "websocket.accept"})
            close = {"type": "websocket.close", "code": _TRY_AGAIN_LATER, "reason": reason}
            await self._server_send(close)

    async def _run_app(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._has_app, request = True, current.get()
        assert isinstance(request, LiveRequest)
        request.on_disconnect(self._wake_app)
        own_scope = {name: value for name, value in scope.items() if name != "method"}
        try:
            await self._services.app(
                own_scope, functools.partial(self._app_receive, request), self._app_send
            )
        finally:
            self._count(self._tally.end_turn)
        await Response(status_code=self._denied_with or 200)({"type": "http"}, receive, send)

    def _wake_app(self) -> None:
        self._goodbye = self._goodbye or {"type": "websocket.disconnect", "code": _TRY_AGAIN_LATER}
        self._inbox.put_nowait(self._goodbye)

    async def _app_receive(self, request: LiveRequest) -> Message:
        message = (
            self._goodbye if self._goodbye and self._inbox.empty() else await self._inbox.get()
        )
        if message["type"] == "websocket.disconnect":
            request.has_heard = True
            return message
        self._unread_bytes -= _size_of(message)
        self._was_read.set()
        self._tally.note_question(message)
        # The turn that empties a quota ends in peace. The next is not begun.
        if self._tally.is_between_turns and not self._spend() and self._handler.dismiss("quota"):
            return await self._app_receive(request)
        return message

    def _spend(self) -> bool:
        """Charges the turns so far to the tenant's quota. Whether any of that is left."""
        account = self._handler.account
        account.of_turns, account.is_estimated = self._tally.usage, not self._tally.is_exact
        return self._services.controller.spend(account.ticket, served(account))

    def _count(self, read: Callable[[], bool]) -> None:
        try:
            has_ended_a_turn = read()
        except Exception as error:
            self._services.log.warn("parser_failed", "A response could not be read.", error)
        else:
            if has_ended_a_turn:
                self._spend()

    async def _app_send(self, message: Message) -> None:
        self._is_accepted |= message["type"] == "websocket.accept"
        if self._is_closed and self._goodbye:
            return
        self._is_closed |= message["type"] == "websocket.close"
        if not self._is_accepted:
            self._denied_with = self._denied_with or message.get("status", 403)
        self._count(lambda: self._tally.note_event(message))
        if not await self._handler.forward(message):
            raise self._servers_error or ClientGone  # a server knows its own, and logs none


def _size_of(message: Message) -> int:
    return _BYTES_OF_ANY_MESSAGE + len(message.get("bytes") or message.get("text") or "")


class TurnCounter:
    """Adds up the turns, each of which is a reply's stream of events."""

    def __init__(self) -> None:
        self.usage: Usage | None = None
        self.is_exact = True
        self._begin_turn()

    @property
    def is_between_turns(self) -> bool:
        return self.usage is not None and not self._reader.facts.has_output

    def note_question(self, message: Message) -> None:
        self._asked_bytes += len(message.get("text") or "")

    def note_event(self, message: Message) -> bool:
        """Whether it has ended a turn."""
        event = message.get("bytes") or (message.get("text") or "").encode(errors="replace")
        if not event.startswith(b"{"):
            return False
        self._reader.feed(event.replace(b"\n", b" ") + b"\n")
        if b'"usage"' not in event:
            return False
        usage = self._reader.facts.reported()
        is_last = self._reader.facts.ended or usage.finish_reason or b'"response.done"' in event
        return bool(is_last) and self.end_turn()

    def end_turn(self) -> bool:
        """Whether any turn has had tokens. What this one has not reported is estimated, so
        leaving before its end is not free."""
        facts = self._reader.facts
        turn, before = facts.reported(), self.usage or Usage()
        if facts.has_output and None in (turn.prompt_tokens, turn.completion_tokens):
            self.is_exact = False
            turn = turn.over(Usage(self._asked_bytes // _BYTES_A_TOKEN, facts.estimated_output()))
        if turn.completion_tokens is not None:
            self.usage = Usage(
                _sum(before.prompt_tokens, turn.prompt_tokens),
                _sum(before.completion_tokens, turn.completion_tokens),
                _sum(before.reasoning_tokens, turn.reasoning_tokens),
                _sum(before.cached_tokens, turn.cached_tokens),
                turn.finish_reason,
            )
        self._begin_turn()
        return self.usage is not None

    def _begin_turn(self) -> None:
        self._reader, self._asked_bytes = ReplyReader("application/x-ndjson", ""), 0


def _sum(first: int | None, second: int | None) -> int | None:
    return second if first is None else first + (second or 0)
