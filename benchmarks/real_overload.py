"""Real vLLM at twice its capacity, driven by NVIDIA's aiperf, whose clients declare no timeout.

    python -m benchmarks.real_overload bare|defaults [--aiperf PROGRAM] [--seconds N] [--seed N]

A shared machine's speed drifts, so capacity is counted in the engine's own steps: each could have
made a token for every place in the batch. Time spent idle counts as lost.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from tests.engines.launch import BATCH, KEY, MODEL, RealEngine
from tests.processes import eventually

from .load import play
from .real_engine import MEAN_TOKENS, requests

LOAD = 2
PATIENCE = 4  # times what a mean request takes in a full batch


class Reading(NamedTuple):
    at: float
    steps: float
    is_busy: bool


class Request(NamedTuple):
    sent: float
    ended: float
    tokens: int  # none, unless the reply came in time


def read(server):
    wanted = "vllm:iteration_tokens_total_count", "vllm:num_requests_running"
    lines = [line for line in server.client.get("/metrics").iter_lines() if line.startswith(wanted)]
    families = text_string_to_metric_families("\n".join(lines))
    values = {sample.name: sample.value for family in families for sample in family.samples}
    return Reading(time.time(), values[wanted[0]], values[wanted[1]] > 0)


def tokens_a_second(server, seconds=10):
    play(server.port, requests([0] * 2 * BATCH, random.Random(0)))  # warm it up
    before = read(server)
    play(server.port, requests([0] * 200, random.Random(1)), until=seconds, clients=2 * BATCH)
    after = read(server)
    eventually(lambda: server.gauges() == (0, 0))
    return BATCH * (after.steps - before.steps) / (after.at - before.at)


def run_aiperf(server, folder, options, rate, timeout):
    """Its requests, and readings of the engine meanwhile."""
    command = [
        *(options.aiperf, "profile", "--url", server.url, "--api-key", KEY, "--model", MODEL),
        *("--endpoint-type", "completions", "--use-server-token-count"),
        *("--tokenizer", "openai-community/gpt2"),  # only to make up the prompts
        *("--isl", 12, "--osl", MEAN_TOKENS, "--osl-stddev", 7, "--num-dataset-entries", 2000),
        *("--extra-inputs", "ignore_eos:true", "--random-seed", options.seed),
        *("--request-rate", rate, "--request-timeout-seconds", timeout),
        *("--benchmark-duration", options.seconds, "--benchmark-grace-period", timeout + 1),
        *("--no-gpu-telemetry", "--no-server-metrics", "--ui", "none"),
        *("--workers-max", 1, "--record-processors", 1, "--artifact-dir", folder),
    ]
    environment = {**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
    output, readings = folder / "aiperf.out", []
    with (
        output.open("w") as file,
        subprocess.Popen(map(str, command), env=environment, stdout=file, stderr=file) as aiperf,
    ):
        while aiperf.poll() is None:
            readings.append(read(server))
            time.sleep(0.5)
    assert aiperf.returncode == 0, output.read_text()[-5000:]
    records = (folder / "profile_export.jsonl").read_text().splitlines()
    return [request_of(json.loads(record)) for record in records], readings


def request_of(record):
    times = (record["metadata"][f"request_{edge}_ns"] / 1e9 for edge in ("start", "end"))
    tokens = 0 if record.get("error") else record["metrics"]["output_sequence_length"]["value"]
    return Request(*times, tokens)


def summary(sent, readings, start, end):
    readings = [each for each in readings if start <= each.at <= end]
    first, last = readings[0], readings[-1]
    busy = statistics.mean(each.is_busy for each in readings)
    capacity = BATCH * (last.steps - first.steps) / busy
    arrived = sum(first.at < each.sent <= last.at for each in sent)
    served = [each.tokens for each in sent if each.tokens and first.at < each.ended <= last.at]
    return (
        f"{sum(served) / capacity:.1%} of capacity in time; {len(served)} of {arrived} served; "
        f"load {MEAN_TOKENS * arrived / capacity:.2f}x of "
        f"{capacity / (last.at - first.at):.1f} tokens/s; busy {busy:.0%}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("server", choices=["bare", "defaults"])
    parser.add_argument("--aiperf", default="aiperf", help="best in an environment of its own")
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the logs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        (folder := options.keep or Path(temporary)).mkdir(exist_ok=True)
        with RealEngine("vllm", folder, gated=options.server != "bare") as server:
            speed = tokens_a_second(server)
            rate, timeout = LOAD * speed / MEAN_TOKENS, PATIENCE * MEAN_TOKENS * BATCH / speed
            print(f"{speed:.1f} tokens/s, so {rate:.2f} requests/s and a {timeout:.1f} s timeout")
            sent, readings = run_aiperf(server, folder, options, rate, timeout)
    start = min(each.sent for each in sent)
    for name, skipped in {"whole run": 0, "second half": options.seconds / 2}.items():
        print(f"{name}: {summary(sent, readings, start + skipped, start + options.seconds)}")
    if stays := [each.ended - each.sent for each in sent if not each.tokens]:
        print(f"the others ended after {min(stays):.1f} to {max(stays):.1f} s")


if __name__ == "__main__":
    main()
