"""The limit on device memory: whether a need fits beside what is used and what is promised."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from .limits import Limit
from .ticket import GateRefusal, Served, Ticket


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


_RESTING_SECONDS = 0.25  # an app frees a request's memory a moment after its last chunk
_MEMORY_OF_LEFTOVERS = 60.0


class Promises:
    """Memory that requests were promised, and how much of it a reading already shows as taken.

    Nobody tells us what a request has allocated; only the level of use is seen. What stands above
    its resting point counts as taken. But if ended requests leave memory behind, as with a prefix
    cache, that would cancel promises that are still open. So while there is a sign of that, a
    promise counts as taken only as far as the level has grown since it was made. That errs on the
    safe side: a rise and a fall between the same two readings hide each other.
    """

    def __init__(self) -> None:
        self.promised = 0
        self.taken = 0
        self._growth_at: dict[Ticket, int] = {}  # in the order in which they were made
        self._growth = 0  # all rises of the level, added up
        self._level: int | None = None
        self._resting_level: int | None = None
        self._most_promised = self._left_at_rest = 0
        self._unexplained = 0  # above the resting point, and more than was promised
        self._ended_at = self._left_behind_at = -math.inf
        self._has_rested = True  # since the last promise ended

    def __len__(self) -> int:
        return len(self._growth_at)

    @property
    def untaken(self) -> int:
        return self.promised - self.taken

    @property
    def above_rest(self) -> int:
        """What is likely to come back once all promises have ended."""
        return (self._level or 0) - (self._resting_level or 0)

    @property
    def left_behind(self) -> int:
        """Growth from the time of requests that is still there, up to the most they ever needed."""
        return min(self._left_at_rest + self.above_rest, self._most_promised)

    def make(self, ticket: Ticket) -> None:
        self._growth_at[ticket] = self._growth
        self.promised += ticket.claim.memory or 0
        self._most_promised = max(self._most_promised, self.promised)

    def end(self, ticket: Ticket, now: float) -> None:
        if self._growth_at.pop(ticket, None) is not None:
            self.promised -= ticket.claim.memory or 0
            # Until the next reading, the growth may all have been this one's.
            self.taken = max(0, self.taken - (ticket.claim.memory or 0))
            self._ended_at, self._has_rested = now, False

    def observe(self, level: int, now: float) -> None:
        """`now` is when the reading began."""
        rise = 0 if self._level is None else level - self._level
        # A level from before a request ended may show that one's memory, not its successor's.
        most_taken = self.taken if now < self._ended_at else self.promised
        self._level, self._growth = level, self._growth + max(0, rise)
        if not self._growth_at and now >= self._ended_at + _RESTING_SECONDS:
            if not self._has_rested and self.above_rest > 0:
                self._left_behind_at = now
                self._left_at_rest += self.above_rest
            self._left_at_rest = max(0, self._left_at_rest + min(0, self.above_rest))
            self._resting_level, self._has_rested, self._unexplained = level, True, 0
        elif self._resting_level is None or level < self._resting_level:
            # Running requests cannot have freed that much, so they still hold what they took.
            self._resting_level = level - self.taken
        self._unexplained = max(
            0, self._unexplained + min(0, rise), self.above_rest - self.promised
        )
        self.taken = min(most_taken, self.above_rest)
        if self._unexplained or now < self._left_behind_at + _MEMORY_OF_LEFTOVERS:
            self.taken = min(self.taken, self._covered_by_growth())

    def _covered_by_growth(self) -> int:
        covered = 0
        for ticket, growth_then in reversed(self._growth_at.items()):
            covered = min(covered + (ticket.claim.memory or 0), self._growth - growth_then)
        return covered


UNATTRIBUTED = -1  # stands for all processes that have no figure of their own


@dataclass
class _Lease:
    lowest: dict[int, int]  # each process's level, since the lease began
    taken: int = 0
    # A fall in it is more likely an eviction than the holder's doing, so it never goes down.
    unattributed_growth: int = 0


class Leased:
    """The same for leases. Any process may take a lease's memory. It counts as taken as far as one
    process has grown since the lease began, so what others free meanwhile is not held against it.
    """

    def __init__(self) -> None:
        self.promised = 0
        # The processes of the consumer that has a lease's name. With none, it may be anybody's.
        self.processes_of: Callable[[str], Collection[int] | None] = lambda name: None
        self._leases: dict[Ticket, _Lease] = {}
        self._levels: Mapping[int, int] = {}

    def __len__(self) -> int:
        return len(self._leases)

    @property
    def untaken(self) -> int:
        return self.promised - sum(lease.taken for lease in self._leases.values())

    def make(self, ticket: Ticket) -> None:
        self._leases[ticket] = _Lease(dict(self._levels))
        self.promised += ticket.claim.memory or 0

    def end(self, ticket: Ticket, now: float) -> None:
        del self._leases[ticket]
        self.promised -= ticket.claim.memory or 0

    def observe(self, levels: Mapping[int, int], is_steady: bool) -> None:
        """What each process holds, beyond what requests have taken."""
        self._levels = levels
        spoken_for = dict.fromkeys(levels, 0)
        # A newer one has seen less of the growth, so it picks first.
        for ticket, lease in reversed(self._leases.items()):
            lease.lowest = {pid: min(now, lease.lowest.get(pid, 0)) for pid, now in levels.items()}
            growth = {pid: now - lease.lowest[pid] for pid, now in levels.items()}
            growth[UNATTRIBUTED] = max(lease.unattributed_growth, growth[UNATTRIBUTED])
            if is_steady:  # else it may be anybody's growth, not yet in that one's own figure
                lease.unattributed_growth = growth[UNATTRIBUTED]
            takers = {UNATTRIBUTED, *(self.processes_of(ticket.lease or "") or levels)} & {*levels}
            taken, taker = max((growth[pid] - spoken_for[pid], pid) for pid in takers)
            lease.taken = min(ticket.claim.memory or 0, max(0, taken))
            spoken_for[taker] += lease.taken


_THIS_PROCESS = 0


class Memory(Limit):
    """Without a reading, nothing is missing and nothing is too large: other limits decide."""

    name = "memory"

    def __init__(
        self, headroom: int, need_of: Callable[[Ticket], int | None], app_can_shed: bool = False
    ) -> None:
        self.headroom = headroom
        self.need_of = need_of
        self.spoken_for: Callable[[Ticket], int] = lambda ticket: 0  # by waiters ahead of it
        self.reading: Reading | None = None
        self.read_at = self.taken_at = self._preempted_at = -math.inf
        self.requests, self.leases = Promises(), Leased()
        self.promised_elsewhere = self.untaken_elsewhere = 0  # by other workers on the card
        self.may_shed_more = app_can_shed
        self._app_can_shed = app_can_shed
        self._model = math.inf  # the least that this process has been known to hold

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

    def fits(self, ticket: Ticket, now: float) -> bool:
        if ticket.lease is not None and self.reading is None:
            return False  # it has no other limit, and unknown is not plenty
        return not self.missing(ticket)

    def take(self, ticket: Ticket, now: float) -> None:
        self._promises_for(ticket).make(ticket)

    def give_back(self, ticket: Ticket, served: Served, now: float) -> None:
        self._promises_for(ticket).end(ticket, now)
        if served.ending == "preempted":
            self._preempted_at = now

    def is_eased_by_preemption(self, waiter: Ticket) -> bool:
        """Only a later reading shows whether the last one was enough."""
        return self.read_at > self._preempted_at + _RESTING_SECONDS

    def refusal(self, ticket: Ticket, now: float) -> GateRefusal | None:
        return "too_large" if self.can_never_fit(ticket) else None

    def _promises_for(self, ticket: Ticket) -> Promises | Leased:
        return self.requests if ticket.lease is None else self.leases

    def missing(self, ticket: Ticket) -> int:
        if self.reading is None or ticket.claim.memory is None:
            return 0
        available = self.available - self.untaken_elsewhere + self.hidden_cache(ticket)
        return max(0, ticket.claim.memory + self.spoken_for(ticket) - available)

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
