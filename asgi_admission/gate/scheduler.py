"""The gate. After each arrival, departure, reading or tick, one synchronous pass decides.

    NEW -> (ASKING) -> (WAITING) -> RUNNING -> GONE
      |       |           |-> GONE              (its client left)
      '-------'-----------'-> REFUSED

Permit, tokens and memory are taken together or not at all. Each method that changes anything
returns the tickets that it moved to RUNNING or REFUSED, for the caller to wake.
"""

import itertools
import math
from collections.abc import Iterable

from .forecast import Forecast
from .lanes import Lanes
from .memory import Memory
from .permits import EngineQueue, Permits
from .policies import POLICIES
from .queue import Queue
from .reading import Reading
from .rules import Rules
from .sharing import Sharing
from .ticket import Blocker, Cost, GateRefusal, Served, State, Ticket

MAX_LEASES = 256


class Gate:
    def __init__(
        self, rules: Rules, limit: int, memory: Memory | None = None, sharing: Sharing | None = None
    ) -> None:
        self.rules = rules
        self.limit = limit
        self.permits = Permits(limit, rules.token_budget)
        self.memory = memory
        self.sharing = sharing
        self.draining = False
        self._policy = POLICIES[rules.policy]()
        self.lanes = Lanes(rules, self._policy)
        self._forecast = Forecast(rules, limit, self.lanes, self._policy)
        self.queue = Queue(self.lanes, self._forecast, rules.queue_timeout)
        self._waiters, self._deadlines = self.queue.in_lanes, self.queue.deadlines
        self._numbers = itertools.count(1)
        self._decided: list[Ticket] = []
        self._blocker: Blocker = "permit"
        self._guards_choice: Ticket | None = None
        self._guard_went_last = False
        limits = (memory, sharing, rules.token_budget, rules.tenant_max_concurrent)
        self.counts_only_permits = not any(limits) and not self._policy.charges_every_request

    # Arrivals and departures

    def pass_through(self, ticket: Ticket, now: float) -> bool:
        """The short way, where `counts_only_permits`: with a permit free and nobody waiting, its
        size does not matter. If it is False, the ticket has to be measured, and to `arrive`."""
        if self.queue.length or self.draining or self.permits.blocker(ticket):
            return False
        if not self._forecast.passed_through(ticket, now):
            return False
        ticket.state, ticket.arrived, ticket.is_measured = State.RUNNING, now, False
        self.permits.take(ticket)
        return True

    def arrive(self, ticket: Ticket, now: float) -> list[Ticket]:
        ticket.number, ticket.arrived, ticket.queue_depth = next(self._numbers), now, self.queued
        if ticket.lease is None:
            self._estimate(ticket, now)
        if code := self._refusal_at_once(ticket):
            self._refuse(ticket, code, now)
        elif self.has_waiters or self._local_blocker(ticket):
            self._enqueue(ticket, now)
        elif self.sharing is not None and self.sharing.has_a_say(None):
            self._ask(ticket, self.sharing)
        else:
            self._start(ticket, now)
        return self._take_decided()

    def leave(self, ticket: Ticket, served: Served, now: float) -> list[Ticket]:
        """Give up a place, a permit or a lease. Leaving twice is harmless."""
        if ticket.state is State.RUNNING and not ticket.is_measured:
            ticket.state = State.GONE
            self.permits.give_back(ticket)
            self._forecast.ended(ticket, served, now)
            if not self.queue.length:
                return []
        elif ticket.state is State.RUNNING:
            self._finish(ticket, served, now)
        elif ticket.state in (State.WAITING, State.ASKING):
            if served.ending == "abandoned" and ticket in self._waiters:
                self._policy.leaving(ticket, None, self.lanes, now)
            self._end_wait(ticket, State.GONE, now)
        return self.decide(now)

    def drain(self, now: float) -> list[Ticket]:
        self.draining = True
        self._refuse_all("draining", (*self._waiting_requests(), *self.queue.leases), now)
        return self.decide(now)

    def resume(self, now: float) -> list[Ticket]:
        self.draining = False
        return []

    # Readings

    def read_engine(self, queue: EngineQueue, now: float) -> list[Ticket]:
        self.permits.read(queue)
        return self.decide(now)

    def read_memory(self, reading: Reading | None, began: float, now: float) -> list[Ticket]:
        assert self.memory is not None
        self.memory.read(reading, began)
        if self.sharing is not None and "memory" in (self._blocker, self.sharing.blocker):
            self.sharing.refused.clear()
        return self.decide(now)

    def tick(self, now: float) -> list[Ticket]:
        while late := self.queue.timed_out(now):
            for_memory = self.waiting_for(late) == "memory"
            self._refuse(late, "insufficient_memory" if for_memory else "queue_timeout", now)
        while ticket := self._deadlines.at_last_moment(now):
            self._check_deadline(ticket, now)
        for ticket in self._deadlines.to_review(now):
            self._forecast.waiting(ticket)
            self._check_deadline(ticket, now)
        return self.decide(now)

    # The store's answers

    def settle(self, answers: Iterable[tuple[Ticket, Blocker | None]], now: float) -> list[Ticket]:
        """For each ticket that was asked about: what is in its way, or None for a grant."""
        sharing = self.sharing
        assert sharing is not None
        for ticket, blocker in answers:
            undecided = ticket.state is State.ASKING or ticket in self._waiters
            undecided |= ticket in self.queue.leases
            if blocker is None and undecided and not self._local_blocker(ticket):
                self._start(ticket, now)
                continue
            if blocker is None:
                sharing.ended.append(ticket)
            if blocker != "tenant" and undecided:
                sharing.refused.add(ticket)
                sharing.blocker = blocker or sharing.blocker
            if ticket.state is State.ASKING:
                del sharing.newcomers[ticket]
                self._enqueue(ticket, now, held=blocker == "tenant", asked=True)
            elif blocker == "tenant" and ticket in self._waiters:
                self.lanes.hold(ticket)
        return self.decide(now)

    def ask_again(self, now: float) -> list[Ticket]:
        assert self.sharing is not None
        self.sharing.refused.clear()
        self.lanes.lift_holds()
        return self.decide(now)

    def follow_sharing_mode(self, processes: int, now: float) -> list[Ticket]:
        """Without the store, each of the processes keeps to its share."""
        sharing, rules = self.sharing, self.rules
        assert sharing is not None
        parts = processes if sharing.mode == "local" else 1

        def share(total: int) -> int:
            return max(1, total // parts)

        self.permits.limit = share(self.limit) if sharing.shares_permits else self.limit
        if rules.token_budget and sharing.shares_tokens:
            self.permits.token_budget = share(rules.token_budget)
        self.lanes.set_cap(rules.tenant_max_concurrent and share(rules.tenant_max_concurrent))
        if self.memory is not None:
            self.memory.promised_elsewhere = self.memory.untaken_elsewhere = 0
        if sharing.mode == "reject":
            self._refuse_all("shared_unavailable", self._waiting_requests(), now)
        while sharing.mode != "store" and sharing.newcomers:
            del sharing.newcomers[ticket := next(iter(sharing.newcomers))]
            self._enqueue(ticket, now)
        return self.ask_again(now)

    # Questions

    @property
    def queued(self) -> int:
        return self.queue.length

    @property
    def has_waiters(self) -> bool:
        return bool(self.queue.length or self.queue.leases)

    def cost_of(self, ticket: Ticket) -> Cost:
        return self._forecast.history.of(ticket).costs.estimate(ticket)

    def next_tick(self) -> float:
        return self.queue.next_look()

    def waiting_for(self, ticket: Ticket) -> Blocker | None:
        if ticket.state is not State.WAITING:
            return None
        if ticket not in self._waiters:
            return "memory"
        return self._blocker if self.lanes.is_open(self.lanes.of(ticket)) else "tenant"

    def missing_for(self, ticket: Ticket) -> int:
        memory = self.memory
        return memory.missing(ticket, self.queue.spoken_for(ticket, memory)) if memory else 0

    # Queueing

    def _estimate(self, ticket: Ticket, now: float) -> None:
        self._forecast.arrived(now)
        ticket.cost = self.cost_of(ticket)
        ticket.tokens = round(ticket.cost.prompt + ticket.longest_output)
        ticket.memory = None if self.memory is None else self.memory.need_of(ticket)

    def _refusal_at_once(self, ticket: Ticket) -> GateRefusal | None:
        if self.draining:
            return "draining"
        if self.memory is not None and self.memory.can_never_fit(ticket):
            return "too_large"
        if ticket.lease is not None:
            assert self.memory is not None
            full = len(self.queue.leases) + len(self.memory.leases) >= MAX_LEASES
            return "queue_full" if full else None
        if self.sharing is not None and self.sharing.mode == "reject":
            return "shared_unavailable"
        return None

    def _ask(self, ticket: Ticket, sharing: Sharing) -> None:
        ticket.state = State.ASKING
        sharing.newcomers[ticket] = None

    def _enqueue(self, ticket: Ticket, now: float, held: bool = False, asked: bool = False) -> None:
        ticket.state = State.WAITING
        displaced = None
        if ticket.lease is None and self._waiters and 0 < self.rules.max_queue <= self.queued:
            displaced = self._policy.displaced_by(ticket, self.lanes)
        self.queue.add(ticket)
        if held:
            self.lanes.hold(ticket)
        self._grant(now)
        if ticket.state is not State.WAITING:
            return
        if self.sharing is not None and self.sharing.wanted is ticket and not asked:
            # It is first in line, so whether it has to wait is for the store to say.
            self._end_wait(ticket, State.NEW, now)
            self._ask(ticket, self.sharing)
        else:
            self._keep_or_refuse(ticket, displaced, now)
        self._grant(now)

    def _keep_or_refuse(self, ticket: Ticket, displaced: Ticket | None, now: float) -> None:
        blocker = self.waiting_for(ticket)
        if ticket.lease is not None:
            if now >= ticket.finish_by:
                self._refuse(ticket, "insufficient_memory", now)
            return
        lane, overfull = self.lanes.of(ticket), self.queued > self.rules.max_queue
        if ticket in self._waiters:
            self._forecast.waiting(ticket)
        present = lane.running + self.queue.of_tenant(ticket)
        if present > self._tenant_allowance() or (lane.held and not self.rules.max_queue):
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
        cap, limit = self.lanes.cap, self.permits.limit
        if cap is None:
            return math.inf
        return cap + math.ceil(self.rules.max_queue * min(cap, limit) / limit)

    def _check_deadline(self, ticket: Ticket, now: float) -> None:
        if self._deadlines.is_hopeless(ticket, now):
            self._refuse(ticket, "deadline", now)

    def _waiting_requests(self) -> list[Ticket]:
        newcomers = self.sharing.newcomers if self.sharing else ()
        return [*self.queue.requests(), *newcomers]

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
        if self.memory is not None:
            while hopeless := self.queue.too_large(self.memory):
                self._refuse(hopeless, "too_large", now)
            self.queue.call_back(self.memory)
        self._grant_requests(now)
        self._grant_leases(now)

    def _grant_requests(self, now: float) -> None:
        self.queue.next_lacks_memory = None
        while self.lanes.open_by_turn:
            ticket = self._next_in_lanes(now)
            blocker = self._local_blocker(ticket)
            if blocker == "memory" and self.memory and self.memory.missing_alone(ticket):
                self.queue.set_aside(ticket)
                ticket.waited_for = ticket.waited_for and "memory"
                continue
            if blocker is None and self._deadlines.missed_its_turn(ticket, now):
                self._refuse(ticket, "deadline", now)
                continue
            # Also while memory is missing: its place keeps other workers from taking it all.
            if self.sharing is not None and self.sharing.has_a_say(blocker):
                self.sharing.want(ticket)
                blocker = blocker or self.sharing.blocker
            if blocker:
                # Nobody slips past, or a large request would never see enough room.
                self._blocker = blocker
                self.queue.next_lacks_memory = ticket if blocker == "memory" else None
                return
            self._start(ticket, now)

    def _next_in_lanes(self, now: float) -> Ticket:
        oldest = self.lanes.open_by_oldest[0].waiters.by_arrival[0]
        starved = now - oldest.arrived >= self.rules.starvation_timeout
        self._guards_choice = oldest if starved and not self._guard_went_last else None
        return self._guards_choice or self._policy.next(self.lanes)

    def _local_blocker(self, ticket: Ticket) -> Blocker | None:
        if ticket.lease is None:
            if self.lanes.cap is not None and self.lanes.is_capped(self.lanes.of(ticket)):
                return "tenant"
            if blocker := self.permits.blocker(ticket):
                return blocker
        if self.memory is None:
            return None
        if ticket.lease is not None and self.memory.reading is None:
            return "memory"  # it has no other limit, and unknown is not plenty
        return "memory" if self.missing_for(ticket) else None

    def _grant_leases(self, now: float) -> None:
        for lease in list(self.queue.leases):
            blocker = self._local_blocker(lease)
            if self.sharing is not None and self.sharing.has_a_say(blocker):
                self.sharing.want(lease)
            elif blocker is None:
                self._start(lease, now)

    # Transitions

    def _start(self, ticket: Ticket, now: float) -> None:
        if ticket.lease is None:
            if ticket.waited_for == "permit":
                ticket.waited_for = self._blocker
            self._guard_went_last = ticket is self._guards_choice
            self._policy.starting(ticket, self.lanes)
            self.lanes.start(ticket)
        self._end_wait(ticket, State.RUNNING, now)
        if ticket.lease is None:
            self.permits.take(ticket)
            self._forecast.running(ticket)
        if self.memory is not None:
            self.memory.promises_for(ticket).make(ticket)
        if self.sharing is not None and self.sharing.mode != "store":
            self.sharing.started.append(ticket)
        self._decided.append(ticket)

    def _finish(self, ticket: Ticket, served: Served, now: float) -> None:
        ticket.state = State.GONE
        if ticket.lease is None:
            self.permits.give_back(ticket)
            self._policy.leaving(ticket, served, self.lanes, now)
            self.lanes.finish(ticket)
            self._forecast.ended(ticket, served, now)
            self._deadlines.new_evidence = self.queued > 0
        if self.memory is not None:
            self.memory.promises_for(ticket).end(ticket, now)
        if self.sharing is not None:
            self.sharing.ended.append(ticket)

    def _refuse_all(self, code: GateRefusal, tickets: Iterable[Ticket], now: float) -> None:
        for ticket in sorted(tickets, key=lambda ticket: -ticket.number):
            self._refuse(ticket, code, now)

    def _refuse(self, ticket: Ticket, code: GateRefusal, now: float) -> None:
        ticket.refusal = code
        ticket.retry_after = self._forecast.retry_after(ticket, now)
        if code == "insufficient_memory":
            ticket.waited_for = "memory"
        self._end_wait(ticket, State.REFUSED, now)
        self._decided.append(ticket)

    def _end_wait(self, ticket: Ticket, state: State, now: float) -> None:
        if self.sharing is not None:
            self.sharing.forget(ticket)
        if ticket.state is State.WAITING:
            self.queue.remove(ticket)
        ticket.state, ticket.waited = state, now - ticket.arrived
