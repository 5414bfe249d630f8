"""The forgiving forms of a setting's value. Each raises ValueError for what it cannot read."""

import json
import math
import re
from collections.abc import Mapping
from datetime import timedelta

from .keys import is_credential_header, is_digest
from .routes import normal_route

_SECONDS = {
    **dict.fromkeys(("ms", "msec", "millisecond", "milliseconds"), 0.001),
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hour", "hours"), 3600),
}
_BYTES = {"": 1, "b": 1, "bytes": 1} | {
    letter + suffix: base ** (power + 1)
    for power, letter in enumerate("kmgt")
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_TOKENS = {"": 1, "tokens": 1, "k": 1000, "m": 1000_000}
_THOUSANDS_COMMA = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
_QUANTITY = re.compile(r"\+?((?:\d[\d_]*\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*([a-z]*)")
_END_OF_A_WEIGHT = re.compile(r"""(=\s*["']?[\d.]+["']*)[;|&\s]+""")
_QUOTES = ('""', "''", "\u201c\u201d", "\u2018\u2019")


def unquoted(text: str) -> str:
    text = text.strip()
    while len(text) >= 2 and text[0] + text[-1] in _QUOTES and text[0] not in text[1:-1]:
        text = text[1:-1].strip()
    return text


def from_json(text: str) -> object:
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError from None


def folded(name: str) -> str:
    return name.strip().lower().replace("-", "_")


def choice(value: object) -> object:
    return folded(value) if isinstance(value, str) else value


def whole_number(value: object) -> int:
    read = number(value)
    if read != int(read):
        raise ValueError(value)
    return int(read)


def integer(value: object) -> int:
    text = unquoted(str(value))
    return -whole_number(text[1:]) if text.startswith("-") else whole_number(text)


def number(value: object) -> float:
    return _quantity(value, {"": 1})


def duration(value: object) -> float:
    return value.total_seconds() if isinstance(value, timedelta) else _quantity(value, _SECONDS)


def size(value: object) -> int:
    return round(_quantity(value, _BYTES))


def tokens_or_off(value: object) -> int | str:
    if _means_off(value) and str(value) != "0":
        return "off"
    tokens = round(_quantity(_THOUSANDS_COMMA.sub("", str(value)), _TOKENS), 3)
    if tokens < 1:
        raise ValueError(value)
    return whole_number(tokens)


def routes(value: object) -> tuple[str, ...]:
    return tuple(normal_route(item) for item in _items(value))


def weights(value: object) -> dict[str, float]:
    if isinstance(value, str) and value.startswith("{"):
        value = from_json(value)
    elif isinstance(value, str) and not value.startswith("["):
        value = _END_OF_A_WEIGHT.sub(r"\1,", value)  # `gold=4;free=1` is two tenants
    if isinstance(value, Mapping):
        pairs = [(str(name), weight) for name, weight in value.items()]
    else:
        pairs = [item.rpartition("=")[::2] for item in _items(value)]
    read = {unquoted(name).lower(): number(weight) for name, weight in pairs}
    if "" in read or len(read) != len(pairs) or not all(read.values()):
        raise ValueError(value)
    return read


def names(value: object) -> tuple[str, ...]:
    items = _items(value.replace(";", ",") if isinstance(value, str) else value)
    return tuple(dict.fromkeys(item.lower() for item in items))


def digests(value: object) -> tuple[str, ...]:
    if not all(map(is_digest, read := names(value))):
        raise ValueError
    return read


def header_values(value: object) -> dict[str, str]:
    if isinstance(value, str):
        value = from_json(value) if value.startswith("{") else value.replace(";", ",")
    if isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        pairs = [tuple(re.split("[=:]", item, maxsplit=1)) for item in _items(value)]
    if not all(isinstance(text, str | int) for _, text in pairs):
        raise ValueError
    read = {header_name(unquoted(str(name))): unquoted(str(text)).lower() for name, text in pairs}
    secrets = (text for name, text in read.items() if is_credential_header(name))
    if len(read) != len(pairs) or not all(read.values()) or not all(map(is_digest, secrets)):
        raise ValueError
    return read


def function_name(value: object) -> str:
    module, _, function = (part.strip() for part in str(value).partition(":"))
    if not all(part.isidentifier() for part in f"{module}.{function}".split(".")):
        raise ValueError(value)
    return f"{module}:{function}"


def header_name(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[\w.-]+", value, re.ASCII):
        raise ValueError(value)
    return folded(value).replace("_", "-")


def log_target(value: object) -> object:
    if choice(value) in ("_", "off", "on", "none", "null", "false", "true", "no", "yes", "0", "1"):
        raise ValueError(value)  # nobody means a file of that name
    named = isinstance(value, str) and value.lower() in ("stderr", "stdout", "logging")
    return choice(value) if named else value


def store_url(value: object) -> str:
    scheme, _, rest = str(value).partition("://")
    if scheme.lower() not in ("file", "redis", "rediss", "redis+sentinel") or not rest:
        raise ValueError(scheme)
    return f"{scheme.lower()}://{rest}"


def path_prefix(value: object) -> str:
    if _means_off(value):
        return "off"
    if not isinstance(value, str) or not re.fullmatch(r"/?([\w.~-]+/)*[\w.~-]*", value, re.ASCII):
        raise ValueError(value)
    return "/" + value.strip("/")


def bearer_token(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[!-~]+", value):
        raise ValueError
    return value


def _means_off(value: object) -> bool:
    return value is False or choice(value) in ("off", "false", "no", "none", "0")


def _quantity(value: object, units: Mapping[str, float]) -> float:
    found = _QUANTITY.fullmatch(unquoted(str(value)).lower())
    if found is None or found[2] not in units or math.isinf(float(found[1]) * units[found[2]]):
        raise ValueError(value)
    return float(found[1]) * units[found[2]]


def _items(value: object) -> list[str]:
    if isinstance(value, str):
        value = from_json(value) if value.startswith("[") else re.split(r"[,\n]", value)
    if not isinstance(value, list | tuple | set) or not all(isinstance(v, str) for v in value):
        raise ValueError(value)
    return [item for item in map(unquoted, value) if item]
