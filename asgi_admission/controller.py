"""Runs the gate in real time: gives it the clock, keeps its timer and wakes its waiters."""

import asyncio
import functools
import math
import threading
import weakref
from collections.abc import Callable
from contextvars import Context

from .control.assembly import Limits
from .control.progress import Progress
from .gate.limits import EngineQueue
from .gate.memory import Memory, Reading
from .gate.rules import Rules
from .gate.sharing import Sharing
from .gate.ticket import Served, Ticket, TicketState
from .host.concurrency import Clock, resolve, running_loop

_TIMER_GRAIN = 0.001  # uvloop rounds anything shorter down to no wait at all


class Controller:
    """Safe across threads, and across event loops: Starlette's TestClient makes one a request."""

    def __init__(
        self,
        rules: Rules,
        clock: Clock,
        memory: Memory | None = None,
        sharing: Sharing | None = None,
    ) -> None:
        self.limits = Limits(rules, memory, sharing)
        self.gate, self.now = self.limits.gate, clock
        self.lock = threading.RLock()  # for whoever reads the gate
        self.observers: list[Callable[[], None]] = []  # called under the lock, after each step
        self.terminating = False
        self._decisions: dict[Ticket, asyncio.Future[None]] = {}
        self._on_preempt: dict[Ticket, Callable[[], None]] = {}
        self._timers: weakref.WeakKeyDictionary[
            asyncio.AbstractEventLoop, tuple[float, weakref.ref[asyncio.TimerHandle]]
        ] = weakref.WeakKeyDictionary()

    def enter(
        self, ticket: Ticket, on_preempt: Callable[[], None] | None = None
    ) -> asyncio.Future[None] | None:
        """If it has to wait: a future for when it runs, is refused or has left. The caller must
        `leave` in any case. A ticket that was preempted enters again, once its work has stopped."""
        with self.lock:
            enter = self.gate.arrive if ticket.state is TicketState.NEW else self.gate.requeue
            self._on_preempt.pop(ticket, None)
            ticket.can_be_preempted = on_preempt is not None
            decided = enter(ticket, self.now())
            decision = None
            if ticket.state is not TicketState.RUNNING and ticket.state is not TicketState.REFUSED:
                decision = self._decisions[ticket] = asyncio.get_running_loop().create_future()
            if on_preempt is not None:
                self._on_preempt[ticket] = on_preempt
            self._carry_out(decided)
            return decision

    def refund(self, ticket: Ticket) -> None:
        """Its quota, if a store has charged that and it never entered."""
        with self.lock:
            self.limits.quotas.dropped(ticket, self.now())
            self.step(self.gate.decide)

    def spend(self, ticket: Ticket, served: Served) -> bool:
        """Charges what it has used so far. Whether its tenant's quota has anything left."""
        with self.lock:
            has_more = self.limits.quotas.spend(ticket, served, self.now())
            self.step(self.gate.decide)
            return has_more or self.gate.rules.observes

    def spare(self, ticket: Ticket) -> None:
        """It has begun to answer, so it can no longer be preempted."""
        with self.lock:
            self._on_preempt.pop(ticket, None)
            self.gate.preemption.spare(ticket)
            self.step(self.gate.decide)

    def leave(self, ticket: Ticket, served: Served) -> int | None:
        """Returns `peak_in_flight`."""
        with self.lock:
            decided = self.gate.leave(ticket, served, self.now())
            self._on_preempt.pop(ticket, None)
            if self._decisions or self.observers:
                self._carry_out([ticket, *decided])
            return ticket.peak

    def first_token(self, ticket: Ticket) -> Progress:
        """Returns where its stream is to count its chunks."""
        if self.limits.pace.is_in_use:
            self.step(functools.partial(self.gate.first_token, ticket))
        return self.limits.progress

    def peak_in_flight(self, ticket: Ticket) -> int | None:
        """The most permits out since it got its own, while it still has that."""
        with self.lock:
            return self.gate.permits.peak_since(ticket)

    def step(self, change: Callable[[float], list[Ticket]]) -> None:
        """Makes any other change to the gate."""
        with self.lock:
            self._carry_out(change(self.now()))

    def resize(self, rules: Rules) -> None:
        with self.lock:
            self.limits.resize(rules)
            self.step(self.limits.ask_store_again)

    def read_engine(self, queue: EngineQueue) -> None:
        with self.lock:
            self.limits.backlog.read(queue)
            self.step(self.gate.decide)

    def read_memory(self, reading: Reading | None, began: float) -> None:
        with self.lock:
            self.limits.read_memory(reading, began)
            self.step(self.gate.decide)

    @property
    def wants_pieces(self) -> bool:
        """Whether prompts are to be hashed."""
        return self.gate.rules.cache_tokens is not None

    def empty_cache(self) -> None:
        """The engine has."""
        with self.lock:
            self.limits.conversations.mirror.empty()
            self.step(self.gate.decide)

    def set_draining(self, draining: bool) -> None:
        self.step(self.gate.drain if draining or self.terminating else self.gate.resume)

    def drain(self) -> None:
        """For good."""
        self.terminating = True
        self.set_draining(True)

    def loop_of(self, waiter: Ticket) -> asyncio.AbstractEventLoop | None:
        decision = self._decisions.get(waiter)
        return decision.get_loop() if decision else None

    def _tick(self) -> None:
        with self.lock:
            self._timers.pop(asyncio.get_running_loop(), None)
            self.step(self.gate.decide)

    def _carry_out(self, decided: list[Ticket]) -> None:
        if self._decisions:
            for ticket in decided:
                if decision := self._decisions.pop(ticket, None):
                    resolve(decision)
        if self._on_preempt:
            for ticket in decided:
                if ticket.state is TicketState.REFUSED:  # it will never `leave`
                    self._on_preempt.pop(ticket, None)
            for ticket in self.gate.preemption.take_orders():
                if preempt := self._on_preempt.get(ticket):
                    preempt()
        if self.gate.has_waiters:
            self._keep_timer()
        for observer in self.observers:
            observer()

    def _keep_timer(self) -> None:
        here = running_loop()
        loop = here or next((d.get_loop() for d in reversed(self._decisions.values())), None)
        if loop is None or loop.is_closed():
            return
        due = self.gate.next_tick()
        set_for, timer = self._timers.get(loop, (math.inf, None))
        if due >= set_for:  # one that fires early does no harm
            return
        if here is None:  # the store's answer has made somebody a waiter
            loop.call_soon_threadsafe(self.step, lambda now: [], context=Context())
            return
        if timer and (handle := timer()):
            handle.cancel()
        delay = max(due - self.now(), _TIMER_GRAIN)
        handle = loop.call_later(delay, self._tick, context=Context())
        self._timers[loop] = (due, weakref.ref(handle))
