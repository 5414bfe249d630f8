"""Every request that waits: whether there is room for one more, and whose time is up.

A waiter is in its line, or it stands aside, where it holds up nobody, until a limit calls it back.
"""

import math

from .limit import Limit
from .lines import Lines
from .ranking import Key, Ranking
from .ticket import RequestClass, Ticket


class Queue:
    def __init__(self, lines: Lines) -> None:
        self.requests: Ranking[Ticket] = Ranking()  # by arrival
        self.length = 0
        self.aside: dict[Ticket, Limit] = {}
        self._lines = lines
        self._by_timeout: Ranking[Ticket] = Ranking()
        self._sharing_room: set[Ticket] = set()  # of classes with no `max_queue` of their own
        self._paused: Ranking[Ticket] = Ranking()  # by the queue that they are in

    def add(self, ticket: Ticket) -> None:
        self.length += 1
        ticket.line.tenant.waiting += 1
        ticket.line.request_class.waiting += 1
        self.requests.put(ticket, (ticket.number,))
        self._file(ticket)
        self._lines.put(ticket)

    def remove(self, ticket: Ticket) -> None:
        self.length -= 1
        ticket.line.tenant.waiting -= 1
        ticket.line.request_class.waiting -= 1
        self.requests.discard(ticket)
        self._by_timeout.discard(ticket)
        self._sharing_room.discard(ticket)
        self._paused.discard(ticket)
        self.aside.pop(ticket, None)
        self._lines.remove(ticket)

    def set_aside(self, ticket: Ticket, by: Limit) -> None:
        self.aside[ticket] = by
        ticket.waited_for = ticket.waited_for and by.name
        self._lines.remove(ticket)

    def call_back(self, ticket: Ticket) -> None:
        """To the place that it had."""
        del self.aside[ticket]
        self._lines.put(ticket)

    def follow_rules(self) -> None:
        for ticket in self.requests:
            self._file(ticket)

    def _file(self, ticket: Ticket) -> None:
        rules = ticket.line.request_class.rules
        if rules.queue_timeout is None:
            self._by_timeout.discard(ticket)
        else:
            due = ticket.queued_at + rules.queue_timeout - ticket.waited
            self._by_timeout.put(ticket, (due, ticket.number))
        if rules.max_queue is None:
            self._sharing_room.add(ticket)
        else:
            self._sharing_room.discard(ticket)
        if ticket.line.is_paused:
            self._paused.put(ticket, (*self._room_of(ticket), -ticket.number))
        else:
            self._paused.discard(ticket)

    # Room

    @property
    def shared_room(self) -> int:
        return self._lines.rules.max_queue - len(self._sharing_room)

    def _room_of(self, ticket: Ticket) -> Key:
        own = ticket.line.request_class
        return (0 if own.rules.max_queue is None else id(own),)

    def size_for(self, request_class: RequestClass) -> int:
        own = request_class.rules.max_queue
        return self._lines.rules.max_queue if own is None else own

    def room_for(self, request_class: RequestClass) -> int:
        own = request_class.rules.max_queue
        return self.shared_room if own is None else own - request_class.waiting

    def displaced_by(self, arrival: Ticket) -> Ticket | None:
        """At a full queue, one that is paused gives way. Else, of classes that share one, the
        least urgent and longest does."""
        if self._paused and not arrival.line.is_paused:
            room = self._room_of(arrival)
            if (paused := next(self._paused.after(room), None)) and self._room_of(paused) == room:
                return paused
        own = arrival.line.request_class
        rivals = [own]
        if own.rules.max_queue is None:
            classes = self._lines.classes.values()
            rivals += [each for each in classes if each.rules.max_queue is None and each.waiters]
        last = max(rivals, key=lambda each: (each.rules.priority, each.waiting + (each is own)))
        if last is not own:
            return last.waiters.by_rank[-1]
        return self._lines.policies[own].displaced_by(arrival) if own.waiters else None

    def is_over_its_share(self, ticket: Ticket) -> bool:
        """Its tenant's share is its cap, and as much of the queue as that is of the permits."""
        tenant, size = ticket.line.tenant, self.size_for(ticket.line.request_class)
        if tenant.held and not size:
            return True
        cap, permits = tenant.rules.max_concurrent, self._lines.rules.max_concurrent
        if not cap:  # a paused tenant's requests wait
            return False
        return tenant.present > cap + math.ceil(size * min(cap, permits) / permits)

    # Time

    def oldest(self) -> Ticket | None:
        return self.requests[0] if self.requests else None

    def timed_out(self, now: float) -> Ticket | None:
        return self._by_timeout[0] if now >= self.next_timeout() else None

    def next_timeout(self) -> float:
        return self._by_timeout.first_key()[0] if self._by_timeout else math.inf
