"""Refuses a waiter that cannot be served within its client's timeout, and says when to retry.

Every forecast of a wait errs on the short side: a refusal that comes late beats a wrong one.
"""

import math
import statistics
from collections.abc import Iterator

from ..gate.limit import Answer, Limit, Verdict
from ..gate.limits import Permits
from ..gate.lines import Lines
from ..gate.ranking import Ranking
from ..gate.ticket import GateRefusal, Ticket
from .overload import Overload
from .service import Service, Span

_CLEAR = 0.8  # a wait is clearly too long when even this share of it is
_MARGIN = 0.02  # of a timeout: the network, and the client's clock starting before ours
_SAMPLES = 8


class Deadlines(Limit):
    is_for_waiters = True

    def __init__(self, service: Service, permits: Permits, lines: Lines, overload: Overload):
        self._service, self._permits, self._lines = service, permits, lines
        self._overload = overload
        self._by_last_start: Ranking[Ticket] = Ranking()
        self._unjudged: dict[Ticket, None] = {}  # they came before anything could be forecast

    def refusal(self, ticket: Ticket, now: float) -> GateRefusal | None:
        if math.isinf(ticket.deadline):
            return None
        # One that stands aside is in no line, and may be called back at any moment.
        wait = self._shortest_wait(ticket, now) if ticket in self._lines else 0
        return "deadline" if now + _CLEAR * wait >= self._last_start(ticket, now) else None

    def waiting(self, ticket: Ticket, now: float) -> None:
        if ticket.deadline < math.inf:
            self._by_last_start.put(ticket, (self._last_start(ticket, now), ticket.number))
            self.look_at = self._by_last_start.first_key()[0]
            if not self._has_forecast(ticket, now):
                self._unjudged[ticket] = None

    def review(self, now: float) -> Iterator[Verdict]:
        due = self._by_last_start
        while self._unjudged and self._has_forecast(ticket := next(reversed(self._unjudged)), now):
            del self._unjudged[ticket]
            due.put(ticket, (now, -ticket.number))
        while due and now >= due.first_key()[0]:
            if self.refusal(ticket := due[0], now):
                yield ticket, "deadline"
            else:  # the forecast has become more hopeful
                self.waiting(ticket, now)
        self.look_at = due.first_key()[0] if due else math.inf

    def answer(self, ticket: Ticket, now: float) -> Answer:
        # With nobody else to use the permit, even a poor chance is worth taking.
        is_contested = ticket in self._by_last_start and ticket.line.request_class.waiting > 1
        is_late = is_contested and now >= self._last_start(ticket, now)
        return Answer.TOO_LATE if is_late else Answer.GO

    def started(self, ticket: Ticket, now: float) -> None:
        self._by_last_start.discard(ticket)
        self._unjudged.pop(ticket, None)

    def dropped(self, ticket: Ticket, now: float) -> None:
        self.started(ticket, now)
        if ticket.refusal is not None:
            line, running = ticket.line, len(self._permits)
            rivals = (
                line.request_class.waiters if running and not line.tenant.full else line.waiters
            )
            ahead = len(rivals) - (ticket in self._lines)
            at_once = min(self._cap_for(ticket), running or math.inf)
            wait = self._time_to_serve(rivals.by_arrival, ahead, at_once, now)
            ticket.retry_after = self._first_end_in(now) + wait

    def _has_forecast(self, ticket: Ticket, now: float) -> bool:
        return self._service.of(ticket).seconds(ticket, now) is not None

    def _last_start(self, ticket: Ticket, now: float) -> float:
        """The last moment at which starting it is worth a permit."""
        route = self._service.of(ticket)
        return min(
            self._last_start_for(ticket, ticket.finish_by, route.seconds(ticket, now)),
            self._last_start_for(ticket, ticket.answer_by, route.first_bytes(ticket, now)),
        )

    def _last_start_for(self, ticket: Ticket, deadline: float, need: Span | None) -> float:
        if need is None or math.isinf(deadline):
            return deadline
        patience = (deadline - ticket.arrived) * (1 - _MARGIN)
        if not self._overload.is_on:  # with time to spare, any fair chance is worth taking
            return ticket.arrived + patience - need.quick
        # Under overload every request starts at its last moment, so that moment must allow for a
        # slow run. But where a slow run would be late anyway, a short wait is not what is to blame.
        return ticket.arrived + max(patience - need.slow, (patience - need.usual) / 4)

    def _shortest_wait(self, ticket: Ticket, now: float) -> float:
        line, own, rules = ticket.line, ticket.line.request_class, self._lines.rules
        # With caps, another tenant's waiters may well be passed. So may a less urgent class's.
        rivals = line.waiters if self._lines.caps_tenants else own.waiters
        policy, cap, wait = self._lines.policies[own], self._cap_for(ticket), 0.0
        is_reordered = policy.may_reorder and (self._overload.is_on or own.rules.ttft_target)
        # Nor does a queue's length say much while its waiters leave, or the limit is being found.
        if not (is_reordered or self._overload.waiters_leave or rules.finds_limit):
            in_turn, by_arrival = policy.order_for(line, rivals), rivals.by_arrival
            wait = self._time_to_serve(in_turn, in_turn.position(ticket), cap, now)
            starved_in = ticket.arrived + rules.starvation_timeout - now
            if wait > starved_in:
                ahead = by_arrival.position(ticket)
                wait = min(wait, max(starved_in, self._time_to_serve(by_arrival, ahead, cap, now)))
        # If something else holds it back, such as the engine, that may pass at any moment.
        is_full = self._permits.taken >= self._permits.size and not rules.classes
        return wait + (self._first_end_in(now) if is_full or line.tenant.full else 0)

    def _time_to_serve(
        self, order: Ranking[Ticket], count: int, at_once: float, now: float
    ) -> float:
        """The first `count` of them. A few giants hold only their own permits, and do not count."""
        if count < at_once:
            return 0
        sample = (order[place] for place in range(0, count, math.ceil(count / _SAMPLES)))
        spans = (self._service.of(each).seconds(each, now, for_others=True) for each in sample)
        return count // at_once * statistics.median_low(s.usual if s else 0 for s in spans)

    def _first_end_in(self, now: float) -> float:
        """Of many that run, one is about to end."""
        if not 0 < len(self._permits) <= _SAMPLES:
            return 0
        spans = ((t, self._service.of(t).seconds(t, now, for_others=True)) for t in self._permits)
        return max(0, min(each.started + (s.quick if s else 0) for each, s in spans) - now)

    def _cap_for(self, ticket: Ticket) -> float:
        """How many of its tenant's may run."""
        return min(self._permits.size, ticket.line.tenant.rules.max_concurrent or math.inf)
