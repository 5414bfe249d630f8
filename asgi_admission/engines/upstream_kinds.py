"""Asks the server behind the proxy what it is, and how much it can run and cache."""

import contextlib
import os
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Annotated, Protocol

import msgspec
from msgspec import Meta, Struct
from prometheus_client.parser import text_string_to_metric_families

from .base import Capacity

_Count = Annotated[int, Meta(gt=0, lt=2**40)]


class Get(Protocol):
    def __call__(self, path: str, key: str | None = None) -> Awaitable[tuple[int, str, bytes]]:
        """The status, the `Server` header and the body."""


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
        with contextlib.suppress(msgspec.DecodeError, ValueError, LookupError):  # not that kind
            return await ask(get)
    return UNKNOWN


class _Slot(Struct):
    n_ctx: _Count


class _Props(Struct):
    total_slots: _Count
    default_generation_settings: _Slot
    build_info: str | None = None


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
    props = msgspec.json.decode(body, type=_Props)
    # It does not tell whether the slots share one context, nor what it keeps in host memory.
    # The mirror learns that from the cached tokens in its replies.
    tokens = props.total_slots * props.default_generation_settings.n_ctx
    capacity = Capacity(props.total_slots, prefix_cache_tokens=tokens)
    return Told("llama.cpp", props.build_info, capacity)


class _CacheConfig(Struct):
    block_size: _Count
    enable_prefix_caching: bool
    kv_cache_size_tokens: _Count


async def _vllm(get: Get) -> Told:
    """Its metrics have the cache, with a series for each engine, but not the batch's size."""
    lines = (await get("/metrics"))[2].decode().splitlines()
    series = [line for line in lines if line.startswith("vllm:cache_config_info{")]
    labels = [each.samples[0].labels for each in text_string_to_metric_families(series[0])]
    try:
        cache = msgspec.convert(labels[0], _CacheConfig, strict=False)
    except msgspec.ValidationError:
        return Told("vllm")
    capacity = Capacity(
        batch_size=0,
        data_parallel_size=len(series),
        kv_cache_tokens=cache.kv_cache_size_tokens,
        prefix_cache_tokens=cache.kv_cache_size_tokens if cache.enable_prefix_caching else None,
        cache_block=cache.block_size,
    )
    return Told("vllm", capacity=capacity)


class _Load(Struct):
    max_running_requests: _Count
    max_total_num_tokens: _Count


class _Loads(Struct):
    loads: list[_Load]


async def _sglang(get: Get) -> Told:
    ranks = msgspec.json.decode((await get("/v1/loads"))[2], type=_Loads).loads
    capacity = Capacity(
        batch_size=ranks[0].max_running_requests,
        data_parallel_size=len(ranks),
        kv_cache_tokens=ranks[0].max_total_num_tokens,
        prefix_cache_tokens=ranks[0].max_total_num_tokens,
    )
    return Told("sglang", capacity=capacity)


class _Version(Struct):
    version: str


async def _ollama(get: Get) -> Told:
    """It tells no size: that depends on which models are loaded."""
    return Told(
        "ollama", msgspec.json.decode((await get("/api/version"))[2], type=_Version).version
    )
