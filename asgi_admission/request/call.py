"""A block of code under `admit()`, shown to the handler as an HTTP request.

So it gets the same queue, limits, status and log line, from the same code.
"""

import asyncio
from concurrent.futures import Future

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from ..host.concurrency import running_future
from .classify import Demand
from .context import LiveRequest, current
from .handler import Handler
from .services import Route, Services


class Refused(Exception):
    """The work got no permit. `retry_after` is in seconds, or None if a retry is of no use."""

    def __init__(self, code: str, retry_after: float | None = None) -> None:
        super().__init__(code, retry_after)
        self.code, self.retry_after = code, retry_after

    def __str__(self) -> str:
        return f"The work was refused: {self.code}"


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
        await Response()({"type": "http"}, receive, send)

    def _note_stop(self) -> None:
        self.stopped_for = self._handler.refusal[0]

    async def _receive(self) -> Message:
        if not self._has_asked:
            self._has_asked = True
            return {"type": "http.request"}
        await asyncio.wrap_future(self._left)
        if self.admitted.done():
            await asyncio.Event().wait()
        return {"type": "http.disconnect"}

    async def _send(self, message: Message) -> None:
        pass
