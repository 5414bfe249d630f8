"""The limits. Each says whether a claim fits, takes it, and gives it back.

Device memory and a shared store are limits too, and have a file each.
"""

import bisect
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from .queue import Lines, RequestClass, Tenant
from .rules import Rules
from .ticket import Blocker, GateRefusal, Served, Ticket


class Limit:
    """The gate takes a claim from all its limits or from none."""

    name: Blocker  # what a waiter that does not fit is said to wait for
    is_in_use = True  # else it is left out, until the rules change

    def fits(self, ticket: Ticket, now: float) -> bool:
        raise NotImplementedError

    def take(self, ticket: Ticket, now: float) -> None:
        raise NotImplementedError

    def give_back(self, ticket: Ticket, served: Served, now: float) -> None:
        raise NotImplementedError

    def resize(self, rules: Rules) -> None:
        """What already runs goes on, even if it no longer fits."""

    def is_eased_by_preemption(self, waiter: Ticket) -> bool:
        return True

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


class Cap(Limit):
    """A tenant or a class at its cap is closed, so that its waiters block nobody else."""

    def __init__(self, lines: Lines) -> None:
        self._lines = lines

    def group_of(self, ticket: Ticket) -> Tenant | RequestClass:
        raise NotImplementedError

    def fits(self, ticket: Ticket, now: float) -> bool:
        if not ticket.claim.permits:
            return True
        group = self.group_of(ticket)
        cap = group.rules.max_concurrent
        return cap is None or has_room(group.running, ticket.claim.permits, cap)

    def take(self, ticket: Ticket, now: float) -> None:
        if ticket.claim.permits:
            self._lines.count(self.group_of(ticket), ticket.claim.permits)

    def give_back(self, ticket: Ticket, served: Served, now: float) -> None:
        if ticket.claim.permits:
            self._lines.count(self.group_of(ticket), -ticket.claim.permits)


class TenantCap(Cap):
    name = "tenant"

    def group_of(self, ticket: Ticket) -> Tenant:
        return ticket.line.tenant


class ClassCap(Cap):
    name = "class"

    def group_of(self, ticket: Ticket) -> RequestClass:
        return ticket.line.request_class


class Reservations(Limit):
    """Permits that other classes leave free. An engine's slack does not count as free, since a
    request with such a permit would still wait for a seat."""

    name = "class"

    def __init__(self, permits: Permits, lines: Lines) -> None:
        self._permits, self._lines = permits, lines
        self._unused: dict[RequestClass, int] = {}

    def resize(self, rules: Rules) -> None:
        classes = self._lines.classes.values()
        self._unused = {each: each.unused_reservation for each in classes if each.rules.reserved}
        self._all_reserved = sum(each.rules.reserved for each in classes)
        self._all_unused, self._slack = sum(self._unused.values()), rules.slack or 0
        self.is_in_use = bool(self._unused) or any(each.rules.preemptible for each in classes)

    def fits(self, ticket: Ticket, now: float) -> bool:
        if not ticket.claim.permits:
            return True
        own = ticket.line.request_class
        if ticket.claim.permits <= own.unused_reservation:
            return True
        kept_free = self._all_unused - self._unused.get(own, 0)
        gives_way = own.rules.preemptible and self._permits.taken > own.running
        if gives_way or len(self._unused) > (own in self._unused):
            kept_free += self._slack
        return has_room(self._permits.taken, ticket.claim.permits, self._permits.size - kept_free)

    def take(self, ticket: Ticket, now: float) -> None:
        self._recount(ticket, 0)

    def give_back(self, ticket: Ticket, served: Served, now: float) -> None:
        self._recount(ticket, ticket.claim.permits)  # the class's cap has yet to hear of it

    def of_others(self, own: RequestClass) -> int:
        return self._all_reserved - own.rules.reserved

    def _recount(self, ticket: Ticket, leaving: int) -> None:
        if ticket.claim.permits and (own := ticket.line.request_class) in self._unused:
            unused = max(0, own.rules.reserved - own.running + leaving)
            self._all_unused += unused - self._unused[own]
            self._unused[own] = unused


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
        self._permits = permits
        self._reserve: float = reserve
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
        elif served.ending == "preempted":  # or one after another would be, until the next reading
            self.read(EngineQueue(max(0, self._unstarted - 1), self._standing))

    def switch_off(self) -> None:
        """No more readings will come."""
        self._reserve = math.inf

    def read(self, queue: EngineQueue) -> None:
        self._unstarted, self._standing = queue.length, queue.standing
        newest = itertools.islice(reversed(self._permits), queue.length)
        self._unstarted_tokens = sum(round(ticket.cost.tokens) for ticket in newest)


def has_room(taken: int, wanted: int, size: float) -> bool:
    """A claim takes at most the whole of a limit, so one that is larger runs alone."""
    return not wanted or (size > 0 and taken + min(wanted, size) <= size)
