"""How many tokens vLLM's cache holds, and which of its methods empty it."""

import math
from collections.abc import Iterator
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from .base import Capacity, HasEmptied

# A sliding window or a Mamba state costs the same for any request, so the room depends on the
# requests' length. vLLM states it for the longest that it allows, which is the best case.
_TYPICAL_LENGTH = 16_384
_BLOCKS_OF_A_STATE = 2  # a Mamba layer's present state, and the one that it was copied from
_HOST_TIERS = ("OffloadingConnector", "SimpleCPUOffloadConnector", "LMCacheMPConnector")


def connectors_of(config: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """The name and settings of each KV connector, with a `MultiConnector` taken apart."""
    transfer = getattr(config, "kv_transfer_config", None)
    if name := getattr(transfer, "kv_connector", None):
        settings = getattr(transfer, "kv_connector_extra_config", None) or {}
        if not settings.get("connectors"):
            yield name, settings
        for each in settings.get("connectors", ()):
            yield each.get("kv_connector") or "", each.get("kv_connector_extra_config") or {}


def has_remote_cache(config: Any) -> bool:
    return any(name not in _HOST_TIERS for name, _ in connectors_of(config))


async def with_cache(capacity: Capacity, config: Any, client: Any) -> Capacity:
    cache, on_device = config.cache_config, capacity.kv_cache_tokens
    if not on_device:
        return capacity
    groups = await _groups_of(client)
    if any(group.kind == "mamba" or group.sliding_window for group in groups):
        length = min(config.model_config.max_model_len, _TYPICAL_LENGTH)
        blocks = cache.num_gpu_blocks // capacity.data_parallel_size  # it sums all engines
        on_device = min(on_device, blocks * length // sum(_blocks(each, length) for each in groups))
    capacity = replace(capacity, kv_cache_tokens=on_device)
    if not getattr(cache, "enable_prefix_caching", False):
        return capacity
    # The host tier keeps a copy of what is on the device, so the two do not add up.
    in_host = int(size / _bytes_per_token(config)) if (size := _host_bytes(config)) else 0
    return replace(
        capacity, prefix_cache_tokens=max(on_device, in_host), cache_block=cache.block_size
    )


def emptying_methods(config: Any, client: Any) -> dict[str, HasEmptied]:
    def reaches_host(call: dict[str, Any]) -> bool:
        return call.get("reset_connector", True) or not _host_bytes(config)

    # Without this, `checkpoint_prepare` is an older method that leaves the cache alone.
    has_checkpoints = hasattr(client, "checkpoint_state")
    return {
        # Early releases do not say whether a reset worked.
        "reset_prefix_cache": lambda call, worked: worked is not False and reaches_host(call),
        "sleep": lambda call, _: call["level"] >= 1 and reaches_host(call),
        "pause_generation": lambda call, _: call.get("clear_cache", True),
        "release_kv_cache_memory": lambda call, _: reaches_host(call),
        "checkpoint_prepare": lambda _, refusal: has_checkpoints and refusal is None,
    }


async def _groups_of(client: Any) -> list[Any]:
    """Of layers of one kind. All groups take their blocks from the same pool."""
    if hasattr(client, "get_kv_cache_group_metadata"):
        return list(client.get_kv_cache_group_metadata())
    if not hasattr(client, "engine_core"):
        return []
    # In 0.32, only the engine's own process has them.
    groups = await client.engine_core.call_utility_async("get_kv_cache_group_metadata")
    return [SimpleNamespace(**group) for group in groups]


def _blocks(group: Any, length: int) -> int:
    if group.kind == "mamba":
        return _BLOCKS_OF_A_STATE
    # A window seldom begins where a block does.
    kept = min(length, group.sliding_window + group.block_size) if group.sliding_window else length
    return math.ceil(kept / int(group.block_size))


def _host_bytes(config: Any) -> float:
    if gibibytes := getattr(config.cache_config, "kv_offloading_size", None):
        return float(gibibytes * 2**30)
    sizes = (float(each.get("cpu_bytes_to_use") or 0) for _, each in connectors_of(config))
    return max(sizes, default=0)


def _bytes_per_token(config: Any) -> float:
    """On all tensor-parallel ranks, and as if every layer kept every token."""
    model, parallel = config.model_config, config.parallel_config
    heads = model.get_num_kv_heads(parallel) * parallel.tensor_parallel_size
    vectors = 1 if model.use_mla else 2  # one latent, or a key and a value
    values = model.get_total_num_hidden_layers() * heads * vectors * model.get_head_size()
    is_quantized = config.cache_config.cache_dtype not in ("auto", "float16", "bfloat16")
    return float(values * (1 if is_quantized else model.dtype.itemsize))
