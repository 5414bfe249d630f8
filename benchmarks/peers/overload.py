"""Tokens delivered within the client's timeout, against load, on the simulated engine.

Every contender gets the same arrivals, from a cold start, and the same limit. Several run at the
same time: the engine steps by the clock, and mostly sleeps.
"""

import contextlib
import math
import multiprocessing
import os
import statistics
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import psutil

from tests.processes import ROOT

from ..load import play
from ..overload import CAPACITY, PERMITS, TIMEOUT, flow
from .contenders import BALANCER, BARE, LIMITER, OURS
from .figures import print_table
from .haproxy import haproxy
from .server import running

SECONDS = 40
ROUNDS = 1
LOAD_PER_CORE = 10  # the sum of the loads that take half a core, clients included
LOADS = {"0.5x": 0.5, "1x": 1, "1.5x": 1.5, "2x": 2, "4x": 4}
WORKLOADS = tuple(LOADS)
PLOT = ROOT / "docs" / "overload.svg"
HAPROXY = "haproxy"
LONG = 30  # fastapi-balancer's default; any wait above the clients' timeout does the same
TUNED = 1.5  # the clients' timeout, less the longest reply and a margin


class Setup(NamedTuple):
    contender: str
    queue_timeout: float | None = None
    policy: str | None = None
    declares_timeout: bool = False


SETUPS = {
    "asgi-admission, timeouts declared": Setup(OURS, declares_timeout=True),
    "asgi-admission, undeclared, adaptive": Setup(OURS, policy="adaptive"),
    "asgi-admission, undeclared": Setup(OURS),
    "bare": Setup(BARE),
    "HAProxy, long timeout": Setup(HAPROXY, LONG),
    "HAProxy, tuned": Setup(HAPROXY, TUNED),
    "fastapi-balancer, long timeout": Setup(BALANCER, LONG),
    "fastapi-balancer, tuned": Setup(BALANCER, TUNED),
    "fastapi-concurrency-limiter, long timeout": Setup(LIMITER, LONG),
    "fastapi-concurrency-limiter, tuned": Setup(LIMITER, TUNED),
}
NAMES = tuple(dict.fromkeys(setup.contender for setup in SETUPS.values()))


def measure(names, workloads, rounds):
    setups = {label: setup for label, setup in SETUPS.items() if setup.contender in names}
    shares, busy = {label: {} for label in setups}, defaultdict(float)
    for load in map(LOADS.get, workloads):
        results = defaultdict(list)
        for seed in range(1, rounds + 1):
            for group in _groups(setups, load):
                delivered, machine_busy = _run_together(group, load, seed)
                busy[load] = max(busy[load], machine_busy)
                for label, share in delivered.items():
                    results[label].append(share)
        for label in setups:
            shares[label][load] = statistics.median(results[label])
    print_table(
        f"Tokens delivered within a {TIMEOUT} s timeout, of capacity, in {SECONDS} s at each load",
        ["", *workloads],
        [[label, *map("{:.1%}".format, row.values())] for label, row in shares.items()],
    )
    print("\nThe machine was", ", ".join(map("{:.0f}%".format, busy.values())), "busy.")
    print("Near 100%, the figures for that load are too low.")
    if setups == SETUPS and len(workloads) == len(LOADS):
        from .plot import draw  # matplotlib takes seconds to import

        draw(shares, PLOT)
        print(f"Wrote {PLOT}")


def _groups(setups, load):
    """As few as leave the machine about half idle."""
    count = math.ceil(len(setups) * load / LOAD_PER_CORE / len(os.sched_getaffinity(0)))
    return [dict(list(setups.items())[first::count]) for first in range(count)]


def _run_together(setups, load, seed):
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        servers = stack.enter_context(running({k: _plan(setup) for k, setup in setups.items()}))
        ports = {label: server.port for label, server in servers.items()}
        for label, setup in setups.items():
            if setup.contender == HAPROXY:
                proxy = haproxy(folder, ports[label], PERMITS, setup.queue_timeout)
                ports[label] = stack.enter_context(proxy).port
        psutil.cpu_percent()
        with ProcessPoolExecutor(len(setups), multiprocessing.get_context("fork")) as pool:
            runs = {
                label: pool.submit(_deliver, ports[label], setup, load, seed, position * 0.1)
                for position, (label, setup) in enumerate(setups.items())
            }
        return {label: run.result() for label, run in runs.items()}, psutil.cpu_percent()


def _plan(setup):
    plan = {"contender": BARE if setup.contender == HAPROXY else setup.contender}
    plan |= {"app": "engine_app", "permits": PERMITS, "max_concurrent": PERMITS}
    if setup.queue_timeout:
        plan["queue_timeout"] = setup.queue_timeout
    if setup.policy:
        plan["policy"] = setup.policy
    return plan


def _deliver(port, setup, load, seed, delay):
    time.sleep(delay)  # or every contender's arrivals would want the CPU at the same instant
    headers = {"x_stainless_read_timeout": TIMEOUT} if setup.declares_timeout else {}
    shots = play(port, flow(load, SECONDS, seed=seed, patience=TIMEOUT, **headers), SECONDS)
    return sum(shot.tokens for shot in shots) / CAPACITY / SECONDS
