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
from .limits import (
    Cap,
    ClassCap,
    EngineBacklog,
    EngineQueue,
    Limit,
    Permits,
    Reservations,
    TenantCap,
    TokenBudget,
)
from .memory import Memory, Reading
from .overload import Overload
from .policies import POLICIES
from .preemption import Preemption
from .queue import MAX_LEASES, Lines, Queue, RequestClass, Tenant
from .quotas import Quotas
from .rules import Rules
from .sharing import Sharing
from .slowdown import Slowdown
from .targets import Lateness, Pace
from .ticket import Blocker, Claim, GateRefusal, Served, Standing, State, Ticket

_SHARE_FOR_THE_STARVED = 0.1
_PREEMPTED = Served("preempted")


class Gate:
    def __init__(
        self, rules: Rules, memory: Memory | None = None, sharing: Sharing | None = None
    ) -> None:
        self.draining = False
        self.lines = lines = Lines(lambda name: POLICIES[name]())
        self.queue = Queue(lines)
        self.permits = permits = Permits()
        self.tokens = TokenBudget(permits)
        slowdown = Slowdown(lambda: max(self.rules.processes, sharing.processes if sharing else 1))
        self.overload = Overload(permits, lines, slowdown)
        self.pace = Pace(permits, lines, slowdown)
        self.quotas = Quotas()
        self._reservations = reservations = Reservations(permits, lines)
        self.backlog = None
        if rules.engine_reserve is not None:
            self.backlog = EngineBacklog(permits, rules.engine_reserve, rules.engine_tokens)
        self.memory, self.sharing = memory, sharing
        # In the order in which they are asked. The store is last, since asking it takes time.
        limits = (
            *(self.quotas, TenantCap(lines), ClassCap(lines), permits, reservations),
            *(self.tokens, self.overload, self.backlog, memory, self.pace, sharing),
        )
        self._all_limits: list[Limit] = [limit for limit in limits if limit is not None]
        self.limits: list[Limit] = []
        if memory is not None:
            memory.spoken_for = lambda ticket: self.queue.spoken_for(
                ticket, memory.missing_alone, memory.leases.promised
            )
        if sharing is not None:
            sharing.gate = self
        self.history = History()
        self._forecast = Forecast(self.history, permits, lines, self.overload)
        self._deadlines = Deadlines(self._forecast, self.queue, lines)
        self._lateness = Lateness(lines, self.pace)
        self.preemption = Preemption(permits, self.pace.last_start)
        self._numbers = itertools.count(1)
        self._decided: list[Ticket] = []
        self._blocker: Blocker = "permit"
        self._preempt_for: tuple[Ticket, Limit] | None = None
        self._starved_running: set[Ticket] = set()
        self._starved_went_last = False
        self.resize(rules)

    def add_limit(self, limit: Limit) -> None:
        """Before any request. It is asked first."""
        self._all_limits.insert(0, limit)
        self.resize(self.rules)

    def resize(self, rules: Rules) -> None:
        """Nothing that runs is cut. Call `decide` after it, for the waiters that now fit."""
        self.rules = rules
        in_force = rules if self.sharing is None else self.sharing.share_of(rules)
        self.lines.set_rules(in_force)
        self.queue.follow_rules()
        for limit in self._all_limits:
            limit.resize(in_force)
        self._lateness.follow_rules(self.queue.requests)
        # One that has been in use stays, since it may have claims to give back.
        self.limits = [each for each in self._all_limits if each.is_in_use or each in self.limits]

    # Events

    def arrive(self, ticket: Ticket, now: float) -> list[Ticket]:
        ticket.number, ticket.queue_depth = next(self._numbers), self.queued
        ticket.arrived = ticket.queued_at = now
        self._work_out_claim(ticket, now)
        if code := self._refusal_at_once(ticket, now):
            self._refuse(ticket, code, now)
            return self._conclude(now)
        self.overload.review(now)
        if self.rules.never_waits and ticket.lease is None:
            self.start(ticket, now)
        elif self.has_waiters:
            self.enqueue(ticket, now)
        elif (limit := self.in_the_way(ticket, now)) is None:
            self.start(ticket, now)
        elif isinstance(limit, Sharing):
            limit.ask_about(ticket)
        else:
            self.enqueue(ticket, now)
        return self._conclude(now)

    def leave(self, ticket: Ticket, served: Served, now: float) -> list[Ticket]:
        """Give up a place, a permit or a lease. Leaving twice is harmless."""
        if ticket.state is State.RUNNING:
            self._finish(ticket, served, now)
            self._part(ticket, State.GONE)
        elif ticket.state in (State.WAITING, State.ASKING):
            ticket.was_abandoned = served.ending == "abandoned"
            self._drop(ticket, State.GONE, now)
        return self.decide(now)

    def requeue(self, ticket: Ticket, now: float) -> list[Ticket]:
        """It was preempted, and its work has stopped."""
        self._finish(ticket, _PREEMPTED, now)
        ticket.preemptions += 1
        ticket.state, ticket.standing, ticket.queued_at = State.WAITING, Standing.PREEMPTED, now
        self.queue.add(ticket)
        if self.draining:
            self._refuse(ticket, "draining", now)
        elif self.sharing is not None and (code := self.sharing.refusal(ticket, now)):
            self._refuse(ticket, code, now)
        else:
            self._check_deadline(ticket, now)
        self._starved_went_last = True  # or they would take the permit that was freed for another
        self._grant(now)
        ticket.waited_for = ticket.waited_for or self.waiting_for(ticket)
        return self._conclude(now)

    def first_token(self, ticket: Ticket, now: float) -> list[Ticket]:
        if ticket.state is State.RUNNING:
            self.pace.first_token(ticket, now)
        return self.decide(now)

    def tick(self, now: float) -> list[Ticket]:
        while late := self.queue.timed_out(now):
            for_memory = self.waiting_for(late) == "memory"
            self._refuse(late, "insufficient_memory" if for_memory else "queue_timeout", now)
        for ticket in self._deadlines.to_check(now):
            self._check_deadline(ticket, now)
        for ticket in self._lateness.to_refuse(now):
            self._refuse(ticket, "deadline", now)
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

    # Questions

    @property
    def queued(self) -> int:
        return len(self.queue.requests)

    @property
    def has_waiters(self) -> bool:
        return bool(self.queue.requests or self.queue.leases)

    def next_tick(self) -> float:
        looks = (self._deadlines.next_look(), self._lateness.next_look(), self.pace.look_at)
        return min(
            self.queue.next_timeout(), self.preemption.look_at, self.overload.look_at, *looks
        )

    def limit(self, now: float) -> tuple[int, str]:
        """How many may run now, and why no more."""
        if now < self.pace.held_back_at + 2 and not self.overload.is_full:
            return max(1, self.permits.taken), "target"
        if self.overload.size is not None and self.overload.size < self.permits.size:
            return self.overload.size, "overload"
        return self.permits.size, "max_concurrent"

    def in_the_way(self, ticket: Ticket, now: float) -> Limit | None:
        for limit in self.limits:
            if not limit.fits(ticket, now):
                return limit
        return None

    def waiting_for(self, ticket: Ticket) -> Blocker | None:
        if ticket.state is not State.WAITING:
            return None
        if ticket not in self.lines:
            return "memory"
        if not ticket.line.tenant.is_open:
            return "tenant"
        return self._blocker if ticket.line.request_class.is_open else "class"

    # The pass

    def decide(self, now: float) -> list[Ticket]:
        self._grant(now)
        return self._conclude(now)

    def _conclude(self, now: float) -> list[Ticket]:
        """Preemption comes last, so that nothing is stopped for a newcomer that is then refused."""
        if self._preempt_for is not None:
            (waiter, limit), self._preempt_for = self._preempt_for, None
            free = self.permits.size - self.permits.taken if limit is self.permits else 0
            self.preemption.for_waiters(waiter, max(0, free), now)
        decided, self._decided = self._decided, []
        return decided

    def _grant(self, now: float) -> None:
        if self.sharing is not None:
            self.sharing.wanted = None
        self.pace.look_at = self.preemption.look_at = math.inf
        self._preempt_for = None
        if not self.has_waiters:
            return
        self.overload.review(now)
        if self.memory is not None:
            while hopeless := self.queue.too_large(self.memory.can_never_fit):
                self._refuse(hopeless, "too_large", now)
            for ticket in self.queue.call_back(self.memory.missing_alone):
                self._forecast.waiting(ticket, now)
        self.queue.next_lacks_memory = None
        while self.lines.open_by_turn and self._move_one(now):
            pass
        for lease in list(self.queue.leases):
            if (limit := self.in_the_way(lease, now)) is None:
                self.start(lease, now)
            elif self.sharing is not None:
                self.sharing.want(lease, limit)

    def _move_one(self, now: float) -> bool:
        """Nobody slips past the next in turn, or a large request would never see enough room.
        Only a class that has permits reserved does."""
        first = self.overload.next_of(self.lines.open_by_turn[0], now)
        if starved := self._starved_before(first, now):
            limit = self._try(starved, now)
            # What holds back its class alone must not hold back the first.
            if limit is None or limit.name not in ("class", "pace"):
                return limit is None or self._wait_for(limit, starved, first, now)
        return (limit := self._try(first, now)) is None or self._wait_for(limit, first, first, now)

    def _starved_before(self, first: Ticket, now: float) -> Ticket | None:
        oldest = self.lines.open_by_oldest[0].oldest
        first.is_starved = oldest.is_starved = False
        if oldest is first or self._starved_went_last:
            return None
        if now - oldest.arrived < self.rules.starvation_timeout:
            return None
        taken = sum(ticket.claim.permits for ticket in self._starved_running)
        whole, request_class = self.limit(now)[0], oldest.line.request_class
        if request_class is first.line.request_class:  # then it is that class's order that suffers
            whole = min(whole, request_class.running + 1)
        if taken and taken + oldest.claim.permits > _SHARE_FOR_THE_STARVED * whole:
            return None
        oldest.is_starved = True
        return oldest

    def _try(self, ticket: Ticket, now: float) -> Limit | None:
        """None if it has started, or is out of the way."""
        limit = self.in_the_way(ticket, now)
        if isinstance(limit, Cap):
            self.lines.close(limit.group_of(ticket))
        elif isinstance(limit, Memory) and limit.missing_alone(ticket):
            self.queue.set_aside(ticket)
            self._forecast.stopped_waiting(ticket)
        elif limit in (None, self.sharing) and self._deadlines.missed_its_turn(ticket, now):
            self._refuse(ticket, "deadline", now)
        elif limit is None:
            self.start(ticket, now)
        else:
            return limit
        return None

    def _wait_for(self, limit: Limit, ticket: Ticket, most_urgent: Ticket, now: float) -> bool:
        self._blocker = limit.name
        self.queue.next_lacks_memory = ticket if limit.name == "memory" else None
        if self.sharing is not None:
            self.sharing.want(ticket, limit)
        for request_class in list(self.lines.open_with_reservation):
            if (entitled := self.overload.next_of(request_class, now)) is ticket:
                continue
            if (its_limit := self._try(entitled, now)) is None:
                return True
            if self.sharing is not None:
                self.sharing.want(entitled, its_limit)
        if limit.is_eased_by_preemption(ticket):
            self._preempt_for = most_urgent, limit
        return False

    # Joining the queue

    def _work_out_claim(self, ticket: Ticket, now: float) -> None:
        if ticket.lease is not None:
            ticket.claim = Claim(0, 0, ticket.declared_memory)
            return
        self.lines.join(ticket)
        self._forecast.arrived(now)
        ticket.cost = self.history.of(ticket).costs.estimate(ticket)
        sequences = 1 if self.rules.slack is None else ticket.size.choices
        whole = self.rules.max_concurrent - self._reservations.of_others(ticket.line.request_class)
        permits = min(ticket.declared_permits or sequences, max(1, whole))
        memory = None if self.memory is None else self.memory.need_of(ticket)
        ticket.claim = Claim(permits, round(ticket.cost.prompt + ticket.longest_output), memory)

    def _refusal_at_once(self, ticket: Ticket, now: float) -> GateRefusal | None:
        # Every limit hears of it, so that a quota that a store has charged is given back.
        codes = [limit.refusal(ticket, now) for limit in self.limits]
        if ticket.lease is not None and self.memory is not None:
            is_full = len(self.queue.leases) + len(self.memory.leases) >= MAX_LEASES
            codes.append("queue_full" if is_full else None)
        return "draining" if self.draining else next(filter(None, codes), None)

    def enqueue(
        self,
        ticket: Ticket,
        now: float,
        held: Tenant | RequestClass | None = None,
        asked: bool = False,
    ) -> None:
        """Its tenant or class is `held` if other processes have the rest of its cap."""
        ticket.state, displaced = State.WAITING, None
        if ticket.lease is None and self.queue.room_for(ticket.line.request_class) <= 0:
            displaced = self.queue.displaced_by(ticket)
        self.queue.add(ticket)
        if held is not None:
            self.lines.hold(held)
        self._grant(now)
        if ticket.state is not State.WAITING:
            return
        if self.sharing is not None and self.sharing.wanted is ticket and not asked:
            # It is first in line, so whether it has to wait is for the store to say.
            self._end_wait(ticket, now)
            self.sharing.ask_about(ticket)
        else:
            self._keep_or_refuse(ticket, displaced, now)
            if ticket.state is State.WAITING and displaced is None:
                return
        self._grant(now)

    def _keep_or_refuse(self, ticket: Ticket, displaced: Ticket | None, now: float) -> None:
        if ticket.lease is not None:
            if now >= ticket.finish_by:
                self._refuse(ticket, "insufficient_memory", now)
            return
        tenant, request_class = ticket.line.tenant, ticket.line.request_class
        blocker, max_queue = self.waiting_for(ticket), self.queue.size_for(request_class)
        overfull = self.queue.room_for(request_class) < 0
        if displaced is not None and displaced.state is not State.WAITING:
            displaced = None
        if ticket in self.lines:
            self._forecast.waiting(ticket, now)
        if self._is_over_its_share(tenant, max_queue) or (tenant.held and not max_queue):
            self._refuse(ticket, "tenant_limit", now)
        elif overfull and displaced is None:
            never_waits = blocker == "memory" and not max_queue
            self._refuse(ticket, "insufficient_memory" if never_waits else "queue_full", now)
        else:
            self._check_deadline(ticket, now)
        if ticket.state is State.WAITING:
            ticket.waited_for = blocker
            self._lateness.watch(ticket)
            if overfull and displaced is not None:
                self._refuse(displaced, "displaced", now)

    def _is_over_its_share(self, tenant: Tenant, max_queue: int) -> bool:
        """That is its cap, and the same share of the queue as that is of the permits."""
        cap, permits = tenant.rules.max_concurrent, self.permits.size
        if not cap:  # a paused tenant's requests wait
            return False
        return tenant.present > cap + math.ceil(max_queue * min(cap, permits) / permits)

    def _check_deadline(self, ticket: Ticket, now: float) -> None:
        if self._deadlines.is_hopeless(ticket, now):
            self._refuse(ticket, "deadline", now)

    # Transitions

    def start(self, ticket: Ticket, now: float) -> None:
        if ticket.lease is None:
            if ticket.waited_for == "permit":
                ticket.waited_for = self._blocker
            self._starved_went_last = ticket.is_starved
            if ticket.is_starved:
                self._starved_running.add(ticket)
            ticket.line.request_class.policy.starting(ticket)
            self._forecast.running(ticket)
        ticket.started = now
        for limit in self.limits:
            limit.take(ticket, now)
        self._end_wait(ticket, now, has_started=True)
        ticket.state = State.RUNNING
        self._decided.append(ticket)
        if ticket.lease is None and self.rules.classes and not self.rules.never_waits:
            self.preemption.started(ticket, now)
            if self.rules.slack:
                seats = self.permits.size - self.rules.slack
                self.preemption.for_a_seat(ticket, seats)

    def _finish(self, ticket: Ticket, served: Served, now: float) -> None:
        if ticket.lease is None:
            ticket.line.request_class.policy.ending(ticket, served)
            self.history.observe(ticket, served, now)
            self._forecast.ended(ticket, served, now)
            self._deadlines.new_evidence = self.queued > 0
            self._starved_running.discard(ticket)
            self.preemption.spare(ticket)
        for limit in reversed(self.limits):
            limit.give_back(ticket, served, now)

    def refuse_waiters(self, code: GateRefusal, now: float) -> None:
        waiters = (*self.queue.requests, *(self.sharing.newcomers if self.sharing else ()))
        for ticket in sorted(waiters, key=lambda ticket: -ticket.number):
            self._refuse(ticket, code, now)

    def _refuse(self, ticket: Ticket, code: GateRefusal, now: float) -> None:
        ticket.refusal = code
        if ticket.lease is None:
            ticket.retry_after = self._forecast.retry_after(ticket, now)
        if code == "quota" and ticket.quota is not None:
            ticket.retry_after = ticket.quota.seconds_until(ticket.cost.tokens)
        elif code == "insufficient_memory":
            ticket.waited_for = "memory"
        self._drop(ticket, State.REFUSED, now)
        self._decided.append(ticket)

    def _drop(self, ticket: Ticket, state: State, now: float) -> None:
        for limit in self.limits:
            limit.forget(ticket, now)
        self._end_wait(ticket, now)
        self._part(ticket, state)

    def _end_wait(self, ticket: Ticket, now: float, has_started: bool = False) -> None:
        if ticket.state is State.WAITING:
            self.queue.remove(ticket)
            self._deadlines.forget(ticket)
            self._lateness.forget(ticket, has_started)
        ticket.waited, ticket.queued_at = ticket.waited + now - ticket.queued_at, now

    def _part(self, ticket: Ticket, state: State) -> None:
        ticket.state = state
        if ticket.lease is None:
            self.lines.part(ticket)
