"""What a shared store costs: python -m benchmarks.stores [rounds]

Both times come from `time.monotonic()` in the client and the apps, which a machine shares.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

from tests.stores.proxy import Proxy
from tests.stores.redis_server import RedisServer
from tests.stores.workers import Stream, Worker, notes, share

DELAY_SECONDS = 0.05


def at(stream, event, folder):
    return next(note["at"] for note in notes(folder, [stream]) if note["event"] == event)


def milliseconds_to_start(worker, rounds, pause=0.01):
    """From connecting until the app runs, with nobody else in the pool."""
    times = []
    for _ in range(rounds):
        time.sleep(pause)  # the last release is over by then
        began = time.monotonic()
        stream = Stream(worker, seconds=0).ended()
        times.append((at(stream, "start", worker.folder) - began) * 1000)
    return statistics.median(times)


def milliseconds_to_hand_over(workers, rounds):
    """From the end of one process's app until another process's waiter runs."""
    times, holder = [], Stream(workers[0]).started()
    for number in range(1, rounds + 1):
        worker = workers[number % 2]
        waiter = worker.waiter()
        holder.finish()
        waiter.started()
        times.append((at(waiter, "start", worker.folder) - at(holder, "end", worker.folder)) * 1000)
        holder = waiter
    holder.finish()
    return statistics.median(times), sorted(times)[len(times) * 95 // 100]


def main(folder, rounds):
    with RedisServer(folder) as redis, Worker(folder) as a, Worker(folder) as b:
        stores = {"file": (folder / "store").as_uri(), "redis": redis.url}
        print(f"An uncontended request, until the app starts (median of {rounds})")
        for name, url in {"none": None, **stores}.items():
            a.open_gate(shared=url)
            print(f"  {name:6}{milliseconds_to_start(a, rounds):8.2f} ms")

        with Proxy(redis.port) as proxy:
            a.open_gate(shared=redis.url_through(proxy.port))
            pause, few = 2 * DELAY_SECONDS, max(5, rounds // 10)
            near = milliseconds_to_start(a, few, pause)
            proxy.delay = DELAY_SECONDS
            far = milliseconds_to_start(a, few, pause)
            a.close_gate()
        print(
            f"  With Redis {DELAY_SECONDS * 1000:.0f} ms further away, {far - near:.1f} ms more: "
            f"{(far - near) / 1000 / DELAY_SECONDS:.2f} round trips"
        )

        print(f"A freed permit, until another process's waiter starts ({rounds} times)")
        for name, url in stores.items():
            median, slow = milliseconds_to_hand_over(share([a, b], url, max_concurrent=1), rounds)
            print(f"  {name:6}{median:8.2f} ms median,{slow:8.2f} ms p95")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary), int(sys.argv[1]) if sys.argv[1:] else 200)
