"""How long a waiter will wait, and whether it can still be served within its client's timeout."""

import itertools
import math
from collections import deque
from collections.abc import Iterator

from .estimates import History, Span
from .limits import Permits
from .overload import Overload
from .queue import Key, Lines, Queue, Ranking
from .ticket import Served, Ticket

_CLEAR = 0.8  # a wait is clearly too long when even this share of it is
_MARGIN = 0.02  # of a timeout: the network, and the client's clock starting before ours
_SAMPLES = 8
_RECENT = 64
_LONG_QUEUE = 4  # waiters for each running request


class Forecast:
    def __init__(
        self, history: History, permits: Permits, lines: Lines, overload: Overload
    ) -> None:
        self._history = history
        self._permits = permits
        self._lines = lines
        self._overload = overload
        self._earliest_ends: Ranking[Ticket] = Ranking()
        self._unranked: set[Ticket] = set()  # running; an end is forecast only if somebody waits
        self._queued_seconds: dict[Ticket, float] = {}
        self._queued_total = 0.0
        self._arrivals: deque[float] = deque(maxlen=_RECENT)
        self._runs: deque[float] = deque(maxlen=_RECENT)

    def arrived(self, now: float) -> None:
        self._arrivals.append(now)

    def waiting(self, ticket: Ticket, now: float) -> None:
        """Count a waiter's service, or count it anew."""
        self.stopped_waiting(ticket)
        if service := self._history.of(ticket).service(ticket, now, for_others=True):
            self._queued_seconds[ticket] = service.usual
            self._queued_total += service.usual

    def stopped_waiting(self, ticket: Ticket) -> None:
        self._queued_total -= self._queued_seconds.pop(ticket, 0)

    def running(self, ticket: Ticket) -> None:
        self._unranked.add(ticket)

    def ended(self, ticket: Ticket, served: Served, now: float) -> None:
        self._unranked.discard(ticket)
        self._earliest_ends.discard(ticket)
        if served.ending == "completed":
            self._runs.append(now - ticket.started)

    def start_by(self, ticket: Ticket, now: float) -> float:
        """The last moment at which starting it is worth a permit."""
        route, overloaded = self._history.of(ticket), self._is_overloaded(ticket, now)
        whole, first_bytes = route.service(ticket, now), route.first_bytes(ticket, now)
        return min(
            _start_by(ticket.arrived, ticket.finish_by, whole, overloaded),
            _start_by(ticket.arrived, ticket.answer_by, first_bytes, overloaded),
        )

    def earliest_start(self, ticket: Ticket, now: float) -> float:
        """Errs on the early side: a refusal that comes late beats a wrong one."""
        if not self._queued_seconds:
            return now
        line, request_class = ticket.line, ticket.line.request_class
        # With caps, another tenant's waiters may well be passed. So may a less urgent class's.
        rivals = line.waiters if self._lines.caps_tenants else request_class.waiters
        policy, wait = request_class.policy, 0.0
        is_reordered = self._overload.is_on or request_class.rules.ttft_target
        if not ((is_reordered and policy.may_reorder) or self._overload.waiters_leave):
            wait = self._wait_in(policy.order_for(line, rivals), ticket)
        guard_in = ticket.arrived + self._lines.rules.starvation_timeout - now
        if wait > guard_in:
            wait = min(wait, max(guard_in, self._wait_in(rivals.by_arrival, ticket)))
        # If something else holds it back, such as the engine, that may pass at any moment.
        is_full = self._permits.taken >= self._permits.size and not self._lines.rules.classes
        if is_full or line.tenant.full:
            wait += self._first_end_in(now)
        return now + _CLEAR * wait

    def retry_after(self, ticket: Ticket, now: float) -> float:
        """The wait behind those who are queued now; 0 without evidence."""
        line, running, itself = ticket.line, len(self._permits), ticket in self._lines
        rounds = (len(line.waiters) - itself) // self._cap_for(ticket)
        if running and not line.tenant.full:
            rounds = max(rounds, (len(line.request_class.waiters) - itself) // running)
        return self._first_end_in(now) + rounds * self._mean_service()

    def _cap_for(self, ticket: Ticket) -> int:
        """How many of its tenant's may run."""
        return min(
            self._permits.size, ticket.line.tenant.rules.max_concurrent or self._permits.size
        )

    def _is_overloaded(self, ticket: Ticket, now: float) -> bool:
        running = len(self._permits)
        if not self._overload.is_losing:
            return False
        if len(ticket.line.request_class.waiters) > _LONG_QUEUE * (running + 1):
            return True
        if not self._runs:
            return False
        offered = (len(self._arrivals) - 1) * sum(self._runs) / len(self._runs)
        return offered > max(running, 1) * (now - self._arrivals[0])

    def _wait_in(self, order: Ranking[Ticket], ticket: Ticket) -> float:
        ahead, cap = order.position(ticket), self._cap_for(ticket)
        if ahead < cap:
            return 0
        # Those ahead may be unlike the rest of the queue. A few giants among them hold only their
        # own permits, so it is the median of the others that counts.
        sample = range(0, ahead, math.ceil(ahead / _SAMPLES))
        seconds = sorted(self._queued_seconds.get(order[place], 0) for place in sample)
        usual = seconds[len(seconds) * (ahead - cap) // (2 * ahead)]
        return ahead // cap * min(usual, self._mean_service())

    def _mean_service(self) -> float:
        return max(0, self._queued_total) / max(1, len(self._queued_seconds))

    def _first_end_in(self, now: float) -> float:
        while self._unranked:
            ticket = self._unranked.pop()
            service = self._history.of(ticket).service(ticket, now, for_others=True)
            end = ticket.started + (service.quick if service else 0)
            self._earliest_ends.put(ticket, (end, ticket.number))
        return max(0, self._earliest_ends.first_key()[0] - now) if self._earliest_ends else 0


def _start_by(arrived: float, deadline: float, need: Span | None, overloaded: bool) -> float:
    if need is None or math.isinf(deadline):
        return deadline
    patience = (deadline - arrived) * (1 - _MARGIN)
    if not overloaded:  # there is time to spare, so any fair chance is worth taking
        return arrived + patience - need.quick
    # Under overload every request starts at its last moment, so that moment must allow for a
    # slow run. But where a slow run would be late anyway, a short wait is not what is to blame.
    return arrived + max(patience - need.slow, (patience - need.usual) / 4)


# New evidence is applied to the waiters a few at a time, so that no step is O(n).
_REVIEW_STEP = 32
_REVIEW_STEP_PAUSE = 0.005
_REVIEW_PAUSE = 0.25
_REVIEWS_A_SECOND = 400


class Deadlines:
    def __init__(self, forecast: Forecast, queue: Queue, lines: Lines) -> None:
        self.new_evidence = False
        self._by_last_start: Ranking[Ticket] = Ranking()
        self._forecast = forecast
        self._waiters, self._lines = queue.requests, lines
        self._reviewed_up_to: Key = ()  # empty between reviews
        self._review_at = -math.inf

    def next_look(self) -> float:
        last_start = self._by_last_start.first_key()[0] if self._by_last_start else math.inf
        return min(last_start, self._next_review())

    def is_hopeless(self, ticket: Ticket, now: float) -> bool:
        """If not, it is looked at again at its last moment."""
        if math.isinf(ticket.deadline):
            return False
        start_by = self._forecast.start_by(ticket, now)
        # One that stands aside is in no line, and a stranger may make room at any moment.
        earliest = self._forecast.earliest_start(ticket, now) if ticket in self._lines else now
        if earliest < start_by:
            self._by_last_start.put(ticket, (start_by, ticket.number))
        return earliest >= start_by

    def missed_its_turn(self, ticket: Ticket, now: float) -> bool:
        if ticket not in self._by_last_start:  # it has no deadline, or has not waited
            return False
        # With nobody else to use the permit, even a poor chance is worth taking.
        contested = len(self._waiters) > 1
        return now >= (self._forecast.start_by(ticket, now) if contested else ticket.deadline)

    def forget(self, ticket: Ticket) -> None:
        self._by_last_start.discard(ticket)
        self._forecast.stopped_waiting(ticket)

    def to_check(self, now: float) -> Iterator[Ticket]:
        """Those at their last moment, and a few to which new evidence has yet to be applied."""
        while self._by_last_start and now >= self._by_last_start.first_key()[0]:
            yield self._by_last_start[0]
        for ticket in self._to_review(now):
            if ticket in self._lines:
                self._forecast.waiting(ticket, now)
                yield ticket

    def _to_review(self, now: float) -> list[Ticket]:
        if now < self._next_review():
            return []
        if not self._reviewed_up_to:
            self.new_evidence = False
        step = list(itertools.islice(self._waiters.after(self._reviewed_up_to), _REVIEW_STEP))
        self._reviewed_up_to = self._waiters.key_of(step[-1]) if len(step) == _REVIEW_STEP else ()
        pause = max(_REVIEW_PAUSE, len(self._waiters) / _REVIEWS_A_SECOND)
        self._review_at = now + (_REVIEW_STEP_PAUSE if self._reviewed_up_to else pause)
        return step

    def _next_review(self) -> float:
        is_due = self._by_last_start and (self.new_evidence or self._reviewed_up_to)
        return self._review_at if is_due else math.inf
