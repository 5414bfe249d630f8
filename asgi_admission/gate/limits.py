"""The limits that count: permits, tokens, caps, reservations, and what an engine has yet to start.

Quotas, device memory and a shared store have a file each.
"""

import bisect
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from .limit import Answer, Limit, go_if, has_room
from .lines import Lines
from .rules import Rules
from .ticket import RequestClass, Served, Tenant, Ticket


class Permits(Limit):
    def __init__(self) -> None:
        self.size = self.taken = 0
        self.completed_at = -math.inf
        self._slack: int | None = None
        self._holders: dict[Ticket, tuple[int, float]] = {}  # to its grant's number, and `_area`
        self._grants = itertools.count()
        self._peaks: list[tuple[int, int]] = []  # (grant, permits out), none surpassed since
        self._area = self._area_at = 0.0  # permits out, times seconds

    def __len__(self) -> int:
        return len(self._holders)

    def __iter__(self) -> Iterator[Ticket]:
        return iter(self._holders)

    def __reversed__(self) -> Iterator[Ticket]:
        return reversed(self._holders)

    def resize(self, rules: Rules) -> None:
        self.size, self._slack = rules.max_concurrent, rules.slack
        self._is_found = rules.finds_limit

    def arrived(self, ticket: Ticket, now: float) -> None:
        sequences = 1 if self._slack is None else ticket.size.choices
        ticket.claim.permits = min(ticket.declared_permits or sequences, self.size)

    def answer(self, ticket: Ticket, now: float) -> Answer:
        return go_if(has_room(self.taken, ticket.claim.permits, self.size))

    def bound(self, now: float) -> tuple[int, str]:
        return self.size, "found" if self._is_found else "max_concurrent"

    def freed_by_preemption(self, waiter: Ticket) -> int:
        return max(0, self.size - self.taken)

    def started(self, ticket: Ticket, now: float) -> None:
        self._count(ticket.claim.permits, now)
        self._holders[ticket] = (grant := next(self._grants)), self._area
        while self._peaks and self._peaks[-1][1] <= self.taken:
            self._peaks.pop()
        self._peaks.append((grant, self.taken))

    def ended(self, ticket: Ticket, served: Served, now: float) -> None:
        ticket.peak, seconds, out = self.peak_since(ticket), now - ticket.started, self.taken
        self._count(-ticket.claim.permits, now)
        _, area_then = self._holders.pop(ticket)
        if served.ending == "completed":
            self.completed_at = now
        ticket.crowd = max(1, (self._area - area_then) / seconds) if seconds > 1e-6 else out

    def peak_since(self, holder: Ticket) -> int | None:
        """The most permits out since it got its own, while it still has that."""
        if holder not in self._holders:
            return None
        return self._peaks[bisect.bisect(self._peaks, (self._holders[holder][0], 0))][1]

    def _count(self, permits: int, now: float) -> None:
        self._area += self.taken * (now - self._area_at)
        self._area_at, self.taken = now, self.taken + permits


class TokenBudget(Limit):
    name = "tokens"

    def __init__(self, permits: Permits) -> None:
        self.taken = 0
        self._permits = permits

    def resize(self, rules: Rules) -> None:
        self._size, self.is_in_use = rules.token_budget or math.inf, bool(rules.token_budget)
        self.taken = sum(ticket.claim.tokens for ticket in self._permits) * self.is_in_use

    def answer(self, ticket: Ticket, now: float) -> Answer:
        # Alone, it runs however large it is: waiting could not make more room.
        return go_if(not self._permits or self.taken + ticket.claim.tokens <= self._size)

    def started(self, ticket: Ticket, now: float) -> None:
        self.taken += ticket.claim.tokens

    def ended(self, ticket: Ticket, served: Served, now: float) -> None:
        self.taken -= ticket.claim.tokens


class Caps(Limit):
    """Each tenant's and each class's own number of permits."""

    def resize(self, rules: Rules) -> None:
        caps = [each.max_concurrent for each in rules.tenants.values()]
        caps += [each.max_concurrent for each in rules.classes.values()]
        self.is_in_use = any(cap is not None for cap in (rules.tenant_max_concurrent, *caps))

    def answer(self, ticket: Ticket, now: float) -> Answer:
        if not _fits_cap(ticket.line.tenant, ticket):
            return Answer.SKIP_TENANT
        return Answer.GO if _fits_cap(ticket.line.request_class, ticket) else Answer.SKIP_CLASS


def _fits_cap(group: Tenant | RequestClass, ticket: Ticket) -> bool:
    cap = group.rules.max_concurrent
    return cap is None or has_room(group.running, ticket.claim.permits, cap)


class Reservations(Limit):
    """Permits that other classes leave free. An engine's slack does not count as free, since a
    request with such a permit would still wait for a seat."""

    name, goes_by_class = "class", True

    def __init__(self, permits: Permits, lines: Lines) -> None:
        self._permits, self._lines = permits, lines

    def resize(self, rules: Rules) -> None:
        classes = self._lines.classes.values()
        self._reserving = [each for each in classes if each.rules.reserved]
        self._slack = rules.slack or 0
        self.is_in_use = bool(self._reserving) or any(each.rules.preemptible for each in classes)

    def arrived(self, ticket: Ticket, now: float) -> None:
        of_others = sum(each.rules.reserved for each in self._others(ticket))
        ticket.claim.permits = min(ticket.claim.permits, max(1, self._permits.size - of_others))

    def answer(self, ticket: Ticket, now: float) -> Answer:
        own, permits, wanted = ticket.line.request_class, self._permits, ticket.claim.permits
        if wanted <= own.unused_reservation:
            return Answer.GO
        others = self._others(ticket)
        kept_free = sum(each.unused_reservation for each in others)
        if others or (own.rules.preemptible and permits.taken > own.running):
            kept_free += self._slack
        return go_if(has_room(permits.taken, wanted, permits.size - kept_free))

    def _others(self, ticket: Ticket) -> list[RequestClass]:
        return [each for each in self._reserving if each is not ticket.line.request_class]


@dataclass(frozen=True, slots=True)
class EngineQueue:
    """A reading of the admitted requests that the engine has yet to start."""

    length: int
    standing: bool  # they are being kept out of a batch that has free places


class EngineBacklog(Limit):
    """The engine always gets `engine_reserve` requests to start on, and never much more than its
    cache holds at once: a burst would be past our policies before any reading."""

    name = "engine"

    def __init__(self, permits: Permits) -> None:
        self._permits = permits
        self._unstarted = self._unstarted_tokens = 0
        self._standing = self._is_off = False

    def resize(self, rules: Rules) -> None:
        self.is_in_use = rules.engine_reserve is not None
        self._reserve = rules.engine_reserve or math.inf
        self._most_tokens = rules.engine_tokens or math.inf

    def answer(self, ticket: Ticket, now: float) -> Answer:
        if self._is_off or min(self._unstarted, len(self._permits)) < self._reserve:
            return Answer.GO
        return go_if(not self._standing and self._unstarted_tokens < self._most_tokens)

    def started(self, ticket: Ticket, now: float) -> None:
        self._unstarted += 1
        self._unstarted_tokens += round(ticket.cost.tokens)

    def ended(self, ticket: Ticket, served: Served, now: float) -> None:
        if not self._permits:
            self.read(EngineQueue(0, standing=False))
        elif served.ending == "preempted":  # or one after another would be, until the next reading
            self.read(EngineQueue(max(0, self._unstarted - 1), self._standing))

    def switch_off(self) -> None:
        """No more readings will come."""
        self._is_off = True

    def read(self, queue: EngineQueue) -> None:
        self._unstarted, self._standing = queue.length, queue.standing
        newest = itertools.islice(reversed(self._permits), queue.length)
        self._unstarted_tokens = sum(round(ticket.cost.tokens) for ticket in newest)
