"""How many tokens SGLang's cache holds, and which of its methods empty it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from .base import Capacity, HasEmptied

_DEFAULT_HOST_RATIO = 2
_WEIGHT_SOURCES = ("disk", "distributed", "tensor", "ipc")

EMPTYING_METHODS: dict[str, HasEmptied] = {
    "flush_cache": lambda _, reply: reply.success,
    "checkpoint_prepare": lambda _, reply: reply.success,
    "release_memory_occupation": lambda call, _: "kv_cache" in (call["obj"].tags or ["kv_cache"]),
    "plugin_weight_update": lambda call, reply: call["obj"].flush_cache and reply.success,
    **dict.fromkeys(
        (f"update_weights_from_{source}" for source in _WEIGHT_SOURCES),
        lambda call, reply: call["obj"].flush_cache and reply[0],
    ),
}


def with_cache(capacity: Capacity, setting: Callable[[str], Any], load: Any) -> Capacity:
    on_device = capacity.kv_cache_tokens
    if not on_device or setting("disable_radix_cache"):
        return capacity
    # The host tier keeps a copy of what is on the device, so the two do not add up.
    tokens = max(on_device, int(on_device * _host_ratio(setting, load)))
    return replace(capacity, prefix_cache_tokens=tokens, cache_block=setting("page_size") or 1)


def _host_ratio(setting: Callable[[str], Any], load: Any) -> float:
    """The size of HiCache's tier in host memory, in device caches."""
    is_only_a_buffer = setting("hicache_host_memory_mode") == "buffer_only"
    if not setting("enable_hierarchical_cache") or is_only_a_buffer:
        return 0
    if gigabytes := setting("hicache_size"):
        return float(gigabytes * 1e9 / (load.memory.kv_cache_gb * 2**30))
    return float(setting("hicache_ratio") or _DEFAULT_HOST_RATIO)
