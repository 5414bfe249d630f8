"""The one reader of the server's `receive()`, and the `receive()` that the app is given.

It keeps the body, within the room that all bodies share, and latches the disconnect.
"""

import asyncio
import io
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

from msgspec import Struct, field
from starlette.types import Message, Receive

from ..host.concurrency import COUNTS_CANCELS, Clock, Interrupts, call_on, cancels_of, ignore

_PIECE_BYTES = 1 << 20
_WHOLE_BYTES = 4 << 20  # an agent's prompt passes with no copy
_MAX_SURPLUS_MESSAGES = 8
# After an early answer, the rest of a body is read and dropped within these bounds.
_DISCARD_SECONDS = 30
_DISCARD_SILENCE = 5.0
_OBSERVED_SILENCE = 0.25  # an upload that pauses for longer may be waiting for the app


class BodyRefused(Exception):
    def __init__(self, code: str) -> None:
        self.code = code


class BodyBudget:
    """The bytes of all bodies that we hold."""

    def __init__(self, max_body: int, max_buffered: int, body_timeout: float) -> None:
        self.max_body = min(max_body, max_buffered)  # a larger one could never be held
        self.taken = 0
        self._held: dict[Receiver, int] = {}
        self._size, self._body_timeout = max_buffered, body_timeout
        self._lock = threading.RLock()

    @property
    def is_short(self) -> bool:
        return self.taken > self._size * 3 / 4

    def take(self, asker: "Receiver", size: int) -> bool:
        with self._lock:
            while self.taken + size > self._size:
                if asker.is_observed or (loser := self._who_gives_way(asker, size)) is asker:
                    return False
                self.give_back(loser)
                loser.give_way("body_timeout" if self._trickles(loser) else "queue_full")
            self.taken += size
            self._held[asker] = self._held.get(asker, 0) + size
            return True

    def give_back(self, holder: "Receiver") -> None:
        if holder in self._held:
            with self._lock:
                self.taken -= self._held.pop(holder, 0)

    def _who_gives_way(self, asker: "Receiver", more: int) -> "Receiver":
        """An upload that trickles; else the largest body of the tenant that holds the most.
        Of equals, the newest."""
        held = self._held.copy()
        own = max(held.pop(asker, 0) + more, asker.stated_length)
        if trickling := next(filter(self._trickles, held), None):
            return trickling
        held[asker] = own
        of_tenant: Counter[str] = Counter()
        for each, size in held.items():
            of_tenant[each.tenant] += size
        newest_first = (each for each in reversed(held) if each.can_give_way)
        return max(newest_first, key=lambda each: (of_tenant[each.tenant], held[each]))

    def _trickles(self, upload: "Receiver") -> bool:
        is_slow = upload.is_reading and upload.now() - upload.began > self._body_timeout
        return is_slow and upload.can_give_way


class Receiver(Struct, eq=False):
    _receive: Receive
    _budget: BodyBudget
    now: Clock  # it stands still while the loop is blocked
    _loop: asyncio.AbstractEventLoop
    _server_task: Any
    tenant: str
    is_observed: bool  # then a body that cannot be held is not refused, but left to the app
    on_close: Callable[[], None]
    on_crowded_out: Callable[[], None]
    body: bytes | None = None
    stated_length: int = 0
    keeps_body: bool = False  # once the app has it, for another call
    body_ended: bool = False
    is_reading: bool = False
    began: float = 0
    heard_at: float | None = None  # None until reading has begun
    _is_partial: bool = False  # the app reads the rest of it from the server
    _pending: asyncio.Task[Message] | None = None  # a read that we stopped waiting for
    _refusal: str = "body_timeout"  # if reading is interrupted
    _interrupts: Interrupts = field(default_factory=Interrupts)
    _earlier_cancels: int = 0
    _closed: bool = False
    _is_listening: bool = False
    _watcher: asyncio.Task[Any] | None = None
    # For one call of the app.
    was_heard: bool = False  # it has been given the disconnect
    _position: int | None = None  # in the body, while there is more to give it
    _was_delivered: bool = False
    _has_hung_up: bool = False
    _listeners: asyncio.Event | None = None

    # The body

    async def read_body(self, stated_length: int | None) -> bytes | None:
        """None if the client left."""
        # A stream of unknown length may be waiting for the app. Any other is read in this very
        # turn of the loop, since uvicorn drops the body of a client that has sent it and left.
        may_pause, self.stated_length = stated_length is None, stated_length or 0
        if self.stated_length > self._budget.max_body and not self.is_observed:
            raise BodyRefused("body_too_large")
        self.is_reading = True
        self.began = self.heard_at = self.now()
        self._earlier_cancels = cancels_of(self._server_task)
        body = io.BytesIO()  # it hands over its bytes with no copy, which would pause the loop
        try:
            while not (self.is_observed and may_pause and await self._has_paused()):
                if (chunk := await self._next_chunk()) is None:
                    return None
                has_room = not chunk or self._make_room(len(chunk), body.tell() + len(chunk))
                if self.body_ended and not body.tell():
                    self.body = bytes(chunk)
                    return self.body
                body.write(chunk)
                if self.body_ended or not has_room:
                    break
                self.heard_at, may_pause = self.now(), True
            self.body, self._is_partial = body.getvalue(), not self.body_ended
            return self.body
        except asyncio.CancelledError:
            if self._interrupts.take_back(self._server_task):
                raise BodyRefused(self._refusal) from None
            raise
        finally:
            body.close()
            self.is_reading = False
            if self._interrupts:
                self._interrupts.take_back(self._server_task)

    async def _has_paused(self) -> bool:
        self._pending = asyncio.ensure_future(self._receive())
        return not (await asyncio.wait([self._pending], timeout=_OBSERVED_SILENCE))[0]

    def _make_room(self, more: int, in_all: int) -> bool:
        is_too_large = max(in_all, self.stated_length) > self._budget.max_body
        if not is_too_large and self._budget.take(self, more):
            return True
        if self.is_observed:
            return False
        raise BodyRefused("body_too_large" if is_too_large else "queue_full")

    @property
    def can_give_way(self) -> bool:
        return not (self._was_delivered or self.is_observed)

    def give_way(self, code: str) -> None:
        """Any thread may ask."""
        call_on(self._loop, lambda: self.refuse(code))

    def refuse(self, code: str) -> None:
        if self.is_reading:
            self._refusal = code
            self._interrupts.interrupt(self._server_task, self._earlier_cancels)
        else:
            self.on_crowded_out()

    def stop_keeping_body(self) -> None:
        self.keeps_body = False
        if self._position is None:  # the app has read it
            self.release_body()

    def release_body(self) -> None:
        self.body = self._position = None
        self._budget.give_back(self)

    async def discard_body(self) -> None:
        """With a body unread, a server hangs, or breaks the pipe of a client that has yet to read
        its answer."""
        self.watch()
        began = self.heard_at = self.now()
        while not (self.body_ended or self._closed):
            if self.now() >= min(began + _DISCARD_SECONDS, self.heard_at + _DISCARD_SILENCE):
                return
            await asyncio.sleep(0.005)

    # For the app

    def deliver(self) -> None:
        """To a new call of the app."""
        self._position, self._was_delivered = 0, True
        self.was_heard = self._has_hung_up = False
        self._listeners = None

    async def receive(self) -> Message:
        """A known disconnect comes without suspending, as `is_disconnected` needs."""
        if not self._has_hung_up or (self.is_observed and self._position is not None):
            if (body := self.body) is not None and (position := self._position) is not None:
                # In pieces, as a server does: an app that streams an upload copies each one.
                is_small = len(body) <= _WHOLE_BYTES
                piece = body if is_small else body[position : position + _PIECE_BYTES]
                self._position = position + len(piece)
                if self._position == len(body):
                    self._position = None
                    if not self.keeps_body:
                        self.release_body()
                more_body = self._position is not None or self._is_partial
                return {"type": "http.request", "body": piece, "more_body": more_body}
            if not self._is_partial:
                self._listeners = self._listeners or asyncio.Event()
                await self._listeners.wait()
            elif (chunk := await self._pass_chunk()) is not None:
                return {"type": "http.request", "body": chunk, "more_body": self._is_partial}
        self.was_heard = True
        return {"type": "http.disconnect"}

    async def _pass_chunk(self) -> bytes | None:
        if (chunk := await self._next_chunk()) is None:
            self._closed = True
            self.on_close()
        elif self.body_ended:
            self._is_partial = False
            self.watch()
        return chunk

    def hang_up(self) -> None:
        self._has_hung_up = True
        if self._listeners is not None:
            self._listeners.set()

    def let_go(self) -> None:
        self.hang_up()
        self.on_close = self.on_crowded_out = ignore

    # The disconnect

    def watch(self) -> None:
        """Listens for it in a task of its own, while the server's has other work."""
        if self._watcher is None and not (self._closed or self._is_partial):
            self._watcher = asyncio.create_task(self._read_until_closed())

    async def listen(self) -> None:
        """The same in the server's task, which saves one, until `stop_listening`."""
        # Granian's own tasks cannot be cancelled, and it drops bytes if a read is.
        if not COUNTS_CANCELS or type(self._server_task) is not asyncio.Task or self.keeps_body:
            self.watch()
        if self._watcher is not None or self._closed or self._is_partial:
            return
        self._is_listening = True
        try:
            await self._read_until_closed()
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

    def stop_watching(self) -> asyncio.Task[Any] | None:
        """Returns the task that is yet to end."""
        watcher, self._watcher = self._watcher or self._pending, None
        return watcher if watcher is not None and watcher.cancel() else None

    async def _read_until_closed(self) -> None:
        surplus = 0
        while surplus < _MAX_SURPLUS_MESSAGES:  # a test double may repeat the body for ever
            surplus += self.body_ended
            try:
                chunk = await self._next_chunk()
            except Exception:
                return  # the server cannot tell us of a disconnect, which is no sign of one
            if chunk is None:
                self._closed = True
                self.on_close()
                return
            self.heard_at = self.now()

    async def _next_chunk(self) -> bytes | None:
        """None if the client left."""
        try:
            message = await (self._receive() if self._pending is None else self._take_pending())
        except OSError:
            return None
        if message["type"] == "http.disconnect":
            return None
        self.body_ended |= not message.get("more_body", False)
        chunk: bytes = message.get("body", b"")
        return chunk

    async def _take_pending(self) -> Message:
        """Cancelling this loses nothing, and of two who wait only one gets the message."""
        pending = self._pending
        assert pending is not None
        if not pending.done():
            await asyncio.wait([pending])
        if self._pending is None:
            return await self._receive()
        self._pending = None
        return pending.result()
