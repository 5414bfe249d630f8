"""Each tenant's tokens a minute: a bucket of that size, which refills evenly."""

from collections import OrderedDict

from .limits import Limit
from .rules import Rules
from .ticket import GateRefusal, Quota, Served, Ticket

_MAX_BUCKETS = 100_000  # that are not full; past it, the one unused for longest is forgiven


class Quotas(Limit):
    """A request is charged on arrival, so it never waits for its quota."""

    name = "tenant"

    def __init__(self) -> None:
        # For a store, of what it has charged: the tenant, the tokens to give back, and the size.
        self.refunds: list[tuple[str, float, int]] = []
        self._buckets: OrderedDict[str, tuple[float, float]] = OrderedDict()  # level, and when

    def resize(self, rules: Rules) -> None:
        self.is_in_use = any(tenant.tokens_per_minute for tenant in rules.tenants.values())

    def level(self, tenant: str, size: int, now: float) -> float:
        level, at = self._buckets.get(tenant, (size, now))
        return min(size, level + (now - at) * size / 60)

    def refusal(self, ticket: Ticket, now: float) -> GateRefusal | None:
        if ticket.lease is not None:
            return None
        if ticket.quota is not None:  # a store has decided
            self._note(ticket.tenant, ticket.quota.level, now)
        elif size := ticket.line.tenant.rules.tokens_per_minute:
            level, tokens = self.level(ticket.tenant, size, now), ticket.cost.tokens
            # One that is larger than the whole quota runs when that is full, and leaves a debt.
            charged = tokens if level >= min(tokens, size) else None
            ticket.quota = Quota(size, level - (charged or 0), charged)
            self._note(ticket.tenant, ticket.quota.level, now)
        return "quota" if ticket.quota and ticket.quota.charged is None else None

    def fits(self, ticket: Ticket, now: float) -> bool:
        return True

    def take(self, ticket: Ticket, now: float) -> None:
        pass

    def give_back(self, ticket: Ticket, served: Served, now: float) -> None:
        if ticket.quota is not None and served.ending != "preempted":
            self._correct(ticket, sum(ticket.tokens_used(served)), now)

    def forget(self, ticket: Ticket, now: float) -> None:
        self._correct(ticket, 0, now)
        if (quota := ticket.quota) is not None and quota.charged:  # for its refusal's headers
            ticket.quota = Quota(quota.size, quota.level + quota.charged, 0)

    def _correct(self, ticket: Ticket, used: float, now: float) -> None:
        if (quota := ticket.quota) is None or quota.charged is None:
            return
        refund = quota.charged - used
        self._note(ticket.tenant, self.level(ticket.tenant, quota.size, now) + refund, now)
        if quota.is_shared:
            self.refunds.append((ticket.tenant, refund, quota.size))

    def _note(self, tenant: str, level: float, now: float) -> None:
        self._buckets[tenant] = level, now
        self._buckets.move_to_end(tenant)
        if len(self._buckets) > _MAX_BUCKETS:
            self._buckets.popitem(last=False)
