"""The one reader of the server's `receive()`. It keeps the body, and latches the disconnect."""

import asyncio
import io
import threading
from collections.abc import Callable
from typing import Any

from msgspec import Struct, field
from starlette.types import Message, Receive

from ..process.concurrency import COUNTS_CANCELS, Clock, Interrupts, cancels_of
from .headers import Caller

_DISCARD_SECONDS = 1
_DISCARD_SILENCE = 0.1
_MAX_SURPLUS_MESSAGES = 8


class BodyRefused(Exception):
    def __init__(self, code: str) -> None:
        self.code = code


class BodyBudget:
    """The bytes of all bodies that we hold."""

    def __init__(self, max_body: int, max_buffered: int) -> None:
        self.max_body = min(max_body, max_buffered)  # a larger one could never be held
        self.free = max_buffered
        self._lock = threading.Lock()

    def take(self, size: int) -> bool:
        with self._lock:
            if size > self.free:
                return False
            self.free -= size
            return True

    def give_back(self, size: int) -> None:
        with self._lock:
            self.free += size


class Receiver(Struct, eq=False):
    _receive: Receive
    _budget: BodyBudget
    _now: Clock
    _server_task: Any
    _interrupts: Interrupts = field(default_factory=Interrupts)
    _earlier_cancels: int = 0
    body_ended: bool = False
    is_reading: bool = False
    heard_at: float | None = None  # None until reading has begun
    _body: bytes | None = None
    _held: int = 0
    _closed: bool = False
    _is_listening: bool = False
    _listeners: asyncio.Event | None = None
    _watcher: asyncio.Task[None] | None = None

    async def read_body(self, stated_length: int | None, now: float) -> bytes | None:
        """None if the client left."""
        if stated_length and stated_length > self._budget.max_body:
            raise BodyRefused("body_too_large")
        self.heard_at, self.is_reading = now, True
        self._earlier_cancels = cancels_of(self._server_task)
        try:
            chunk = await self._next_chunk()
            if chunk is not None:
                self._hold(chunk)
                self._body = bytes(chunk) if self.body_ended else await self._collect(chunk)
            return self._body
        except asyncio.CancelledError:
            if self._interrupts.take_back(self._server_task):
                raise BodyRefused("body_timeout") from None
            raise
        finally:
            self.is_reading = False
            if self._interrupts:
                self._interrupts.take_back(self._server_task)

    def time_out(self) -> None:
        self._interrupts.interrupt(self._server_task, self._earlier_cancels)

    async def _collect(self, first: bytes) -> bytes | None:
        body = io.BytesIO()  # it hands over its bytes with no copy, which would pause the loop
        body.write(first)
        while not self.body_ended:
            self.heard_at = self._now()
            chunk = await self._next_chunk()
            if chunk is None:
                return None
            self._hold(chunk)
            body.write(chunk)
        return body.getvalue()

    def _hold(self, chunk: bytes) -> None:
        size = len(chunk)
        if self._held + size > self._budget.max_body:
            raise BodyRefused("body_too_large")
        if not self._budget.take(size):
            raise BodyRefused("queue_full")
        self._held += size

    async def discard_body(self, caller: Caller, on_close: Callable[[], None]) -> None:
        """Before an early answer: with a body unread, some servers hang or break the pipe."""
        self.release_body()
        if self.body_ended or (caller.waits_to_upload() and self.heard_at is None):
            return  # reading would only invite the upload
        self.watch(on_close)  # it goes on discarding while the answer is sent
        began = self.heard_at = self._now()
        while not (self.body_ended or self._closed):
            give_up = min(began + _DISCARD_SECONDS, self.heard_at + _DISCARD_SILENCE)
            if self._now() >= give_up:
                return
            await asyncio.sleep(0.005)

    async def receive(self) -> Message:
        """The app's. A known disconnect comes without suspending, as `is_disconnected` needs."""
        if not self._closed:
            if (body := self._body) is not None:
                self.release_body()
                return {"type": "http.request", "body": body, "more_body": False}
            self._listeners = self._listeners or asyncio.Event()
            await self._listeners.wait()
        return {"type": "http.disconnect"}

    def release_body(self) -> None:
        self._body = None
        if self._held:
            self._budget.give_back(self._held)
            self._held = 0

    def close(self) -> None:
        """From now on the app's `receive()` returns the disconnect."""
        self._closed = True
        if self._listeners is not None:
            self._listeners.set()

    def watch(self, on_close: Callable[[], None]) -> None:
        """Listens for the disconnect in a task of its own, while the server's has other work."""
        if self._watcher is None and not self._closed:
            self._watcher = asyncio.create_task(self._read_until_closed(on_close))

    async def listen(self, on_close: Callable[[], None]) -> None:
        """The same in the server's task, which saves one, until `stop_listening`."""
        # Granian's own tasks cannot be cancelled.
        if not COUNTS_CANCELS or type(self._server_task) is not asyncio.Task:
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
                on_close()
                self.close()
                return
            self.heard_at = self._now()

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
