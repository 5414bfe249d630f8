"""Policies and deadlines on a simulated engine: python -m benchmarks.overload [NAME ...]"""

import random
import resource
import statistics
import sys
import tempfile
from collections import Counter

from tests.processes import ServerProcess

from .load import Shot, arrivals, play
from .simulated_app import BATCH, STEP_SECONDS

CAPACITY = BATCH / STEP_SECONDS  # tokens a second
PERMITS = BATCH + 2  # what an engine with this batch is given
TIMEOUT = 3


def run(shots, until=None, gated=True, **settings):
    """Returns the shots with their results, and the log's lines."""
    app = "benchmarks.simulated_app:" + ("gated" if gated else "bare")
    command = [sys.executable, "-m", "uvicorn", "--factory", app, "--port", "{port}"]
    command += ["--no-access-log", "--backlog", 4096]
    settings = {"max_concurrent": PERMITS, "tenant_header": "x-tenant", **settings}
    environment = {f"ADMISSION_{name.upper()}": str(value) for name, value in settings.items()}
    with tempfile.TemporaryDirectory() as folder:
        server = ServerProcess(command, folder, environment)
        with server:
            play(server.port, shots, until)
        return shots, server.lines()


def flow(load, seconds, *, tokens=(20, 80), seed=1, patience=600, **headers):
    """Replies of 20 to 80 tokens, whose length the request does not give away."""
    rng = random.Random(seed)
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    rate = load * CAPACITY / statistics.mean(tokens)
    return [
        Shot(at, chat(reply_tokens=rng.randint(*tokens)), headers, patience)
        for at in arrivals(rate, seconds, rng)
    ]


def chat(**options):
    return {"messages": [{"role": "user", "content": "Tell me a story."}], **options}


def goodput(seconds=40):
    print(f"Tokens delivered within a {TIMEOUT} s timeout, of capacity, from a cold start")
    declared = {"x_stainless_read_timeout": TIMEOUT}
    for name, headers, settings in (
        ("bare engine", {}, {"gated": False}),
        ("fifo, timeouts declared", declared, {}),
        ("adaptive, timeouts undeclared", {}, {"policy": "adaptive"}),
    ):
        shares = []
        for load in (2, 10):
            shots, _ = run(flow(load, seconds, patience=TIMEOUT, **headers), seconds, **settings)
            shares.append(f"{load}x {sum(s.tokens for s in shots) / CAPACITY / seconds:.1%}")
        print(f"  {name:32}", *shares)


def mixed(load, seconds):
    """Nine short requests for each long one."""
    rng = random.Random(1)
    rate = load * CAPACITY / (0.9 * 20 + 0.1 * 320)
    return [
        Shot(at, chat(max_tokens=20 if rng.random() < 0.9 else 320, ignore_eos=True))
        for at in arrivals(rate, seconds, rng)
    ]


def shortest_first():
    print("Median wait of a mixed load: the time to the reply, less that of its own tokens")
    for load, seconds in ((2, 20), (10, 4)):
        waits = {}
        for name in ("bare", "fifo", "shortest_first"):
            settings = {"gated": False} if name == "bare" else {"policy": name}
            shots, _ = run(mixed(load, seconds), **settings)
            waits[name] = statistics.median(s.ended - s.at - s.tokens * STEP_SECONDS for s in shots)
        ratio = waits["shortest_first"] / waits["fifo"]
        print(f"  {load}x", *(f"{k} {v:.2f} s," for k, v in waits.items()), f"ratio {ratio:.2f}")


def guard():
    print("A long request under a flow of short ones, with the guard at 3 s")
    for load in (2, 10):
        long = Shot(0.5, chat(max_tokens=100, ignore_eos=True), {"x-request-id": "long"})
        rate = load * CAPACITY / 20
        short = chat(max_tokens=20, ignore_eos=True)
        shots = [Shot(at, short, patience=2.5) for at in arrivals(rate, 7, random.Random(1))]
        _, lines = run([long, *shots], 7, policy="shortest_first", starvation_timeout=3)
        (wait,) = (line["queue_ms"] for line in lines if line["request_id"] == "long")
        print(f"  {load}x started after {wait / 1000:.2f} s")


def fair(seconds=20):
    print("Two floods weighted 3:1, with replies of different lengths, and a quiet tenant")
    for load in (2, 10):
        for name, settings in (("bare", {"gated": False}), ("fair", {"policy": "fair"})):
            shots = [
                *flow(load / 2, seconds, tokens=(10, 40), x_tenant="gold"),
                *flow(load / 2, seconds, tokens=(40, 120), seed=2, x_tenant="free"),
                *(
                    Shot(at, chat(reply_tokens=10), {"x-tenant": "quiet"})
                    for at in range(2, seconds - 1)
                ),
            ]
            _, lines = run(shots, seconds, max_queue=64, tenant_weights="gold=3", **settings)
            served = Counter()
            for shot in shots:
                served[shot.headers["x-tenant"]] += shot.usage.get("prompt_tokens", 0)
                served[shot.headers["x-tenant"]] += 2 * shot.tokens
            gold = served["gold"] / (served["gold"] + served["free"])
            print(f"  {load}x {name}: gold {gold:.1%} of weighted tokens (its share is 75%)")
            if quiet := [line for line in lines if line["tenant"] == "quiet"]:
                refused = sum(line["outcome"] == "rejected" for line in quiet)
                turn = seconds * 1000 / sum(line["outcome"] == "completed" for line in lines)
                waits = [line["queue_ms"] / turn for line in quiet]
                print(
                    f"     quiet: {refused} of {len(quiet)} refused; waited "
                    f"{statistics.mean(waits):.1f} turns on average, {max(waits):.1f} at most"
                )


def no_needless_refusal():
    print("Refused, where nothing should be")
    steady = flow(0.7, 30, patience=TIMEOUT, x_stainless_read_timeout=TIMEOUT)
    burst = [Shot(0, chat(reply_tokens=10), {"x-stainless-read-timeout": 600}) for _ in range(1000)]
    for name, shots in (("0.7x, 3 s timeouts", steady), ("1,000 at once, patient", burst)):
        run(shots)
        print(f"  {name}: {sum(shot.status != 200 for shot in shots)} of {len(shots)}")


if __name__ == "__main__":
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 10_000), most_files))
    for benchmark in (goodput, shortest_first, guard, fair, no_needless_refusal):
        if benchmark.__name__ in sys.argv or len(sys.argv) == 1:
            benchmark()
