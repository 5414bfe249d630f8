"""A waiter with no timeout keeps its place while the queue moves, and is refused once it stands."""

import math
from collections.abc import Iterator

from ..gate.limit import Limit, Verdict
from ..gate.limits import Permits
from ..gate.queue import Queue
from ..gate.rules import STANDSTILL
from ..gate.ticket import Ticket
from .progress import Progress

_LOOK_EVERY = 5.0


class Standstill(Limit):
    is_for_waiters = True

    def __init__(self, queue: Queue, permits: Permits, progress: Progress) -> None:
        self._queue, self._permits, self._progress = queue, permits, progress
        self._moved_at, self._output = -math.inf, 0

    def started(self, ticket: Ticket, now: float) -> None:
        if ticket.waited:
            self._moved_at = now

    def waiting(self, ticket: Ticket, now: float) -> None:
        self.look_at = min(self.look_at, now + _LOOK_EVERY)

    def review(self, now: float) -> Iterator[Verdict]:
        if now < self.look_at:
            return
        self.look_at = now + _LOOK_EVERY
        if self._output != (output := self._progress.chunks + self._progress.engine_output):
            self._moved_at, self._output = now, output
        if now >= max(self._moved_at, self._permits.completed_at) + STANDSTILL:
            for waiter in list(self._queue.requests):
                if now < waiter.arrived + STANDSTILL:
                    break
                if waiter.line.request_class.rules.queue_timeout is None:
                    yield waiter, self._queue.aside.get(waiter, self).shortage or "queue_timeout"
