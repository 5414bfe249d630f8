"""Asks the server behind the proxy what it is, and how much it can run and cache."""

import contextlib
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated

import msgspec
from prometheus_client.parser import text_string_to_metric_families

from .base import Capacity

# From a path and perhaps a key, to the status, the `Server` header and the body.
Get = Callable[..., Awaitable[tuple[int, str, bytes]]]
_NOT_THAT_KIND = (msgspec.DecodeError, ValueError, LookupError, TypeError, RecursionError)


class StillLoading(Exception):
    pass


@dataclass(frozen=True)
class Told:
    name: str
    version: str | None = None
    capacity: Capacity | None = None
    warning: str | None = None

    def summary(self) -> str:
        capacity = self.capacity or Capacity(0)
        facts = (
            self.name != UNKNOWN.name and f"is {self.name}",
            capacity.share and f"runs {capacity.share} requests at once",
            capacity.prefix_cache_tokens and f"caches {capacity.prefix_cache_tokens} tokens",
        )
        return (
            f"It {', '.join(each for each in facts if isinstance(each, str)) or 'tells no size'}."
        )


UNKNOWN = Told("upstream")


async def identify(get: Get) -> Told:
    for ask in (_llama_cpp, _vllm, _sglang, _ollama):
        with contextlib.suppress(*_NOT_THAT_KIND):
            return await ask(get)
    return UNKNOWN


async def _llama_cpp(get: Get) -> Told:
    status, server, body = await get("/props")
    if server == "llama.cpp":
        if status == 401 and (keys := os.environ.get("LLAMA_API_KEY")):  # the server's own variable
            status, _, body = await get("/props", keys.split(",")[0].strip())
        if status == 503:
            raise StillLoading("it is loading its model")
        if status == 401:
            warning = "llama.cpp tells its slots only for a key. Give the proxy LLAMA_API_KEY too."
            return Told("llama.cpp", warning=warning)
    props = msgspec.json.decode(body)
    # It does not tell whether the slots share one context, nor what it keeps in host memory.
    # The mirror learns that from the cached tokens in its replies.
    slots = _count(props["total_slots"])
    tokens = slots * _count(props["default_generation_settings"]["n_ctx"])
    version = msgspec.convert(props.get("build_info"), str | None)
    return Told("llama.cpp", version, Capacity(slots, prefix_cache_tokens=tokens))


async def _vllm(get: Get) -> Told:
    """Its metrics have the cache, with a series for each engine, but not the batch's size."""
    lines = (await get("/metrics"))[2].decode().splitlines()
    series = [line for line in lines if line.startswith("vllm:cache_config_info{")]
    labels = list(text_string_to_metric_families(series[0]))[-1].samples[0].labels
    try:
        tokens, block = _count(labels["kv_cache_size_tokens"]), _count(labels["block_size"])
        cached = tokens if labels["enable_prefix_caching"].lower() == "true" else None
    except _NOT_THAT_KIND:
        return Told("vllm")
    capacity = Capacity(
        0, len(series), kv_cache_tokens=tokens, prefix_cache_tokens=cached, cache_block=block
    )
    return Told("vllm", capacity=capacity)


async def _sglang(get: Get) -> Told:
    ranks = msgspec.json.decode((await get("/v1/loads"))[2])["loads"]
    seats = _count(ranks[0]["max_running_requests"])
    tokens = _count(ranks[0]["max_total_num_tokens"])
    capacity = Capacity(seats, len(ranks), kv_cache_tokens=tokens, prefix_cache_tokens=tokens)
    return Told("sglang", capacity=capacity)


async def _ollama(get: Get) -> Told:
    """It tells no size: that depends on which models are loaded."""
    version = msgspec.json.decode((await get("/api/version"))[2])["version"]
    return Told("ollama", msgspec.convert(version, str))


def _count(value: object) -> int:
    count: int = msgspec.convert(value, Annotated[int, msgspec.Meta(gt=0, lt=2**40)], strict=False)
    return count
