"""What kind each layer is. Families say so in many ways."""

import enum
import re
from collections.abc import Callable, Iterable, Mapping

from . import families
from .config import Config

_MOST_LAYERS = 10_000


class Kind(enum.Enum):
    FULL = enum.auto()
    SLIDING = enum.auto()
    CHUNKED = enum.auto()
    RECURRENT = enum.auto()  # Mamba or linear attention
    FULL_AND_RECURRENT = enum.auto()
    CONVOLUTION = enum.auto()
    STATELESS = enum.auto()


_BY_NAME = {
    **dict.fromkeys(("full_attention", "attention"), Kind.FULL),
    **dict.fromkeys(("indexed_attention", "deepseek_sparse_attention"), Kind.FULL),
    **dict.fromkeys(("linear_attention", "mamba"), Kind.RECURRENT),
    **dict.fromkeys(("mlp", "moe"), Kind.STATELESS),
    "sliding_attention": Kind.SLIDING,
    "chunked_attention": Kind.CHUNKED,
    "hybrid": Kind.FULL_AND_RECURRENT,
    "conv": Kind.CONVOLUTION,
}
_BY_SIGN = {"*": Kind.FULL, "M": Kind.RECURRENT, "E": Kind.STATELESS, "-": Kind.STATELESS}
_BY_CODE = {"1": Kind.FULL, "0": Kind.RECURRENT}
# With one of these keys, a config that does not place its layers is not all plain attention.
_OTHER_LAYERS = re.compile(
    r"mamba|ssm|lru_|^linear_|^conv(1d|_kernel|_L)|^hybrid_|^block_types|^layer_group_size"
    r"|^(attention_)?window_size|^local_att"
)


def layer_kinds(config: Config) -> list[Kind]:
    for key, meanings in (("layer_types", _BY_NAME), ("attn_type_list", _BY_CODE)):
        if config.items(key):
            return _listed(config, key, config.items(key), meanings)
    if pattern := config.get("hybrid_override_pattern"):
        return _listed(config, "hybrid_override_pattern", str(pattern), _BY_SIGN)
    count = config.number("num_hidden_layers")
    if count > _MOST_LAYERS:
        raise config.bad("num_hidden_layers", "a plausible number")
    other, is_full = _recurrent_rule(config) or _window_rule(config)
    return [Kind.FULL if is_full(layer) else other for layer in range(count)]


def window_of(config: Config, kind: Kind) -> int | None:
    if kind is Kind.CHUNKED:
        return config.number("attention_chunk_size")
    if kind is Kind.SLIDING and config.switch("use_sliding_window", default=True):
        return config.number("sliding_window")
    return None


def _listed(
    config: Config, key: str, names: Iterable[object], meanings: Mapping[str, Kind]
) -> list[Kind]:
    try:
        kinds = [meanings[str(name)] for name in names]
    except KeyError as unknown:
        raise config.not_understood(f"its {key} has a layer of the kind {unknown}") from None
    count = config.number("num_hidden_layers", default=len(kinds))
    if count != len(kinds):
        raise config.not_understood(f"its {key} has {len(kinds)} layers, not {count}")
    return kinds


# The kind of the layers that are not full attention, and which ones are.
_Rule = tuple[Kind, Callable[[int], bool]]


def _recurrent_rule(config: Config) -> _Rule | None:
    if config.family in families.ALL_MAMBA:
        return Kind.RECURRENT, _none
    if config.family == "falcon_h1":
        return Kind.FULL_AND_RECURRENT, _none
    if config.get("full_attention_interval") is not None:
        return Kind.RECURRENT, _last_of_every(config.number("full_attention_interval"))
    if config.get("attn_layer_period") is not None:
        period = config.number("attn_layer_period")
        offset = config.number("attn_layer_offset", least=0)
        return Kind.RECURRENT, lambda layer: layer % period == offset
    if config.family == "bamba":
        return Kind.RECURRENT, config.items("attn_layer_indices").__contains__
    if config.items("full_attn_idxs"):
        return Kind.CONVOLUTION, config.items("full_attn_idxs").__contains__
    if config.family == "kimi_linear":
        linear = config.changed(config.table("linear_attn_config"))
        if from_one := linear.items("full_attn_layers"):
            return Kind.RECURRENT, lambda layer: layer + 1 in from_one
    config.refuse_any(_OTHER_LAYERS)
    return None


def _window_rule(config: Config) -> _Rule:
    if config.get("attention_chunk_size"):
        if has_rope := config.items("no_rope_layers"):
            return Kind.CHUNKED, lambda layer: has_rope[layer : layer + 1] != [1]
        return Kind.CHUNKED, _last_of_every(config.number("no_rope_layer_interval"))
    if not config.get("sliding_window") or not config.switch("use_sliding_window", default=True):
        return Kind.FULL, _none
    pattern = config.get("sliding_window_pattern")
    if isinstance(pattern, str) and pattern and set(pattern) <= set("LG"):
        last = config.number("num_hidden_layers") - 1
        return Kind.SLIDING, lambda layer: layer == last or pattern[layer % len(pattern)] == "G"
    if pattern is not None:
        return Kind.SLIDING, _last_of_every(config.number("sliding_window_pattern"))
    if config.family in families.SLIDING_LAST:
        first_sliding = config.number("max_window_layers", least=0)
        return Kind.SLIDING, lambda layer: layer < first_sliding
    if config.family in families.ALL_SLIDING or not config.family:
        return Kind.SLIDING, _none
    raise config.not_understood("it has a sliding_window, and does not say in which layers")


def _last_of_every(period: int) -> Callable[[int], bool]:
    return lambda layer: (layer + 1) % period == 0


def _none(layer: int) -> bool:
    return False
