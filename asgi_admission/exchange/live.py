"""The requests under way. One timer looks after all their timeouts, so none needs its own."""

import asyncio
import time
import weakref
from contextvars import Context
from typing import Protocol

from ..observe.status import LiveRow


class Watched(Protocol):
    loop: asyncio.AbstractEventLoop

    @property
    def is_running(self) -> bool: ...

    def check_timeouts(self, now: float) -> float:
        """Acts on those that are due, and returns when the next one will be."""

    def row(self, now: float) -> LiveRow:
        """Any thread may ask."""

    def is_stalled(self, now: float) -> bool: ...

    def write_owed_line(self) -> None:
        """If only a thread that the server does not wait for keeps it from being written."""


class Live:
    def __init__(self, shortest_timeout: float) -> None:
        self.requests: dict[Watched, None] = {}
        self._shortest = shortest_timeout
        self._grain = max(0.001, min(shortest_timeout / 32, 0.25))
        self._swept: weakref.WeakSet[asyncio.AbstractEventLoop] = weakref.WeakSet()

    def add(self, request: Watched) -> None:
        self.requests[request] = None
        if request.loop not in self._swept:
            self._swept.add(request.loop)
            request.loop.call_later(max(self._shortest, 0.001), self._sweep, context=Context())

    def _sweep(self) -> None:
        loop, now = asyncio.get_running_loop(), time.monotonic()
        # No timeout that begins from now on can be due before the shortest has passed.
        dues = [now + self._shortest]
        try:
            dues += [each.check_timeouts(now) for each in list(self.requests) if each.loop is loop]
        finally:
            if self.requests:
                loop.call_later(max(min(dues) - now, self._grain), self._sweep)
            else:
                self._swept.discard(loop)
