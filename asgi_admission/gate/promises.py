"""Memory that was promised, and how much of it a reading already shows as taken.

Nobody tells us what a request has allocated; only the level of use is seen. So a promise counts
as taken only as far as the level has grown since it was made, and all of them together no further
than the level stands above its resting point.
"""

import math

from .ticket import Ticket

_RESTING_SECONDS = 0.25  # an app frees a request's memory a moment after its last chunk


class Promises:
    def __init__(self) -> None:
        self.promised = 0
        self.taken = 0
        self._growth_at: dict[Ticket, int] = {}  # in the order in which they were made
        self._growth = 0  # all rises of the level, added up
        self._level: int | None = None
        self._resting_level: int | None = None
        self._ended_at = -math.inf

    def __len__(self) -> int:
        return len(self._growth_at)

    @property
    def untaken(self) -> int:
        return self.promised - self.taken

    @property
    def above_rest(self) -> int:
        """What is likely to come back once all promises have ended."""
        return (self._level or 0) - (self._resting_level or 0)

    def is_resting(self, now: float) -> bool:
        return not self._growth_at and now >= self._ended_at + _RESTING_SECONDS

    def make(self, ticket: Ticket) -> None:
        self._growth_at[ticket] = self._growth
        self.promised += ticket.memory or 0

    def end(self, ticket: Ticket, now: float) -> None:
        if self._growth_at.pop(ticket, None) is not None:
            self.promised -= ticket.memory or 0
            # Until the next reading, the growth may all have been this one's.
            self.taken = max(0, self.taken - (ticket.memory or 0))
            self._ended_at = now

    def observe(self, level: int, now: float) -> None:
        if self._level is not None:
            self._growth += max(0, level - self._level)
        self._level = level
        if self._resting_level is None or level < self._resting_level or self.is_resting(now):
            self._resting_level = level
        taken = 0
        for ticket, growth_then in reversed(self._growth_at.items()):
            taken = min(taken + (ticket.memory or 0), self._growth - growth_then)
        self.taken = min(taken, self.above_rest)
