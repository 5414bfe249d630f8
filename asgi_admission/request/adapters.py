"""Work that is no HTTP request, shown to the handler as one: a block of code, or a WebSocket.

So it gets the same queue, limits, status and log line, from the same code.
"""

import asyncio
import functools
from collections.abc import Callable
from concurrent.futures import Future

from starlette.types import Message, Receive, Scope, Send

from ..host.concurrency import running_future
from .classify import Demand
from .context import LiveRequest, current
from .handler import Handler, Route
from .send import ClientGone
from .services import Services
from .tally import Tally

_NO_BODY = {"type": "http.request"}
_DISCONNECT = {"type": "http.disconnect"}
_TRY_AGAIN_LATER = 1013
_BYTES_OF_ANY_MESSAGE = 300


class Refused(Exception):
    """The work got no permit. `retry_after` is in seconds, or None if a retry is of no use."""

    def __init__(self, code: str, retry_after: float | None = None) -> None:
        super().__init__(code, retry_after)
        self.code, self.retry_after = code, retry_after

    def __str__(self) -> str:
        return f"The work was refused: {self.code}"


async def _end(send: Send, status: int = 200) -> None:
    await send(
        {"type": "http.response.start", "status": status, "headers": [(b"content-length", b"0")]}
    )
    await send({"type": "http.response.body"})


class Call:
    """One block of code. Any thread may wait for `admitted`, and call `leave`."""

    def __init__(self, demand: Demand, name: str) -> None:
        self.admitted: Future[LiveRequest] = running_future()
        self.stopped_for: str | None = None  # why it was told to stop
        self._demand, self._name = demand, name
        self._left: Future[BaseException | None] = running_future()
        self._has_asked = False

    def leave(self, error: BaseException | None) -> None:
        """With what the block raised. Before it has begun, that takes it out of the queue."""
        if not self._left.done():
            self._left.set_result(error)

    async def serve(self, services: Services) -> None:
        scope = {"type": "call", "method": "CALL", "path": self._name, "headers": []}
        route = Route(self._name, "wait", self._occupy, self._demand)
        self._handler = Handler(services, route, scope, self._receive, self._send)
        try:
            await self._handler.serve()
        except Exception as error:  # once admitted, it is the block's own
            if not self.admitted.done():
                self.admitted.set_exception(error)
        finally:
            if not self.admitted.done():
                self.admitted.set_exception(Refused(*self._handler.refusal))

    async def _occupy(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = current.get()
        assert isinstance(request, LiveRequest)
        # Nothing that is done to this task can stop the block, so only its end frees the permit.
        hold = request.holds.hold(stop=lambda _: None)  # the flag tells it
        self._left.add_done_callback(lambda _: hold.release())
        request.on_disconnect(self._note_stop)
        self.admitted.set_result(request)
        error = await asyncio.wrap_future(self._left)
        if isinstance(error, Exception):
            raise error
        if error is not None:
            raise asyncio.CancelledError
        await _end(send)

    def _note_stop(self) -> None:
        self.stopped_for = self._handler.refusal[0]

    async def _receive(self) -> Message:
        if not self._has_asked:
            self._has_asked = True
            return _NO_BODY
        await asyncio.wrap_future(self._left)
        if self.admitted.done():
            await asyncio.Event().wait()
        return _DISCONNECT

    async def _send(self, message: Message) -> None:
        pass


class Socket:
    """One WebSocket. It is read ahead of the app, or a disconnect would hide behind a message."""

    _READ_AHEAD_BYTES = 4 << 20

    def __init__(self, services: Services, scope: Scope, receive: Receive, send: Send) -> None:
        self._services, self._scope = services, scope
        self._server_receive, self._server_send = receive, send
        self._inbox: asyncio.Queue[Message] = asyncio.Queue()
        self._unread_bytes, self._was_read = 0, asyncio.Event()
        self._tally = Tally()
        self._denied_with: int | None = None  # by the app, in place of the handshake
        self._goodbye: Message | None = None
        self._servers_error: OSError | None = None
        self._has_asked = self._has_app = self._is_closed = self._is_accepted = False

    async def serve(self, route: Route) -> None:
        scope = {**self._scope, "method": "WS"}
        route = Route(route.name, route.on_disconnect, self._run_app)
        self._handler = Handler(self._services, route, scope, self._receive, self._send)
        self._handler.account.tally = self._tally
        await self._handler.serve()

    async def _receive(self) -> Message:
        if not self._has_asked:
            self._has_asked = True
            return _NO_BODY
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
        return _DISCONNECT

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
        await _end(send, self._denied_with or 200)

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
        return self._services.controller.spend(account.ticket, account.served())

    def _count(self, read: Callable[[], object]) -> None:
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
