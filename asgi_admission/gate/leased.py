"""Memory that was leased, and how much of it a reading already shows as taken.

Any process may take a lease's memory. It counts as taken as far as one process has grown since
the lease began, so what other processes free meanwhile is not held against it.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from .ticket import Ticket

UNATTRIBUTED = -1  # stands for all processes that have no figure of their own


@dataclass
class _Lease:
    lowest: dict[int, int]  # each process's level, since the lease began
    taken: int = 0
    # A fall in it is more likely an eviction than the holder's doing, so it never goes down.
    unattributed_growth: int = 0


class Leased:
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
        self.promised += ticket.memory or 0

    def end(self, ticket: Ticket, now: float) -> None:
        del self._leases[ticket]
        self.promised -= ticket.memory or 0

    def observe(self, levels: Mapping[int, int]) -> None:
        """What each process holds, beyond what requests have taken."""
        self._levels = levels
        spoken_for = dict.fromkeys(levels, 0)
        # A newer one has seen less of the growth, so it picks first.
        for ticket, lease in reversed(self._leases.items()):
            lease.lowest = {pid: min(now, lease.lowest.get(pid, 0)) for pid, now in levels.items()}
            growth = {pid: now - lease.lowest[pid] for pid, now in levels.items()}
            lease.unattributed_growth = max(lease.unattributed_growth, growth[UNATTRIBUTED])
            growth[UNATTRIBUTED] = lease.unattributed_growth
            takers = {UNATTRIBUTED, *(self.processes_of(ticket.lease or "") or levels)} & {*levels}
            taken, taker = max((growth[pid] - spoken_for[pid], pid) for pid in takers)
            lease.taken = min(ticket.memory or 0, max(0, taken))
            spoken_for[taker] += lease.taken
