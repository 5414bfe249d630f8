"""What the queue costs as it grows: python -m benchmarks.costs"""

import random
import time

from asgi_admission.scheduler.core import Gate
from asgi_admission.scheduler.policies import POLICIES
from asgi_admission.scheduler.rules import Rules
from asgi_admission.scheduler.ticket import Served, Size, State, Ticket


def queue_cycle_microseconds(policy, waiters, cycles=3000):
    """Two arrivals, a waiter that leaves, a request that ends, a grant and a tick."""
    rng, gate = random.Random(1), Gate(Rules(8, 10**6, 1e9, 1e9, policy))
    running, tickets, now = [], [], 0.0

    def note(decided):
        running.extend(ticket for ticket in decided if ticket.state is State.RUNNING)

    def arrive():
        size = Size(text=rng.randrange(1, 2000), prompts=1, max_tokens=rng.randrange(1, 500))
        tenant = str(rng.randrange(waiters // 10))
        tickets.append(Ticket("/", tenant, rng.randrange(10), size, finish_by=now + 1e8))
        note(gate.arrive(tickets[-1], now))

    for _ in range(waiters + 8):
        arrive()
    began = time.process_time()
    for _ in range(cycles):
        now += 0.001
        arrive()
        arrive()
        while (leaver := rng.choice(tickets)).state is not State.WAITING:
            pass
        note(gate.leave(leaver, Served("abandoned"), now))
        note(gate.leave(running.pop(0), Served("completed", 100, 50), now))
        note(gate.tick(now))
    assert gate.queued == waiters
    return (time.process_time() - began) / cycles * 1e6


def queue():
    print("One cycle of the queue, at 1,000 and 100,000 waiters")
    for policy in POLICIES:
        small, large = (queue_cycle_microseconds(policy, n) for n in (1000, 100_000))
        print(f"  {policy:15} {small:.0f} us, {large:.0f} us, ratio {large / small:.1f}")


if __name__ == "__main__":
    queue()
