"""An entry as one line. Both formats are pure ASCII, so no client's text can break a line,
forge one or steer a terminal."""

import json
import re
from collections.abc import Callable, Mapping

import msgspec

from .record import Record

Fields = Mapping[str, object] | Record

_PLAIN = re.compile(r"[\w./:@+-]+", re.ASCII)
_escaped = json.JSONEncoder(separators=(",", ":"), default=str).encode
_quick = msgspec.json.Encoder().encode


def as_json(time: str, event: str, fields: Fields) -> str:
    if isinstance(fields, Record):
        try:  # ten times as fast, but it escapes only what JSON requires
            encoded = _quick(fields).decode("ascii")
        except UnicodeError:
            encoded = "\x7f"
        if "\x7f" not in encoded:
            return f'{{"time":"{time}","event":"{event}",{encoded[1:]}'
    return _escaped({"time": time, "event": event, **_as_mapping(fields)})


def as_text(time: str, event: str, fields: Fields) -> str:
    """The time, the event, then `name=value` for each field that is known."""
    pairs = (
        f"{name}={value if isinstance(value, str) and _PLAIN.fullmatch(value) else _escaped(value)}"
        for name, value in _as_mapping(fields).items()
        if value is not None
    )
    return " ".join((time, event, *pairs))


def _as_mapping(fields: Fields) -> Mapping[str, object]:
    return msgspec.structs.asdict(fields) if isinstance(fields, Record) else fields


FORMATS: dict[str, Callable[[str, str, Fields], str]] = {"json": as_json, "text": as_text}
