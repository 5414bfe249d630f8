"""Clients for the benchmarks: bare sockets, so that the load costs little of the CPU."""

import asyncio
import json
import time
from dataclasses import dataclass, field

CHAT = "/v1/chat/completions"


@dataclass
class Shot:
    at: float
    body: dict
    headers: dict = field(default_factory=dict)
    patience: float = 600
    path: str = CHAT
    # The result. A client that gave up has no status.
    status: int | None = None
    ended: float = 0
    usage: dict = field(default_factory=dict)

    @property
    def tokens(self):
        return self.usage.get("completion_tokens", 0)


def arrivals(rate, seconds, rng):
    """A Poisson process."""
    at = 0
    while (at := at + rng.expovariate(rate)) < seconds:
        yield at


def play(port, shots, until=None, clients=None):
    """Sends each shot at its time; with `clients`, that many are under way at most."""

    async def main():
        began, places = time.monotonic(), asyncio.Semaphore(clients or len(shots))

        async def fire(shot):
            await asyncio.sleep(began + shot.at - time.monotonic())
            async with places:
                try:
                    await asyncio.wait_for(_exchange(port, shot), shot.patience)
                except asyncio.TimeoutError:
                    shot.status = None
            shot.ended = time.monotonic() - began

        done, _ = await asyncio.wait([asyncio.create_task(fire(s)) for s in shots], timeout=until)
        for task in done:
            task.result()

    asyncio.run(main())
    return shots


async def _exchange(port, shot):
    body = json.dumps(shot.body).encode()
    headers = {
        "host": "benchmark",
        "connection": "close",
        "authorization": "Bearer test-key",
        "content-type": "application/json",
        "content-length": len(body),
        **shot.headers,
    }
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(f"POST {shot.path} HTTP/1.1\r\n{head}\r\n".encode() + body)
        response = await reader.read()
    finally:
        writer.close()
    shot.status = int(response[9:12])
    if shot.status == 200:
        shot.usage = json.loads(response.partition(b"\r\n\r\n")[2])["usage"]
