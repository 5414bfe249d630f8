"""The limit on device memory: whether a need fits beside what is used and what is promised."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from .limit import Answer, Limit, Verdict
from .promises import RESTING_SECONDS, UNATTRIBUTED, Leased, Promises
from .ranking import Ranking
from .rules import STANDSTILL, Rules
from .ticket import GateRefusal, Served, Ticket, TicketState


@dataclass(frozen=True, slots=True)
class Reading:
    """In bytes."""

    total: int
    free: int  # with what this process has cached and can reuse
    # What this process holds and cannot reuse. Where that cannot be measured, it is all that is
    # not known to be another's, which is still good for seeing it grow.
    own: int
    own_is_exact: bool = False
    own_may_be_cache: bool = False  # its allocator is one that we cannot ask
    strangers: Mapping[int, int] = field(default_factory=dict)  # by PID, those known not to be us
    reusable: int | None = None  # the part of `free` that is this process's cache, if it has one
    is_steady: bool = True  # nothing was seen to change while it was read


_THIS_PROCESS = 0
MAX_LEASES = 256  # waiting and granted
_ASIDE_TO_HELP = 4


class Memory(Limit):
    """Without a reading, nothing is missing and nothing is too large: other limits decide.

    A request that only another program's memory holds up steps aside, until it could fit again.
    """

    name, shortage = "memory", "insufficient_memory"

    def __init__(
        self, headroom: int, need_of: Callable[[Ticket], int | None], app_can_shed: bool = False
    ) -> None:
        self.headroom = headroom
        self.need_of = need_of
        self.reading: Reading | None = None
        self.read_at = self.taken_at = self._preempted_at = -math.inf
        self.requests, self.leases = Promises(), Leased()
        self.promised_elsewhere = self.untaken_elsewhere = 0  # by other workers on the card
        self.may_shed_more = app_can_shed
        self._app_can_shed = app_can_shed
        self._model = math.inf  # the least that this process has been known to hold
        self._observes = False
        self._waiting_leases: dict[Ticket, None] = {}
        self._next: Ticket | None = None  # in the lines, if it is memory that it lacks
        self._aside: Ranking[Ticket] = Ranking()
        self._aside_by_need: Ranking[Ticket] = Ranking()
        self._aside_until: Ranking[Ticket] = Ranking()  # of those that have no timeout

    @property
    def promised(self) -> int:
        return self.requests.promised + self.leases.promised

    @property
    def untaken(self) -> int:
        return self.requests.untaken + self.leases.untaken

    @property
    def available(self) -> int:
        """Before what other workers have yet to take."""
        return self._free() - self.headroom - self.untaken

    def read(self, reading: Reading | None, at: float) -> None:
        self.reading = reading
        if reading is None:
            return
        untaken, self.read_at = self.untaken, at
        self.requests.observe(reading.own, at)
        ours = reading.own if reading.own_is_exact else self.requests.taken
        rest = reading.total - reading.free - ours - sum(reading.strangers.values())
        mine = ours - self.requests.taken
        levels = {**reading.strangers, _THIS_PROCESS: mine, UNATTRIBUTED: rest}
        self.leases.observe(levels, reading.is_steady)
        if self.untaken < untaken:
            self.taken_at = at
        self._model = min(self._model, reading.own if reading.own_is_exact else 0)

    # As a limit

    def resize(self, rules: Rules) -> None:
        self._observes = rules.observes

    def arrived(self, ticket: Ticket, now: float) -> None:
        if ticket.lease is None:
            ticket.claim.memory = self.need_of(ticket)
        else:
            ticket.claim.memory, self._waiting_leases[ticket] = ticket.declared_memory, None

    def refusal(self, ticket: Ticket, now: float) -> GateRefusal | None:
        if self.can_never_fit(ticket) and not self._observes:
            return "too_large"
        is_full = len(self._waiting_leases) + len(self.leases) > MAX_LEASES
        return "queue_full" if is_full and ticket in self._waiting_leases else None

    def answer(self, ticket: Ticket, now: float) -> Answer:
        if ticket.lease is not None and self.reading is None and not self._observes:
            return Answer.WAIT  # it has no other limit, and unknown is not plenty
        if self._observes or not self.missing(ticket):
            return Answer.GO
        return Answer.STEP_ASIDE if self.missing_alone(ticket) else Answer.WAIT

    def started(self, ticket: Ticket, now: float) -> None:
        self.dropped(ticket, now)
        self._promises_for(ticket).make(ticket)

    def ended(self, ticket: Ticket, served: Served, now: float) -> None:
        self._promises_for(ticket).end(ticket, now)
        if served.ending == "preempted":
            self._preempted_at = now

    def dropped(self, ticket: Ticket, now: float) -> None:
        self._waiting_leases.pop(ticket, None)
        self._next = None if self._next is ticket else self._next
        for order in (self._aside, self._aside_by_need, self._aside_until):
            order.discard(ticket)

    def freed_by_preemption(self, waiter: Ticket) -> int | None:
        """Only a later reading shows whether the last one was enough."""
        return 0 if self.read_at > self._preempted_at + RESTING_SECONDS else None

    def stepped_aside(self, ticket: Ticket, now: float) -> None:
        self._aside.put(ticket, (ticket.number,))
        self._aside_by_need.put(ticket, (ticket.claim.memory or 0, ticket.number))
        if ticket.line.request_class.rules.queue_timeout is None:
            self._aside_until.put(ticket, (now + STANDSTILL, ticket.number))
            self.look_at = self._aside_until.first_key()[0]

    def next_is_held(self, ticket: Ticket, by: Limit) -> None:
        if by.name == self.name and self._next is None and ticket not in self._waiting_leases:
            self._next = ticket

    def review(self, now: float) -> Iterator[Verdict]:
        self._next = None
        for lease in list(self._waiting_leases):
            if lease.state is TicketState.WAITING and self.can_never_fit(lease):
                yield lease, "too_large"
        while self._aside and self.can_never_fit(largest := self._aside_by_need[-1]):
            yield largest, "too_large"
        while self._aside and not self.missing_alone(smallest := self._aside_by_need[0]):
            self.dropped(smallest, now)
            yield smallest, None
        while self._aside_until and now >= self._aside_until.first_key()[0]:
            yield self._aside_until[0], "insufficient_memory"
        self.look_at = self._aside_until.first_key()[0] if self._aside_until else math.inf

    # What is missing

    def short_of_memory(self) -> list[Ticket]:
        """Those for which freeing memory is worth a try, oldest first."""
        found = {lease for lease in self._waiting_leases if lease.state is TicketState.WAITING}
        found.update(filter(None, [self._next]))
        for order in (self._aside, self._aside_by_need):
            found.update(itertools.islice(order, _ASIDE_TO_HELP))
        return sorted(found, key=lambda ticket: ticket.number)

    def _spoken_for(self, ticket: Ticket) -> int:
        """Requests and leases take turns at memory in the order of their arrival."""
        rivals, reach = [*self._waiting_leases], 0
        if ticket.lease is not None:
            rivals += filter(None, [self._next, *itertools.islice(self._aside, 1)])
            reach = self.leases.promised  # what other leases hold is worth waiting for, too
        earlier = (rival for rival in rivals if rival.number < ticket.number)
        return sum(each.claim.memory or 0 for each in earlier if self.missing_alone(each) <= reach)

    def _promises_for(self, ticket: Ticket) -> Promises | Leased:
        return self.requests if ticket.lease is None else self.leases

    def missing(self, ticket: Ticket) -> int:
        if self.reading is None or ticket.claim.memory is None:
            return 0
        available = self.available - self.untaken_elsewhere + self.hidden_cache(ticket)
        return max(0, ticket.claim.memory + self._spoken_for(ticket) - available)

    def missing_alone(self, ticket: Ticket) -> int:
        """What would still be missing if every running request ended."""
        if self.reading is None or ticket.claim.memory is None:
            return 0
        free, ours = self.reading.free, self.requests.above_rest
        if ticket.lease is not None and self.reading.reusable is not None:
            # What our requests free goes to our cache, and only the app can empty that.
            free, ours = free - self.reading.reusable, ours if self._app_can_shed else 0
        returning = ours + self.promised_elsewhere - self.untaken_elsewhere
        returning = max(returning, self._kept_for_reuse(ticket))
        room = free + returning - self.headroom - self.leases.untaken
        return max(0, ticket.claim.memory - room)

    def can_never_fit(self, ticket: Ticket) -> bool:
        return not self.fits_an_empty_card(ticket, beside=0 if self.may_shed_more else self._model)

    def fits_an_empty_card(self, ticket: Ticket, beside: float = 0) -> bool:
        if self.reading is None or ticket.claim.memory is None:
            return True
        return ticket.claim.memory <= self.reading.total - self.headroom - beside

    def hidden_cache(self, ticket: Ticket) -> int:
        """What it can use beyond `available`. A lease can use less: our cache serves only us."""
        if ticket.lease is not None and self.reading is not None:
            return min(0, self.requests.untaken - (self.reading.reusable or 0))
        return 0 if self.requests else self._kept_for_reuse(ticket)

    def _free(self) -> int:
        return self.reading.free if self.reading else 0

    def _kept_for_reuse(self, ticket: Ticket) -> int:
        """An allocator that we cannot ask may keep what requests have used, for the next one.
        No wait would free that, so a request that needs it runs alone."""
        if self.reading is None or not self.reading.own_may_be_cache:
            return 0
        return 0 if self._app_can_shed or ticket.lease else self.requests.left_behind
