"""A real engine's throughput, bare and behind the middleware. `tests/engines/run` installs it.

    python -m benchmarks.real_engine throughput vllm|sglang [API_PROCESSES]
    python -m benchmarks.real_engine paired vllm

The servers take turns. Those that wait are paused, since an idle engine can spin a core.
"""

import contextlib
import os
import random
import signal
import statistics
import sys
import tempfile
import time

from tests.engines.launch import BATCH, MODEL, RealEngine
from tests.processes import eventually

from .load import Shot, play

MEAN_TOKENS = 24
# Four long prompts fit in the cache only because they share their prefix.
WORKLOADS = {"short prompts": (), "shared prefix": range(1000, 1640)}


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
        cap = rng.randint(MEAN_TOKENS // 2, MEAN_TOKENS * 3 // 2)
        return {"model": MODEL, "prompt": prompt, "max_tokens": cap, "ignore_eos": True}

    return [Shot(at, body(), path="/v1/completions", **options) for at in times]


def patient_round(port, seed, prefix=()):
    """Tokens and seconds, for 20 requests by 16 clients."""
    shots = requests([0] * 20, random.Random(seed), prefix)
    # A stagger keeps the order of arrival the same for every server.
    for position, shot in enumerate(shots):
        shot.at = position * 0.005
    play(port, shots, clients=16)
    assert {shot.status for shot in shots} == {200}
    return sum(shot.tokens for shot in shots), max(shot.ended for shot in shots)


def throughput(engine, processes="1", rounds=6):
    variants = {"bare": {"gated": False}, "default": {}}
    variants = {name: {**settings, "cache_tokens": 1536} for name, settings in variants.items()}
    with servers(engine, variants, int(processes)) as started:
        for workload, prefix in WORKLOADS.items():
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


def paired(engine, rounds=14):
    """One vLLM, through a gated route and an exempt one: two processes never run quite alike.

    The engine's steps are counted too, which the machine's noise does not move.
    """
    paths = {"bare": "/invocations", "gated": "/v1/completions"}
    variants = {"one": {"exempt_routes": paths["bare"], "cache_tokens": 1536}}
    with servers(engine, variants) as started, turn_of(server := started["one"]) as port:
        for workload, prefix in WORKLOADS.items():
            play(port, requests([0], random.Random(0), prefix))
            seconds, steps = ({name: [] for name in paths} for _ in range(2))
            for seed in range(1, rounds + 1):
                for name in list(paths)[:: 1 if seed % 2 else -1]:
                    shots = requests([i * 0.005 for i in range(10)], random.Random(seed), prefix)
                    for shot in shots:
                        shot.path = paths[name]
                        shot.body["prompt"][len(prefix)] += name == "bare"  # not the other's cache
                    before = server.metric("iteration_tokens_total_count")
                    assert {shot.status for shot in play(port, shots)} == {200}
                    seconds[name].append(max(shot.ended for shot in shots))
                    steps[name].append(server.metric("iteration_tokens_total_count") - before)
            ratios = [b / g for b, g in zip(seconds["bare"], seconds["gated"], strict=True)]
            print(
                f"{workload}: {sum(seconds['bare']) / sum(seconds['gated']):.1%} of bare "
                f"(standard error {statistics.stdev(ratios) / rounds**0.5:.1%}); "
                f"steps {sum(steps['gated']):.0f} gated, {sum(steps['bare']):.0f} bare"
            )


if __name__ == "__main__":
    began = time.monotonic()
    {"throughput": throughput, "paired": paired}[sys.argv[1]](*sys.argv[2:])
    print(f"({time.monotonic() - began:.0f} s)")
