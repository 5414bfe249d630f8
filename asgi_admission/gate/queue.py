"""Everybody who waits, in the orders that the gate needs.

A waiter is in one of three places: in the line of its class and tenant, so that a capped one
blocks nobody else; aside, where only a stranger's memory holds it up; or among the leases.
"""

import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Generic, TypeVar

from sortedcontainers import SortedList

from .rules import DEFAULT, ClassRules, PolicyName, Rules, TenantRules
from .ticket import Ticket

if TYPE_CHECKING:
    from .policies import Policy

MAX_IDLE_TENANTS = 4096
MAX_LEASES = 256  # waiting and granted
_ASIDE_TO_HELP = 4

T = TypeVar("T")
# Values, and last a ticket's number: it breaks ties in arrival order and makes each key unique.
Key = tuple[float, ...]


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

    def key_of(self, item: T) -> Key:
        return self._keys[item]

    def last_key(self) -> Key:
        return self._order[-1]

    def last_with(self, values: Key) -> T:
        """Of those whose keys begin so. There must be one."""
        return self[self._order.bisect_left((*values, math.inf)) - 1]

    def position(self, item: T) -> int:
        return self._order.bisect_left(self._keys[item])

    def after(self, key: Key) -> Iterator[T]:
        return (self._items[k] for k in self._order.irange(key, inclusive=(False, True)))


class Waiters:
    """Some waiters, in arrival order and in the policy's order."""

    def __init__(self) -> None:
        self.by_arrival: Ranking[Ticket] = Ranking()
        self.by_rank: Ranking[Ticket] = Ranking()

    def __len__(self) -> int:
        return len(self.by_arrival)

    def put(self, ticket: Ticket, rank: Key) -> None:
        self.by_arrival.put(ticket, (ticket.number,))
        self.by_rank.put(ticket, (*rank, ticket.number))

    def remove(self, ticket: Ticket) -> None:
        self.by_arrival.discard(ticket)
        self.by_rank.discard(ticket)


class Tenant:
    """It is open unless it is `full`, or `held`: other processes have the rest of its cap."""

    def __init__(self, name: str) -> None:
        self.name, self.rules = name, TenantRules()
        self.rules_from: Rules | None = None
        self.lines: dict[RequestClass, Line] = {}
        self.present = self.waiting = self.running = 0  # the last in permits
        self.held = self.full = False

    @property
    def is_open(self) -> bool:
        return not (self.held or self.full)


class Line:
    """One tenant's waiters in one class."""

    def __init__(self, tenant: Tenant, request_class: "RequestClass") -> None:
        self.tenant, self.request_class = tenant, request_class
        self.waiters = Waiters()
        # Kept by the fair policy. Weighted tokens: of ended requests, and of running ones.
        self.settled = self.provisional = 0.0
        self.running = 0
        self.is_new = False  # it came back owing nothing, and has had no turn since

    @property
    def weight(self) -> float:
        return self.tenant.rules.weight or 1

    @property
    def backlog(self) -> float:
        return len(self.waiters) / self.weight

    @property
    def is_paused(self) -> bool:
        return 0 in (self.request_class.rules.max_concurrent, self.tenant.rules.max_concurrent)


class RequestClass:
    """A class's waiters. It is `full` or `held` as a tenant is."""

    def __init__(self, name: str, rules: ClassRules, policy: "Policy") -> None:
        self.name, self.rules, self.policy = name, rules, policy
        self.waiters = Waiters()
        self.waiting = self.running = 0  # the first with those aside, the second in permits
        self.held, self.full = False, rules.max_concurrent == 0
        self.last_turn = 0
        # Of the lines that have waiters: those whose tenants are open, and all.
        self.open_by_turn: Ranking[Line] = Ranking()
        self.open_by_oldest: Ranking[Line] = Ranking()
        self.by_backlog: Ranking[Line] = Ranking()

    @property
    def is_open(self) -> bool:
        return not (self.held or self.full)

    @property
    def oldest(self) -> Ticket:
        return self.open_by_oldest[0].waiters.by_arrival[0]

    @property
    def unused_reservation(self) -> int:
        return max(0, self.rules.reserved - self.running)

    def refile(self, line: Line) -> None:
        waiting = line.waiters.by_arrival
        if waiting:
            self.by_backlog.put(line, (line.backlog, waiting[-1].number))
        else:
            self.by_backlog.discard(line)
        if waiting and line.tenant.is_open:
            if line not in self.open_by_turn:
                self.policy.opening(line)
            self.open_by_turn.put(line, self.policy.turn(line))
            self.open_by_oldest.put(line, waiting.first_key())
        else:
            self.open_by_turn.discard(line)
            self.open_by_oldest.discard(line)


class Lines:
    """All the lines, by class and by tenant."""

    def __init__(self, make_policy: Callable[[PolicyName], "Policy"]) -> None:
        self.classes: dict[str, RequestClass] = {}
        self.tenants: dict[str, Tenant] = {}  # those with a request
        # Of the open classes that have an open line: all, all again, and those with a reservation.
        self.open_by_turn: Ranking[RequestClass] = Ranking()
        self.open_by_oldest: Ranking[RequestClass] = Ranking()
        self.open_with_reservation: dict[RequestClass, None] = {}
        self._make_policy = make_policy
        # Remembered for a while, so that a pause does not clear what a tenant was served.
        self._idle: OrderedDict[str, Tenant] = OrderedDict()
        self._held: set[Tenant | RequestClass] = set()
        self._classes_rotate = False
        self._turns = itertools.count(1)

    def __len__(self) -> int:
        return len(self.tenants) + len(self._idle)

    def __contains__(self, ticket: Ticket) -> bool:
        return ticket.lease is None and ticket in ticket.line.waiters.by_arrival

    def set_rules(self, rules: Rules) -> None:
        """A class that is no longer listed keeps its requests, under the plain settings."""
        self.rules = rules
        caps = (rules.of_tenant(name).max_concurrent for name in (DEFAULT, *rules.tenants))
        self.caps_tenants = any(cap is not None and cap < rules.max_concurrent for cap in caps)
        for name in (DEFAULT, *rules.classes, *self.classes):
            own = rules.of_class(name)
            policy = self._make_policy(own.policy or rules.policy)
            kept = self.classes.setdefault(name, RequestClass(name, own, policy))
            old, kept.rules = kept.rules, own
            if old.policy != own.policy:
                kept.policy = policy
                for tenant in (*self.tenants.values(), *self._idle.values()):
                    if line := tenant.lines.get(kept):
                        line.settled = line.provisional = line.running = 0
                for ticket in list(kept.waiters.by_arrival):
                    self.put(ticket)
            self.count(kept, 0)
        for tenant in self.tenants.values():
            self._update(tenant)

    def join(self, ticket: Ticket) -> None:
        """Gives it its `line`, which it keeps until it `part`s, waiting or not."""
        name = ticket.tenant
        if (tenant := self.tenants.get(name)) is None:
            tenant = self.tenants[name] = (
                self._idle.pop(name) if name in self._idle else Tenant(name)
            )
            self._update(tenant)
        tenant.present += 1
        is_listed = ticket.request_class in self.rules.classes
        listed = self.classes[ticket.request_class if is_listed else DEFAULT]
        ticket.request_class = listed.name
        if (line := tenant.lines.get(listed)) is None:
            line = tenant.lines[listed] = Line(tenant, listed)
        ticket.line = line

    def part(self, ticket: Ticket) -> None:
        tenant = ticket.line.tenant
        tenant.present -= 1
        if not tenant.present:
            self._idle[tenant.name] = self.tenants.pop(tenant.name)
            if len(self._idle) > MAX_IDLE_TENANTS:
                self._idle.popitem(last=False)

    def put(self, ticket: Ticket) -> None:
        """In its line, or in a new place there."""
        line = ticket.line
        rank = line.request_class.policy.rank(ticket)
        line.waiters.put(ticket, rank)
        line.request_class.waiters.put(ticket, rank)
        self._refile(line)

    def remove(self, ticket: Ticket) -> None:
        line = ticket.line
        line.waiters.remove(ticket)
        line.request_class.waiters.remove(ticket)
        self._refile(line)
        for group in (line.tenant, line.request_class):
            if group.held and not group.waiting:
                group.held = False
                self._held.discard(group)
            if group.full:  # it may have been only this one that was too large
                self.count(group, 0)

    def count(self, group: Tenant | RequestClass, permits: int) -> None:
        """Of those that it has running."""
        group.running += permits
        cap = group.rules.max_concurrent
        group.full = cap is not None and group.running >= cap
        if permits > 0 and isinstance(group, RequestClass):
            group.last_turn = next(self._turns)
        if group.waiting:
            self._refile_all(group)

    def close(self, group: Tenant | RequestClass) -> None:
        """Its next request is too large for what is left of its cap."""
        group.full = True
        self._refile_all(group)

    def hold(self, group: Tenant | RequestClass) -> None:
        group.held = True
        self._held.add(group)
        self._refile_all(group)

    def lift_holds(self) -> None:
        while self._held:
            (group := self._held.pop()).held = False
            self._refile_all(group)

    def rotate_classes(self, rotate: bool) -> None:
        """Classes of one priority go by their oldest waiters, unless the newest go first."""
        if rotate != self._classes_rotate:
            self._classes_rotate = rotate
            for request_class in list(self.open_by_turn):
                self._refile_class(request_class)

    def _update(self, tenant: Tenant) -> None:
        if tenant.rules_from is not self.rules:
            tenant.rules, tenant.rules_from = self.rules.of_tenant(tenant.name), self.rules
            self.count(tenant, 0)

    def _refile(self, line: Line) -> None:
        line.request_class.refile(line)
        self._refile_class(line.request_class)

    def _refile_all(self, group: Tenant | RequestClass) -> None:
        if isinstance(group, RequestClass):
            self._refile_class(group)
        else:
            for line in group.lines.values():
                if line.waiters:
                    self._refile(line)

    def _refile_class(self, each: RequestClass) -> None:
        if each.open_by_turn and each.is_open:
            (oldest,) = each.open_by_oldest.first_key()
            turn = each.last_turn if self._classes_rotate else 0
            self.open_by_turn.put(each, (each.rules.priority, turn, oldest))
            self.open_by_oldest.put(each, (oldest,))
        else:
            self.open_by_turn.discard(each)
            self.open_by_oldest.discard(each)
        if each.rules.reserved > each.running and each in self.open_by_turn:
            self.open_with_reservation[each] = None
        else:
            self.open_with_reservation.pop(each, None)


class Queue:
    def __init__(self, lines: Lines) -> None:
        self.requests: Ranking[Ticket] = Ranking()  # in lines or aside, by when their time is up
        self.leases: dict[Ticket, None] = {}
        self.next_lacks_memory: Ticket | None = None  # the next in the lines, if that is why
        self._lines = lines
        self._sharing_room: set[Ticket] = set()  # of classes with no `max_queue` of their own
        self._paused: Ranking[Ticket] = Ranking()  # by the queue that they are in
        self._aside: Ranking[Ticket] = Ranking()
        self._aside_by_need: Ranking[Ticket] = Ranking()

    def add(self, ticket: Ticket) -> None:
        if ticket.lease is not None:
            self.leases[ticket] = None
            return
        ticket.line.tenant.waiting += 1
        ticket.line.request_class.waiting += 1
        self._file(ticket)
        self._lines.put(ticket)

    def remove(self, ticket: Ticket) -> None:
        if ticket.lease is not None:
            del self.leases[ticket]
            return
        ticket.line.tenant.waiting -= 1
        ticket.line.request_class.waiting -= 1
        self.requests.discard(ticket)
        self._sharing_room.discard(ticket)
        self._paused.discard(ticket)
        self._lines.remove(ticket)
        self._leave_aside(ticket)
        if ticket is self.next_lacks_memory:
            self.next_lacks_memory = None

    def follow_rules(self) -> None:
        for ticket in list(self.requests):
            self._file(ticket)

    def _file(self, ticket: Ticket) -> None:
        rules = ticket.line.request_class.rules
        time_left = (rules.queue_timeout or 0) - ticket.waited
        self.requests.put(ticket, (ticket.queued_at + time_left, ticket.number))
        if rules.max_queue is None:
            self._sharing_room.add(ticket)
        else:
            self._sharing_room.discard(ticket)
        if ticket.line.is_paused:
            self._paused.put(ticket, (*self._room_of(ticket), -ticket.number))
        else:
            self._paused.discard(ticket)

    # Room

    @property
    def shared_room(self) -> int:
        return self._lines.rules.max_queue - len(self._sharing_room)

    def _room_of(self, ticket: Ticket) -> Key:
        own = ticket.line.request_class
        return (0 if own.rules.max_queue is None else id(own),)

    def size_for(self, request_class: RequestClass) -> int:
        own = request_class.rules.max_queue
        return self._lines.rules.max_queue if own is None else own

    def room_for(self, request_class: RequestClass) -> int:
        own = request_class.rules.max_queue
        return self.shared_room if own is None else own - request_class.waiting

    def displaced_by(self, arrival: Ticket) -> Ticket | None:
        """At a full queue, one that is paused gives way. Else, of classes that share one, the
        least urgent and longest does."""
        if self._paused and not arrival.line.is_paused:
            room = self._room_of(arrival)
            if (paused := next(self._paused.after(room), None)) and self._room_of(paused) == room:
                return paused
        own = arrival.line.request_class
        rivals = [own]
        if own.rules.max_queue is None:
            classes = self._lines.classes.values()
            rivals += [each for each in classes if each.rules.max_queue is None and each.waiters]
        last = max(rivals, key=lambda each: (each.rules.priority, each.waiting + (each is own)))
        if last is not own:
            return last.waiters.by_rank[-1]
        return own.policy.displaced_by(arrival) if own.waiters else None

    # Time

    def oldest(self) -> Ticket | None:
        orders = (self._aside, *(each.waiters.by_arrival for each in self._lines.classes.values()))
        return min((order[0] for order in orders if order), key=_number, default=None)

    def timed_out(self, now: float) -> Ticket | None:
        if self.requests and now >= self.requests.first_key()[0]:
            return self.requests[0]
        return next((lease for lease in self.leases if now >= lease.finish_by), None)

    def next_timeout(self) -> float:
        due = min(lease.finish_by for lease in self.leases) if self.leases else math.inf
        return min(due, self.requests.first_key()[0]) if self.requests else due

    # Memory

    def set_aside(self, ticket: Ticket) -> None:
        ticket.waited_for = ticket.waited_for and "memory"
        self._lines.remove(ticket)
        self._aside.put(ticket, (ticket.number,))
        self._aside_by_need.put(ticket, (ticket.claim.memory or 0, ticket.number))

    def call_back(self, missing_alone: Callable[[Ticket], int]) -> Iterator[Ticket]:
        """Those that could fit again go back to the places that they had."""
        while self._aside and not missing_alone(ticket := self._aside_by_need[0]):
            self._leave_aside(ticket)
            self._lines.put(ticket)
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
        if self._aside:
            self._aside.discard(ticket)
            self._aside_by_need.discard(ticket)


def _number(ticket: Ticket) -> int:
    return ticket.number
