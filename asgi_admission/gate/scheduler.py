"""The gate. After each arrival, departure, reading or tick, one synchronous pass decides.

    NEW -> WAITING -> RUNNING -> GONE
      |       |-> GONE           (its client left)
      '-------'-> REFUSED

Each method returns the tickets that it moved to RUNNING or REFUSED, for the caller to wake.
"""

import itertools
import math

from .forecast import Forecast
from .lanes import Lanes
from .permits import EngineQueue, Permits
from .policies import POLICIES
from .ranking import Ranking
from .rules import Rules
from .ticket import Blocker, GateRefusal, Served, State, Ticket

# New evidence is applied to the waiters a few at a time, so that no step is O(n).
_REVIEW_STEP = 32
_REVIEW_STEP_PAUSE = 0.005
_REVIEW_PAUSE = 0.25


class Gate:
    def __init__(self, rules: Rules, limit: int) -> None:
        self.permits = Permits(limit, rules.token_budget)
        self.draining = False
        self._rules = rules
        self._policy = POLICIES[rules.policy]()
        self._lanes = Lanes(rules, self._policy)
        self._waiters = self._lanes.waiters.by_arrival
        self._forecast = Forecast(rules, limit, self._lanes, self._policy)
        self._by_last_start: Ranking[Ticket] = Ranking()
        self._numbers = itertools.count(1)
        self._decided: list[Ticket] = []
        self._blocker: Blocker = "permit"
        self._guard_went_last = False
        self._new_evidence = False
        self._reviewed_up_to = 0  # a ticket's number; 0 between reviews
        self._review_at = -math.inf

    @property
    def queued(self) -> int:
        return len(self._waiters)

    def arrive(self, ticket: Ticket, now: float) -> list[Ticket]:
        ticket.number, ticket.arrived, ticket.queue_depth = next(self._numbers), now, self.queued
        ticket.cost = self._forecast.history.cost(ticket)
        self._forecast.arrived(now)
        if self.draining:
            self._refuse(ticket, "draining", now)
            return self._take_decided()
        displaced = None
        if 0 < self._rules.max_queue <= self.queued:
            displaced = self._policy.displaced_by(ticket, self._lanes)
        ticket.state = State.WAITING
        self._lanes.add(ticket)
        self._grant(now)
        if ticket.state is State.WAITING:
            self._keep_or_refuse(ticket, displaced, now)
        return self._decide(now)

    def leave(self, ticket: Ticket, served: Served, now: float) -> list[Ticket]:
        """Give up a place or a permit. Leaving twice is harmless."""
        if ticket.state is State.WAITING:
            if served.ending == "abandoned":
                self._policy.leaving(ticket, None, self._lanes, now)
            self._end_wait(ticket, State.GONE, now)
        elif ticket.state is State.RUNNING:
            ticket.state = State.GONE
            self.permits.give_back(ticket)
            self._policy.leaving(ticket, served, self._lanes, now)
            self._lanes.finish(ticket)
            self._forecast.ended(ticket, served, now)
            self._new_evidence = bool(self._waiters)
        return self._decide(now)

    def resize(self, limit: int) -> None:
        """At start-up, once the engine has said how large it is."""
        self.permits.limit = limit
        self._forecast.resize(limit)

    def read_engine(self, queue: EngineQueue, now: float) -> list[Ticket]:
        self.permits.read(queue)
        return self._decide(now)

    def drain(self, now: float) -> list[Ticket]:
        self.draining = True
        while self._waiters:
            self._refuse(self._waiters[-1], "draining", now)
        return self._take_decided()

    def tick(self, now: float) -> list[Ticket]:
        while self._waiters and now >= self._next_timeout():
            self._refuse(self._waiters[0], "queue_timeout", now)
        while self._by_last_start and now >= self._by_last_start.first_key()[0]:
            self._check_deadline(self._by_last_start[0], now)
        if now >= self._next_review():
            self._review(now)
        return self._decide(now)

    def next_tick(self) -> float:
        if not self._waiters:
            return math.inf
        last_start = self._by_last_start.first_key()[0] if self._by_last_start else math.inf
        return min(self._next_timeout(), last_start, self._next_review())

    def _next_timeout(self) -> float:
        return self._waiters[0].arrived + self._rules.queue_timeout

    def _next_review(self) -> float:
        return self._review_at if self._new_evidence or self._reviewed_up_to else math.inf

    def _decide(self, now: float) -> list[Ticket]:
        self._grant(now)
        return self._take_decided()

    def _take_decided(self) -> list[Ticket]:
        decided, self._decided = self._decided, []
        return decided

    def _grant(self, now: float) -> None:
        while self._lanes.open_by_turn:
            ticket = self._policy.next(self._lanes)
            oldest = self._lanes.open_by_oldest[0].waiters.by_arrival[0]
            starved = now - oldest.arrived >= self._rules.starvation_timeout
            guard_goes = starved and not self._guard_went_last
            if guard_goes:
                ticket = oldest
            if blocker := self.permits.blocker(ticket):
                # Nobody slips past, or a large request would never see enough room.
                self._blocker = blocker
                return
            if self._too_late_for_its_turn(ticket, now):
                self._refuse(ticket, "deadline", now)
            else:
                self._guard_went_last = guard_goes
                self._start(ticket, now)

    def _too_late_for_its_turn(self, ticket: Ticket, now: float) -> bool:
        if ticket not in self._by_last_start:  # it has no deadline, or has not waited
            return False
        # With nobody else to use the permit, even a poor chance is worth taking.
        return now >= (self._forecast.start_by(ticket, now) if self.queued > 1 else ticket.deadline)

    def _start(self, ticket: Ticket, now: float) -> None:
        if ticket.waited_for == "permit":
            ticket.waited_for = self._blocker
        self._policy.starting(ticket, self._lanes)
        self._end_wait(ticket, State.RUNNING, now)
        self.permits.take(ticket)
        self._forecast.running(ticket)
        self._decided.append(ticket)

    def _keep_or_refuse(self, ticket: Ticket, displaced: Ticket | None, now: float) -> None:
        lane = self._lanes.of(ticket)
        capped = self._lanes.is_capped(lane)
        overfull = self.queued > self._rules.max_queue
        self._forecast.waiting(ticket)
        if lane.running + len(lane.waiters) > self._tenant_allowance():
            self._refuse(ticket, "tenant_limit", now)
        elif overfull and displaced is None:
            self._refuse(ticket, "queue_full", now)
        else:
            self._check_deadline(ticket, now)
        if ticket.state is State.WAITING:
            ticket.waited_for = "tenant" if capped else self._blocker
            if overfull and displaced is not None:
                self._refuse(displaced, "displaced", now)

    def _tenant_allowance(self) -> float:
        """Its cap, and the same share of the queue as that is of the permits."""
        cap, limit = self._rules.tenant_max_concurrent, self.permits.limit
        if cap is None:
            return math.inf
        return cap + math.ceil(self._rules.max_queue * min(cap, limit) / limit)

    def _check_deadline(self, ticket: Ticket, now: float) -> None:
        if math.isinf(ticket.deadline):
            return
        start_by = self._forecast.start_by(ticket, now)
        if self._forecast.earliest_start(ticket, now) >= start_by:
            self._refuse(ticket, "deadline", now)
        else:
            self._by_last_start.put(ticket, (start_by, ticket.number))

    def _review(self, now: float) -> None:
        if not self._reviewed_up_to:
            self._new_evidence = False
        unreviewed = self._waiters.after((0, self._reviewed_up_to))
        step = list(itertools.islice(unreviewed, _REVIEW_STEP))
        for ticket in step:
            self._forecast.waiting(ticket)
            self._check_deadline(ticket, now)
        self._reviewed_up_to = step[-1].number if len(step) == _REVIEW_STEP else 0
        self._review_at = now + (_REVIEW_STEP_PAUSE if self._reviewed_up_to else _REVIEW_PAUSE)

    def _refuse(self, ticket: Ticket, code: GateRefusal, now: float) -> None:
        ticket.refusal = code
        ticket.retry_after = self._forecast.retry_after(ticket, now)
        self._end_wait(ticket, State.REFUSED, now)
        self._decided.append(ticket)

    def _end_wait(self, ticket: Ticket, state: State, now: float) -> None:
        if ticket.state is State.WAITING:
            self._lanes.remove(ticket, to_run=state is State.RUNNING)
            self._by_last_start.discard(ticket)
            self._forecast.stopped_waiting(ticket)
        ticket.state, ticket.waited = state, now - ticket.arrived
