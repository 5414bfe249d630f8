"""An entry as one line. Both formats are pure ASCII, so no client's text can break a line,
forge one or steer a terminal."""

import json
import re
from collections.abc import Callable, Mapping

Entry = Mapping[str, object]

_PLAIN = re.compile(r"[\w./:@+-]+", re.ASCII)
_encode = json.JSONEncoder(separators=(",", ":"), default=str).encode


def as_json(entry: Entry) -> str:
    return _encode(entry)


def as_text(entry: Entry) -> str:
    """The time, the event, then `name=value` for each field that is known."""
    pairs = (
        f"{name}={value if isinstance(value, str) and _PLAIN.fullmatch(value) else _encode(value)}"
        for name, value in entry.items()
        if value is not None and name not in ("time", "event")
    )
    return " ".join((str(entry["time"]), str(entry["event"]), *pairs))


FORMATS: dict[str, Callable[[Entry], str]] = {"json": as_json, "text": as_text}
