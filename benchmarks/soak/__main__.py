"""Seeded requests, with every policy, that go wrong at random points while the limits change.

The seed fixes what each request and its client do, though not how they interleave.
"""

import argparse
import functools
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from .faults import FAULTS
from .run import ALLOWANCE, EVENTS, soak


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--requests", type=int, default=200_000, help="with the warm-up")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--servers", type=int, default=2, help="that share the requests")
    parser.add_argument("--virtual", action="store_true", help="in virtual time, with no sockets")
    parser.add_argument("--plant", action="append", choices=FAULTS, default=[], help="a fault")
    arguments = parser.parse_args()
    if not 0 < arguments.servers <= arguments.requests:
        parser.error("it takes at least one server, and a request for each")

    began = time.monotonic()
    one_soak = functools.partial(
        soak,
        requests=arguments.requests // arguments.servers,
        faults=arguments.plant,
        is_virtual=arguments.virtual,
    )
    with ProcessPoolExecutor(arguments.servers) as pool:
        seeds = [f"{arguments.seed}.{server}" for server in range(arguments.servers)]
        results = list(pool.map(one_soak, seeds))

    endings = sum((result.endings for result in results), Counter())
    for ending, count in endings.most_common():
        print(f"{count:9,}", *filter(None, ending))
    print(f"{endings.total():9,} lines in {time.monotonic() - began:.0f} s")
    for event in EVENTS:
        print(f"{sum(result.events[event] for result in results):9,} times {event}")
    for result in results:
        print(f"{result.after['seconds']:,.0f} s by the server's clock")
        for name in ALLOWANCE:
            print(f"{name}: {result.before[name]:,} when warm, {result.after[name]:,} at the end")
        for check, found in result.failures.items():
            print(f"FAILED {check}: {found}")
    return any(result.failures for result in results)


if __name__ == "__main__":
    sys.exit(main())
