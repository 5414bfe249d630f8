"""Everybody who waits. Each is in one of three places: in its tenant's lane; aside, where it
blocks nobody, because only a stranger's memory holds it up; or among the leases."""

import itertools
import math
from collections import Counter

from .deadlines import Deadlines
from .forecast import Forecast
from .lanes import Lanes
from .memory import Memory
from .ranking import Ranking
from .ticket import Ticket

_ASIDE_TO_HELP = 4


class Queue:
    def __init__(self, lanes: Lanes, forecast: Forecast, timeout: float) -> None:
        self.length = 0  # of requests
        self.in_lanes = lanes.waiters.by_arrival
        self.leases: dict[Ticket, None] = {}
        self.deadlines = Deadlines(forecast, self.in_lanes)
        self.next_lacks_memory: Ticket | None = None  # the next in the lanes, if that is why
        self._lanes, self._forecast, self._timeout = lanes, forecast, timeout
        self._aside: Ranking[Ticket] = Ranking()
        self._aside_by_need: Ranking[Ticket] = Ranking()
        self._aside_of_tenant: Counter[str] = Counter()

    def add(self, ticket: Ticket) -> None:
        if ticket.lease is not None:
            self.leases[ticket] = None
        else:
            self.length += 1
            self._lanes.add(ticket)

    def remove(self, ticket: Ticket) -> None:
        if ticket.lease is not None:
            del self.leases[ticket]
            return
        self.length -= 1
        self._leave_lane(ticket) if ticket in self.in_lanes else self._leave_aside(ticket)
        self.deadlines.by_last_start.discard(ticket)
        if ticket is self.next_lacks_memory:
            self.next_lacks_memory = None

    def requests(self) -> list[Ticket]:
        return [*self.in_lanes, *self._aside]

    def of_tenant(self, ticket: Ticket) -> int:
        return len(self._lanes.of(ticket).waiters) + self._aside_of_tenant[ticket.tenant]

    # Time

    def oldest(self) -> Ticket | None:
        firsts = [order[0] for order in (self.in_lanes, self._aside) if order]
        return min(firsts, key=_number, default=None)

    def timed_out(self, now: float) -> Ticket | None:
        oldest = self.oldest()
        if oldest is not None and now >= oldest.arrived + self._timeout:
            return oldest
        return next((lease for lease in self.leases if now >= lease.finish_by), None)

    def next_look(self) -> float:
        due = min(lease.finish_by for lease in self.leases) if self.leases else math.inf
        if oldest := self.oldest():
            return min(due, oldest.arrived + self._timeout, self.deadlines.next_look())
        return due

    # Memory

    def set_aside(self, ticket: Ticket) -> None:
        self._leave_lane(ticket)
        self._aside.put(ticket, (0, ticket.number))
        self._aside_by_need.put(ticket, (ticket.memory or 0, ticket.number))
        self._aside_of_tenant[ticket.tenant] += 1

    def call_back(self, memory: Memory) -> None:
        """Those that could fit again go back to the places that they had."""
        while self._aside and not memory.missing_alone(ticket := self._aside_by_need[0]):
            self._leave_aside(ticket)
            self._lanes.add(ticket)
            self._forecast.waiting(ticket)

    def too_large(self, memory: Memory) -> Ticket | None:
        largest = [self._aside_by_need[-1]] if self._aside else []
        return next(filter(memory.can_never_fit, (*largest, *self.leases)), None)

    def spoken_for(self, ticket: Ticket, memory: Memory) -> int:
        """Requests and leases take turns at memory in the order of their arrival."""
        rivals, leased = [*self.leases], 0
        if ticket.lease is not None:  # then what other leases hold is worth waiting for, too
            rivals += filter(None, [self.next_lacks_memory, *itertools.islice(self._aside, 1)])
            leased = memory.leases.promised
        earlier = (rival for rival in rivals if rival.number < ticket.number)
        return sum(rival.memory or 0 for rival in earlier if memory.missing_alone(rival) <= leased)

    def short_of_memory(self) -> list[Ticket]:
        """Those for which freeing memory is worth a try, oldest first."""
        found = {*self.leases, *filter(None, [self.next_lacks_memory])}
        for order in (self._aside, self._aside_by_need):
            found.update(itertools.islice(order, _ASIDE_TO_HELP))
        return sorted(found, key=_number)

    def _leave_lane(self, ticket: Ticket) -> None:
        self._lanes.remove(ticket)
        self._forecast.stopped_waiting(ticket)

    def _leave_aside(self, ticket: Ticket) -> None:
        self._aside.discard(ticket)
        self._aside_by_need.discard(ticket)
        self._aside_of_tenant[ticket.tenant] -= 1
        if not self._aside_of_tenant[ticket.tenant]:
            del self._aside_of_tenant[ticket.tenant]


def _number(ticket: Ticket) -> int:
    return ticket.number
