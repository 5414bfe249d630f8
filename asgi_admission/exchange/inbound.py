"""The one reader of the server's `receive()`. It keeps the body, and latches the disconnect."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable

import anyio
from starlette.types import Message, Receive

from .caller import whole_number
from .watchdog import Watchdog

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


class Inbound:
    def __init__(
        self,
        receive: Receive,
        headers: dict[str, str],
        budget: BodyBudget,
        on_close: Callable[[], None],
    ) -> None:
        self.body_ended = False
        self._receive = receive
        self._headers = headers
        self._budget = budget
        self._on_close = on_close
        self._body: bytes | None = None
        self._held = 0
        self._reading_began = False
        self._closed = asyncio.Event()
        self._heard = asyncio.Event()
        self._watcher: asyncio.Task[None] | None = None

    async def read_body(self, timeout: float) -> bytes | None:
        """None if the client left."""
        if (whole_number(self._headers.get("content-length")) or 0) > self._budget.max_body:
            raise BodyRefused("body_too_large")
        self._reading_began = True
        with anyio.CancelScope() as reading:
            silence = Watchdog(timeout, reading.cancel)
            try:
                self._body = await self._collect(silence)
            finally:
                silence.close()
        if reading.cancelled_caught:
            raise BodyRefused("body_timeout")
        if self._body is not None:
            self._watch()
        return self._body

    async def _collect(self, silence: Watchdog) -> bytes | None:
        body = bytearray()
        while not self.body_ended:
            silence.restart(time.monotonic())
            chunk = await self._next_chunk()
            if chunk is None:
                return None
            if self._held + len(chunk) > self._budget.max_body:
                raise BodyRefused("body_too_large")
            if not self._budget.take(len(chunk)):
                raise BodyRefused("queue_full")
            self._held += len(chunk)
            if self.body_ended and not body:
                return bytes(chunk)
            body += chunk
        return bytes(body)

    async def discard_body(self) -> None:
        """Before an early answer: with a body unread, some servers hang or break the pipe."""
        self.release_body()
        unsent = self._headers.get("expect", "").lower() == "100-continue"
        if self.body_ended or (unsent and not self._reading_began):
            return  # reading would only invite the upload
        self._watch()  # it goes on discarding while the answer is sent
        with anyio.move_on_after(_DISCARD_SECONDS), contextlib.suppress(TimeoutError):
            while not (self.body_ended or self._closed.is_set()):
                self._heard.clear()
                with anyio.fail_after(_DISCARD_SILENCE):
                    await self._heard.wait()

    async def receive(self) -> Message:
        """The app's. A known disconnect comes without suspending, as `is_disconnected` needs."""
        if self._body is not None and not self._closed.is_set():
            body = self._body
            self.release_body()
            return {"type": "http.request", "body": body, "more_body": False}
        await self._closed.wait()
        return {"type": "http.disconnect"}

    def release_body(self) -> None:
        self._budget.give_back(self._held)
        self._body, self._held = None, 0

    def close(self) -> None:
        """From now on the app's `receive()` returns the disconnect."""
        self._closed.set()
        self._heard.set()

    def stop_watching(self) -> asyncio.Task[None] | None:
        """Returns the task that is yet to end."""
        if self._watcher is not None and self._watcher.cancel():
            return self._watcher
        return None

    def _watch(self) -> None:
        self._watcher = self._watcher or asyncio.create_task(self._read_until_closed())

    async def _read_until_closed(self) -> None:
        surplus = 0
        while surplus < _MAX_SURPLUS_MESSAGES:  # a test double may repeat the body for ever
            surplus += self.body_ended
            try:
                if await self._next_chunk() is None:
                    return
            except Exception:
                return  # the server cannot tell us of a disconnect, which is no sign of one
            self._heard.set()

    async def _next_chunk(self) -> bytes | None:
        try:
            message = await self._receive()
        except OSError:
            message = {"type": "http.disconnect"}
        if message["type"] == "http.disconnect":
            self._on_close()
            self.close()
            return None
        self.body_ended |= not message.get("more_body", False)
        chunk: bytes = message.get("body", b"")
        return chunk
