"""The one reader of the server's `receive()`. It keeps the body, and latches the disconnect."""

import asyncio
import io
import threading
from collections.abc import Callable
from typing import Any

from msgspec import Struct, field
from starlette.types import Message, Receive

from ..host.concurrency import COUNTS_CANCELS, Clock, Interrupts, call_on, cancels_of

_PIECE_BYTES = 1 << 20
_MAX_SURPLUS_MESSAGES = 8
# After an early answer, the rest of a body is read and dropped within these bounds.
_DISCARD_SECONDS = 30
_DISCARD_SILENCE = 5.0


class BodyRefused(Exception):
    def __init__(self, code: str) -> None:
        self.code = code


class BodyBudget:
    """The bytes of all bodies that we hold."""

    def __init__(self, max_body: int, max_buffered: int, body_timeout: float) -> None:
        self.max_body = min(max_body, max_buffered)  # a larger one could never be held
        self.taken = 0
        self.uploads: dict[Receiver, float] = {}  # that came in pieces, to when they began
        self._size, self._body_timeout = max_buffered, body_timeout
        self._lock = threading.RLock()

    @property
    def is_short(self) -> bool:
        return self.taken > self._size * 3 / 4

    def take(self, receiver: "Receiver", size: int) -> bool:
        with self._lock:
            if self.taken + size > self._size and not self._make_room(receiver, size):
                return False
            self.taken, receiver.held = self.taken + size, receiver.held + size
            return True

    def give_back(self, receiver: "Receiver") -> None:
        with self._lock:
            self.taken, receiver.held = self.taken - receiver.held, 0

    def _make_room(self, receiver: "Receiver", size: int) -> bool:
        """Uploads that have trickled for longer than the timeout give theirs up, oldest first."""
        began_by = receiver.now() - self._body_timeout
        uploads = list(self.uploads.items())
        slow = [each for each, began in uploads if began < began_by and each is not receiver]
        if self.taken - sum(each.held for each in slow) + size > self._size:
            return False
        while self.taken + size > self._size:
            self.give_back(yielding := slow.pop(0))
            call_on(yielding.loop, yielding.time_out)
        return True


class Delivery(Struct, eq=False):
    """The `receive()` of one call of the app."""

    _body: bytes | None
    _on_delivered: Callable[[], None]
    was_heard: bool = False  # the app has been given the disconnect
    _position: int = 0
    _closed: bool = False
    _listeners: asyncio.Event | None = None

    async def receive(self) -> Message:
        """A known disconnect comes without suspending, as `is_disconnected` needs."""
        if not self._closed:
            if (body := self._body) is not None:
                # In pieces, as a server does: an app that streams an upload copies each one.
                piece = body[self._position : self._position + _PIECE_BYTES]
                self._position += len(piece)
                if self._position == len(body):
                    self._body = None
                    self._on_delivered()
                return {"type": "http.request", "body": piece, "more_body": self._body is not None}
            self._listeners = self._listeners or asyncio.Event()
            await self._listeners.wait()
        self.was_heard = True
        return {"type": "http.disconnect"}

    def close(self) -> None:
        self._closed, self._body = True, None
        if self._listeners is not None:
            self._listeners.set()


class Receiver(Struct, eq=False):
    _receive: Receive
    _budget: BodyBudget
    now: Clock
    loop: asyncio.AbstractEventLoop
    _server_task: Any
    body: bytes | None = None
    keeps_body: bool = False  # once the app has it, for another call
    held: int = 0  # of the budget
    body_ended: bool = False
    is_reading: bool = False
    heard_at: float | None = None  # None until reading has begun
    _interrupts: Interrupts = field(default_factory=Interrupts)
    _earlier_cancels: int = 0
    _closed: bool = False
    _is_listening: bool = False
    _watcher: asyncio.Task[None] | None = None

    # The body

    async def read_body(self, stated_length: int | None, now: float) -> bytes | None:
        """None if the client left."""
        if stated_length and stated_length > self._budget.max_body:
            raise BodyRefused("body_too_large")
        self.heard_at, self.is_reading = now, True
        self._earlier_cancels = cancels_of(self._server_task)
        try:
            chunk = await self._next_chunk()
            if chunk is not None:
                self._hold(chunk, 0)
                self.body = bytes(chunk) if self.body_ended else await self._collect(chunk, now)
            return self.body
        except asyncio.CancelledError:
            if self._interrupts.take_back(self._server_task):
                raise BodyRefused("body_timeout") from None
            raise
        finally:
            self.is_reading = False
            if self._interrupts:
                self._interrupts.take_back(self._server_task)

    def time_out(self) -> None:
        if self.is_reading:
            self._interrupts.interrupt(self._server_task, self._earlier_cancels)

    def excuse(self, seconds: float, now: float) -> None:
        if self.heard_at is not None:
            self.heard_at = min(now, self.heard_at + seconds)
        if self in self._budget.uploads:
            self._budget.uploads[self] += seconds

    async def _collect(self, first: bytes, began: float) -> bytes | None:
        self._budget.uploads[self] = began
        # It hands over its bytes with no copy, which would pause the loop.
        with io.BytesIO() as body:
            try:
                body.write(first)
                while not self.body_ended:
                    self.heard_at = self.now()
                    if (chunk := await self._next_chunk()) is None:
                        return None
                    self._hold(chunk, body.tell())
                    body.write(chunk)
                return body.getvalue()
            finally:
                del self._budget.uploads[self]

    def _hold(self, chunk: bytes, so_far: int) -> None:
        if so_far + len(chunk) > self._budget.max_body:
            raise BodyRefused("body_too_large")
        if not self._budget.take(self, len(chunk)):
            raise BodyRefused("queue_full")

    def deliver(self) -> Delivery:
        return Delivery(self.body, self._delivered)

    def _delivered(self) -> None:
        if not self.keeps_body:
            self.release_body()

    def release_body(self) -> None:
        self.body = None
        if self.held:
            self._budget.give_back(self)

    async def discard_body(self, on_close: Callable[[], None]) -> None:
        """With a body unread, a server hangs, or breaks the pipe of a client that has yet to read
        its answer."""
        self.watch(on_close)
        began = self.heard_at = self.now()
        while not (self.body_ended or self._closed):
            if self.now() >= min(began + _DISCARD_SECONDS, self.heard_at + _DISCARD_SILENCE):
                return
            await asyncio.sleep(0.005)

    # The disconnect

    def watch(self, on_close: Callable[[], None]) -> None:
        """Listens for it in a task of its own, while the server's has other work."""
        if self._watcher is None and not self._closed:
            self._watcher = asyncio.create_task(self._read_until_closed(on_close))

    async def listen(self, on_close: Callable[[], None]) -> None:
        """The same in the server's task, which saves one, until `stop_listening`."""
        # Granian's own tasks cannot be cancelled, and it drops bytes if a read is.
        if not COUNTS_CANCELS or type(self._server_task) is not asyncio.Task or self.keeps_body:
            self.watch(on_close)
        if self._watcher is not None or self._closed:
            return
        self._is_listening = True
        try:
            await self._read_until_closed(on_close)
        except asyncio.CancelledError:
            if not self._interrupts.take_back(self._server_task):
                raise
        finally:
            self._is_listening = False
            if self._interrupts:
                self._interrupts.take_back(self._server_task)

    def stop_listening(self) -> None:
        if self._is_listening:
            self._interrupts.interrupt(self._server_task, self._earlier_cancels)

    def stop_watching(self) -> asyncio.Task[None] | None:
        """Returns the task that is yet to end."""
        watcher, self._watcher = self._watcher, None
        return watcher if watcher is not None and watcher.cancel() else None

    async def _read_until_closed(self, on_close: Callable[[], None]) -> None:
        surplus = 0
        while surplus < _MAX_SURPLUS_MESSAGES:  # a test double may repeat the body for ever
            surplus += self.body_ended
            try:
                chunk = await self._next_chunk()
            except Exception:
                return  # the server cannot tell us of a disconnect, which is no sign of one
            if chunk is None:
                self._closed = True
                on_close()
                return
            self.heard_at = self.now()

    async def _next_chunk(self) -> bytes | None:
        try:
            message = await self._receive()
        except OSError:
            return None
        if message["type"] == "http.disconnect":
            return None
        self.body_ended |= not message.get("more_body", False)
        chunk: bytes = message.get("body", b"")
        return chunk
