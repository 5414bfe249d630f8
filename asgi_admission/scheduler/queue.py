"""Everybody who waits, in the orders that the gate needs.

A waiter is in one of three places: in its tenant's line, so that a capped tenant blocks nobody
else; aside, where only a stranger's memory holds it up; or among the leases.
"""

import itertools
import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from typing import Generic, Protocol, TypeVar

from sortedcontainers import SortedList

from .ticket import Rules, Ticket

T = TypeVar("T")
# A value, and a ticket's number: it breaks ties in arrival order and makes each key unique.
Key = tuple[float, int]


class Ranking(Generic[T]):
    __slots__ = ("_items", "_keys", "_order")

    def __init__(self) -> None:
        self._order: SortedList[Key] = SortedList()
        self._keys: dict[T, Key] = {}
        self._items: dict[Key, T] = {}

    def __len__(self) -> int:
        return len(self._keys)

    def __contains__(self, item: T) -> bool:
        return item in self._keys

    def __getitem__(self, position: int) -> T:
        return self._items[self._order[position]]

    def __iter__(self) -> Iterator[T]:
        return (self._items[key] for key in self._order)

    def put(self, item: T, key: Key) -> None:
        if self._keys.get(item) != key:
            self.discard(item)
            self._keys[item] = key
            self._items[key] = item
            self._order.add(key)

    def discard(self, item: T) -> None:
        key = self._keys.pop(item, None)
        if key is not None:
            del self._items[key]
            self._order.remove(key)

    def first_key(self) -> Key:
        return self._order[0]

    def position(self, item: T) -> int:
        return self._order.bisect_left(self._keys[item])

    def after(self, key: Key) -> Iterator[T]:
        return (self._items[k] for k in self._order.irange(key, inclusive=(False, True)))


MAX_IDLE_LINES = 4096


class Waiters:
    """Some waiters, in arrival order and in the policy's order."""

    def __init__(self) -> None:
        self.by_arrival: Ranking[Ticket] = Ranking()
        self.by_rank: Ranking[Ticket] = Ranking()

    def __len__(self) -> int:
        return len(self.by_arrival)

    def add(self, ticket: Ticket, rank: float) -> None:
        self.by_arrival.put(ticket, (0, ticket.number))
        self.by_rank.put(ticket, (rank, ticket.number))

    def remove(self, ticket: Ticket) -> None:
        self.by_arrival.discard(ticket)
        self.by_rank.discard(ticket)


class Line:
    def __init__(self, tenant: str, weight: float) -> None:
        self.tenant = tenant
        self.weight = weight
        self.waiters = Waiters()
        self.running = 0
        self.held = False  # other processes have the rest of its cap
        # Weighted tokens, kept by the fair policy: of ended requests, and of running ones.
        self.settled = self.provisional = 0.0
        self.is_new = False  # it came back owing nothing, and has had no turn since

    @property
    def backlog(self) -> float:
        return len(self.waiters) / self.weight


class Order(Protocol):
    def rank(self, ticket: Ticket) -> float:
        """Within a line, lower goes first."""

    def turn(self, line: Line) -> Key:
        """Among open lines, lower goes first."""

    def opening(self, line: Line, lines: "Lines") -> None:
        """The line is about to compete again."""


class Lines:
    """A line is open while it has waiters and is below its cap."""

    def __init__(self, rules: Rules, order: Order) -> None:
        self.cap = rules.tenant_max_concurrent
        self.rules = rules
        self._held: set[Line] = set()
        self._order = order
        self._busy: dict[str, Line] = {}
        # Remembered for a while, so that a pause does not clear what a tenant was served.
        self._idle: OrderedDict[str, Line] = OrderedDict()
        self.waiters = Waiters()
        self.open_by_turn: Ranking[Line] = Ranking()
        self.open_by_oldest: Ranking[Line] = Ranking()
        self.open_by_newest: Ranking[Line] = Ranking()
        self.by_backlog: Ranking[Line] = Ranking()

    def __len__(self) -> int:
        return len(self._busy) + len(self._idle)

    def of(self, ticket: Ticket) -> Line:
        tenant = ticket.tenant
        line = self._busy.get(tenant) or self._idle.get(tenant)
        if line is None:
            line = Line(tenant, self.rules.tenant_weights.get(tenant.lower(), 1))
            self._retire(line)
        return line

    def is_capped(self, line: Line) -> bool:
        return self.cap is not None and line.running >= self.cap

    def is_open(self, line: Line) -> bool:
        return not (line.held or self.is_capped(line))

    def has_waiters(self, tenant: str) -> bool:
        return tenant in self._busy and bool(self._busy[tenant].waiters)

    def is_held(self, tenant: str) -> bool:
        return tenant in self._busy and self._busy[tenant].held

    def set_cap(self, cap: int | None) -> None:
        if cap != self.cap:
            self.cap = cap
            for line in list(self._busy.values()):
                self._refile(line)

    def hold(self, ticket: Ticket) -> None:
        line = self.of(ticket)
        line.held = True
        self._held.add(line)
        self._refile(line)

    def lift_holds(self) -> None:
        while self._held:
            line = self._held.pop()
            line.held = False
            self._refile(line)

    def add(self, ticket: Ticket) -> None:
        line, rank = self.of(ticket), self._order.rank(ticket)
        line.waiters.add(ticket, rank)
        self.waiters.add(ticket, rank)
        self._refile(line)

    def remove(self, ticket: Ticket) -> None:
        line = self.of(ticket)
        line.waiters.remove(ticket)
        self.waiters.remove(ticket)
        if not line.waiters:
            line.held = False
            self._held.discard(line)
        self._refile(line)

    def start(self, ticket: Ticket) -> None:
        line = self.of(ticket)
        line.running += 1
        self._after_count_changed(line)

    def finish(self, ticket: Ticket) -> None:
        line = self.of(ticket)
        line.running -= 1
        self._after_count_changed(line)

    def _after_count_changed(self, line: Line) -> None:
        if line.waiters:
            self._refile(line)
        else:
            self._keep_or_retire(line, busy=line.running > 0)

    def _refile(self, line: Line) -> None:
        waiting = line.waiters.by_arrival
        if waiting:
            self.by_backlog.put(line, (line.backlog, waiting[-1].number))
        else:
            self.by_backlog.discard(line)

        if waiting and self.is_open(line):
            if line not in self.open_by_turn:
                self._order.opening(line, self)
            self.open_by_turn.put(line, self._order.turn(line))
            self.open_by_oldest.put(line, (0, waiting[0].number))
            self.open_by_newest.put(line, (0, -waiting[-1].number))
        else:
            for ranking in (self.open_by_turn, self.open_by_oldest, self.open_by_newest):
                ranking.discard(line)
        self._keep_or_retire(line, busy=bool(waiting or line.running))

    def _keep_or_retire(self, line: Line, busy: bool) -> None:
        if busy:
            self._idle.pop(line.tenant, None)
            self._busy[line.tenant] = line
        else:
            self._retire(self._busy.pop(line.tenant))

    def _retire(self, line: Line) -> None:
        self._idle[line.tenant] = line
        if len(self._idle) > MAX_IDLE_LINES:
            self._idle.popitem(last=False)


MAX_LEASES = 256  # waiting and granted
_ASIDE_TO_HELP = 4


class Queue:
    def __init__(self, lines: Lines) -> None:
        self.length = 0  # of requests
        self.in_lines = lines.waiters.by_arrival
        self.leases: dict[Ticket, None] = {}
        self.next_lacks_memory: Ticket | None = None  # the next in the lines, if that is why
        self._lines = lines
        self._aside: Ranking[Ticket] = Ranking()
        self._aside_by_need: Ranking[Ticket] = Ranking()
        self._aside_of_tenant: Counter[str] = Counter()

    def add(self, ticket: Ticket) -> None:
        if ticket.lease is not None:
            self.leases[ticket] = None
        else:
            self.length += 1
            self._lines.add(ticket)

    def remove(self, ticket: Ticket) -> None:
        if ticket.lease is not None:
            del self.leases[ticket]
            return
        self.length -= 1
        self._lines.remove(ticket) if ticket in self.in_lines else self._leave_aside(ticket)
        if ticket is self.next_lacks_memory:
            self.next_lacks_memory = None

    def requests(self) -> list[Ticket]:
        return [*self.in_lines, *self._aside]

    def of_tenant(self, ticket: Ticket) -> int:
        return len(self._lines.of(ticket).waiters) + self._aside_of_tenant[ticket.tenant]

    # Time

    def oldest(self) -> Ticket | None:
        firsts = [order[0] for order in (self.in_lines, self._aside) if order]
        return min(firsts, key=_number, default=None)

    def timed_out(self, now: float, timeout: float) -> Ticket | None:
        oldest = self.oldest()
        if oldest is not None and now >= oldest.arrived + timeout:
            return oldest
        return next((lease for lease in self.leases if now >= lease.finish_by), None)

    def next_timeout(self, timeout: float) -> float:
        due = min(lease.finish_by for lease in self.leases) if self.leases else math.inf
        if oldest := self.oldest():
            return min(due, oldest.arrived + timeout)
        return due

    # Memory

    def set_aside(self, ticket: Ticket) -> None:
        ticket.waited_for = ticket.waited_for and "memory"
        self._lines.remove(ticket)
        self._aside.put(ticket, (0, ticket.number))
        self._aside_by_need.put(ticket, (ticket.claim.memory or 0, ticket.number))
        self._aside_of_tenant[ticket.tenant] += 1

    def call_back(self, missing_alone: Callable[[Ticket], int]) -> Iterator[Ticket]:
        """Those that could fit again go back to the places that they had."""
        while self._aside and not missing_alone(ticket := self._aside_by_need[0]):
            self._leave_aside(ticket)
            self._lines.add(ticket)
            yield ticket

    def too_large(self, can_never_fit: Callable[[Ticket], bool]) -> Ticket | None:
        largest = [self._aside_by_need[-1]] if self._aside else []
        return next(filter(can_never_fit, (*largest, *self.leases)), None)

    def spoken_for(
        self, ticket: Ticket, missing_alone: Callable[[Ticket], int], leased: int
    ) -> int:
        """Requests and leases take turns at memory in the order of their arrival."""
        rivals = [*self.leases]
        if ticket.lease is not None:
            rivals += filter(None, [self.next_lacks_memory, *itertools.islice(self._aside, 1)])
        earlier = (rival for rival in rivals if rival.number < ticket.number)
        # For a lease, what other leases hold is worth waiting for, too.
        reach = 0 if ticket.lease is None else leased
        return sum(rival.claim.memory or 0 for rival in earlier if missing_alone(rival) <= reach)

    def short_of_memory(self) -> list[Ticket]:
        """Those for which freeing memory is worth a try, oldest first."""
        found = {*self.leases, *filter(None, [self.next_lacks_memory])}
        for order in (self._aside, self._aside_by_need):
            found.update(itertools.islice(order, _ASIDE_TO_HELP))
        return sorted(found, key=_number)

    def _leave_aside(self, ticket: Ticket) -> None:
        self._aside.discard(ticket)
        self._aside_by_need.discard(ticket)
        self._aside_of_tenant[ticket.tenant] -= 1
        if not self._aside_of_tenant[ticket.tenant]:
            del self._aside_of_tenant[ticket.tenant]


def _number(ticket: Ticket) -> int:
    return ticket.number
