"""What a decision costs as the queue grows: python -m benchmarks.costs [classes] [queue]"""

import random
import statistics
import sys
import time

from asgi_admission.control.assembly import Limits
from asgi_admission.gate.policies import POLICIES
from asgi_admission.gate.rules import ClassRules, Rules, TenantRules
from asgi_admission.gate.ticket import Served, Size, Ticket, TicketState

PERMITS = 8
ROUNDS, CYCLES = 11, 60


class Crowd:
    """A gate with so many waiters, of so many classes and tenants."""

    def __init__(self, policy, classes, tenants, waiters):
        named = {str(n): ClassRules(priority=n % 10) for n in range(classes)}
        weights = {str(n): TenantRules(weight=1 + n % 4) for n in range(tenants)}
        self._gate = Limits(
            Rules(PERMITS, 10**6, 1e9, 1e9, policy, classes=named, tenants=weights)
        ).gate
        self._classes, self._tenants, self._waiters = classes, tenants, waiters
        self._rng, self._running, self._tickets, self._now = random.Random(1), [], [], 0.0
        for _ in range(waiters + PERMITS):
            self._arrive()

    def _note(self, decided):
        self._running += (ticket for ticket in decided if ticket.state is TicketState.RUNNING)

    def _arrive(self):
        draw = self._rng.randrange
        size = Size(text=draw(1, 2000), prompts=1, max_tokens=draw(1, 500))
        ticket = Ticket("/", str(draw(self._tenants)), draw(10), size, finish_by=self._now + 1e8)
        ticket.request_class = str(draw(self._classes))
        self._tickets.append(ticket)
        self._note(self._gate.arrive(ticket, self._now))

    def _take_a_waiter(self):
        tickets = self._tickets
        while True:
            place = self._rng.randrange(len(tickets))
            tickets[place], tickets[-1] = tickets[-1], tickets[place]
            if (ticket := tickets.pop()).state is TicketState.WAITING:
                return ticket

    def cycle_microseconds(self):
        """Two arrivals, a waiter that is cancelled, a request that ends, a grant and a tick."""
        gate, began = self._gate, time.process_time()
        for _ in range(CYCLES):
            self._now += 0.001
            self._arrive()
            self._arrive()
            self._note(gate.leave(self._take_a_waiter(), Served("failed"), self._now))
            self._note(gate.leave(self._running.pop(0), Served("completed", 100, 50), self._now))
            self._note(gate.decide(self._now))
        assert gate.queued == self._waiters
        return (time.process_time() - began) / CYCLES * 1e6


def compare(*sizes):
    """They take turns, so that a drift in the machine's speed meets all."""
    for policy in POLICIES:
        crowds = [Crowd(policy, *size) for size in sizes]
        rounds = [[crowd.cycle_microseconds() for crowd in crowds] for _ in range(ROUNDS)]
        medians = (f"{statistics.median(each):.0f} us" for each in zip(*rounds, strict=True))
        ratio = statistics.median(each[-1] / each[0] for each in rounds)
        print(f"  {policy:15} {', '.join(medians)}; last to first {ratio:.2f}", flush=True)


def classes():
    print("One cycle with 1 waiter; with 10,000; and with those of 50 classes and 5,000 tenants")
    compare((1, 1, 1), (1, 1, 10_000), (50, 5000, 10_000))


def queue():
    print("One cycle at 1,000 and 100,000 waiters, with a tenant for every ten")
    compare((1, 100, 1000), (1, 10_000, 100_000))


if __name__ == "__main__":
    parts = {"classes": classes, "queue": queue}
    if unknown := set(sys.argv[1:]) - set(parts):
        sys.exit(f"no such part: {', '.join(unknown)}")
    for name in sys.argv[1:] or parts:
        parts[name]()
