"""Other programs' claims on memory. They take no permit, wait in no line, and start as they fit."""

import math
from collections.abc import Callable, Sequence

from .limit import Limit, in_the_way
from .ticket import GateRefusal, Served, Ticket, TicketState


class LeaseQueue:
    def __init__(self, limits: Sequence[Limit], on_decided: Callable[[Ticket], None]) -> None:
        self.waiting: dict[Ticket, None] = {}
        self._limits, self._on_decided = limits, on_decided

    def arrive(self, lease: Ticket, is_draining: bool, now: float) -> None:
        for limit in self._limits:
            limit.arrived(lease, now)
        codes = (limit.refusal(lease, now) for limit in self._limits)
        if code := "draining" if is_draining else next(filter(None, codes), None):
            return self.refuse(lease, code, now)
        self.reconsider(lease, now)
        has_to_wait = lease.state is TicketState.WAITING
        if has_to_wait and any(each.takes_over(lease) for each in self._limits):
            del self.waiting[lease]
            lease.state = TicketState.ASKING
        return None

    def reconsider(self, lease: Ticket, now: float) -> None:
        if lease.state not in (TicketState.NEW, TicketState.ASKING, TicketState.WAITING):
            return
        if obstacle := in_the_way(self._limits, lease, now):
            lease.state, self.waiting[lease] = TicketState.WAITING, None
            for limit in self._limits:
                limit.next_is_held(lease, obstacle[0])
        else:
            self.start(lease, now)

    def grant(self, now: float) -> None:
        for lease in list(self.waiting):
            self.reconsider(lease, now)
            if lease.state is TicketState.WAITING and now >= lease.finish_by:
                self.refuse(lease, "insufficient_memory", now)

    def next_timeout(self) -> float:
        return min((lease.finish_by for lease in self.waiting), default=math.inf)

    def start(self, lease: Ticket, now: float) -> None:
        self._end_wait(lease, TicketState.RUNNING, now)
        lease.started = now
        for limit in self._limits:
            limit.started(lease, now)
        self._on_decided(lease)

    def leave(self, lease: Ticket, served: Served, now: float) -> None:
        if lease.state is TicketState.RUNNING:
            lease.state = TicketState.GONE
            for limit in self._limits:
                limit.ended(lease, served, now)
        elif lease.state in (TicketState.WAITING, TicketState.ASKING):
            self._drop(lease, TicketState.GONE, now)

    def refuse(self, lease: Ticket, code: GateRefusal, now: float) -> None:
        lease.refusal = code
        self._drop(lease, TicketState.REFUSED, now)
        self._on_decided(lease)

    def _drop(self, lease: Ticket, state: TicketState, now: float) -> None:
        self._end_wait(lease, state, now)
        for limit in self._limits:
            limit.dropped(lease, now)

    def _end_wait(self, lease: Ticket, state: TicketState, now: float) -> None:
        self.waiting.pop(lease, None)
        lease.state, lease.waited = state, now - lease.arrived
