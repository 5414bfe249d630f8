"""How `report` scales with a log's length: python -m benchmarks.report [LINES]

In the `crowd` log every other request has a tenant and a conversation of its own, which is the
worst case for time and memory.
"""

import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.cli.logs import abandoned, as_log, refused, request

MAX_RSS_UNIT = 1 if sys.platform == "darwin" else 1024
CASES = (("25 tenants", "json"), ("25 tenants", "text"), ("crowd", "json"))


def write_log(path, lines, tenants, log_format):
    rng = random.Random(1)
    with path.open("w") as log:
        for index in range(lines):
            wait = round(rng.expovariate(1 / 500), 1)
            who = index if tenants == "crowd" and index % 2 else index % 25
            fields = {
                "at": index / 2,
                "request_id": f"{rng.getrandbits(128):032x}",
                "tenant": f"key-{who:012x}",
                "conversation": f"{who:016x}",
                "queue_ms": wait,
                "total_ms": round(wait + rng.lognormvariate(8, 1), 1),
            }
            if index % 20 == 0:
                entry = refused("queue_full", **fields)
            else:
                fields |= {"cached_tokens": 8, "peak_in_flight": rng.randint(1, 64)}
                entry = (abandoned if index % 20 == 1 else request)(**fields)
            log.write(as_log([entry], log_format))


def measure(path, lines):
    """The CPU seconds and the peak MiB of the whole process."""
    command = [sys.executable, "-m", "asgi_admission", "report", "--json", path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        # Not parsed whole: on Linux a child's peak starts at its parent's.
        counted = [line for line in process.stdout if line.startswith('  "requests"')]
        usage = os.wait4(process.pid, 0)[2]
    assert counted == [f'  "requests": {lines},\n']
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * MAX_RSS_UNIT / 2**20


def main(lines=1_000_000):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "admission.log")
        path.touch()
        start_up, memory = measure(path, 0)
        print(f"start-up: {start_up:.1f} s of CPU, {memory:.0f} MiB")
        for tenants, log_format in CASES:
            write_log(path, lines, tenants, log_format)
            cpu, memory = measure(path, lines)
            print(f"{lines:,} lines, {tenants}, {log_format}: {cpu:.1f} s of CPU, {memory:.0f} MiB")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
