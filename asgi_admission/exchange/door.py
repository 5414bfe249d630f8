"""Runs the gate in real time: gives it the clock, keeps its timer and wakes its waiters."""

import asyncio
import contextlib
import math
import threading
import time
import weakref
from collections.abc import Callable
from contextvars import Context

from ..gate.permits import EngineQueue
from ..gate.scheduler import Gate
from ..gate.ticket import Served, State, Ticket

_TIMER_GRAIN = 0.001  # uvloop rounds anything shorter down to no wait at all


class Door:
    """Safe across event loops, since Starlette's TestClient makes one for each request."""

    def __init__(self, gate: Gate) -> None:
        self.gate = gate
        self._lock = threading.RLock()
        self._wakers: dict[Ticket, Callable[[], None]] = {}
        self._timers: weakref.WeakKeyDictionary[
            asyncio.AbstractEventLoop, tuple[float, weakref.ref[asyncio.TimerHandle]]
        ] = weakref.WeakKeyDictionary()

    async def enter(self, ticket: Ticket) -> None:
        """Returns when the ticket runs or is refused. The caller must `leave` in any case."""
        decided = asyncio.Event()
        loop = asyncio.get_running_loop()
        with self._lock:
            self._carry_out(self.gate.arrive(ticket, time.monotonic()))
            if ticket.state is not State.WAITING:
                return
            self._wakers[ticket] = lambda: call_on(loop, decided.set)
        await decided.wait()

    def leave(self, ticket: Ticket, served: Served) -> None:
        with self._lock:
            self._wakers.pop(ticket, None)
            self._carry_out(self.gate.leave(ticket, served, time.monotonic()))

    def peak_in_flight(self, ticket: Ticket) -> int | None:
        """The most permits out since it got its own, while it still has that."""
        with self._lock:
            return self.gate.permits.peak_since(ticket) if ticket.state is State.RUNNING else None

    def read_engine(self, queue: EngineQueue) -> None:
        with self._lock:
            self._carry_out(self.gate.read_engine(queue, time.monotonic()))

    def drain(self) -> None:
        with self._lock:
            self._carry_out(self.gate.drain(time.monotonic()))

    def _tick(self) -> None:
        with self._lock:
            self._timers.pop(asyncio.get_running_loop(), None)
            self._carry_out(self.gate.tick(time.monotonic()))

    def _carry_out(self, decided: list[Ticket]) -> None:
        for ticket in decided:
            if wake := self._wakers.pop(ticket, None):
                wake()
        if loop := running_loop():
            self._set_timer(loop, self.gate.next_tick())

    def _set_timer(self, loop: asyncio.AbstractEventLoop, due: float) -> None:
        set_for, timer = self._timers.get(loop, (math.inf, None))
        if due < set_for:  # one that fires early does no harm
            if timer and (handle := timer()):
                handle.cancel()
            delay = max(due - time.monotonic(), _TIMER_GRAIN)
            handle = loop.call_later(delay, self._tick, context=Context())
            self._timers[loop] = (due, weakref.ref(handle))


def running_loop() -> asyncio.AbstractEventLoop | None:
    with contextlib.suppress(RuntimeError):
        return asyncio.get_running_loop()
    return None


def call_on(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> None:
    """From any thread. Once the loop is closed, nothing else can race with the callback."""
    if running_loop() is not loop:
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(callback)
            return
    callback()
