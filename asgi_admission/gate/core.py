"""The gate. After each arrival, departure, reading or tick, one synchronous pass decides.

    NEW -> (ASKING) -> (WAITING) -> RUNNING -> GONE
      |       |           |-> GONE              (its client left)
      '-------'-----------'-> REFUSED

A ticket starts when every limit answers GO. Each method that takes an event returns the tickets
that it moved to RUNNING or REFUSED, for the caller to wake.
"""

import itertools
import math
from collections.abc import Iterable, Sequence

from .leases import LeaseQueue
from .limit import Answer, Limit, Listener, in_the_way
from .limits import Permits
from .lines import Lines
from .preemption import Preemption
from .queue import Queue
from .rules import Rules
from .ticket import Blocker, GateRefusal, Served, Standing, Ticket, TicketState

_SHARE_FOR_THE_STARVED = 0.1
_PREEMPTED = Served("preempted")


class Gate:
    rules: Rules

    def __init__(self, limits_on_leases: Sequence[Limit] = ()) -> None:
        self.draining = False
        self.lines = Lines()
        self.queue = Queue(self.lines)
        self.permits = Permits()
        self.preemption = Preemption(self.permits)
        self.leases = LeaseQueue(limits_on_leases, lambda lease: self._decided.append(lease))
        self.listeners: list[Listener] = []  # in the order in which they are told and asked
        self._told: list[Listener] = []
        self._numbers = itertools.count(1)
        self._decided: list[Ticket] = []
        self._asking: set[Ticket] = set()
        self._blocker: Limit = self.permits  # at which the pass last stopped
        self._preempt_for: tuple[Ticket, int] | None = None
        self._preempt_at = math.inf
        self._starved_running: set[Ticket] = set()
        self._starved_went_last = False

    def resize(self, rules: Rules, own_share: Rules) -> None:
        """Nothing that runs is cut. Call `decide` after it, for the waiters that now fit."""
        self.rules = rules
        self.lines.set_rules(own_share)
        self.queue.follow_rules()
        for listener in self.listeners:
            listener.resize(own_share)
        # One that has been in use stays, since it may have claims to give back.
        self._told = [each for each in self.listeners if each.is_in_use or each in self._told]
        self._limits = [each for each in self._told if isinstance(each, Limit)]
        self._told_of_all = [each for each in self._told if not each.is_for_waiters]
        self._limits_on_all = [each for each in self._limits if not each.is_for_waiters]

    # Events

    def arrive(self, ticket: Ticket, now: float) -> list[Ticket]:
        ticket.number, ticket.queue_depth = next(self._numbers), self.queue.length
        ticket.arrived = ticket.queued_at = now
        is_draining = self.draining and not self.rules.observes
        if ticket.lease is not None:
            self.leases.arrive(ticket, is_draining, now)
            return self.decide(now)
        self.lines.join(ticket)
        for listener in self._told_of_all:
            listener.arrived(ticket, now)
        limits = self._limits_on_all
        if code := "draining" if is_draining else self._refusal(limits, ticket, now):
            self._refuse(ticket, code, now)
            return self.decide(now)
        may_have_to_wait = self.has_waiters or in_the_way(limits, ticket, now)
        if may_have_to_wait and not self.rules.never_waits:
            self._enqueue(ticket, now)
        else:
            self._start(ticket, now)
        return self._conclude(now)

    def reconsider(self, tickets: Iterable[Ticket], now: float) -> list[Ticket]:
        """A limit has had an answer about these from elsewhere. They start if they now fit."""
        for ticket in tickets:
            if ticket.lease is not None:
                self.leases.reconsider(ticket, now)
            elif ticket in self._asking or ticket in self.lines:
                if not in_the_way(self._limits, ticket, now):
                    self._start(ticket, now)
                elif ticket in self._asking:
                    self._enqueue(ticket, now)
        return self.decide(now)

    def leave(self, ticket: Ticket, served: Served, now: float) -> list[Ticket]:
        """Give up a place, a permit or a lease. Leaving twice is harmless."""
        if ticket.lease is not None:
            self.leases.leave(ticket, served, now)
        elif ticket.state is TicketState.RUNNING:
            self._finish(ticket, served, now)
            ticket.state = TicketState.GONE
            self.lines.part(ticket)
        elif ticket.state in (TicketState.WAITING, TicketState.ASKING):
            ticket.was_abandoned = served.ending == "abandoned"
            self._drop(ticket, TicketState.GONE, now)
        return self.decide(now)

    def requeue(self, ticket: Ticket, now: float) -> list[Ticket]:
        """It was preempted, and its work has stopped."""
        self._finish(ticket, _PREEMPTED, now)
        ticket.preemptions += 1
        ticket.state, ticket.standing = TicketState.WAITING, Standing.PREEMPTED
        ticket.queued_at = now
        self.queue.add(ticket)
        if code := "draining" if self.draining else self._refusal(self._limits, ticket, now):
            self._refuse(ticket, code, now)
        self._starved_went_last = True  # or they would take the permit that was freed for another
        self._pass(now)
        self._let_wait(ticket, now)
        return self._conclude(now)

    def first_token(self, ticket: Ticket, now: float) -> list[Ticket]:
        if ticket.state is TicketState.RUNNING:
            for listener in self._told:
                listener.first_token(ticket, now)
        return self.decide(now)

    def drain(self, now: float) -> list[Ticket]:
        self.draining = True
        for lease in list(self.leases.waiting):
            self.leases.refuse(lease, "draining", now)
        return self.refuse_waiters("draining", now)

    def resume(self, now: float) -> list[Ticket]:
        self.draining = False
        return []

    def refuse_waiters(self, code: GateRefusal, now: float) -> list[Ticket]:
        for ticket in sorted((*self.queue.requests, *self._asking), key=lambda t: -t.number):
            self._refuse(ticket, code, now)
        return self.decide(now)

    def decide(self, now: float) -> list[Ticket]:
        self._pass(now)
        return self._conclude(now)

    # Questions

    @property
    def queued(self) -> int:
        return self.queue.length

    @property
    def has_waiters(self) -> bool:
        return bool(self.queue.length or self.leases.waiting)

    def next_tick(self) -> float:
        """When to `decide`, if nothing else happens."""
        looks = (limit.look_at for limit in self._limits if self.has_waiters)
        timeouts = self.queue.next_timeout(), self.leases.next_timeout()
        return min(*timeouts, self._preempt_at, *looks)

    def limit(self, now: float) -> tuple[int, str]:
        """How many may run now, and why no more."""
        bounds = filter(None, (limit.bound(now) for limit in self._limits))
        return min(bounds, key=lambda bound: bound[0])

    def waiting_for(self, ticket: Ticket) -> Blocker | None:
        if ticket.state is not TicketState.WAITING:
            return None
        if (limit := self._holding_back(ticket)) is not None:
            return limit.name
        return "class" if ticket.line.tenant.is_open else "tenant"

    def _holding_back(self, waiter: Ticket) -> Limit | None:
        """None while its whole tenant or class is passed over."""
        return self.queue.aside.get(waiter, self._blocker if waiter.line.is_open else None)

    # The pass

    def _pass(self, now: float) -> None:
        self._preempt_for = None
        if not self.has_waiters:
            return
        if self.rules.never_waits:
            for ticket in list(self.queue.requests):
                self._start(ticket, now)
        while late := self.queue.timed_out(now):
            self._refuse(late, self._blame_shortage(late) or "queue_timeout", now)
        while True:
            has_called_back = self._review(now)
            while self.lines.has_next and self._move_one(now):
                pass
            if not has_called_back:
                break
        self.leases.grant(now)

    def _review(self, now: float) -> bool:
        """Whether anybody was called back, whose start may change what the limits say."""
        has_called_back = False
        for limit in self._limits:
            for ticket, code in limit.review(now):
                if code is None:
                    self.queue.call_back(ticket)
                    has_called_back = True
                elif ticket in self.leases.waiting:
                    self.leases.refuse(ticket, code, now)
                else:
                    self._refuse(ticket, code, now)
        return has_called_back

    def _move_one(self, now: float) -> bool:
        """Nobody slips past the next in turn, but for a class that has permits reserved."""
        first = self.lines.next_of(self.lines.open_by_turn[0])
        if starved := self._starved_before(first, now):
            if (limit := self._try(starved, now)) is None:
                return True
            if not limit.goes_by_class:
                return self._wait_for(limit, starved, first, now)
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
        match in_the_way(self._limits, ticket, now):
            case None:
                self._start(ticket, now)
            case limit, Answer.WAIT:
                return limit
            case _, Answer.SKIP_TENANT:
                self.lines.close(ticket.line.tenant)
            case _, Answer.SKIP_CLASS:
                self.lines.close(ticket.line.request_class)
            case limit, Answer.STEP_ASIDE:
                self.queue.set_aside(ticket, limit)
                limit.stepped_aside(ticket, now)
            case _, Answer.TOO_LATE:
                self._refuse(ticket, "deadline", now)
        return None

    def _wait_for(self, limit: Limit, ticket: Ticket, most_urgent: Ticket, now: float) -> bool:
        """Whether a class with a reservation has moved all the same."""
        self._blocker = limit
        self._tell_of_hold(ticket, limit)
        for request_class in list(self.lines.open_with_reservation):
            if (entitled := self.lines.next_of(request_class)) is not ticket:
                if (its_limit := self._try(entitled, now)) is None:
                    return True
                self._tell_of_hold(entitled, its_limit)
        if (free := limit.freed_by_preemption(ticket)) is not None:
            self._preempt_for = most_urgent, free
        return False

    def _tell_of_hold(self, ticket: Ticket, by: Limit) -> None:
        for limit in self._limits:
            limit.next_is_held(ticket, by)

    def _conclude(self, now: float) -> list[Ticket]:
        """Preemption comes last, so that nothing is stopped for a newcomer that is then refused."""
        self._preempt_at = math.inf
        if self._preempt_for is not None:
            self._preempt_at = self.preemption.make_room(*self._preempt_for, now)
        decided, self._decided, self._preempt_for = self._decided, [], None
        return decided

    # Joining the queue

    def _refusal(self, limits: list[Limit], ticket: Ticket, now: float) -> GateRefusal | None:
        if not self.rules.observes:
            for limit in limits:
                if code := limit.refusal(ticket, now):
                    return code
        return None

    def _enqueue(self, ticket: Ticket, now: float) -> None:
        is_new, displaced = ticket.state is TicketState.NEW, None
        if self.queue.room_for(ticket.line.request_class) <= 0:
            displaced = self.queue.displaced_by(ticket)
        self._asking.discard(ticket)
        ticket.state = TicketState.WAITING
        self.queue.add(ticket)
        self._pass(now)
        if ticket.state is not TicketState.WAITING:
            return
        if is_new and any(limit.takes_over(ticket) for limit in self._limits):
            self.queue.remove(ticket)
            ticket.state = TicketState.ASKING
            self._asking.add(ticket)
        elif self._keep_or_refuse(ticket, displaced, now):
            return
        self._pass(now)

    def _keep_or_refuse(self, ticket: Ticket, displaced: Ticket | None, now: float) -> bool:
        """Whether nobody was refused."""
        own = ticket.line.request_class
        is_overfull = self.queue.room_for(own) < 0
        if not (is_overfull and displaced and displaced.state is TicketState.WAITING):
            displaced = None
        code: GateRefusal | None
        if self.queue.is_over_its_share(ticket):
            code = "tenant_limit"
        elif is_overfull and displaced is None:
            shortage = None if self.queue.size_for(own) else self._blame_shortage(ticket)
            code = shortage or "queue_full"
        else:
            code = self._refusal(self._limits, ticket, now)
        if code:
            self._refuse(ticket, code, now)
            return False
        self._let_wait(ticket, now)
        if displaced is not None:
            self._refuse(displaced, "displaced", now)
        return displaced is None

    def _blame_shortage(self, waiter: Ticket) -> GateRefusal | None:
        """Of one that can wait no longer, if what holds it back has a refusal of its own."""
        if (limit := self._holding_back(waiter)) is None or limit.shortage is None:
            return None
        waiter.waited_for = limit.name
        return limit.shortage

    def _let_wait(self, ticket: Ticket, now: float) -> None:
        if ticket.state is TicketState.WAITING:
            ticket.waited_for = ticket.waited_for or self.waiting_for(ticket)
            for limit in self._limits:
                limit.waiting(ticket, now)

    # Transitions

    def _start(self, ticket: Ticket, now: float) -> None:
        if ticket.waited_for == Limit.name:  # which says the least
            ticket.waited_for = self._blocker.name
        self._starved_went_last = ticket.is_starved
        if ticket.is_starved:
            self._starved_running.add(ticket)
        self.lines.count_start(ticket)
        told = self._told_of_all
        if ticket.state is not TicketState.NEW:
            self._end_wait(ticket, now)
            told = self._told
        ticket.state, ticket.started = TicketState.RUNNING, now
        for listener in told:
            listener.started(ticket, now)
        self._decided.append(ticket)

    def _finish(self, ticket: Ticket, served: Served, now: float) -> None:
        self.lines.count_end(ticket, served)
        self._starved_running.discard(ticket)
        for listener in self._told_of_all:
            listener.ended(ticket, served, now)

    def _refuse(self, ticket: Ticket, code: GateRefusal, now: float) -> None:
        ticket.refusal = code
        self._drop(ticket, TicketState.REFUSED, now)
        self._decided.append(ticket)

    def _drop(self, ticket: Ticket, state: TicketState, now: float) -> None:
        for listener in self._told:
            listener.dropped(ticket, now)
        self._end_wait(ticket, now)
        ticket.state = state
        self.lines.part(ticket)

    def _end_wait(self, ticket: Ticket, now: float) -> None:
        if ticket.state is TicketState.WAITING:
            self.queue.remove(ticket)
        self._asking.discard(ticket)
        ticket.waited, ticket.queued_at = ticket.waited + now - ticket.queued_at, now
