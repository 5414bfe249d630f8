"""Real llama-server, bare and behind the proxy with no setting: under overload, or with agents.

The two run at the same time, so that a shared machine's drift hits both alike.
"""

import argparse
import contextlib
import random
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.engines.launch import KEY
from tests.engines.upstreams import LlamaServer, ProxyProcess, model_file

from ..load import arrivals, play
from ..real_engine import MEAN_TOKENS, requests
from ..real_overload import LOAD, PATIENCE

SLOTS, CONTEXT = 4, 2048
LAYERS, LAYERS_FOR_AGENTS = 30, 5  # the whole model takes 10 s of a core to read one prompt


def on_both(function, fronts):
    with ThreadPoolExecutor() as pool:
        return dict(zip(fronts, pool.map(function, fronts.values()), strict=True))


def tokens_a_second(front, seconds=20):
    shots = requests([0] * 200, random.Random(0))
    play(front.port, shots, until=seconds, clients=SLOTS + 2)
    ended = sorted((each for each in shots if each.status == 200), key=lambda each: each.ended)
    first = ended[SLOTS - 1].ended
    return sum(each.tokens for each in ended[SLOTS:]) / (ended[-1].ended - first)


def overload(fronts, servers, options):
    """Clients give up after some time, and have not said when."""
    speed = statistics.mean(on_both(tokens_a_second, servers).values())
    rate, patience = LOAD * speed / MEAN_TOKENS, PATIENCE * MEAN_TOKENS * SLOTS / speed
    print(f"{speed:.1f} tokens/s, so {rate:.2f} requests/s and a {patience:.1f} s timeout")

    def load(front):
        rng = random.Random(options.seed)
        shots = requests(list(arrivals(rate, options.seconds, rng)), rng, patience=patience)
        play(front.port, shots, until=options.seconds)
        served = [each for each in shots if each.status == 200]
        half = options.seconds / 2
        later = [each for each in served if each.ended > half]
        return (
            f"{len(served)} of {len(shots)} served; "
            f"{sum(each.tokens for each in served) / options.seconds:.1f} tokens/s in time, and "
            f"{sum(each.tokens for each in later) / half:.1f} in the second half"
        )

    before, summaries = on_both(LlamaServer.steps, servers), on_both(load, fronts)
    for name, steps in on_both(LlamaServer.steps, servers).items():
        most = SLOTS * (steps - before[name]) / options.seconds
        summaries[name] += f"; its steps had room for {most:.1f}"
    return summaries


def agents(fronts, servers, options):
    def load(front):
        command = [sys.executable, "-m", "benchmarks.real_agents", front.url]
        command += ["--agents", str(options.agents), "--seconds", str(options.seconds)]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()

    return on_both(load, fronts)


def shortened_model(folder):
    dropped = ",".join(map(str, range(LAYERS_FOR_AGENTS, LAYERS)))
    command = ["llama-quantize", "--allow-requantize", "--prune-layers", dropped, model_file()]
    subprocess.run([*command, folder / "short.gguf", "Q8_0"], capture_output=True, check=True)
    return folder / "short.gguf"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("load", choices=["overload", "agents"])
    parser.add_argument("--seconds", type=float, default=180)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--agents", type=int, default=12)
    parser.add_argument("--cache-ram", default=8192, help="llama-server's host cache, in MiB")
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the logs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary, contextlib.ExitStack() as stack:
        (folder := options.keep or Path(temporary)).mkdir(exist_ok=True)
        model = shortened_model(Path(temporary)) if options.load == "agents" else model_file()
        flags = "--parallel", SLOTS, "--ctx-size", SLOTS * CONTEXT, "--cache-ram", options.cache_ram
        servers = {
            name: stack.enter_context(LlamaServer(folder, *flags, model=model))
            for name in ("bare", "proxy")
        }
        proxy = ProxyProcess(servers["proxy"].url, folder, {"LLAMA_API_KEY": KEY})
        fronts = servers | {"proxy": stack.enter_context(proxy)}
        load = {"overload": overload, "agents": agents}[options.load]
        for name, summary in load(fronts, servers, options).items():
            print(f"{name}: {summary}")


if __name__ == "__main__":
    main()
