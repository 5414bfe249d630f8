"""How many permits beyond the batch keep it full: python -m benchmarks.slack"""

import random
import sys
import tempfile

from tests.processes import ServerProcess

from .load import Shot, play
from .overload import chat

BATCH = 32


def tokens_a_second(processes, permits):
    """For 48 clients in a closed loop, whose requests reach the processes at random."""
    rng = random.Random(1)
    shots = [
        Shot(0, chat(reply_tokens=rng.randint(20, 80)), {"x-process": rng.randrange(processes)})
        for _ in range(500)
    ]
    app = "benchmarks.simulated_app:tokenizing"
    command = [sys.executable, "-m", "uvicorn", "--factory", app, "--port", "{port}"]
    environment = {"PROCESSES": str(processes), "ADMISSION_MAX_CONCURRENT": str(permits)}
    with tempfile.TemporaryDirectory() as folder, ServerProcess(command, folder, environment) as s:
        play(s.port, shots, clients=48)
    return sum(shot.tokens for shot in shots) / max(shot.ended for shot in shots)


if __name__ == "__main__":
    unlimited = tokens_a_second(1, 1000)
    for processes in (1, 4):
        for slack in (0, 0.125, 0.25, 0.5):
            rate = tokens_a_second(processes, round(BATCH / processes * (1 + slack)))
            print(f"{processes} processes, slack {slack:.1%}: {rate / unlimited:.1%} of no limit")
