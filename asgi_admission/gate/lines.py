"""The waiters of each class and tenant, in the orders that the gate needs.

Each tenant has a line of its own in each class, so that a capped one blocks nobody else.
"""

import itertools
from collections import OrderedDict

from .policies import POLICIES, Policy
from .ranking import Ranking
from .rules import DEFAULT, Rules
from .ticket import Line, RequestClass, Served, Standing, Tenant, Ticket

MAX_IDLE_TENANTS = 4096


class Lines:
    def __init__(self) -> None:
        self.classes: dict[str, RequestClass] = {}
        self.policies: dict[RequestClass, Policy] = {}
        self.tenants: dict[str, Tenant] = {}  # those with a request
        # Of the open classes that have an open line: all, all again, and those with a reservation.
        self.open_by_turn: Ranking[RequestClass] = Ranking()
        self.open_by_oldest: Ranking[RequestClass] = Ranking()
        self.open_with_reservation: dict[RequestClass, None] = {}
        self.has_next = False  # whether any waiter's class and tenant are open
        self.newest_go_first = False
        # Remembered for a while, so that a pause does not clear what a tenant was served.
        self._idle: OrderedDict[str, Tenant] = OrderedDict()
        self._held: set[Tenant | RequestClass] = set()
        self._turns = itertools.count(1)

    def __len__(self) -> int:
        return len(self.tenants) + len(self._idle)

    def __contains__(self, ticket: Ticket) -> bool:
        return ticket in ticket.line.waiters.by_arrival

    def set_rules(self, rules: Rules) -> None:
        """A class that is no longer listed keeps its requests, under the plain settings."""
        self.rules = rules
        caps = (rules.of_tenant(name).max_concurrent for name in (DEFAULT, *rules.tenants))
        self.caps_tenants = any(cap is not None and cap < rules.max_concurrent for cap in caps)
        for name in (DEFAULT, *rules.classes, *self.classes):
            own = rules.of_class(name)
            kept = self.classes.setdefault(name, RequestClass(name, own))
            old, kept.rules = kept.rules, own
            if kept not in self.policies or old.policy != own.policy:
                self.policies[kept] = POLICIES[own.policy or rules.policy]()
                for tenant in (*self.tenants.values(), *self._idle.values()):
                    if line := tenant.lines.get(kept):
                        line.settled = line.provisional = line.running = 0
                for ticket in list(kept.waiters.by_arrival):
                    self.put(ticket)
            self._see_if_full(kept)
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

    def policy_of(self, ticket: Ticket) -> Policy:
        return self.policies[ticket.line.request_class]

    def next_of(self, request_class: RequestClass) -> Ticket:
        first, policy = request_class.open_by_turn[0].first, self.policies[request_class]
        keeps_its_turn = first.standing in (Standing.PREEMPTED, Standing.PATIENT)
        takes_newest = self.newest_go_first or first.standing is Standing.STALE
        if takes_newest and policy.may_reorder and not keeps_its_turn:
            return policy.newest_beside(first)
        return first

    def put(self, ticket: Ticket) -> None:
        """In its line, or in a new place there."""
        line, policy = ticket.line, self.policy_of(ticket)
        line.waiters.put(ticket, policy.rank_in_line(ticket))
        line.request_class.waiters.put(ticket, policy.rank(ticket))
        self._refile(line)

    def stand(self, waiter: Ticket, standing: Standing) -> None:
        waiter.standing = standing
        if waiter in self:
            self.put(waiter)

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
                self._see_if_full(group)

    def count_start(self, ticket: Ticket) -> None:
        """While it is still in its line, if it has waited."""
        ticket.line.request_class.last_turn = next(self._turns)
        self.policy_of(ticket).starting(ticket, self.rules.cached_weight)
        self._count_running(ticket.line, ticket.claim.permits)

    def count_end(self, ticket: Ticket, served: Served) -> None:
        self.policy_of(ticket).ending(ticket, served, self.rules.cached_weight)
        self._count_running(ticket.line, -ticket.claim.permits)

    def _count_running(self, line: Line, permits: int) -> None:
        for group in (line.tenant, line.request_class):
            group.running += permits
            if group.waiting or group.rules.max_concurrent is not None:
                self._see_if_full(group)

    def _see_if_full(self, group: Tenant | RequestClass) -> None:
        cap = group.rules.max_concurrent
        group.full = cap is not None and group.running >= cap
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

    def put_newest_first(self, newest_go_first: bool) -> None:
        """Classes of one priority then take turns, instead of going by their oldest waiters."""
        if newest_go_first != self.newest_go_first:
            self.newest_go_first = newest_go_first
            for request_class in list(self.open_by_turn):
                self._refile_class(request_class)

    def _update(self, tenant: Tenant) -> None:
        if tenant.rules_from is not self.rules:
            tenant.rules, tenant.rules_from = self.rules.of_tenant(tenant.name), self.rules
            self._see_if_full(tenant)

    def _refile(self, line: Line) -> None:
        own, waiting = line.request_class, line.waiters.by_arrival
        if waiting:
            own.by_backlog.put(line, (line.backlog, waiting[-1].number))
        else:
            own.by_backlog.discard(line)
        if waiting and line.tenant.is_open:
            if line not in own.open_by_turn:
                self.policies[own].opening(line)
            own.open_by_turn.put(line, self.policies[own].turn(line))
            own.open_by_oldest.put(line, waiting.first_key())
        else:
            own.open_by_turn.discard(line)
            own.open_by_oldest.discard(line)
        self._refile_class(own)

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
            turn = each.last_turn if self.newest_go_first else 0
            self.open_by_turn.put(each, (each.rules.priority, turn, oldest))
            self.open_by_oldest.put(each, (oldest,))
        else:
            self.open_by_turn.discard(each)
            self.open_by_oldest.discard(each)
        self.has_next = bool(self.open_by_turn)
        if each.rules.reserved > each.running and each in self.open_by_turn:
            self.open_with_reservation[each] = None
        else:
            self.open_with_reservation.pop(each, None)
