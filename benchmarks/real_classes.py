"""Chat's time to first token beside a batch flood, on a real engine.

    python -m benchmarks.real_classes vllm|sglang [--seconds N] [--case NAME]...

One server takes every case in turn, by reloading its settings file. Each case gets requests of
the same sizes, and chats at the same times.
"""

import argparse
import asyncio
import json
import random
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

import httpx

from tests.engines.launch import KEY, MODEL, RealEngine
from tests.processes import ROOT, eventually

from .load import CHAT, arrivals

BATCH_CLIENTS = 12
BATCH_TOKENS = 16, 48
CHAT_TOKENS = 8
CHATS_A_SECOND = 0.4
HEAD_START = 5  # seconds in which the flood fills the engine, which are not counted

_UNLIMITED = 'max_concurrent = 1000\noverload = "off"\n'
_BATCH_LAST = '[classes.batch]\nservice_tiers = ["flex"]\npriority = 10\n'
CASES = {
    "alone": _UNLIMITED,
    "bare": _UNLIMITED,
    "priority": _BATCH_LAST,
    "reserved": _BATCH_LAST + "[classes.default]\nreserved = 2\n",
    "preemptible": _BATCH_LAST + "preemptible = true\n",
    "example": (ROOT / "examples" / "admission.toml").read_text(),
}


def question(tokens):
    # Not seeded, or a later case would find its prompts in the engine's cache.
    numbers = " ".join(str(random.randrange(10, 100)) for _ in range(4))
    messages = [{"role": "user", "content": f"Go on: {numbers}"}]
    return {"model": MODEL, "messages": messages, "max_tokens": tokens, "ignore_eos": True}


async def chat(client, after, body):
    """Seconds to the first token, and for each later one. Nothing if it was refused."""
    await asyncio.sleep(after)
    sent, token_times = time.monotonic(), []
    async with client.stream("POST", CHAT, json={**body, "stream": True}) as response:
        if response.status_code in (429, 503):
            return None
        response.raise_for_status()
        async for line in response.aiter_lines():
            choices = json.loads(line[5:])["choices"] if line.startswith("data: {") else ()
            if any(choice["delta"].get("content") for choice in choices):
                token_times.append(time.monotonic())
    return token_times[0] - sent, (token_times[-1] - token_times[0]) / (CHAT_TOKENS - 1)


async def batch_client(client, rng, replies):
    while True:
        body = {**question(rng.randint(*BATCH_TOKENS)), "service_tier": "flex"}
        response = (await client.post(CHAT, json=body)).raise_for_status()
        replies.append((time.monotonic(), response.json()["usage"]["completion_tokens"]))


async def play(url, batch_clients, seconds):
    """The chats' times, and the tokens of the batch's replies that ended within `seconds`."""
    rng, replies = random.Random(1), []
    headers = {"authorization": f"Bearer {KEY}", "connection": "close"}
    async with httpx.AsyncClient(
        base_url=url, headers=headers, timeout=120, trust_env=False
    ) as client:
        flood = [
            asyncio.create_task(batch_client(client, random.Random(100 + seed), replies))
            for seed in range(batch_clients)
        ]
        await asyncio.sleep(HEAD_START if flood else 0)
        began, times = time.monotonic(), list(arrivals(CHATS_A_SECOND, seconds, rng))
        *chats, _ = await asyncio.gather(
            *(chat(client, at, question(CHAT_TOKENS)) for at in times), asyncio.sleep(seconds)
        )
        for task in flood:
            if not task.cancel():
                task.result()  # it failed
        await asyncio.gather(*flood, return_exceptions=True)
    return chats, sum(tokens for at, tokens in replies if began < at <= began + seconds)


def reload(server, file, text):
    if text != file.read_text():
        before = len(server.lines("reloaded"))
        file.write_text(text)
        eventually(lambda: len(server.lines("reloaded")) > before)


def run_case(server, name, seconds):
    logged = len(server.lines())
    chats, tokens = asyncio.run(play(server.url, 0 if name == "alone" else BATCH_CLIENTS, seconds))
    eventually(lambda: server.gauges() == (0, 0), 60)
    first, later = zip(*filter(None, chats), strict=True)
    lines = server.lines()[logged:]
    print(
        f"{name}: {len(first)} of {len(chats)} chats served; first token "
        f"{statistics.median(first):.2f} s at the median and {max(first):.2f} s at worst, "
        f"then {statistics.median(later) * 1000:.0f} ms a token; "
        f"batch {tokens / seconds:.1f} tokens/s, "
        f"{sum(line.get('preemptions') or 0 for line in lines)} preemptions; "
        f"waited for {dict(Counter(line['waited_for'] for line in lines))}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("engine", choices=["vllm", "sglang"])
    parser.add_argument("--seconds", type=float, default=35, help="of each case")
    parser.add_argument("--case", action="append", choices=CASES)
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the server's logs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        (folder := options.keep or Path(temporary)).mkdir(exist_ok=True)
        (file := folder / "admission.toml").write_text(_UNLIMITED)
        with RealEngine(options.engine, folder, config=file) as server:
            asyncio.run(play(server.url, 2, 1))  # warm it up
            for name in options.case or CASES:
                reload(server, file, CASES[name])
                run_case(server, name, options.seconds)


if __name__ == "__main__":
    main()
