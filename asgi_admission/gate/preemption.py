"""Which running requests are stopped, to be run again later, for more urgent waiters."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence

from .limit import Listener
from .limits import Permits
from .ranking import Ranking
from .rules import Rules
from .ticket import RequestClass, Served, Tenant, Ticket

MAX_PREEMPTIONS = 2  # of one request


class Preemption(Listener):
    def __init__(self, permits: Permits) -> None:
        self._permits = permits
        # The last is of the least urgent class, and has the least work to lose.
        self._candidates: Ranking[Ticket] = Ranking()
        self._stopping: set[Ticket] = set()
        self._orders: list[Ticket] = []

    def take_orders(self) -> Sequence[Ticket]:
        """Those that have yet to be told."""
        orders, self._orders = self._orders, []
        return orders

    def resize(self, rules: Rules) -> None:
        self.is_in_use, self._slack = bool(rules.classes) and not rules.never_waits, rules.slack

    def started(self, ticket: Ticket, now: float) -> None:
        if not self.is_in_use:
            return
        rules = ticket.line.request_class.rules
        ticket.can_be_preempted &= rules.preemptible and ticket.preemptions < MAX_PREEMPTIONS
        if ticket.can_be_preempted:
            self._candidates.put(ticket, (rules.priority, now, ticket.number))
        if self._slack:  # a permit beyond an engine's seats would only let it wait there instead
            self._stop(self._permits.taken - (self._permits.size - self._slack), ticket)

    def ended(self, ticket: Ticket, served: Served, now: float) -> None:
        self.spare(ticket)

    def spare(self, ticket: Ticket) -> None:
        """It has ended, or has begun to answer."""
        self._candidates.discard(ticket)
        self._stopping.discard(ticket)

    def make_room(self, first: Ticket, free: int, now: float) -> float:
        """For the next waiter and those behind it in its class, given the free permits.

        Returns when to look again."""
        look_at, priority = math.inf, first.line.request_class.rules.priority
        if not self._candidates or self._candidates.last_key()[0] <= priority:
            return look_at
        wanted, waiters = 0, first.line.request_class.waiters.by_arrival
        of_tenants: Counter[Tenant] = Counter()
        for waiter in itertools.islice(waiters, 2 * self._permits.size):
            tenant = waiter.line.tenant
            room = (tenant.rules.max_concurrent or math.inf) - tenant.running - of_tenants[tenant]
            if not tenant.is_open or room <= 0:
                continue
            # With a target, a permit may yet come by itself. Stopping takes time too.
            last_start = waiter.last_start
            due = waiter.arrived if math.isinf(last_start) else (waiter.arrived + last_start) / 2
            if due > now:
                look_at = due
                break
            wanted += waiter.claim.permits
            of_tenants[tenant] += waiter.claim.permits
        cap = first.line.request_class.rules.max_concurrent or math.inf
        self._stop(min(wanted, cap - first.line.request_class.running) - free, first)
        return look_at

    def _stop(self, permits: float, for_whom: Ticket) -> None:
        stopping: Counter[RequestClass] = Counter()
        for ticket in self._stopping:
            stopping[ticket.line.request_class] += ticket.claim.permits
        place = len(self._candidates)
        while stopping.total() < permits and (place := place - 1) >= 0:
            own = (ticket := self._candidates[place]).line.request_class
            if own.rules.priority <= for_whom.line.request_class.rules.priority:
                return
            # A reserved permit would stay free, and a reload may have changed the class.
            if own.rules.preemptible and own.running - stopping[own] > own.rules.reserved:
                self._candidates.discard(ticket)
                self._stopping.add(ticket)
                self._orders.append(ticket)
                stopping[own] += ticket.claim.permits
