"""The JSON bodies of the lease routes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from ..config import units
from ..protocols.prompt import UNREADABLE

MAX_BYTES = 4096
_DAY = 86_400


class _Field(NamedTuple):
    read: Callable[[object], Any]
    is_sane: Callable[[Any], bool]
    accepts: str


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(value)
    return value.strip()


_FIELDS = {
    "name": _Field(_text, lambda name: 0 < len(name) <= 100, "a text of 1 to 100 characters"),
    "memory": _Field(
        units.size, lambda size: 0 < size < 1 << 60, "a size above zero, such as 4GiB"
    ),
    "ttl": _Field(units.duration, lambda s: 0 < s <= 7 * _DAY, "a duration up to 168h, such as 5m"),
    "wait": _Field(units.duration, lambda s: 0 <= s <= _DAY, "a duration up to 24h, such as 30s"),
}


def read_fields(
    body: bytes, required: tuple[str, ...], optional: tuple[str, ...]
) -> dict[str, Any]:
    """Raises ValueError, with a message for the client."""
    try:
        given = msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf").strip() or b"{}")
    except UNREADABLE:
        given = None
    if not isinstance(given, dict):
        raise ValueError("The body must be a JSON object.")
    given = {units.folded(name): value for name, value in given.items() if value is not None}
    if unknown := sorted(given.keys() - {*required, *optional}):
        known = ", ".join((*required, *optional))
        raise ValueError(f"{unknown[0][:50]!a} is not a field. The fields are: {known}.")
    return {name: _read(name, given.get(name)) for name in (*required, *given)}


def _read(name: str, value: object) -> Any:
    field = _FIELDS[name]
    try:
        if field.is_sane(read := field.read(value)):
            return read
    except ValueError:
        pass
    problem = "is missing" if value is None else "is not usable"
    raise ValueError(f"`{name}` {problem}. It accepts {field.accepts}.")
