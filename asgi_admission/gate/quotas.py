"""Each tenant's tokens a minute: a bucket of that size, which refills evenly."""

from collections import OrderedDict

from .limit import Limit
from .rules import Rules
from .ticket import Cost, GateRefusal, Quota, Served, Ticket

_MAX_BUCKETS = 100_000  # that are not full; past it, the one unused for longest is forgiven


class Quotas(Limit):
    """A request is charged on arrival, so it never waits for its quota."""

    def __init__(self) -> None:
        # For a store, of what it has charged: the tenant, the tokens to give back, and the size.
        self.refunds: list[tuple[str, float, int]] = []
        self._buckets: OrderedDict[str, tuple[float, float]] = OrderedDict()  # level, and when

    def resize(self, rules: Rules) -> None:
        self.is_in_use = any(tenant.tokens_per_minute for tenant in rules.tenants.values())
        self._rules = rules

    def level(self, tenant: str, size: int, now: float) -> float:
        level, at = self._buckets.get(tenant, (size, now))
        return min(size, level + (now - at) * size / 60)

    def price(self, cost: Cost) -> float:
        return cost.charged_prompt(self._rules.cached_weight) + cost.output

    def arrived(self, ticket: Ticket, now: float) -> None:
        size = ticket.line.tenant.rules.tokens_per_minute
        if size and ticket.quota is None and not self._rules.observes:  # else a store has decided
            level, tokens = self.level(ticket.tenant, size, now), self.price(ticket.cost)
            # One that is larger than the whole quota runs when that is full, and leaves a debt.
            charged = tokens if level >= min(tokens, size) else None
            ticket.quota = Quota(size, level - (charged or 0), charged)
        if ticket.quota is not None:
            self._note(ticket.tenant, ticket.quota.level, now)

    def refusal(self, ticket: Ticket, now: float) -> GateRefusal | None:
        return "quota" if ticket.quota and ticket.quota.charged is None else None

    def ended(self, ticket: Ticket, served: Served, now: float) -> None:
        if served.ending != "preempted":
            self.spend(ticket, served, now)

    def spend(self, ticket: Ticket, served: Served, now: float) -> bool:
        """Corrects its charge to what it has used so far. Whether its tenant has any left."""
        self._charge(ticket, self.price(ticket.used(served)), now)
        return ticket.quota is None or ticket.quota.level > 0

    def dropped(self, ticket: Ticket, now: float) -> None:
        if ticket.refusal == "quota" and ticket.quota is not None:
            ticket.retry_after = ticket.quota.seconds_until(self.price(ticket.cost))
        self._charge(ticket, 0, now)

    def _charge(self, ticket: Ticket, tokens: float, now: float) -> None:
        """In place of what it was charged before."""
        if (quota := ticket.quota) is None or quota.charged is None:
            return
        refund = quota.charged - tokens
        level = min(quota.size, self.level(ticket.tenant, quota.size, now) + refund)
        ticket.quota = Quota(quota.size, level, tokens, quota.is_shared)
        self._note(ticket.tenant, level, now)
        if quota.is_shared:
            self.refunds.append((ticket.tenant, refund, quota.size))

    def _note(self, tenant: str, level: float, now: float) -> None:
        self._buckets[tenant] = level, now
        self._buckets.move_to_end(tenant)
        if len(self._buckets) > _MAX_BUCKETS:
            self._buckets.popitem(last=False)
