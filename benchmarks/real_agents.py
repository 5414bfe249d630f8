"""Agents that outgrow a real engine's prefix cache, with the official clients and with tools.

python -m benchmarks.real_agents vllm|sglang [--bare] [--client openai|anthropic]
python -m benchmarks.real_agents http://127.0.0.1:8000
"""

import argparse
import asyncio
import random
import re
import statistics
import tempfile
import time
from pathlib import Path

import anthropic
import openai

from tests.engines.launch import KEY, MODEL, RealEngine

CACHE_TOKENS = 6076  # 280 MB of this model's keys and values
TURNS, FIRST_WORDS, MORE_WORDS, REPLY_TOKENS, PAUSE = 12, 700, 40, 12, 0.5
_WORDS = [
    "river",
    "mill",
    "stone",
    "road",
    "field",
    "house",
    "light",
    "water",
    "tree",
    "wind",
    "bird",
    "door",
]
_SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
_TOOL = {"name": "read_file", "description": "Returns the text of one file."}
# The model's own template leaves tools out.
_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)
_FLAGS = {
    "vllm": ("--max-num-seqs", 16, "--max-model-len", 3072, "--enable-auto-tool-choice"),
    "sglang": ("--max-running-requests", 16, "--context-length", 3072),
}
_PARSERS = {"vllm": "hermes", "sglang": "qwen"}
_COUNTERS = {
    "vllm": ("vllm:prompt_tokens_total", "vllm:prompt_tokens_cached_total"),
    "sglang": ("sglang:prompt_tokens_total", "sglang:cached_tokens_total"),
}


class OpenAI:
    def __init__(self, url, model):
        self._client, self._model = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY), model

    async def ask(self, messages):
        """Returns the reply's text, and the prompt and cached tokens that it reports."""
        tools = [{"type": "function", "function": _TOOL | {"parameters": _SCHEMA}}]
        reply = await self._client.chat.completions.create(
            model=self._model, messages=messages, tools=tools, max_tokens=REPLY_TOKENS
        )
        details = reply.usage.prompt_tokens_details
        cached = details and details.cached_tokens
        return reply.choices[0].message.content, reply.usage.prompt_tokens, cached or 0

    def tool_use(self, name, said, result):
        function = {"name": _TOOL["name"], "arguments": f'{{"path": "{name}"}}'}
        call = {"id": name, "type": "function", "function": function}
        yield {"role": "assistant", "content": said, "tool_calls": [call]}
        yield {"role": "tool", "tool_call_id": name, "content": result}


class Anthropic:
    def __init__(self, url, model):
        self._client, self._model = anthropic.AsyncAnthropic(base_url=url, auth_token=KEY), model

    async def ask(self, messages):
        tools = [_TOOL | {"input_schema": _SCHEMA}]
        async with self._client.messages.stream(
            model=self._model, messages=messages, tools=tools, max_tokens=REPLY_TOKENS
        ) as stream:
            reply = await stream.get_final_message()
        cached = reply.usage.cache_read_input_tokens or 0
        said = "".join(block.text for block in reply.content if block.type == "text")
        return said, reply.usage.input_tokens + cached, cached

    def tool_use(self, name, said, result):
        call = {"type": "tool_use", "id": name, "name": _TOOL["name"], "input": {"path": name}}
        yield {"role": "assistant", "content": [{"type": "text", "text": said or "."}, call]}
        result = {"type": "tool_result", "tool_use_id": name, "content": result}
        yield {"role": "user", "content": [result]}


async def _agent(client, rng, turns):
    while True:
        messages = [{"role": "user", "content": " ".join(rng.choices(_WORDS, k=FIRST_WORDS))}]
        for turn in range(TURNS):
            began = time.monotonic()
            said, prompt, cached = await client.ask(messages)
            turns.append((time.monotonic() - began, prompt, cached))
            result = " ".join(rng.choices(_WORDS, k=MORE_WORDS))
            messages += client.tool_use(f"file{turn}", said, result)
            await asyncio.sleep(PAUSE)


async def _play(url, options):
    client, turns = {"openai": OpenAI, "anthropic": Anthropic}[options.client], []
    agents = [
        asyncio.create_task(_agent(client(url, options.model), random.Random(seed), turns))
        for seed in range(options.agents)
    ]
    failed, _ = await asyncio.wait(agents, timeout=options.seconds, return_when="FIRST_EXCEPTION")
    for task in failed:
        task.result()
    seconds, prompts, cached = zip(*turns, strict=True)
    print(
        f"{len(turns)} turns, of median {statistics.median(seconds):.1f} s and at most "
        f"{max(seconds):.0f} s; prompts of {min(prompts)} to {max(prompts)} tokens, "
        f"{sum(cached) / sum(prompts):.0%} cached by their replies"
    )


def _counters(server):
    page = server.client.get("/metrics", follow_redirects=True).text
    series = (re.findall(rf"^{name}{{.*}} (\S+)$", page, re.M) for name in _COUNTERS[server.name])
    return [sum(map(float, values)) for values in series]


def _print_errors(lines):
    known = [each for each in lines if each["outcome"] == "completed" and each["conversation"]]
    errors = sorted(
        abs(each["expected_cached_tokens"] - (each["cached_tokens"] or 0)) / each["prompt_tokens"]
        for each in known
    )
    print(
        f"{len({each['conversation'] for each in known})} conversations; "
        f"{sum(each['waited_for'] == 'cache' for each in lines)} requests held; the error of "
        f"expected_cached_tokens, of the prompt: median {statistics.median(errors):.1%}, "
        f"p90 {errors[len(errors) * 9 // 10]:.1%}, worst {errors[-1]:.1%}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("server", help="vllm or sglang, which is started; or the URL of any")
    parser.add_argument("--bare", action="store_true")
    parser.add_argument("--client", choices=["openai", "anthropic"], default="openai")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--agents", type=int, default=12)
    parser.add_argument("--seconds", type=float, default=210)
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the logs")
    options = parser.parse_args()
    if (name := options.server) not in _FLAGS:
        return asyncio.run(_play(name, options))
    with tempfile.TemporaryDirectory() as temporary:
        (folder := options.keep or Path(temporary)).mkdir(exist_ok=True)
        (template := folder / "template.jinja").write_text(_TEMPLATE)
        flags = (*_FLAGS[name], "--tool-call-parser", _PARSERS[name], "--chat-template", template)
        is_gated = not options.bare
        with RealEngine(
            name, folder, gated=is_gated, cache_tokens=CACHE_TOKENS, flags=flags
        ) as server:
            asyncio.run(_play(server.url, options))
            prompt, cached = _counters(server)
            print(f"{cached / prompt:.0%} cached by the engine's counters")
            return _print_errors(server.lines("request")) if is_gated else None


if __name__ == "__main__":
    main()
