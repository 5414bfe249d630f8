"""Finds a model's `config.json` and reads it as transformers would. Nothing is downloaded."""

import json
import os
import re
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

# What transformers knows of a `model_type` and a config need not say.

# The usual name of a key, and what other families call it.
SYNONYMS = {
    "num_hidden_layers": ("n_layer", "n_layers"),
    "num_attention_heads": ("n_head", "n_heads"),
    "hidden_size": ("n_embd", "n_embed", "d_model"),
    "head_dim": ("kv_channels",),
    "max_position_embeddings": ("n_positions", "max_seq_len", "seq_length", "model_max_length"),
    "dtype": ("torch_dtype",),
    "layer_types": ("layers_block_type",),
    "sliding_window_pattern": ("_sliding_window_pattern", "global_attn_every_n_layers"),
    "mamba_n_heads": ("mamba_num_heads",),
    "mamba_d_head": ("mamba_head_dim",),
    "mamba_d_state": ("ssm_state_size", "state_size"),
    "mamba_d_conv": ("conv_kernel",),
    "mamba_n_groups": ("n_groups",),
    "mamba_expand": ("expand",),
}

# Each head has its own keys and values, unless the config says otherwise.
MULTI_HEAD = frozenset(
    {"llama", "gpt2", "gpt_neox", "gptj", "opt", "bloom", "codegen", "phi", "phi3", "olmo"}
    | {"olmo2", "cohere", "persimmon", "biogpt", "falcon", "gpt_bigcode", "qwen", "baichuan"}
)
# A `sliding_window` holds for every layer. In other families it may hold for only some.
ALL_SLIDING = frozenset(
    {"mistral", "mixtral", "ministral", "ministral3", "phi3", "phi4mm", "phi4_multimodal"}
    | {"phimoe", "starcoder2", "qwen3_moe"}
)
# The first `max_window_layers` layers are full, and the rest slide.
SLIDING_LAST = frozenset(
    {"qwen2", "qwen3", "qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text", "dots1"}
)
ALL_MAMBA = frozenset({"mamba", "mamba2", "falcon_mamba"})
# They look ordinary, and their caches are not.
UNSUPPORTED = frozenset(
    {"mimo_v2_flash", "longcat_flash", "zamba", "zamba2", "zaya", "hrm_text", "moshi"}
)

_GEMMA = {"head_dim": 256}
_QWEN = {"use_sliding_window": False}
_QWEN_LINEAR = {"head_dim": 256, "full_attention_interval": 4}
_GEMMA_4 = _GEMMA | {"global_head_dim": 512, "sliding_window_pattern": 6}
DEFAULTS: dict[str, dict[str, Any]] = {
    "cohere2": {"sliding_window": 4096, "sliding_window_pattern": 4},
    "falcon": {"multi_query": True},
    "gemma": _GEMMA,
    "gemma2": _GEMMA | {"sliding_window": 4096, "sliding_window_pattern": 2},
    "gemma3_text": _GEMMA | {"sliding_window": 4096, "sliding_window_pattern": 6},
    "gemma3n_text": _GEMMA | {"sliding_window_pattern": 5, "num_kv_shared_layers": 15},
    "gemma4_text": _GEMMA_4,
    "gemma4_unified_text": _GEMMA_4,
    "gpt_bigcode": {"multi_query": True},
    "gpt_oss": {"head_dim": 64, "sliding_window": 128, "sliding_window_pattern": 2},
    "llama4_text": {"head_dim": 128, "attention_chunk_size": 8192, "no_rope_layer_interval": 4},
    "mistral": {"sliding_window": 4096},
    "olmo3": {"sliding_window": 4096, "sliding_window_pattern": 4},
    "qwen2": _QWEN,
    "qwen2_moe": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "qwen3_moe": _QWEN,
    "qwen3_next": _QWEN_LINEAR,
    "qwen3_5_text": _QWEN_LINEAR,
    "qwen3_5_moe_text": _QWEN_LINEAR,
}

# Inside a `text_config`, transformers used to leave out whatever equalled its default.
_SHAPE = (
    "num_hidden_layers",
    "hidden_size",
    "num_attention_heads",
    "num_key_value_heads",
    "max_position_embeddings",
)
NESTED_DEFAULTS: dict[str, dict[str, Any]] = {
    family: dict(zip(_SHAPE, shape, strict=True))
    for family, shape in {
        "llama": (32, 4096, 32, None, 2048),
        "mistral": (32, 4096, 32, 8, 131072),
        "qwen2": (32, 4096, 32, 32, 32768),
        "gemma": (28, 3072, 16, 16, 8192),
        "gemma2": (26, 2304, 8, 4, 8192),
        "gemma3_text": (26, 2304, 8, 4, 131072),
    }.items()
}


_HUB_NAME = re.compile(r"([\w-][\w.-]*/)?[\w-][\w.-]*")
_LARGEST_CONFIG = 32 << 20  # so that a path to the weights is not read into memory


class ModelError(ValueError):
    """Its message names the model and the cause."""


def load_config(model: str) -> tuple[Path, dict[str, Any]]:
    try:
        path = _find(model)
        too_large = path.stat().st_size > _LARGEST_CONFIG
        if too_large or path.suffix.lower() in (".gguf", ".safetensors", ".bin"):
            raise ModelError(
                f"{path} is not a config.json. Name that file, or set ADMISSION_KV_BYTES_PER_TOKEN."
            )
        content = path.read_bytes()
    except OSError as error:
        raise ModelError(f"The model {model!r} cannot be read: {error}.") from error
    try:
        # Not msgspec: transformers writes `Infinity` into some configs.
        values = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(values, dict):
        raise ModelError(f"{path} is not a model's config: it holds no JSON object.")
    return path, values


def _find(model: str) -> Path:
    path = Path(os.path.expanduser(model))
    if path.is_file():
        return path
    if (path / "config.json").is_file():
        return path / "config.json"
    is_hub_name = _HUB_NAME.fullmatch(model) and not model.endswith(".json")
    if is_hub_name and (cached := _cached(model)):
        return cached
    if path.is_dir():
        raise ModelError(f"The model's folder {path} has no config.json.")
    also = f", and it is not in the hub's cache, {_hub_cache()}" if is_hub_name else ""
    raise ModelError(f"The model {model!r} was not found: there is no such file or folder{also}.")


def _cached(name: str) -> Path | None:
    wanted = "models--" + name.replace("/", "--")
    # The hub ignores the case of a name, and the cache keeps it as it was typed.
    folders = [f for f in _hub_cache().glob("models--*") if f.name.lower() == wanted.lower()]
    for folder in sorted(folders, key=lambda folder: folder.name != wanted):
        configs = {
            path.parent.name: path
            for path in folder.glob("snapshots/*/config.json")
            if path.exists()
        }
        main = folder / "refs" / "main"
        revision = main.read_text(errors="replace").strip() if main.is_file() else None
        if revision in configs:
            return configs[revision]
        if len({path.read_bytes() for path in configs.values()}) > 1:
            raise ModelError(
                f"The cached revisions of {name} differ, and none is main. "
                f"Name one of the folders in {folder / 'snapshots'}."
            )
        if configs:
            return next(iter(configs.values()))
    return None


def _hub_cache() -> Path:
    variable = os.environ.get
    home = variable("HF_HOME") or f"{variable('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    cache = variable("HF_HUB_CACHE") or variable("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expandvars(os.path.expanduser(cache)))


_WRAPPERS = ("text_config", "llm_config", "language_config", "thinker_config")


class Config:
    """The language model's part. A key that is null counts as absent, and has no default."""

    def __init__(self, path: Path, values: Mapping[str, Any]) -> None:
        self._path = path
        stated = _unwrapped(_with_usual_names(values))
        self.family = str(stated.get("model_type") or "")
        self._values: dict[str, Any] = DEFAULTS.get(self.family, {}) | stated

    def changed(self, values: Mapping[str, Any]) -> "Config":
        return Config(self._path, {**self._values, **values})

    def get(self, key: str) -> Any:
        return self._values.get(key)

    def number(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = default if self.get(key) is None else self.get(key)
        if value is None:
            raise self.not_understood(f"it has no {key}")
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int or value < least:
            raise self.bad(key, f"a whole number, {least} or more")
        return value

    def switch(self, key: str, default: bool = False) -> bool:
        if self.get(key) not in (None, True, False):
            raise self.bad(key, "true or false")
        return default if self.get(key) is None else bool(self.get(key))

    def items(self, key: str) -> list[Any]:
        if not isinstance(self.get(key), list | None):
            raise self.bad(key, "a list")
        return self.get(key) or []

    def table(self, key: str) -> dict[str, Any]:
        if not isinstance(self.get(key), dict | None):
            raise self.bad(key, "an object")
        return self.get(key) or {}

    def refuse_any(self, keys: re.Pattern[str]) -> None:
        for key, value in self._values.items():
            if value and keys.search(key):
                raise self.not_understood(f"the effect of its {key} is not known")

    def bad(self, key: str, expected: str) -> ModelError:
        return self.not_understood(f"its {key} is {reprlib.repr(self.get(key))}, not {expected}")

    def not_understood(self, why: str) -> ModelError:
        family = f" ({self.family})" if self.family else ""
        return ModelError(
            f"The KV cache of {self._path}{family} cannot be worked out: {why}. "
            "Set ADMISSION_KV_BYTES_PER_TOKEN instead."
        )


def _with_usual_names(values: Mapping[str, Any]) -> dict[str, Any]:
    renamed = dict(values)
    for usual, others in SYNONYMS.items():
        for other in others:
            if renamed.get(usual) is None and values.get(other) is not None:
                renamed[usual] = values[other]
    return renamed


def _unwrapped(outer: dict[str, Any]) -> dict[str, Any]:
    for key in _WRAPPERS:
        if outer.get(key) and isinstance(outer[key], dict):
            inner = _with_usual_names(outer[key])
            # A model is loaded in the outer type, whatever its parts were saved in.
            inner["dtype"] = outer.get("dtype") or inner.get("dtype")
            return _unwrapped(NESTED_DEFAULTS.get(str(inner.get("model_type")), {}) | inner)
    return outer
