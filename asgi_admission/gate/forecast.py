"""How long a waiter will wait, and how long it can afford to."""

import math
from collections import deque

from .history import History, Span
from .lanes import Lanes
from .policies import Fifo
from .ranking import Ranking
from .rules import Rules
from .ticket import Served, Ticket

_CLEAR = 0.8  # a wait is clearly too long when even this share of it is
_MARGIN = 0.02  # of a timeout: the network, and the client's clock starting before ours
_SAMPLES = 8
_RECENT = 64
_LONG_QUEUE = 4  # waiters for each running request


class Forecast:
    def __init__(self, rules: Rules, limit: int, lanes: Lanes, policy: Fifo) -> None:
        self.history = History()
        self._rules = rules
        self._lanes = lanes
        self._policy = policy
        self._running = 0
        self._earliest_ends: Ranking[Ticket] = Ranking()
        self._unranked: set[Ticket] = set()  # running; an end is forecast only if somebody waits
        self._queued_seconds: dict[Ticket, float] = {}
        self._queued_total = 0.0
        self._arrivals: deque[float] = deque(maxlen=_RECENT)
        self._runs: deque[float] = deque(maxlen=_RECENT)
        self._limit = limit
        self._cap = min(limit, rules.tenant_max_concurrent or limit)

    def arrived(self, now: float) -> None:
        self._arrivals.append(now)

    def passed_through(self, ticket: Ticket, now: float) -> bool:
        """Counts it as running, unless its route has something to learn from it."""
        if self.history.of(ticket).wants_a_sample(now):
            return False
        self._arrivals.append(now)
        self._running += 1
        return True

    def waiting(self, ticket: Ticket) -> None:
        """Count a waiter's service, or count it anew."""
        self.stopped_waiting(ticket)
        if service := self.history.of(ticket).service(ticket):
            self._queued_seconds[ticket] = service.usual
            self._queued_total += service.usual

    def stopped_waiting(self, ticket: Ticket) -> None:
        self._queued_total -= self._queued_seconds.pop(ticket, 0)

    def running(self, ticket: Ticket) -> None:
        self._running += 1
        self._unranked.add(ticket)

    def ended(self, ticket: Ticket, served: Served, now: float) -> None:
        self._running -= 1
        if not ticket.is_measured:
            return
        self._unranked.discard(ticket)
        self._earliest_ends.discard(ticket)
        self.history.observe(ticket, served, now)
        if served.ending == "completed":
            self._runs.append(now - ticket.started)

    def start_by(self, ticket: Ticket, now: float) -> float:
        """The last moment at which starting it is worth a permit."""
        route, overloaded = self.history.of(ticket), self._is_overloaded(now)
        return min(
            _start_by(ticket.arrived, ticket.finish_by, route.service(ticket), overloaded),
            _start_by(ticket.arrived, ticket.answer_by, route.first_bytes, overloaded),
        )

    def earliest_start(self, ticket: Ticket, now: float) -> float:
        """Errs on the early side: a refusal that comes late beats a wrong one."""
        if not self._queued_seconds:
            return now
        lane = self._lanes.of(ticket)
        # With caps, another tenant's waiters may well be passed.
        rivals = lane.waiters if self._cap < self._limit else self._lanes.waiters
        line = self._policy.line_of(lane, rivals)
        wait = 0 if line is None else self._wait_in(line, ticket)
        guard_in = ticket.arrived + self._rules.starvation_timeout - now
        if wait > guard_in:
            wait = min(wait, max(guard_in, self._wait_in(rivals.by_arrival, ticket)))
        # If something else holds it back, such as the engine, that may pass at any moment.
        if self._running >= self._limit or self._lanes.is_capped(lane):
            wait += self._first_end_in(now)
        return now + _CLEAR * wait

    def retry_after(self, ticket: Ticket, now: float) -> float:
        """The wait behind those who are queued now; 0 without evidence."""
        lane, running = self._lanes.of(ticket), self._running
        itself = ticket in lane.waiters.by_arrival
        rounds = (len(lane.waiters) - itself) // self._cap
        if running and not self._lanes.is_capped(lane):
            rounds = max(rounds, (len(self._lanes.waiters) - itself) // running)
        return self._first_end_in(now) + rounds * self._mean_service()

    def _is_overloaded(self, now: float) -> bool:
        running = self._running
        if len(self._lanes.waiters) > _LONG_QUEUE * (running + 1):
            return True
        if not self._runs:
            return False
        offered = (len(self._arrivals) - 1) * sum(self._runs) / len(self._runs)
        return offered > max(running, 1) * (now - self._arrivals[0])

    def _wait_in(self, line: Ranking[Ticket], ticket: Ticket) -> float:
        ahead = line.position(ticket)
        if ahead < self._cap:
            return 0
        # Those ahead may be unlike the rest of the queue, and a sample may be unlike them.
        sample = range(0, ahead, math.ceil(ahead / _SAMPLES))
        sampled = sum(self._queued_seconds.get(line[place], 0) for place in sample) / len(sample)
        return ahead // self._cap * min(sampled, self._mean_service())

    def _mean_service(self) -> float:
        return max(0, self._queued_total) / max(1, len(self._queued_seconds))

    def _first_end_in(self, now: float) -> float:
        while self._unranked:
            ticket = self._unranked.pop()
            service = self.history.of(ticket).service(ticket)
            end = ticket.started + (service.quick if service else 0)
            self._earliest_ends.put(ticket, (end, ticket.number))
        if not self._earliest_ends or len(self._earliest_ends) < self._running:
            return 0  # one that was not measured may end at any moment
        return max(0, self._earliest_ends.first_key()[0] - now)


def _start_by(arrived: float, deadline: float, need: Span | None, overloaded: bool) -> float:
    if need is None or math.isinf(deadline):
        return deadline
    patience = (deadline - arrived) * (1 - _MARGIN)
    if not overloaded:  # there is time to spare, so any fair chance is worth taking
        return arrived + patience - need.quick
    # Under overload every request starts at its last moment, so that moment must allow for a
    # slow run. But where a slow run would be late anyway, a short wait is not what is to blame.
    return arrived + max(patience - need.slow, (patience - need.usual) / 4)
