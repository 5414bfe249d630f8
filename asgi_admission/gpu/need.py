"""The device memory that a request needs: a fixed part, and its KV cache, layer by layer."""

import enum
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from ..config.settings import Settings
from ..gate.ticket import Ticket
from .model_config import (
    ALL_MAMBA,
    ALL_SLIDING,
    MULTI_HEAD,
    SLIDING_LAST,
    UNSUPPORTED,
    Config,
    load_config,
)


@dataclass(frozen=True, slots=True)
class Window:
    """All the layers that keep only this many of the latest tokens."""

    tokens: int
    per_token: int


@dataclass(frozen=True, slots=True)
class KvCache:
    """In bytes."""

    per_token: int  # past any window
    per_request: int = 0  # the state of Mamba and linear layers
    windows: tuple[Window, ...] = ()
    max_length: int | None = None  # in tokens
    value_bytes: int | None = None  # of one cached number

    def bytes_for(self, tokens: float) -> int:
        """Not capped at `max_length`, which a server can be told to exceed."""
        length = max(0, math.ceil(tokens))
        size = self.per_request + self.per_token * length
        for window in self.windows:
            size += window.per_token * min(length, window.tokens)
        return size


@dataclass(frozen=True)
class Need:
    fixed: int
    cache: KvCache | None

    @classmethod
    def from_settings(cls, settings: Settings) -> "Need":
        """Raises ModelError."""
        cache = None
        if settings.kv_bytes_per_token is not None:
            cache = KvCache(settings.kv_bytes_per_token)
        elif settings.model is not None:
            cache = read_model(settings.model)
        return cls(settings.request_memory or 0, cache)

    def of(self, ticket: Ticket) -> int:
        if ticket.declared_memory is not None:  # from `classify`
            return ticket.declared_memory
        size = ticket.size
        # Each choice is taken to keep its own copy of the prompt, as transformers does.
        prompts = max(size.prompts, 1) if ticket.declared_tokens is None else size.choices
        output = ticket.longest_output / size.choices
        if self.cache is not None and ticket.declared_tokens is None:
            output = min(output, self.cache.max_length or output)  # a cap that means "no cap"
        return self.for_length(ticket.cost.prompt / prompts + output, size.choices)

    def for_length(self, tokens: float, sequences: int = 1) -> int:
        return self.fixed + (sequences * self.cache.bytes_for(tokens) if self.cache else 0)


_MOST_LAYERS = 10_000


class Layer(enum.Enum):
    FULL = enum.auto()
    SLIDING = enum.auto()
    CHUNKED = enum.auto()
    RECURRENT = enum.auto()  # Mamba or linear attention
    FULL_AND_RECURRENT = enum.auto()
    CONVOLUTION = enum.auto()
    STATELESS = enum.auto()


_BY_NAME = {
    **dict.fromkeys(("full_attention", "attention"), Layer.FULL),
    **dict.fromkeys(("indexed_attention", "deepseek_sparse_attention"), Layer.FULL),
    **dict.fromkeys(("linear_attention", "mamba"), Layer.RECURRENT),
    **dict.fromkeys(("mlp", "moe"), Layer.STATELESS),
    "sliding_attention": Layer.SLIDING,
    "chunked_attention": Layer.CHUNKED,
    "hybrid": Layer.FULL_AND_RECURRENT,
    "conv": Layer.CONVOLUTION,
}
_BY_SIGN = {"*": Layer.FULL, "M": Layer.RECURRENT, "E": Layer.STATELESS, "-": Layer.STATELESS}
_BY_CODE = {"1": Layer.FULL, "0": Layer.RECURRENT}
# With one of these keys, a config that does not place its layers is not all plain attention.
_OTHER_LAYERS = re.compile(
    r"mamba|ssm|lru_|^linear_|^conv(1d|_kernel|_L)|^hybrid_|^block_types|^layer_group_size"
    r"|^(attention_)?window_size|^local_att"
)


def layer_kinds(config: Config) -> list[Layer]:
    for key, meanings in (("layer_types", _BY_NAME), ("attn_type_list", _BY_CODE)):
        if config.items(key):
            return _listed(config, key, config.items(key), meanings)
    if pattern := config.get("hybrid_override_pattern"):
        return _listed(config, "hybrid_override_pattern", str(pattern), _BY_SIGN)
    count = config.number("num_hidden_layers")
    if count > _MOST_LAYERS:
        raise config.bad("num_hidden_layers", "a plausible number")
    other, is_full = _recurrent_rule(config) or _window_rule(config)
    return [Layer.FULL if is_full(layer) else other for layer in range(count)]


def window_of(config: Config, kind: Layer) -> int | None:
    if kind is Layer.CHUNKED:
        return config.number("attention_chunk_size")
    if kind is Layer.SLIDING and config.switch("use_sliding_window", default=True):
        return config.number("sliding_window")
    return None


def _listed(
    config: Config, key: str, names: Iterable[object], meanings: Mapping[str, Layer]
) -> list[Layer]:
    try:
        kinds = [meanings[str(name)] for name in names]
    except KeyError as unknown:
        raise config.not_understood(f"its {key} has a layer of the kind {unknown}") from None
    count = config.number("num_hidden_layers", default=len(kinds))
    if count != len(kinds):
        raise config.not_understood(f"its {key} has {len(kinds)} layers, not {count}")
    return kinds


# The kind of the layers that are not full attention, and which ones are.
_Rule = tuple[Layer, Callable[[int], bool]]


def _recurrent_rule(config: Config) -> _Rule | None:
    if config.family in ALL_MAMBA:
        return Layer.RECURRENT, _none
    if config.family == "falcon_h1":
        return Layer.FULL_AND_RECURRENT, _none
    if config.get("full_attention_interval") is not None:
        return Layer.RECURRENT, _last_of_every(config.number("full_attention_interval"))
    if config.get("attn_layer_period") is not None:
        period = config.number("attn_layer_period")
        offset = config.number("attn_layer_offset", least=0)
        return Layer.RECURRENT, lambda layer: layer % period == offset
    if config.family == "bamba":
        return Layer.RECURRENT, config.items("attn_layer_indices").__contains__
    if config.items("full_attn_idxs"):
        return Layer.CONVOLUTION, config.items("full_attn_idxs").__contains__
    if config.family == "kimi_linear":
        linear = config.changed(config.table("linear_attn_config"))
        if from_one := linear.items("full_attn_layers"):
            return Layer.RECURRENT, lambda layer: layer + 1 in from_one
    config.refuse_any(_OTHER_LAYERS)
    return None


def _window_rule(config: Config) -> _Rule:
    if config.get("attention_chunk_size"):
        if has_rope := config.items("no_rope_layers"):
            return Layer.CHUNKED, lambda layer: has_rope[layer : layer + 1] != [1]
        return Layer.CHUNKED, _last_of_every(config.number("no_rope_layer_interval"))
    if not config.get("sliding_window") or not config.switch("use_sliding_window", default=True):
        return Layer.FULL, _none
    pattern = config.get("sliding_window_pattern")
    if isinstance(pattern, str) and pattern and set(pattern) <= set("LG"):
        last = config.number("num_hidden_layers") - 1
        return Layer.SLIDING, lambda layer: layer == last or pattern[layer % len(pattern)] == "G"
    if pattern is not None:
        return Layer.SLIDING, _last_of_every(config.number("sliding_window_pattern"))
    if config.family in SLIDING_LAST:
        first_sliding = config.number("max_window_layers", least=0)
        return Layer.SLIDING, lambda layer: layer < first_sliding
    if config.family in ALL_SLIDING or not config.family:
        return Layer.SLIDING, _none
    raise config.not_understood("it has a sliding_window, and does not say in which layers")


def _last_of_every(period: int) -> Callable[[int], bool]:
    return lambda layer: (layer + 1) % period == 0


def _none(layer: int) -> bool:
    return False


_VALUE_BYTES = {"float64": 8, "float32": 4, "fp32": 4} | dict.fromkeys(
    ("bfloat16", "float16", "bf16", "fp16", "half", "auto"), 2
)
_STATE_BYTES = 4  # a recurrent state is summed in float32, whatever the model's type
_ATTENDING = (Layer.FULL, Layer.SLIDING, Layer.CHUNKED, Layer.FULL_AND_RECURRENT)
# Each of these keys changes the cache in a way that is not worked out here.
_UNSUPPORTED_KEYS = re.compile(
    r"^is_encoder_decoder$|^add_cross_attention$|^cross_attention_layers$|^compress_rat|^swa_"
    r"|^block_configs$|^num_key_value_heads_per_layer$|^use_cla$|^total_ut_steps$|^(num_)?loop"
    r"|^sparse_attention_config$|^number_of_conv_states$|^indexer_(head_dim|kv_heads)$"
    r"|^attention_other_setting$"
)


def read_model(model: str) -> KvCache:
    """`model` is a `config.json`, its folder or a cached hub name. Raises ModelError."""
    config = Config(*load_config(model))
    if config.family in UNSUPPORTED:
        raise config.not_understood("this architecture is not supported")
    config.refuse_any(_UNSUPPORTED_KEYS)
    value_bytes = _value_bytes(config)
    kinds = layer_kinds(config)
    # The last layers of some models read the keys and values of earlier ones.
    with_own_cache = len(kinds) - config.number("num_kv_shared_layers", default=0, least=0)

    per_token: Counter[int | None] = Counter()  # by window
    per_request = 0
    for index, kind in enumerate(kinds[: max(0, with_own_cache)]):
        layer = _layer(config, index, kind)
        if kind in _ATTENDING:
            per_token[window_of(layer, kind)] += _attention_values(layer, index) * value_bytes
        if kind in (Layer.RECURRENT, Layer.FULL_AND_RECURRENT):
            state, convolved = _recurrent_values(layer)
            per_request += state * _STATE_BYTES + convolved * value_bytes
        if kind is Layer.CONVOLUTION:
            past_inputs = layer.number("conv_L_cache") - 1
            per_request += layer.number("hidden_size") * past_inputs * value_bytes
    if not per_token and not per_request:
        raise config.not_understood("none of its layers keeps a cache")
    windows = tuple(Window(tokens, size) for tokens, size in per_token.items() if tokens)
    return KvCache(per_token[None], per_request, windows, _max_length(config), value_bytes)


def _value_bytes(config: Config) -> int:
    name = str(config.get("dtype") or "auto").lower().removeprefix("torch.")
    if name not in _VALUE_BYTES:
        raise config.bad("dtype", "bfloat16, float16 or float32")
    return _VALUE_BYTES[name]


def _layer(config: Config, index: int, kind: Layer) -> Config:
    """The config as it holds for one layer."""
    if per_layer := config.table("per_layer_config"):
        key = next((key for key in per_layer if key.isdecimal() and int(key) == index), None)
        return config if key is None else config.changed(config.changed(per_layer).table(key))
    if kind is not Layer.FULL or not config.get("global_head_dim"):
        return config
    shape = {"head_dim": config.number("global_head_dim")}
    if config.get("num_global_key_value_heads") and config.switch("attention_k_eq_v", True):
        shape["num_key_value_heads"] = config.number("num_global_key_value_heads")
    return config.changed(shape)


def _attention_values(layer: Config, index: int) -> int:
    """For each token."""
    if layer.get("kv_lora_rank") is not None and layer.switch("use_mla", default=True):
        latent = layer.number("kv_lora_rank") + layer.number("qk_rope_head_dim", least=0)
        shares_an_index = layer.items("indexer_types")[index : index + 1] == ["shared"]
        return latent + (0 if shares_an_index else layer.number("index_head_dim", 0, least=0))
    if layer.get("index_head_dim"):
        raise layer.not_understood("the effect of its index_head_dim is not known")
    key_size = _head_dim(layer)
    return _kv_heads(layer) * (key_size + layer.number("v_head_dim", default=key_size))


def _head_dim(layer: Config) -> int:
    for key in ("head_dim", "attention_head_dim"):
        if layer.get(key) is not None:
            return layer.number(key)
    heads = layer.number("num_attention_heads")
    size, rest = divmod(layer.number("hidden_size"), heads)
    if rest:
        raise layer.not_understood("it has no head_dim, and its heads do not divide hidden_size")
    return size


def _kv_heads(layer: Config) -> int:
    # transformers repeats the heads of Falcon's newer layers before it caches them.
    if layer.switch("new_decoder_architecture"):
        return layer.number("num_attention_heads")
    if layer.switch("multi_query"):
        return 1
    if layer.get("num_key_value_heads") is None and layer.family in MULTI_HEAD:
        return layer.number("num_attention_heads")
    return layer.number("num_key_value_heads")


def _recurrent_values(layer: Config) -> tuple[int, int]:
    """Those of the state, and of the past inputs that its convolution still needs."""
    if layer.get("linear_num_value_heads"):  # gated DeltaNet
        key_size = layer.number("linear_key_head_dim")
        keys = layer.number("linear_num_key_heads") * key_size
        values = layer.number("linear_num_value_heads") * layer.number("linear_value_head_dim")
        return values * key_size, (2 * keys + values) * (layer.number("linear_conv_kernel_dim") - 1)
    if layer.family == "kimi_linear":
        return _kimi_values(layer)
    if layer.family.startswith("minimax"):  # lightning attention
        return layer.number("num_attention_heads") * _head_dim(layer) ** 2, 0
    if layer.get("mamba_d_state"):
        return _mamba_values(layer)
    raise layer.not_understood("it does not give the size of its recurrent layers' state")


def _kimi_values(layer: Config) -> tuple[int, int]:
    stated = layer.table("linear_attn_config")
    heads = layer.number("linear_num_heads", stated.get("num_heads"))
    size = layer.number("linear_head_dim", stated.get("head_dim"))
    kernel = layer.number("linear_conv_kernel_dim", stated.get("short_conv_kernel_size"))
    return heads * size * size, 3 * heads * size * (kernel - 1)


def _mamba_values(layer: Config) -> tuple[int, int]:
    if layer.get("mamba_n_heads") and layer.get("mamba_d_head") not in (None, "auto"):
        width = layer.number("mamba_n_heads") * layer.number("mamba_d_head")
    elif layer.get("mamba_d_ssm"):
        width = layer.number("mamba_d_ssm")
    else:
        width = layer.number("mamba_expand") * layer.number("hidden_size")
    depth = layer.number("mamba_d_state")
    groups = layer.number("mamba_n_groups", default=0, least=0)  # only Mamba-2 has them
    return width * depth, (width + 2 * groups * depth) * (layer.number("mamba_d_conv") - 1)


def _max_length(config: Config) -> int | None:
    if not config.get("max_position_embeddings"):
        return None
    length = config.number("max_position_embeddings")
    # Some configs state the length before their rope is stretched. Gemma 3's states it after.
    rope = config.changed(config.table("rope_scaling") or config.table("rope_parameters"))
    method, factor = rope.get("rope_type") or rope.get("type"), rope.get("factor")
    is_stretched = method in ("yarn", "linear", "dynamic") and config.family != "gemma3_text"
    if is_stretched and isinstance(factor, int | float) and math.isfinite(factor):
        return max(length, int(rope.number("original_max_position_embeddings", length) * factor))
    return length
