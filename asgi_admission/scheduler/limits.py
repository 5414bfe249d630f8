"""The limits. Each says whether a claim fits, takes it, and gives it back.

Device memory and a shared store are limits too, and have a file each.
"""

import bisect
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from .queue import Lines
from .ticket import Blocker, GateRefusal, Rules, Served, Ticket


class Limit:
    """The gate takes a claim from all its limits or from none."""

    name: Blocker  # what a waiter that does not fit is said to wait for

    def fits(self, ticket: Ticket, now: float) -> bool:
        raise NotImplementedError

    def take(self, ticket: Ticket, now: float) -> None:
        raise NotImplementedError

    def give_back(self, ticket: Ticket, served: Served, now: float) -> None:
        raise NotImplementedError

    def resize(self, rules: Rules) -> None:
        """What already runs goes on, even if it no longer fits."""

    def refusal(self, ticket: Ticket, now: float) -> GateRefusal | None:
        """On arrival: why no wait could make it fit."""
        return None

    def forget(self, ticket: Ticket, now: float) -> None:
        """It has gone, or was refused, without having run."""


class Permits(Limit):
    name = "permit"

    def __init__(self) -> None:
        self.size = self.taken = 0
        self._holders: dict[Ticket, int] = {}  # to the number of its grant
        self._grants = itertools.count()
        self._peaks: list[tuple[int, int]] = []  # (grant, permits out), none surpassed since

    def __len__(self) -> int:
        return len(self._holders)

    def __iter__(self) -> Iterator[Ticket]:
        return iter(self._holders)

    def __reversed__(self) -> Iterator[Ticket]:
        return reversed(self._holders)

    def resize(self, rules: Rules) -> None:
        self.size = rules.max_concurrent

    def fits(self, ticket: Ticket, now: float) -> bool:
        return has_room(self.taken, ticket.claim.permits, self.size)

    def take(self, ticket: Ticket, now: float) -> None:
        if ticket.claim.permits:
            grant = self._holders[ticket] = next(self._grants)
            self.taken += ticket.claim.permits
            while self._peaks and self._peaks[-1][1] <= self.taken:
                self._peaks.pop()
            self._peaks.append((grant, self.taken))

    def give_back(self, ticket: Ticket, served: Served, now: float) -> None:
        self._holders.pop(ticket, None)
        self.taken -= ticket.claim.permits

    def peak_since(self, holder: Ticket) -> int | None:
        """The most permits out since it got its own, while it still has that."""
        grant = self._holders.get(holder)
        return None if grant is None else self._peaks[bisect.bisect(self._peaks, (grant, 0))][1]


class TokenBudget(Limit):
    name = "tokens"

    def __init__(self, permits: Permits) -> None:
        self.size: int | None = None
        self.taken = 0
        self._permits = permits

    def resize(self, rules: Rules) -> None:
        self.size = rules.token_budget

    def fits(self, ticket: Ticket, now: float) -> bool:
        # Alone, it runs however large it is: waiting could not make more room.
        if self.size is None or not (self._permits and ticket.claim.permits):
            return True
        return self.taken + ticket.claim.tokens <= self.size

    def take(self, ticket: Ticket, now: float) -> None:
        self.taken += ticket.claim.tokens

    def give_back(self, ticket: Ticket, served: Served, now: float) -> None:
        self.taken -= ticket.claim.tokens


class TenantCap(Limit):
    """The line of a tenant at its cap is closed, so that its waiters block nobody else."""

    name = "tenant"

    def __init__(self, lines: Lines) -> None:
        self._lines = lines

    def resize(self, rules: Rules) -> None:
        self._lines.set_cap(rules.tenant_max_concurrent)

    def fits(self, ticket: Ticket, now: float) -> bool:
        lines = self._lines
        return not (lines.cap and ticket.claim.permits and lines.is_capped(lines.of(ticket)))

    def take(self, ticket: Ticket, now: float) -> None:
        if ticket.claim.permits:
            self._lines.start(ticket)

    def give_back(self, ticket: Ticket, served: Served, now: float) -> None:
        if ticket.claim.permits:
            self._lines.finish(ticket)


@dataclass(frozen=True, slots=True)
class EngineQueue:
    """A reading of the admitted requests that the engine has yet to start."""

    length: int
    standing: bool  # they are being kept out of a batch that has free places


class EngineBacklog(Limit):
    """The engine always gets `reserve` requests to start on, and never much more than
    `cache_tokens` at once: a burst would be past our policies before any reading."""

    name = "engine"

    def __init__(self, permits: Permits, reserve: int, cache_tokens: int | None) -> None:
        self._permits, self._reserve = permits, reserve
        self._cache_tokens = cache_tokens or math.inf
        self._unstarted = self._unstarted_tokens = 0
        self._standing = False

    def fits(self, ticket: Ticket, now: float) -> bool:
        if not ticket.claim.permits or min(self._unstarted, len(self._permits)) < self._reserve:
            return True
        return not self._standing and self._unstarted_tokens < self._cache_tokens

    def take(self, ticket: Ticket, now: float) -> None:
        if ticket.claim.permits:
            self._unstarted += 1
            self._unstarted_tokens += round(ticket.cost.tokens)

    def give_back(self, ticket: Ticket, served: Served, now: float) -> None:
        if not self._permits:
            self.read(EngineQueue(0, standing=False))

    def read(self, queue: EngineQueue) -> None:
        self._unstarted, self._standing = queue.length, queue.standing
        newest = itertools.islice(reversed(self._permits), queue.length)
        self._unstarted_tokens = sum(round(ticket.cost.tokens) for ticket in newest)


def has_room(taken: int, wanted: int, size: float) -> bool:
    """A claim takes at most the whole of a limit, so one that is larger runs alone."""
    return not wanted or (size > 0 and taken + min(wanted, size) <= size)
