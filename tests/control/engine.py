"""A gate before an engine that slows down with each request, on a clock of the test's own."""

import heapq
import itertools
import math
import random
from dataclasses import dataclass

from asgi_admission.control.assembly import Limits
from asgi_admission.gate.rules import Rules
from asgi_admission.gate.ticket import Served, Size, Ticket, TicketState


@dataclass
class Work:
    length: int
    patience: float = math.inf
    made: int = 0
    first_token_at: float | None = None
    ended_at: float | None = None


class Engine:
    """A step takes `fixed`, `each` for every request in it, and `prompt` for every start."""

    def __init__(self, limit=40, fixed=0.02, each=0.004, prompt=0.02, gates=1, **rules):
        rules = {"max_queue": 5000, "queue_timeout": 600, "starvation_timeout": 120, **rules}
        self._limits = {each.gate: each for each in map(Limits, [Rules(limit, **rules)] * gates)}
        self.gates = list(self._limits)
        self.gate, self.now, self.speed = self.gates[0], 0.0, 1.0
        self.limits = self._limits[self.gate]
        self.work, self.running, self.random = {}, {}, random.Random(1)
        self._costs, self._gate_of = (fixed, each, prompt), {}
        self._events, self._order = [], itertools.count()

    def send(self, length=50, patience=math.inf, declares=False, after=0.0, **fields):
        at = self.now + after
        finish_by = at + patience if declares else math.inf
        ticket = Ticket(size=Size(text=100, prompts=1), finish_by=finish_by, **fields)
        self.work[ticket] = Work(length, patience)
        self._gate_of[ticket] = self.random.choice(self.gates)
        heapq.heappush(self._events, (at, next(self._order), ticket))
        if patience < math.inf:
            heapq.heappush(self._events, (at + patience, next(self._order), ticket))
        return ticket

    def flow(self, rate, seconds, lengths=(20, 80), patience=math.inf, after=0.0, **fields):
        tickets, at = [], after
        while (at := at + self.random.expovariate(rate)) < after + seconds:
            waits = patience() if callable(patience) else patience
            tickets.append(self.send(self.random.randint(*lengths), waits, after=at, **fields))
        return tickets

    def run(self, seconds):
        end = self.now + seconds
        fixed, each, prompt = self._costs
        while self.now < end:
            batch = list(self.running)
            starts = sum(not self.work[ticket].made for ticket in batch)
            self._pass(self.now + (fixed + each * len(batch) + prompt * starts) / self.speed)
            for ticket in batch:
                if ticket in self.running:
                    self._make_token(ticket)

    def delivered(self, start, end):
        """Tokens a second."""
        ended = (each for each in self.work.values() if start <= (each.ended_at or -1) < end)
        return sum(each.length for each in ended) / (end - start)

    def ttft(self, ticket):
        return (self.work[ticket].first_token_at or math.inf) - ticket.arrived

    def tpot(self, ticket):
        work = self.work[ticket]
        return ((work.ended_at or math.inf) - work.first_token_at) / (work.length - 1)

    def _pass(self, end):
        while True:
            event_at = self._events[0][0] if self._events else math.inf
            ticks = [gate.next_tick() for gate in self.gates]
            due = min(event_at, max(min(ticks), self.now))
            self.now = min(due, end)
            if due > end:
                return
            if due < event_at:
                self._note(self.gates[ticks.index(min(ticks))].decide(self.now))
            elif (ticket := heapq.heappop(self._events)[2]).state is TicketState.NEW:
                self._note(self._gate_of[ticket].arrive(ticket, self.now))
            elif ticket.state in (TicketState.WAITING, TicketState.RUNNING):
                self._leave(ticket, "abandoned")

    def _make_token(self, ticket):
        work, gate = self.work[ticket], self._gate_of[ticket]
        work.made += 1
        if work.made == 1:
            work.first_token_at = self.now
            if ticket.streams:
                self._note(gate.first_token(ticket, self.now))
        elif ticket.streams:
            self._limits[gate].progress.chunks += 1
        if work.made == work.length:
            work.ended_at = self.now
            self._leave(ticket, "completed")

    def _leave(self, ticket, ending):
        work = self.work[ticket]
        self.running.pop(ticket, None)
        served = Served(ending, 100, work.made if ticket.streams or work.ended_at else None)
        if ticket.streams and work.ended_at:
            first = work.first_token_at - ticket.started
            served = Served(
                ending, 100, work.made, False, 0, first, self.tpot(ticket), work.made - 1
            )
        self._note(self._gate_of[ticket].leave(ticket, served, self.now))

    def _note(self, decided):
        if decided:
            self.running |= dict.fromkeys(each for each in decided if each.is_running)
