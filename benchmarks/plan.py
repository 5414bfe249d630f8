"""How far `plan` is from the truth, and how long it takes.

python -m benchmarks.plan modelled [CARD...]
python -m benchmarks.plan real LOAD
python -m benchmarks.plan day [LINES]
"""

import itertools
import json
import math
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from datetime import datetime, timedelta
from pathlib import Path

from asgi_admission.simulation.batch import A100, H100, Batch, StepCosts
from tests.cli.modelled_logs import log_of
from tests.engines.launch import BATCH, RealEngine
from tests.processes import eventually

from .load import play
from .peers.figures import print_table
from .real_engine import MEAN_TOKENS, requests
from .real_overload import PATIENCE, tokens_a_second
from .replay import at_load, capacity
from .report import MAX_RSS_UNIT

SLOW = StepCosts((38, 0.2, 0.00012), (30, 0.21, 0.000004))
CARDS = {"A100": A100, "H100": H100, "slow": SLOW, "unsteady": SLOW}
REAL_SECONDS = 90


class UnsteadyBatch(Batch):
    """Each step is off by about a tenth, and the speed wanders by as much over some seconds."""

    def __init__(self, card):
        super().__init__(card)
        self._rng, self._drift = random.Random(1), 0

    def begin_step(self):
        self._drift = 0.995 * self._drift + self._rng.gauss(0, 0.01)
        return super().begin_step() * math.exp(self._drift + self._rng.gauss(-0.01, 0.1))


def plan(log, *options):
    command = [sys.executable, "-m", "asgi_admission", "plan", log, "--json", *options]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def modelled(folder, *names):
    """Ten minutes under OBSERVE. The log has neither the engine's costs nor its sizes."""
    rows = []
    for name in names or CARDS:
        card, batch = CARDS[name], UnsteadyBatch if name == "unsteady" else Batch
        for trace, load, stream in itertools.product(("conv", "code"), (0.3, 0.8), (True, False)):
            asked = at_load(card, trace, load, 600, stream=stream)
            log, _ = log_of(batch(card), ([each] for each in asked), observe=True)
            (folder / "log").write_text(log)
            # The capacity does not depend on --load, and a small one is quick to replay.
            found = plan(folder / "log", "--load", "0.05")
            size = sum(each.prompt + each.output for each in asked) / len(asked)
            truth = capacity(card, asked)[0] * size
            figures = found["capacity_tokens_per_second"], *(found["capacity_range"] or (0, 0))
            errors = (f"{each / truth - 1:+.1%}" if each else "none" for each in figures)
            rows.append([name, trace, str(load), "streams" if stream else "plain", *errors])
    heading = ["Card", "Trace", "Load", "Replies", "Error", "Range from", "to"]
    print_table("Capacity", heading, rows)


def real(folder, load):
    """vLLM on the CPU observes half its capacity, and is then switched on for `load` times that."""
    config, log = folder / "admission.toml", folder / "admission.jsonl"
    config.write_text("observe = true")
    with RealEngine("vllm", folder, config=config, log=log) as server:
        speed = tokens_a_second(server)
        rate, timeout = speed / MEAN_TOKENS / 2, PATIENCE * MEAN_TOKENS * BATCH / speed
        print(f"{speed:.1f} tokens/s; {rate:.2f} requests/s, with a {timeout:.1f} s timeout")

        def send(times, seed):
            rng, declared = random.Random(seed), {"x-stainless-read-timeout": timeout}
            count = round(times * rate * REAL_SECONDS)
            arrivals = sorted(rng.uniform(0, REAL_SECONDS) for _ in range(count))
            shots = play(server.port, requests(arrivals, rng, patience=timeout, headers=declared))
            print(f"load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
            return sum(each.status == 200 for each in shots), count

        started, warm_up = log.read_text().splitlines(keepends=True)[0], log.stat().st_size
        send(1, seed=1)
        eventually(lambda: server.gauges() == (0, 0))
        config.write_text("observe = false")
        eventually(lambda: '"reloaded"' in log.read_text())
        (folder / "half").write_text(started + log.read_text()[warm_up:].rpartition('{"time"')[0])
        served, sent = send(float(load), seed=2)
        print(f"afterwards: {tokens_a_second(server, 5):.1f} tokens/s")
    found = plan(folder / "half", "--load", load)
    print(*(each["text"] for each in found["doubts"]), sep="\n")
    if not found["runs"]:
        sys.exit("There is nothing to compare.")
    print(f"fit: {found['fit']['error']:.1%}, {found['fit']['costs_ms']}")
    (run,) = (each["all"] for each in found["runs"] if each["name"] == "defaults")
    print(f"served: {served} of {sent}; predicted: {run['served']} of {run['requests']}")
    print(f"error: {run['served'] / served - 1:+.1%}")


def day(folder, lines="1000000"):
    """Ten minutes of the H100 at 0.8 of its capacity, over and over."""
    asked = at_load(H100, "conv", 0.8, 600, stream=True, declares=60)
    log, _ = log_of(Batch(H100), ([each] for each in asked), tells_sizes=True, observe=True)
    started, *entries = map(json.loads, log.splitlines())
    repeated = ((lap, entry) for lap in itertools.count() for entry in entries)
    with (folder / "day").open("w") as file:
        print(json.dumps(started), file=file)
        for lap, entry in itertools.islice(repeated, int(lines)):
            at = datetime.fromisoformat(entry["time"][:-1]) + timedelta(minutes=11 * lap)
            print(json.dumps(entry | {"time": at.isoformat() + "Z"}), file=file)
    (folder / "targets.toml").write_text("ttft_target = '2s'\ntpot_target = '25ms'")
    began = time.monotonic()
    found = plan(folder / "day", "--load", "2", "--config", folder / "targets.toml")
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(
        f"{found['requests']:,} requests: {usage.ru_utime + usage.ru_stime:.0f} s of CPU, "
        f"{time.monotonic() - began:.0f} s in all, {usage.ru_maxrss * MAX_RSS_UNIT / 2**20:.0f} MiB"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        benchmark = {"modelled": modelled, "real": real, "day": day}[sys.argv[1]]
        benchmark(Path(temporary), *sys.argv[2:])
