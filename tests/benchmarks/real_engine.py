"""A real engine, bare and behind the middleware. `tests/engines/run` installs the engines.

    python -m tests.benchmarks.real_engine throughput vllm|sglang [API_PROCESSES]
    python -m tests.benchmarks.real_engine overload vllm|sglang

The servers take turns. Those that wait are paused, since an idle engine can spin a core.
"""

import contextlib
import os
import random
import signal
import sys
import tempfile
import time

from tests.engines.launch import BATCH, MODEL, RealEngine
from tests.processes import eventually

from .load import Shot, arrivals, play


@contextlib.contextmanager
def servers(engine, variants, processes=1):
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        started = {}
        for name, settings in variants.items():
            server = RealEngine(engine, folder, processes=processes, **settings)
            started[name] = stack.enter_context(server)
            play(server.port, requests([0] * 2 * BATCH, random.Random(0)))  # warm it up
            os.killpg(server.process.pid, signal.SIGSTOP)
        yield started


@contextlib.contextmanager
def turn_of(server):
    os.killpg(server.process.pid, signal.SIGCONT)
    yield server.port
    eventually(lambda: server.gauges() == (0, 0), 120)
    os.killpg(server.process.pid, signal.SIGSTOP)


def requests(times, rng, prefix=(), **options):
    def body():
        prompt = [*prefix, *(rng.randrange(1000, 9000) for _ in range(12))]
        cap = rng.randint(12, 36)
        return {"model": MODEL, "prompt": prompt, "max_tokens": cap, "ignore_eos": True}

    return [Shot(at, body(), path="/v1/completions", **options) for at in times]


def patient_round(port, seed, prefix=()):
    """Tokens and seconds, for 24 requests by 16 clients."""
    shots = requests([0] * 24, random.Random(seed), prefix)
    # A stagger keeps the order of arrival the same for every server.
    for position, shot in enumerate(shots):
        shot.at = position * 0.005
    play(port, shots, clients=16)
    assert {shot.status for shot in shots} == {200}
    return sum(shot.tokens for shot in shots), max(shot.ended for shot in shots)


def throughput(engine, processes="1", rounds=4):
    # Four long prompts fit in the cache only because they share their prefix.
    variants = {"bare": {"gated": False}, "default": {}}
    variants["no slack"] = {"max_concurrent": BATCH // int(processes)}
    variants = {name: {**settings, "cache_tokens": 1536} for name, settings in variants.items()}
    with servers(engine, variants, int(processes)) as started:
        for workload, prefix in (("short prompts", ()), ("shared prefix", range(1000, 1640))):
            for server in started.values():
                with turn_of(server) as port:
                    play(port, requests([0], random.Random(0), prefix))
            rates = {name: [] for name in started}
            for seed in range(1, rounds + 1):
                for name in list(started)[:: 1 if seed % 2 else -1]:
                    with turn_of(started[name]) as port:
                        rates[name].append(patient_round(port, seed, prefix))
            overall = {k: sum(t for t, _ in v) / sum(s for _, s in v) for k, v in rates.items()}
            for name, rate in overall.items():
                each = " ".join(f"{tokens / seconds:.1f}" for tokens, seconds in rates[name])
                share = rate / overall["bare"]
                print(f"{workload}, {name}: {rate:.1f} tokens/s, {share:.1%} of bare ({each})")


def overload(engine, seconds=90, timeout=10):
    variants = {"bare": {"gated": False}, "fifo": {}, "adaptive": {"policy": "adaptive"}}
    with servers(engine, variants) as started:
        with turn_of(started["bare"]) as port:
            shots = play(port, requests([0] * 200, random.Random(1)), until=40, clients=16)
        done = [shot for shot in shots if shot.status]
        tokens = sum(shot.tokens for shot in done)
        capacity = tokens / max(shot.ended for shot in done)
        print(f"capacity {capacity:.1f} tokens/s; at 2x with a {timeout} s timeout:")
        for name, server in started.items():
            rng = random.Random(2)
            times = list(arrivals(2 * capacity * len(done) / tokens, seconds, rng))
            headers = {} if name == "adaptive" else {"x-stainless-read-timeout": timeout}
            with turn_of(server) as port:
                shots = play(port, requests(times, rng, headers=headers, patience=timeout), seconds)
            share = sum(shot.tokens for shot in shots) / capacity / seconds
            print(f"  {name}: {share:.1%} of capacity delivered in time")


if __name__ == "__main__":
    began = time.monotonic()
    {"throughput": throughput, "overload": overload}[sys.argv[1]](*sys.argv[2:])
    print(f"({time.monotonic() - began:.0f} s)")
