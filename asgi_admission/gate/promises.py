"""Memory that was promised to requests and leases, and how much of it they have taken so far."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from .ticket import Ticket

RESTING_SECONDS = 0.25  # an app frees a request's memory a moment after its last chunk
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
        if not self._growth_at and now >= self._ended_at + RESTING_SECONDS:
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
