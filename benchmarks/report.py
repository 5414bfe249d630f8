"""How `report` scales with a log's length: python -m benchmarks.report

Every other request has a tenant of its own and a second of its own, the worst case for memory.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.cli.logs import abandoned, as_log, refused, request

MAX_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


def write_log(path, lines, log_format):
    rng = random.Random(1)
    with path.open("w") as log:
        for index in range(lines):
            wait = round(rng.expovariate(1 / 500), 1)
            fields = {
                "at": index / 2,
                "request_id": f"{rng.getrandbits(128):032x}",
                "tenant": f"key-{index if index % 2 else index % 20:012x}",
                "queue_ms": wait,
                "total_ms": round(wait + rng.lognormvariate(8, 1), 1),
            }
            if index % 20 == 0:
                entry = refused("queue_full", **fields)
            else:
                entry = (abandoned if index % 20 == 1 else request)(**fields)
            log.write(as_log([entry], log_format))


def measure(path, lines):
    """The CPU seconds and the peak MiB of the whole process."""
    command = [sys.executable, "-m", "asgi_admission", "report", "--json", path]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert json.load(process.stdout)["requests"] == lines
        usage = os.wait4(process.pid, 0)[2]
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * MAX_RSS_UNIT / 2**20


def main():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "admission.log")
        path.touch()
        start_up, memory = measure(path, 0)
        print(f"start-up: {start_up:.1f} s of CPU, {memory:.0f} MiB")
        for log_format in ("json", "text"):
            seconds = []
            for lines in (100_000, 1_000_000):
                write_log(path, lines, log_format)
                cpu, memory = measure(path, lines)
                seconds.append(cpu - start_up)
                print(f"{log_format}, {lines:9,} lines: {cpu:.1f} s of CPU, {memory:.0f} MiB")
            print(f"{log_format}, time past start-up: x{seconds[1] / seconds[0]:.1f}")


if __name__ == "__main__":
    main()
