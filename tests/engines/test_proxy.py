"""The proxy before real servers: `pytest -o addopts= tests/engines/test_proxy.py -k llama_cpp`.

The others are `ollama`, and `vllm` and `sglang` as `install.sh` builds them. To make the GGUF file,
the first run needs `huggingface_hub` and Ollama.
"""

import contextlib
import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import psutil
import pytest

from tests.processes import RawClient, eventually

from .launch import BATCH, KEY, MODEL, RealEngine
from .upstreams import LlamaServer, OllamaServer, ProxyProcess, model_file

pytestmark = pytest.mark.timeout(900)

CHAT = "/v1/chat/completions"
STORY = [
    {"role": "user", "content": "Tell me a very long story about a lighthouse and its keeper."}
]
SLOTS = ("--parallel", BATCH, "--ctx-size", BATCH * 2048)
numbers = itertools.count()


@contextlib.contextmanager
def started(kind, folder):
    if kind == "llama_cpp":
        server = LlamaServer(folder, *SLOTS)
    elif kind == "ollama":
        server = OllamaServer(folder)
    else:
        flag = "--enable-prompt-tokens-details" if kind == "vllm" else "--enable-cache-report"
        server = RealEngine(kind, folder, gated=False, flags=[flag])
    with server:
        if kind == "ollama":
            server.create(MODEL, model_file())
        with ProxyProcess(server.url, folder, {"LLAMA_API_KEY": KEY}) as proxy:
            proxy.kind, proxy.server = kind, server
            yield proxy


@pytest.fixture(scope="module", params=["llama_cpp", "ollama", "vllm", "sglang"])
def proxy(request, tmp_path_factory):
    with started(request.param, tmp_path_factory.mktemp("servers")) as proxy:
        yield proxy


def ask(proxy, **options):
    """The reply, and a function that gives its log line."""
    name, http = f"asked-{next(numbers)}", openai.DefaultHttpxClient(trust_env=False)
    client = openai.OpenAI(base_url=f"{proxy.url}/v1", api_key=KEY, max_retries=0, http_client=http)
    asked = {"model": MODEL, "messages": STORY, "max_tokens": 8, "temperature": 0, **options}
    reply = client.chat.completions.create(**asked, extra_headers={"x-request-id": name})
    return reply, lambda: proxy.line(name)


def counts(line):
    assert (line["outcome"], line["tokens_exact"]) == ("completed", True)
    return line["prompt_tokens"], line["completion_tokens"], line["cached_tokens"]


def test_what_it_tells(proxy):
    name, source, cache = {
        "llama_cpp": ("llama.cpp", "engine", BATCH * 2048),
        "ollama": ("ollama", "found", None),
        "vllm": ("vllm", "found", 8192),
        "sglang": ("sglang", "engine", 8192),
    }[proxy.kind]
    status, (line,) = proxy.get("/admission/status").json(), proxy.lines("started")
    assert (status["engine"], status["max_concurrent_source"]) == (name, source)
    assert status["max_concurrent"] == (BATCH + 2 if source == "engine" else 8)
    assert line["engine"].get("prefix_cache_tokens") == cache
    assert proxy.lines("warning") == []


@pytest.mark.parametrize("stream", [False, True])
def test_the_log_has_the_servers_own_counts(proxy, stream):
    long = [{"role": "user", "content": STORY[0]["content"] * 12}]  # of more than a block
    ask(proxy, messages=long, max_tokens=1)
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    reply, line = ask(proxy, messages=long, **options)
    usage = (list(reply)[-1] if stream else reply).usage
    cached = usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens
    assert counts(line()) == (usage.prompt_tokens, 8, cached)
    assert cached or proxy.kind == "ollama"


def test_a_stream_is_the_servers_own_text(proxy):
    direct, _ = ask(proxy.server, max_tokens=4)
    reply, line = ask(proxy, max_tokens=4, stream=True)
    text = "".join(each.choices[0].delta.content or "" for each in reply)
    assert text == direct.choices[0].message.content
    assert line()["tokens_exact"] == (proxy.kind == "llama_cpp")
    if proxy.kind == "llama_cpp":
        assert counts(line())[:2] == (direct.usage.prompt_tokens, 4)


@pytest.mark.parametrize("stream", [False, True])
def test_counts_in_the_servers_own_api(proxy, stream):
    few = {"model": MODEL, "options": {"num_predict": 5}, "n_predict": 5, "stream": stream}
    routes = {
        "llama_cpp": {"/completion": {"prompt": "Once upon a time"}},
        "ollama": {"/api/generate": {"prompt": "Tell a story."}, "/api/chat": {"messages": STORY}},
    }
    for path, body in (routes.get(proxy.kind) or pytest.skip("it has none")).items():
        for _ in range(2):
            key = {"authorization": f"Bearer {KEY}"}
            reply = httpx.post(
                proxy.url + path, json=few | body, headers=key, trust_env=False, timeout=120
            )
        last = json.loads(reply.text.strip().rpartition("\n")[2].removeprefix("data:"))
        if proxy.kind == "ollama":
            told = last["prompt_eval_count"], 5, last.get("prompt_eval_cached_count")
        else:
            told = last["tokens_evaluated"], 5, last["tokens_evaluated"] - 1
        assert counts(proxy.line(reply.headers["x-request-id"])) == told


def is_working(server):
    def cpu_seconds():
        top = psutil.Process(server.process.pid)
        return sum(sum(each.cpu_times()[:2]) for each in (top, *top.children(recursive=True)))

    if isinstance(server, RealEngine):  # SGLang spins while it is idle
        return server.gauges()[0] > 0
    before = cpu_seconds()
    time.sleep(0.5)
    return cpu_seconds() - before > 0.03


@pytest.mark.parametrize("stream", [False, True])
def test_the_server_stops_when_the_client_leaves(proxy, stream):
    endless = [{"role": "user", "content": "Go on: " + "one two three, " * 8}]
    body = {"model": MODEL, "messages": endless, "max_tokens": 900, "ignore_eos": True}
    path, name = CHAT, f"leaver-{stream}"
    if proxy.kind == "ollama":  # it has no `ignore_eos`
        path, options = "/api/generate", {"num_predict": 900, "temperature": 0, "repeat_penalty": 1}
        body = {"model": MODEL, "prompt": "one two three, " * 8, "raw": True, "options": options}
    client = RawClient(proxy.port, path, body | {"stream": stream}, name)
    eventually(lambda: all(is_working(proxy.server) for _ in range(4)), 60)
    client.leave()
    left = time.monotonic()
    assert proxy.line(name)["outcome"] == "disconnected"
    eventually(lambda: not is_working(proxy.server), 8)
    print(f"{proxy.kind} was idle {time.monotonic() - left:.1f} s later")


def test_more_clients_than_permits(proxy):
    with ThreadPoolExecutor(12) as pool:
        lines = [line() for _, line in pool.map(lambda _: ask(proxy, max_tokens=4), range(12))]
    assert {line["outcome"] for line in lines} == {"completed"}
    assert any(line["waited_for"] for line in lines)


def test_a_crash_and_a_restart_of_llama_cpp(tmp_path):
    with started("llama_cpp", tmp_path) as proxy:
        reply, line = ask(proxy, stream=True, max_tokens=900, extra_body={"ignore_eos": True})
        next(reply)
        proxy.server.stop()
        with pytest.raises(Exception, match=r"incomplete chunked read|Connection error"):
            list(reply)
        assert (line()["outcome"], line()["reason"]) == ("failed", "truncated")
        with pytest.raises(openai.InternalServerError) as refused:
            ask(proxy)
        assert (refused.value.status_code, refused.value.code) == (502, "upstream_unavailable")
        assert proxy.get("/admission/ready").status_code == 503

        with LlamaServer(tmp_path, "--parallel", 1, "--ctx-size", 1024, port=proxy.server.port):
            assert ask(proxy)[0].usage.completion_tokens == 8
            assert proxy.get("/admission/ready").status_code == 200
            assert proxy.get("/admission/status").json()["max_concurrent"] == 1 + 2
