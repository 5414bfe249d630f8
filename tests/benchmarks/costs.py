"""What the middleware itself costs: python -m tests.benchmarks.costs"""

import asyncio
import os
import random
import time
import tracemalloc

from asgi_admission import AdmissionMiddleware
from asgi_admission.gate.policies import POLICIES
from asgi_admission.gate.rules import Rules
from asgi_admission.gate.scheduler import Gate
from asgi_admission.gate.ticket import Served, Size, State, Ticket
from asgi_admission.wire.reply import ReplyReader
from tests.harness import DONE, Call, chunk, start, token


def queue_cycle_microseconds(policy, waiters, cycles=3000):
    """Two arrivals, a waiter that leaves, a request that ends, a grant and a tick."""
    rng, gate = random.Random(1), Gate(Rules(10**6, 1e9, 1e9, policy), limit=8)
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


def reading():
    print("Reading one huge document of 32 MiB and of 256 MiB")
    piece = b"x" * 65536
    for content_type, opening in (("application/json", b'{"a":"'), ("text/event-stream", b"data:")):
        seconds, peaks = [], []
        for pieces in (512, 4096):
            reader = ReplyReader(content_type, "")
            tracemalloc.start()
            began = time.process_time()
            reader.feed(opening)
            for _ in range(pieces):
                reader.feed(piece)
            reader.close()
            seconds.append(time.process_time() - began)
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
        ratios = f"time x{seconds[1] / seconds[0]:.1f}, memory x{peaks[1] / peaks[0]:.1f}"
        print(f"  {content_type:18} {ratios} ({peaks[1] / 2**20:.1f} MiB)")


async def serving():
    print("CPU time added in process, the log's thread included")
    piece = token()

    async def added_microseconds(chunks, requests):
        async def app(scope, receive, send):
            await receive()
            await send(start())
            for _ in range(chunks):
                await send(chunk(piece))
                await asyncio.sleep(0)
            await send(chunk(DONE, more=False))

        seconds = []
        for served in (app, AdmissionMiddleware(app, log=os.devnull)):
            began = time.process_time()
            for _ in range(requests):
                await Call(served)
            seconds.append(time.process_time() - began)
        return (seconds[1] - seconds[0]) / requests * 1e6

    print(f"  {await added_microseconds(1, 3000):.0f} us for each request")
    print(f"  {await added_microseconds(2000, 20) / 2000:.0f} us for each chunk")


if __name__ == "__main__":
    queue()
    reading()
    asyncio.run(serving())
