"""Finds the waiters that can no longer be served within their clients' timeouts."""

import itertools
import math

from .forecast import Forecast
from .ranking import Ranking
from .ticket import Ticket

# New evidence is applied to the waiters a few at a time, so that no step is O(n).
_REVIEW_STEP = 32
_REVIEW_STEP_PAUSE = 0.005
_REVIEW_PAUSE = 0.25


class Deadlines:
    def __init__(self, forecast: Forecast, waiters: Ranking[Ticket]) -> None:
        self.new_evidence = False
        self.by_last_start: Ranking[Ticket] = Ranking()
        self._forecast = forecast
        self._waiters = waiters
        self._reviewed_up_to = 0  # a ticket's number; 0 between reviews
        self._review_at = -math.inf

    def next_look(self) -> float:
        last_start = self.by_last_start.first_key()[0] if self.by_last_start else math.inf
        return min(last_start, self._next_review())

    def is_hopeless(self, ticket: Ticket, now: float) -> bool:
        """If not, it is looked at again at its last moment."""
        if math.isinf(ticket.deadline):
            return False
        start_by = self._forecast.start_by(ticket, now)
        # One that stands aside is in no line, and a stranger may make room at any moment.
        earliest = self._forecast.earliest_start(ticket, now) if ticket in self._waiters else now
        if earliest < start_by:
            self.by_last_start.put(ticket, (start_by, ticket.number))
        return earliest >= start_by

    def missed_its_turn(self, ticket: Ticket, now: float) -> bool:
        if ticket not in self.by_last_start:  # it has no deadline, or has not waited
            return False
        # With nobody else to use the permit, even a poor chance is worth taking.
        contested = len(self._waiters) > 1
        return now >= (self._forecast.start_by(ticket, now) if contested else ticket.deadline)

    def at_last_moment(self, now: float) -> Ticket | None:
        due = self.by_last_start and now >= self.by_last_start.first_key()[0]
        return self.by_last_start[0] if due else None

    def to_review(self, now: float) -> list[Ticket]:
        if now < self._next_review():
            return []
        if not self._reviewed_up_to:
            self.new_evidence = False
        step = list(itertools.islice(self._waiters.after((0, self._reviewed_up_to)), _REVIEW_STEP))
        self._reviewed_up_to = step[-1].number if len(step) == _REVIEW_STEP else 0
        self._review_at = now + (_REVIEW_STEP_PAUSE if self._reviewed_up_to else _REVIEW_PAUSE)
        return step

    def _next_review(self) -> float:
        return self._review_at if self.new_evidence or self._reviewed_up_to else math.inf
