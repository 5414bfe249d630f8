"""What all the requests of one middleware share."""

import asyncio
import weakref
from collections.abc import Awaitable, Callable
from contextvars import Context
from dataclasses import dataclass, field
from typing import Protocol

from starlette.types import ASGIApp

from ..config.classes import Classifier
from ..config.settings import Settings
from ..controller import Controller
from ..engines.link import EngineLink
from ..gate.ticket import Ticket
from ..gpu.reclaim import Reclaimer
from ..host.concurrency import Clock, Turns
from ..protocols.cors import Cors
from ..telemetry.log import Log
from ..telemetry.status import LiveRow
from ..telemetry.totals import Totals
from .classify import Assessor
from .receive import BodyBudget

Charge = Callable[[Ticket], Awaitable[None]]
_BLOCKED = 0.02


class Watched(Protocol):
    loop: asyncio.AbstractEventLoop

    @property
    def is_running(self) -> bool: ...

    def check_timeouts(self, now: float) -> float:
        """Acts on those that are due, and returns when the next one will be."""

    def row(self, now: float) -> LiveRow:
        """Any thread may ask."""

    @property
    def progressed_at(self) -> float: ...

    def is_stalled(self, now: float) -> bool: ...

    def is_stuck(self, now: float) -> bool:
        """Whether it should have shown progress by now: as a stream, or by stopping."""

    def excuse(self, seconds: float, now: float) -> None:
        """The loop was blocked for that long, which is not its client's fault."""

    def cancel_if(self, request_id: str | None, tenant: str | None) -> bool:
        """Any thread may ask."""

    async def give_up(self) -> None:
        """The server has shut down, and does not wait for what is no request of its own."""

    def write_owed_line(self) -> None:
        """If only a thread that the server does not wait for keeps it from being written."""


class PastProgress:
    """What the requests that have ended say of whether the server is stuck."""

    def __init__(self, now: float) -> None:
        self.last_at = now
        self._silence, self._silent_until = 0.0, now

    def note(self, at: float) -> None:
        if at > self.last_at:
            self.last_at, self._silence = at, 0

    def note_silence(self, start: float, end: float) -> None:
        """Of a stream that was cut short. Where clients leave early, no single one is long."""
        if start - self._silent_until > self._silence:
            self._silence = 0
        self._silence += max(0, end - max(start, self.last_at, self._silent_until))
        self._silent_until = end

    def has_been_silent(self, seconds: float, now: float) -> bool:
        return self._silence >= seconds > now - self._silent_until


class Live:
    """The requests under way. One timer looks after all their timeouts, so none needs its own."""

    def __init__(self, clock: Clock, shortest_timeout: float) -> None:
        self.requests: dict[Watched, None] = {}
        self.progress = PastProgress(clock())
        self.shortest_timeout = shortest_timeout
        self._now = clock
        self._swept: weakref.WeakSet[asyncio.AbstractEventLoop] = weakref.WeakSet()

    def add(self, request: Watched) -> None:
        self.requests[request] = None
        if request.loop not in self._swept:
            self._swept.add(request.loop)
            now = self._now()
            self._beat_again(request.loop, now, now + self.shortest_timeout)

    def _beat_again(self, loop: asyncio.AbstractEventLoop, now: float, check_at: float) -> None:
        """It beats more often than it checks, to see how long the loop is blocked for."""
        pause = max(min(self.shortest_timeout / 16, 0.5), 0.001)
        loop.call_later(pause, self._beat, now + pause, check_at, context=Context())

    def _beat(self, expected: float, check_at: float) -> None:
        loop, now = asyncio.get_running_loop(), self._now()
        check_at = min(check_at, now + self.shortest_timeout)
        try:
            if now - expected > _BLOCKED:
                for request in self._requests_on(loop):
                    request.excuse(now - expected, now)
            if now >= check_at:
                dues = [each.check_timeouts(now) for each in self._requests_on(loop)]
                # No timeout that begins from now on can be due before the shortest has passed.
                check_at = min([now + self.shortest_timeout, *dues])
        finally:
            if self.requests:
                self._beat_again(loop, now, check_at)
            else:
                self._swept.discard(loop)

    def _requests_on(self, loop: asyncio.AbstractEventLoop) -> list[Watched]:
        return [request for request in list(self.requests) if request.loop is loop]


@dataclass(slots=True)
class Services:
    app: ASGIApp
    settings: Settings  # this and the classifier change with the file
    classifier: Classifier
    pool: object
    log: Log
    now: Clock
    totals: Totals
    live: Live
    controller: Controller
    budget: BodyBudget
    assessor: Assessor
    engine: EngineLink
    memory: Reclaimer | None
    cors: Cors
    # With a store: charges a ticket to its tenant's quota there.
    charge: Charge | None
    turns: Turns = field(default_factory=Turns)
