"""Server CPU for a request, as a multiple of the bare app's in the same round.

A shared machine's speed drifts, so the turns are short and their order changes every round.
Two equal processes differ a little, so the servers are started afresh several times, and a second
bare one shows what difference means nothing.
"""

import contextlib
import os
import random
import statistics
from collections import defaultdict
from typing import NamedTuple

from tests.processes import eventually

from ..load import CHAT
from .client import Clients, http_request
from .contenders import BARE, CONTENDERS, OURS
from .figures import median_interval, middle_half, print_table
from .model_app import MODELS, chat_body
from .server import running

BARE_AGAIN = "bare-again"
NAMES = (BARE, BARE_AGAIN, *list(CONTENDERS)[1:])
ROUNDS = 90
ROUNDS_PER_START = 30
WARM_UP_ROUNDS = 3
CLIENTS = 8  # the default permits, so that nobody waits


class Workload(NamedTuple):
    title: str
    request: bytes
    requests_per_turn: int
    is_gated: bool = True


WORKLOADS = {
    "json": Workload(
        "a JSON reply of 32 tokens to a 2 KB prompt",
        http_request("POST", CHAT, chat_body(max_tokens=32)),
        requests_per_turn=64,
    ),
    "stream": Workload(
        "a stream of 256 chat chunks",
        http_request("POST", CHAT, chat_body(max_tokens=256, stream=True)),
        requests_per_turn=CLIENTS,
    ),
    "ungated": Workload(
        f"an ungated route, GET {MODELS}",
        http_request("GET", MODELS),
        requests_per_turn=96,
        is_gated=False,
    ),
}


def measure(names, workloads, rounds):
    plans = {
        name: {"contender": BARE if name == BARE_AGAIN else name, "app": "model_app"}
        for name in (BARE, *names)
    }
    costs = {workload: defaultdict(list) for workload in workloads}
    rng = random.Random(1)
    for done in range(0, rounds, ROUNDS_PER_START):
        with _on_one_core(), running(plans) as servers:
            for workload in workloads:
                now = min(ROUNDS_PER_START, rounds - done)
                for name, seconds in _play(servers, WORKLOADS[workload], now, rng).items():
                    costs[workload][name] += seconds
    for workload in workloads:
        _report(WORKLOADS[workload], costs[workload])


@contextlib.contextmanager
def _on_one_core():
    """Clients and servers. Waking another core gives the same ratios with thrice the spread."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def _play(servers, workload, rounds, rng):
    """The CPU seconds for a request, by contender and round."""
    readings = {name: [] for name in servers}
    logged_before = servers[OURS].logged_requests() if OURS in servers else 0
    with contextlib.ExitStack() as stack:
        clients = {n: stack.enter_context(Clients(s.port, CLIENTS)) for n, s in servers.items()}
        # A turn is billed until that server's next, so work that it puts off counts too.
        turns = WARM_UP_ROUNDS + rounds + 1
        order = list(servers)
        for _ in range(turns):
            order = _next_order(order, rng)
            for name in order:
                readings[name].append(servers[name].cpu_seconds())
                clients[name].repeat(workload.request, workload.requests_per_turn)
    if OURS in servers:
        expected = logged_before + turns * workload.requests_per_turn * workload.is_gated
        eventually(lambda: servers[OURS].logged_requests() == expected)
    return {
        name: [
            (clock[turn + 1] - clock[turn]) / workload.requests_per_turn
            for turn in range(WARM_UP_ROUNDS, turns - 1)
        ]
        for name, clock in readings.items()
    }


def _next_order(previous, rng):
    """Nobody has two turns in a row, which would find the caches warm."""
    order = rng.sample(previous, len(previous))
    return order[::-1] if order[0] == previous[-1] else order


def _report(workload, costs):
    rows = []
    for name, seconds in costs.items():
        ratios = [own / bare for own, bare in zip(seconds, costs[BARE], strict=True)]
        rows.append(
            [
                name,
                f"{statistics.median(seconds) * 1e6:,.0f}",
                f"{statistics.median(ratios):.3f}",
                "{:.3f} to {:.3f}".format(*median_interval(ratios)),
                "{:.2f} to {:.2f}".format(*middle_half(ratios)),
            ]
        )
    print_table(
        f"Server CPU, {workload.title}: medians of {len(costs[BARE])} rounds",
        ["", "µs a request", "Times bare", "95% interval", "Middle half of rounds"],
        rows,
    )
