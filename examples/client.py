"""Sends several streams at once to an OpenAI-style server. The first leaves in mid-stream.

With more clients than permits, the later ones wait. Find each in the server's log by its name.
"""

import argparse
import asyncio
import os
import time

import httpx


async def stream(client: httpx.AsyncClient, model: str, number: int) -> None:
    await asyncio.sleep(number * 0.05)
    name, began = f"client-{number}", time.monotonic()

    def say(news: str) -> None:
        print(f"{name} after {time.monotonic() - began:5.1f} s: {news}")

    messages = [{"role": "user", "content": "Tell me a long story about a lighthouse."}]
    body = {"model": model, "messages": messages, "max_tokens": 60, "stream": True}
    headers = {"x-request-id": name}
    async with client.stream("POST", "/v1/chat/completions", json=body, headers=headers) as reply:
        if reply.is_error:
            say(f"HTTP {reply.status_code}, Retry-After {reply.headers.get('retry-after')}")
            return
        say("admitted")
        events = 0
        async for line in reply.aiter_lines():
            events += line.startswith("data:")
            if number == 0 and events == 10:
                say("leaving in mid-stream")
                return
        say("finished")


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="such as http://127.0.0.1:8000")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--clients", type=int, default=8)
    options = parser.parse_args()
    key = os.environ.get("OPENAI_API_KEY")
    async with httpx.AsyncClient(
        base_url=options.url,
        headers={"authorization": f"Bearer {key}"} if key else {},
        timeout=600,
        limits=httpx.Limits(max_connections=None),
    ) as client:
        await asyncio.gather(*(stream(client, options.model, n) for n in range(options.clients)))


if __name__ == "__main__":
    asyncio.run(main())
