"""The requests under way, and the one timer that looks after all their timeouts."""

import asyncio
import math
import weakref
from contextvars import Context
from dataclasses import dataclass
from typing import Protocol

from ..host.concurrency import Clock
from ..telemetry.status import LiveRow

_BLOCKED = 0.02
_SHORTEST_PAUSE, _LATE = 0.015, 0.005  # together, the shortest block that is noticed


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

    def observe(self) -> None:
        """OBSERVE has been switched on. Any thread may tell it."""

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


@dataclass(slots=True)
class Beat:
    """One loop's timer. While it is overdue, that loop is blocked."""

    due: float = math.inf
    pause: float = math.inf
    check_at: float = 0

    def is_late(self, now: float) -> bool:
        return now > self.due + _LATE


class Turns:
    """Counts the loop's turns while anybody asks, with one callback for all who do."""

    def __init__(self) -> None:
        self._count = 0
        self._counting_on: object = None

    def current(self, loop: asyncio.AbstractEventLoop) -> int:
        if self._counting_on is not loop:
            self._counting_on = loop
            loop.call_soon(self._turned)
        return self._count

    def _turned(self) -> None:
        self._count, self._counting_on = self._count + 1, None


class Live:
    def __init__(self, clock: Clock, shortest_timeout: float) -> None:
        self.requests: dict[Watched, None] = {}
        self.progress = PastProgress(clock())
        self.turns = Turns()
        self.shortest_timeout = shortest_timeout
        self.blocked = 0.0  # seconds in all. They are no client's fault, so its timeouts skip them
        self._now = clock
        self._beats: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, Beat]
        self._beats = weakref.WeakKeyDictionary()

    def client_time(self) -> float:
        return self._now() - self.blocked

    def beat_of(self, loop: asyncio.AbstractEventLoop) -> Beat:
        return self._beats.get(loop) or self._beats.setdefault(loop, Beat())

    def add(self, request: Watched, beat: Beat) -> None:
        self.requests[request] = None
        if beat.due == math.inf:
            self._set(request.loop, beat, self._now(), _SHORTEST_PAUSE)

    def quicken(self, loop: asyncio.AbstractEventLoop, beat: Beat, now: float) -> None:
        """An app is about to run, and may block the loop. From then on each pause doubles."""
        if beat.due > now + _SHORTEST_PAUSE:
            self._set(loop, beat, now, _SHORTEST_PAUSE)

    def _set(self, loop: asyncio.AbstractEventLoop, beat: Beat, now: float, pause: float) -> None:
        beat.pause = max(min(pause, self.shortest_timeout / 16, 0.5), 0.001)
        beat.due = now + beat.pause
        loop.call_later(beat.pause, self._beat, beat, beat.due, context=Context())

    def _beat(self, beat: Beat, due: float) -> None:
        if due != beat.due:  # it has been quickened since
            return
        loop, now = asyncio.get_running_loop(), self._now()
        if now - due > _BLOCKED:
            self.blocked += now - due
        # No timeout that begins from now on can be due before the shortest has passed.
        latest = now + self.shortest_timeout
        beat.check_at = min(beat.check_at, latest)
        try:
            if now >= beat.check_at:
                dues = (r.check_timeouts(now) for r in list(self.requests) if r.loop is loop)
                beat.check_at = min([latest, *dues])
        finally:
            beat.due = math.inf
            if self.requests:
                self._set(loop, beat, now, 2 * beat.pause)
