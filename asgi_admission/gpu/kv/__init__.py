"""The size of a model's KV cache, worked out from its `config.json`."""

from .cache import KvCache
from .config import Config
from .files import ModelError, load_config
from .sizes import cache_of

__all__ = ["KvCache", "ModelError", "read_model"]


def read_model(model: str) -> KvCache:
    """`model` is a `config.json`, its folder or a cached hub name. Raises ModelError."""
    return cache_of(Config(*load_config(model)))
