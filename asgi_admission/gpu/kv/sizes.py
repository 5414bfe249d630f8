"""What each kind of layer keeps for a sequence, and the sum over a model."""

import math
import re
from collections import Counter

from . import families
from .cache import KvCache, Window
from .config import Config
from .kinds import Kind, layer_kinds, window_of

_VALUE_BYTES = {"float64": 8, "float32": 4, "fp32": 4} | dict.fromkeys(
    ("bfloat16", "float16", "bf16", "fp16", "half", "auto"), 2
)
_STATE_BYTES = 4  # a recurrent state is summed in float32, whatever the model's type
_ATTENDING = (Kind.FULL, Kind.SLIDING, Kind.CHUNKED, Kind.FULL_AND_RECURRENT)
# Each of these keys changes the cache in a way that is not worked out here.
_UNSUPPORTED_KEYS = re.compile(
    r"^is_encoder_decoder$|^add_cross_attention$|^cross_attention_layers$|^compress_rat|^swa_"
    r"|^block_configs$|^num_key_value_heads_per_layer$|^use_cla$|^total_ut_steps$|^(num_)?loop"
    r"|^sparse_attention_config$|^number_of_conv_states$|^indexer_(head_dim|kv_heads)$"
    r"|^attention_other_setting$"
)


def cache_of(config: Config) -> KvCache:
    if config.family in families.UNSUPPORTED:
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
        if kind in (Kind.RECURRENT, Kind.FULL_AND_RECURRENT):
            state, convolved = _recurrent_values(layer)
            per_request += state * _STATE_BYTES + convolved * value_bytes
        if kind is Kind.CONVOLUTION:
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


def _layer(config: Config, index: int, kind: Kind) -> Config:
    """The config as it holds for one layer."""
    if per_layer := config.table("per_layer_config"):
        key = next((key for key in per_layer if key.isdecimal() and int(key) == index), None)
        return config if key is None else config.changed(config.changed(per_layer).table(key))
    if kind is not Kind.FULL or not config.get("global_head_dim"):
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
    if layer.get("num_key_value_heads") is None and layer.family in families.MULTI_HEAD:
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
