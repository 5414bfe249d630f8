"""Waiters that can no longer meet their target go behind those that can.

A burst makes waiters late once, and they are served after it. If ever more become late for several
windows on end, those that are late would never be served, and are refused.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ..gate.limit import Limit, Verdict
from ..gate.lines import Lines
from ..gate.ranking import Ranking
from ..gate.rules import Rules
from ..gate.ticket import RequestClass, Standing, Ticket

_WINDOWS_TO_LAST = 3
_HAVE_THEIR_PLACE = (Standing.LATE, Standing.PREEMPTED)


@dataclass
class _LateLine:
    waiters: dict[Ticket, None] = field(default_factory=dict)
    window_ends: float = -math.inf
    growth: int = 0  # in this window: those that became late, less the late ones that started
    windows_of_growth: int = 0

    def add(self, waiter: Ticket, window: float, now: float) -> None:
        if now >= self.window_ends:
            has_grown = self.growth > 0 and now < self.window_ends + window / 2
            self.windows_of_growth = self.windows_of_growth + 1 if has_grown else 0
            self.window_ends, self.growth = now + window, 0
        self.waiters[waiter] = None
        self.growth += 1


class Lateness(Limit):
    is_for_waiters = True

    def __init__(self, lines: Lines, last_start: Callable[[Ticket], float]) -> None:
        self._lines, self._last_start = lines, last_start
        self._by_last_start: Ranking[Ticket] = Ranking()
        self._late: dict[RequestClass, _LateLine] = {}

    def resize(self, rules: Rules) -> None:
        classes = self._lines.classes.values()
        self.is_in_use = any(each.rules.ttft_target for each in classes)
        for each in classes:
            for waiter in list(each.waiters.by_arrival):
                if waiter.standing is Standing.LATE and not each.rules.ttft_target:
                    self.dropped(waiter, 0)
                    self._lines.stand(waiter, Standing.TIMELY)
                self.waiting(waiter, 0)

    def waiting(self, ticket: Ticket, now: float) -> None:
        self._by_last_start.discard(ticket)
        ticket.last_start = self._last_start(ticket)
        if ticket.last_start < math.inf and ticket.standing not in _HAVE_THEIR_PLACE:
            self._by_last_start.put(ticket, (ticket.last_start, ticket.number))
            self.look_at = min(self.look_at, ticket.last_start)

    def started(self, ticket: Ticket, now: float) -> None:
        if ticket.standing is Standing.LATE:
            self._late[ticket.line.request_class].growth -= 1
        self.dropped(ticket, now)

    def dropped(self, ticket: Ticket, now: float) -> None:
        self._by_last_start.discard(ticket)
        if ticket.standing is Standing.LATE:
            del self._late[ticket.line.request_class].waiters[ticket]

    def review(self, now: float) -> Iterator[Verdict]:
        due = self._by_last_start
        while due and now >= due.first_key()[0]:
            due.discard(ticket := due[0])
            if ticket.line.is_paused or ticket not in self._lines:  # neither is overload
                continue
            own = ticket.line.request_class
            late = self._late.setdefault(own, _LateLine())
            late.add(ticket, max(10, 5 * (own.rules.ttft_target or 0)), now)
            self._lines.stand(ticket, Standing.LATE)
            if late.windows_of_growth >= _WINDOWS_TO_LAST:
                yield from ((waiter, "deadline") for waiter in list(late.waiters))
        self.look_at = due.first_key()[0] if due else math.inf
