"""Drives a gate by a clock of the test's own."""

import heapq
import itertools
import math

from asgi_admission.control.assembly import Limits
from asgi_admission.gate.rules import Rules
from asgi_admission.gate.ticket import Served, Size, Ticket, TicketState


class Driver:
    """A request given `seconds` ends by itself, and one given `patience` leaves by itself."""

    def __init__(self, limit=1, memory=None, sharing=None, **rules):
        rules = {"max_queue": 1000, "queue_timeout": 600, "starvation_timeout": 120, **rules}
        self.limits = Limits(Rules(limit, **rules), memory, sharing)
        self.gate = self.limits.gate
        self.now = 0.0
        self.started = []
        self.completed = []
        self._plans = {}
        self._events = []
        self._order = itertools.count()

    def arrive(self, seconds=None, patience=None, timeout=math.inf, tokens=None, **fields):
        fields = {"size": Size(text=10, prompts=1), "declared_tokens": tokens, **fields}
        ticket = Ticket(finish_by=self.now + timeout, **fields)
        self._plans[ticket] = seconds
        if patience is not None:
            self._at(self.now + patience, ticket, Served("abandoned"))
        self.note(self.gate.arrive(ticket, self.now))
        return ticket

    def leave(self, ticket, served=Served("completed")):  # noqa: B008 (frozen)
        if ticket.state is TicketState.RUNNING and served.ending == "completed":
            self.completed.append(ticket)
        self.note(self.gate.leave(ticket, served, self.now))

    def read_memory(self, reading, began=None):
        self.limits.read_memory(reading, self.now if began is None else began)
        self.note(self.gate.decide(self.now))

    def read_engine(self, queue):
        self.limits.backlog.read(queue)
        self.note(self.gate.decide(self.now))

    def serve_all(self):
        """Ends the running requests one by one, and returns those that start meanwhile."""
        known = len(self.started)
        for ticket in self.started:
            self.leave(ticket)
        return self.started[known:]

    def advance(self, seconds):
        end = self.now + seconds
        while True:
            event_at = self._events[0][0] if self._events else math.inf
            due = min(event_at, self.gate.next_tick())
            if due > end:
                self.now = end
                return
            self.now = max(self.now, due)
            if due == event_at:
                self.leave(*heapq.heappop(self._events)[2:])
            else:
                self.note(self.gate.decide(self.now))

    def learn(self, seconds, times=5, **fields):
        for _ in range(times):
            self.arrive(seconds, **fields)
            self.advance(seconds)

    def note(self, decided):
        for ticket in decided:
            if ticket.state is TicketState.RUNNING:
                self.started.append(ticket)
                if (seconds := self._plans[ticket]) is not None:
                    self._at(
                        self.now + seconds, ticket, Served("completed", 10, round(seconds * 50))
                    )

    def _at(self, when, ticket, served):
        heapq.heappush(self._events, (when, next(self._order), ticket, served))
