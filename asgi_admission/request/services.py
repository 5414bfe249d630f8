"""What all the requests of one middleware share."""

import asyncio
import weakref
from contextvars import Context
from dataclasses import dataclass, field
from typing import Protocol

from starlette.types import ASGIApp

from ..config.settings import Settings
from ..controller import Controller
from ..engines.link import EngineLink
from ..gpu.reclaim import Reclaimer
from ..process.concurrency import Clock, Turns
from ..protocols.layers import Wrapper
from ..telemetry.log import Log
from ..telemetry.record import LiveRow, Totals
from .classify import Assessor
from .receive import BodyBudget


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
    """The requests under way. One timer looks after all their timeouts, so none needs its own."""

    def __init__(self, clock: Clock, shortest_timeout: float) -> None:
        self._now = clock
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
        loop, now = asyncio.get_running_loop(), self._now()
        # No timeout that begins from now on can be due before the shortest has passed.
        dues = [now + self._shortest]
        try:
            dues += [each.check_timeouts(now) for each in list(self.requests) if each.loop is loop]
        finally:
            if self.requests:
                loop.call_later(max(min(dues) - now, self._grain), self._sweep)
            else:
                self._swept.discard(loop)


@dataclass(frozen=True, slots=True)
class Services:
    app: ASGIApp
    settings: Settings
    log: Log
    now: Clock
    totals: Totals
    live: Live
    controller: Controller
    budget: BodyBudget
    assessor: Assessor
    engine: EngineLink
    memory: Reclaimer | None
    cors: Wrapper | None
    turns: Turns = field(default_factory=Turns)
