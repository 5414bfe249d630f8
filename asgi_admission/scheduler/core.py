"""The gate. After each arrival, departure, reading or tick, one synchronous pass decides.

    NEW -> (ASKING) -> (WAITING) -> RUNNING -> GONE
      |       |           |-> GONE              (its client left)
      '-------'-----------'-> REFUSED

A ticket starts when its claim fits every limit in `limits`. Each method that takes an event
returns the tickets that it moved to RUNNING or REFUSED, for the caller to wake.
"""

import itertools
import math

from .deadlines import Deadlines, Forecast
from .estimates import History
from .limits import EngineBacklog, EngineQueue, Limit, Permits, TenantCap, TokenBudget
from .memory import Memory, Reading
from .policies import POLICIES
from .queue import MAX_LEASES, Lines, Queue
from .sharing import Sharing
from .ticket import Blocker, Claim, GateRefusal, Rules, Served, State, Ticket


class Gate:
    def __init__(
        self, rules: Rules, memory: Memory | None = None, sharing: Sharing | None = None
    ) -> None:
        self.draining = False
        self._policy = POLICIES[rules.policy]()
        self.lines = Lines(rules, self._policy)
        self.queue = Queue(self.lines)
        self.permits = Permits()
        self.tokens = TokenBudget(self.permits)
        self.backlog = None
        if rules.engine_reserve is not None:
            self.backlog = EngineBacklog(self.permits, rules.engine_reserve, rules.cache_tokens)
        self.memory, self.sharing = memory, sharing
        # In the order in which they are asked. The store is last, since asking it takes time.
        limits = (TenantCap(self.lines), self.permits, self.tokens, self.backlog, memory, sharing)
        self.limits: list[Limit] = [limit for limit in limits if limit is not None]
        if memory is not None:
            memory.spoken_for = lambda ticket: self.queue.spoken_for(
                ticket, memory.missing_alone, memory.leases.promised
            )
        if sharing is not None:
            sharing.gate = self
        self.history = History()
        self._forecast = Forecast(self.history, self.permits, self.lines, self._policy)
        self._deadlines = Deadlines(self._forecast, self.queue.in_lines)
        self._numbers = itertools.count(1)
        self._decided: list[Ticket] = []
        self._blocker: Blocker = "permit"
        self._guards_choice: Ticket | None = None
        self._guard_went_last = False
        self.resize(rules)

    # Events

    def arrive(self, ticket: Ticket, now: float) -> list[Ticket]:
        ticket.number, ticket.arrived, ticket.queue_depth = next(self._numbers), now, self.queued
        self._work_out_claim(ticket, now)
        if code := self._refusal_at_once(ticket, now):
            self._refuse(ticket, code, now)
        elif self.has_waiters:
            self.enqueue(ticket, now)
        elif (limit := self.in_the_way(ticket, now)) is None:
            self.start(ticket, now)
        elif isinstance(limit, Sharing):
            limit.ask_about(ticket)
        else:
            self.enqueue(ticket, now)
        return self._take_decided()

    def leave(self, ticket: Ticket, served: Served, now: float) -> list[Ticket]:
        """Give up a place, a permit or a lease. Leaving twice is harmless."""
        if ticket.state is State.RUNNING:
            self._finish(ticket, served, now)
        elif ticket.state in (State.WAITING, State.ASKING):
            if served.ending == "abandoned" and ticket in self.queue.in_lines:
                self._policy.leaving(ticket, None, self.lines, now)
            self._drop(ticket, State.GONE, now)
        return self.decide(now)

    def tick(self, now: float) -> list[Ticket]:
        while late := self.queue.timed_out(now, self.rules.queue_timeout):
            for_memory = self.waiting_for(late) == "memory"
            self._refuse(late, "insufficient_memory" if for_memory else "queue_timeout", now)
        for ticket in self._deadlines.to_check(now):
            self._check_deadline(ticket, now)
        return self.decide(now)

    def drain(self, now: float) -> list[Ticket]:
        self.draining = True
        self.refuse_waiters("draining", now)
        for lease in list(self.queue.leases):
            self._refuse(lease, "draining", now)
        return self.decide(now)

    def resume(self, now: float) -> list[Ticket]:
        self.draining = False
        return []

    def read_engine(self, queue: EngineQueue, now: float) -> list[Ticket]:
        if self.backlog is not None:
            self.backlog.read(queue)
        return self.decide(now)

    def read_memory(self, reading: Reading | None, began: float, now: float) -> list[Ticket]:
        assert self.memory is not None
        self.memory.read(reading, began)
        if self.sharing is not None and "memory" in (self._blocker, self.sharing.name):
            self.sharing.refused.clear()
        return self.decide(now)

    def resize(self, rules: Rules) -> None:
        """Nothing that runs is cut. Call `decide` after it, for the waiters that now fit."""
        self.rules = rules
        in_force = rules if self.sharing is None else self.sharing.share_of(rules)
        for limit in self.limits:
            limit.resize(in_force)

    # Questions

    @property
    def queued(self) -> int:
        return self.queue.length

    @property
    def has_waiters(self) -> bool:
        return bool(self.queue.length or self.queue.leases)

    def next_tick(self) -> float:
        return min(self.queue.next_timeout(self.rules.queue_timeout), self._deadlines.next_look())

    def in_the_way(self, ticket: Ticket, now: float) -> Limit | None:
        for limit in self.limits:
            if not limit.fits(ticket, now):
                return limit
        return None

    def waiting_for(self, ticket: Ticket) -> Blocker | None:
        if ticket.state is not State.WAITING:
            return None
        if ticket not in self.queue.in_lines:
            return "memory"
        return self._blocker if self.lines.is_open(self.lines.of(ticket)) else "tenant"

    # The pass

    def decide(self, now: float) -> list[Ticket]:
        self._grant(now)
        return self._take_decided()

    def _take_decided(self) -> list[Ticket]:
        decided, self._decided = self._decided, []
        return decided

    def _grant(self, now: float) -> None:
        if self.sharing is not None:
            self.sharing.wanted = None
        if not self.has_waiters:
            return
        if self.memory is not None:
            while hopeless := self.queue.too_large(self.memory.can_never_fit):
                self._refuse(hopeless, "too_large", now)
            for ticket in self.queue.call_back(self.memory.missing_alone):
                self._forecast.waiting(ticket)
        self._grant_requests(now)
        for lease in list(self.queue.leases):
            if (limit := self.in_the_way(lease, now)) is None:
                self.start(lease, now)
            elif self.sharing is not None:
                self.sharing.want(lease, limit)

    def _grant_requests(self, now: float) -> None:
        self.queue.next_lacks_memory = None
        while self.lines.open_by_turn:
            ticket = self._next_in_lines(now)
            limit = self.in_the_way(ticket, now)
            if isinstance(limit, Memory) and limit.missing_alone(ticket):
                self.queue.set_aside(ticket)
                self._forecast.stopped_waiting(ticket)
            elif limit in (None, self.sharing) and self._deadlines.missed_its_turn(ticket, now):
                self._refuse(ticket, "deadline", now)
            elif limit is None:
                self.start(ticket, now)
            else:  # nobody slips past, or a large request would never see enough room
                self._blocker = limit.name
                self.queue.next_lacks_memory = ticket if limit.name == "memory" else None
                if self.sharing is not None:
                    self.sharing.want(ticket, limit)
                return

    def _next_in_lines(self, now: float) -> Ticket:
        oldest = self.lines.open_by_oldest[0].waiters.by_arrival[0]
        starved = now - oldest.arrived >= self.rules.starvation_timeout
        self._guards_choice = oldest if starved and not self._guard_went_last else None
        return self._guards_choice or self._policy.next(self.lines)

    # Joining the queue

    def _work_out_claim(self, ticket: Ticket, now: float) -> None:
        if ticket.lease is not None:
            ticket.claim = Claim(0, 0, ticket.declared_memory)
            return
        self._forecast.arrived(now)
        ticket.cost = self.history.of(ticket).costs.estimate(ticket)
        memory = None if self.memory is None else self.memory.need_of(ticket)
        ticket.claim = Claim(1, round(ticket.cost.prompt + ticket.longest_output), memory)

    def _refusal_at_once(self, ticket: Ticket, now: float) -> GateRefusal | None:
        if self.draining:
            return "draining"
        for limit in self.limits:
            if code := limit.refusal(ticket, now):
                return code
        if ticket.lease is not None and self.memory is not None:
            is_full = len(self.queue.leases) + len(self.memory.leases) >= MAX_LEASES
            return "queue_full" if is_full else None
        return None

    def enqueue(self, ticket: Ticket, now: float, held: bool = False, asked: bool = False) -> None:
        """It is `held` if other processes have the rest of its tenant's cap."""
        ticket.state = State.WAITING
        displaced = None
        if ticket.lease is None and self.queue.in_lines and 0 < self.rules.max_queue <= self.queued:
            displaced = self._policy.displaced_by(ticket, self.lines)
        self.queue.add(ticket)
        if held:
            self.lines.hold(ticket)
        self._grant(now)
        if ticket.state is not State.WAITING:
            return
        if self.sharing is not None and self.sharing.wanted is ticket and not asked:
            # It is first in line, so whether it has to wait is for the store to say.
            self._end_wait(ticket, State.NEW, now)
            self.sharing.ask_about(ticket)
        else:
            self._keep_or_refuse(ticket, displaced, now)
        self._grant(now)

    def _keep_or_refuse(self, ticket: Ticket, displaced: Ticket | None, now: float) -> None:
        blocker = self.waiting_for(ticket)
        if ticket.lease is not None:
            if now >= ticket.finish_by:
                self._refuse(ticket, "insufficient_memory", now)
            return
        line, overfull = self.lines.of(ticket), self.queued > self.rules.max_queue
        if ticket in self.queue.in_lines:
            self._forecast.waiting(ticket)
        present = line.running + self.queue.of_tenant(ticket)
        if present > self._tenant_allowance() or (line.held and not self.rules.max_queue):
            self._refuse(ticket, "tenant_limit", now)
        elif overfull and displaced is None:
            never_waits = blocker == "memory" and not self.rules.max_queue
            self._refuse(ticket, "insufficient_memory" if never_waits else "queue_full", now)
        else:
            self._check_deadline(ticket, now)
        if ticket.state is State.WAITING:
            ticket.waited_for = blocker
            if overfull and displaced is not None:
                self._refuse(displaced, "displaced", now)

    def _tenant_allowance(self) -> float:
        """Its cap, and the same share of the queue as that is of the permits."""
        cap, permits = self.lines.cap, self.permits.size
        if cap is None:
            return math.inf
        return cap + math.ceil(self.rules.max_queue * min(cap, permits) / permits)

    def _check_deadline(self, ticket: Ticket, now: float) -> None:
        if self._deadlines.is_hopeless(ticket, now):
            self._refuse(ticket, "deadline", now)

    # Transitions

    def start(self, ticket: Ticket, now: float) -> None:
        if ticket.lease is None:
            if ticket.waited_for == "permit":
                ticket.waited_for = self._blocker
            self._guard_went_last = ticket is self._guards_choice
            self._policy.starting(ticket, self.lines)
            self._forecast.running(ticket)
        for limit in self.limits:
            limit.take(ticket, now)
        self._end_wait(ticket, State.RUNNING, now)
        self._decided.append(ticket)

    def _finish(self, ticket: Ticket, served: Served, now: float) -> None:
        ticket.state = State.GONE
        if ticket.lease is None:
            self._policy.leaving(ticket, served, self.lines, now)
            self.history.observe(ticket, served, now)
            self._forecast.ended(ticket, served, now)
            self._deadlines.new_evidence = self.queued > 0
        for limit in self.limits:
            limit.give_back(ticket, served, now)

    def refuse_waiters(self, code: GateRefusal, now: float) -> None:
        waiters = (*self.queue.requests(), *(self.sharing.newcomers if self.sharing else ()))
        for ticket in sorted(waiters, key=lambda ticket: -ticket.number):
            self._refuse(ticket, code, now)

    def _refuse(self, ticket: Ticket, code: GateRefusal, now: float) -> None:
        ticket.refusal = code
        ticket.retry_after = self._forecast.retry_after(ticket, now)
        if code == "insufficient_memory":
            ticket.waited_for = "memory"
        self._drop(ticket, State.REFUSED, now)
        self._decided.append(ticket)

    def _drop(self, ticket: Ticket, state: State, now: float) -> None:
        for limit in self.limits:
            limit.forget(ticket, now)
        self._end_wait(ticket, state, now)

    def _end_wait(self, ticket: Ticket, state: State, now: float) -> None:
        if ticket.state is State.WAITING:
            self.queue.remove(ticket)
            self._deadlines.forget(ticket)
        ticket.state, ticket.waited = state, now - ticket.arrived
