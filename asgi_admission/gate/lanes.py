"""The queue: one lane for each tenant, so that a capped tenant blocks nobody else."""

from collections import OrderedDict
from typing import Protocol

from .ranking import Key, Ranking
from .rules import Rules
from .ticket import Ticket

MAX_IDLE_LANES = 4096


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


class Lane:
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
        """Within a lane, lower goes first."""

    def turn(self, lane: Lane) -> Key:
        """Among open lanes, lower goes first."""

    def opening(self, lane: Lane, lanes: "Lanes") -> None:
        """The lane is about to compete again."""


class Lanes:
    """A lane is open while it has waiters and is below its cap."""

    def __init__(self, rules: Rules, order: Order) -> None:
        self.cap = rules.tenant_max_concurrent
        self._rules = rules
        self._held: set[Lane] = set()
        self._order = order
        self._busy: dict[str, Lane] = {}
        # Remembered for a while, so that a pause does not clear what a tenant was served.
        self._idle: OrderedDict[str, Lane] = OrderedDict()
        self.waiters = Waiters()
        self.open_by_turn: Ranking[Lane] = Ranking()
        self.open_by_oldest: Ranking[Lane] = Ranking()
        self.open_by_newest: Ranking[Lane] = Ranking()
        self.by_backlog: Ranking[Lane] = Ranking()

    def __len__(self) -> int:
        return len(self._busy) + len(self._idle)

    def of(self, ticket: Ticket) -> Lane:
        tenant = ticket.tenant
        lane = self._busy.get(tenant) or self._idle.get(tenant)
        if lane is None:
            lane = Lane(tenant, self._rules.tenant_weights.get(tenant.lower(), 1))
            self._retire(lane)
        return lane

    def is_capped(self, lane: Lane) -> bool:
        return self.cap is not None and lane.running >= self.cap

    def is_open(self, lane: Lane) -> bool:
        return not (lane.held or self.is_capped(lane))

    def has_waiters(self, tenant: str) -> bool:
        return tenant in self._busy and bool(self._busy[tenant].waiters)

    def is_held(self, tenant: str) -> bool:
        return tenant in self._busy and self._busy[tenant].held

    def set_cap(self, cap: int | None) -> None:
        if cap != self.cap:
            self.cap = cap
            for lane in list(self._busy.values()):
                self._refile(lane)

    def hold(self, ticket: Ticket) -> None:
        lane = self.of(ticket)
        lane.held = True
        self._held.add(lane)
        self._refile(lane)

    def lift_holds(self) -> None:
        while self._held:
            lane = self._held.pop()
            lane.held = False
            self._refile(lane)

    def add(self, ticket: Ticket) -> None:
        lane, rank = self.of(ticket), self._order.rank(ticket)
        lane.waiters.add(ticket, rank)
        self.waiters.add(ticket, rank)
        self._refile(lane)

    def remove(self, ticket: Ticket) -> None:
        lane = self.of(ticket)
        lane.waiters.remove(ticket)
        self.waiters.remove(ticket)
        if not lane.waiters:
            lane.held = False
            self._held.discard(lane)
        self._refile(lane)

    def start(self, ticket: Ticket) -> None:
        lane = self.of(ticket)
        lane.running += 1
        self._after_count_changed(lane)

    def finish(self, ticket: Ticket) -> None:
        lane = self.of(ticket)
        lane.running -= 1
        self._after_count_changed(lane)

    def _after_count_changed(self, lane: Lane) -> None:
        if lane.waiters:
            self._refile(lane)
        else:
            self._keep_or_retire(lane, busy=lane.running > 0)

    def _refile(self, lane: Lane) -> None:
        waiting = lane.waiters.by_arrival
        if waiting:
            self.by_backlog.put(lane, (lane.backlog, waiting[-1].number))
        else:
            self.by_backlog.discard(lane)

        if waiting and self.is_open(lane):
            if lane not in self.open_by_turn:
                self._order.opening(lane, self)
            self.open_by_turn.put(lane, self._order.turn(lane))
            self.open_by_oldest.put(lane, (0, waiting[0].number))
            self.open_by_newest.put(lane, (0, -waiting[-1].number))
        else:
            for ranking in (self.open_by_turn, self.open_by_oldest, self.open_by_newest):
                ranking.discard(lane)
        self._keep_or_retire(lane, busy=bool(waiting or lane.running))

    def _keep_or_retire(self, lane: Lane, busy: bool) -> None:
        if busy:
            self._idle.pop(lane.tenant, None)
            self._busy[lane.tenant] = lane
        else:
            self._retire(self._busy.pop(lane.tenant))

    def _retire(self, lane: Lane) -> None:
        self._idle[lane.tenant] = lane
        if len(self._idle) > MAX_IDLE_LANES:
            self._idle.popitem(last=False)
