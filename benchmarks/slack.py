"""How many permits beyond the batch keep it full: python -m benchmarks.slack"""

import asyncio
import random

from asgi_admission.simulation.batch import Batch
from asgi_admission.simulation.engine import SimulatedEngine
from asgi_admission.simulation.traffic import tokens_a_second

from .playback import in_virtual_time
from .replay import flood, gated

SEATS, CLIENTS = 32, 48
SUBMITTING = 0.05
SECONDS, WARM_UP = 70, 10


def throughput(processes, permits):
    """For clients in a closed loop, whose short requests reach the API processes at random."""
    rng, engine = random.Random(1), SimulatedEngine(Batch(seats=SEATS))

    async def submit(scope, receive, send):
        await asyncio.sleep(SUBMITTING)
        await engine(scope, receive, send)

    gates = [gated(submit, max_concurrent=permits) for _ in range(processes)]
    rows = iter(lambda: (0, 20, rng.randint(20, 80)), None)
    asked = flood(lambda *call: rng.choice(gates)(*call), CLIENTS, rows, SECONDS)
    return tokens_a_second(in_virtual_time(asked), WARM_UP, SECONDS)


if __name__ == "__main__":
    unlimited = throughput(1, CLIENTS)
    for processes in (1, 4):
        for slack in (0, 0.125, 0.25, 0.5):
            rate = throughput(processes, round(SEATS / processes * (1 + slack)))
            print(f"{processes} processes, slack {slack:.1%}: {rate / unlimited:.1%} of no limit")
