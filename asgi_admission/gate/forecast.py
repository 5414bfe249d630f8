"""How long a waiter will wait, and how long it can afford to."""

import math

from .history import History, Span
from .lanes import Lanes
from .policies import Fifo
from .ranking import Ranking
from .rules import Rules
from .ticket import Ticket

_CLEAR = 0.8  # a wait is clearly too long when even this share of it is
_MARGIN = 0.02  # of a timeout: the network, and the client's clock starting before ours


class Forecast:
    def __init__(self, rules: Rules, lanes: Lanes, policy: Fifo) -> None:
        self.history = History()
        self._rules = rules
        self._lanes = lanes
        self._policy = policy
        self._earliest_ends: Ranking[Ticket] = Ranking()
        self._queued_seconds: dict[Ticket, float] = {}
        self._queued_total = 0.0

    def waiting(self, ticket: Ticket) -> None:
        """Count a waiter's service, or count it anew."""
        self.gone(ticket)
        if service := self.history.of(ticket).service(ticket):
            self._queued_seconds[ticket] = service.usual
            self._queued_total += service.usual

    def running(self, ticket: Ticket) -> None:
        self.gone(ticket)
        service = self.history.of(ticket).service(ticket)
        end = ticket.started + (service.quick if service else 0)
        self._earliest_ends.put(ticket, (end, ticket.number))

    def gone(self, ticket: Ticket) -> None:
        self._earliest_ends.discard(ticket)
        self._queued_total -= self._queued_seconds.pop(ticket, 0)

    def start_by(self, ticket: Ticket) -> float:
        """The last moment at which starting it is worth a permit."""
        route = self.history.of(ticket)
        return min(
            _start_by(ticket.arrived, ticket.finish_by, route.service(ticket)),
            _start_by(ticket.arrived, ticket.answer_by, route.first_bytes),
        )

    def earliest_start(self, ticket: Ticket, now: float) -> float:
        """Errs on the early side: a refusal that comes late beats a wrong one."""
        if not self._queued_seconds:
            return now
        lane = self._lanes.of(ticket)
        # With caps, another tenant's waiters may well be passed.
        rivals = lane.waiters if self._rules.tenant_max_concurrent else self._lanes.waiters
        ahead = self._policy.ahead_of(ticket, rivals, lane)
        each = self._mean_service()
        usual = self._policy.typical_ahead(ahead, rivals)
        each_ahead = each if usual is None else min(each, self._queued_seconds.get(usual, 0))
        by_policy = self._wait(ahead, each_ahead, now)
        by_guard = max(
            ticket.arrived + self._rules.starvation_timeout - now,
            self._wait(rivals.by_arrival.position(ticket), each, now),
        )
        return now + _CLEAR * min(by_policy, by_guard)

    def retry_after(self, ticket: Ticket, now: float) -> float:
        """The wait behind everyone who is queued now; 0 without evidence."""
        lanes = self._lanes
        rivals = lanes.of(ticket).waiters if self._rules.tenant_max_concurrent else lanes.waiters
        return self._wait(len(rivals) - (ticket in rivals.by_arrival), self._mean_service(), now)

    def _mean_service(self) -> float:
        return max(0, self._queued_total) / max(1, len(self._queued_seconds))

    def _wait(self, ahead: int, each: float, now: float) -> float:
        if not self._earliest_ends:
            return 0
        at_once = len(self._earliest_ends)
        at_once = min(at_once, self._rules.tenant_max_concurrent or at_once)
        return max(0, self._earliest_ends.first_key()[0] - now) + ahead // at_once * each


def _start_by(arrived: float, deadline: float, need: Span | None) -> float:
    if need is None or math.isinf(deadline):
        return deadline
    patience = (deadline - arrived) * (1 - _MARGIN)
    # Under overload every request starts at its last moment, so that moment must allow for a
    # slow run. But where a slow run would be late anyway, a short wait is not what is to blame.
    return arrived + max(patience - need.slow, (patience - need.usual) / 4)
