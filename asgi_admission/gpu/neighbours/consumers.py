"""The consumers file. No error repeats an address, which may hold a credential."""

import difflib
import os
import re
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx

from ...config import units

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


class ConsumersError(ValueError):
    """Its message names the file, the entry and the key."""


@dataclass(frozen=True, slots=True)
class Consumer:
    name: str
    kind: str
    url: str = field(default="", repr=False)  # this and the next two are whole URLs, or empty
    unload: str = field(default="", repr=False)
    busy: str = field(default="", repr=False)
    unit: str = ""
    user: bool = False
    restore_after: float | None = None
    can_coexist_with: frozenset[str] = frozenset()  # folded


_REQUIRED = {
    "ollama": ("url",),
    "comfyui": ("url",),
    "systemd": ("unit",),
    "http": ("url", "unload"),
}
_ANY_KIND = ("kind", "url", "busy", "can_coexist_with")
_ONLY_FOR = {"unload": "http", "unit": "systemd", "user": "systemd", "restore_after": "systemd"}
# No wildcard, and nothing that systemctl would take for an option or a path.
_UNIT = re.compile(r"\w[\w:.@\\-]{0,254}", re.ASCII)
_HOST = re.compile(r"[\w.:-]+", re.ASCII)
_HAS_HOST = re.compile(r"\w+://|[^/?]*:\d+(/|$)")


def load_consumers(path: str | os.PathLike[str] | Mapping[str, Any]) -> tuple[Consumer, ...]:
    if isinstance(path, Mapping):  # the [consumers.*] tables of the settings' own file
        return _consumers({"consumers": path})
    try:
        return _consumers(tomllib.loads(Path(path).expanduser().read_text(encoding="utf-8-sig")))
    except OSError as error:
        problem = f"cannot be read ({error.strerror})"
    except UnicodeDecodeError:
        problem = "is not UTF-8 text; save it as UTF-8"
    except tomllib.TOMLDecodeError as error:
        problem = f"is not valid TOML: {error}"
    except ConsumersError as error:
        problem = str(error)
    raise ConsumersError(f"{os.fspath(path)}: {problem}")


def _consumers(document: Mapping[str, object]) -> tuple[Consumer, ...]:
    entries: list[tuple[str, object]] = []
    for written, table in document.items():
        _known_key(written, ("consumers",))
        if not isinstance(table, dict):
            raise ConsumersError("each consumer must be a table, [consumers.NAME]")
        entries += table.items()
    found: list[Consumer] = []
    for name, entry in entries:
        try:
            consumer = _consumer(name, entry)
            for earlier in found:
                _check_distinct(consumer, earlier)
        except ConsumersError as error:
            raise ConsumersError(f"[consumers.{name}]: {error}") from None
        found.append(consumer)
    return tuple(found)


def _consumer(name: str, entry: object) -> Consumer:
    if not isinstance(entry, dict):
        raise ConsumersError("each consumer must be a table, [consumers.NAME]")
    if units.folded(name) in ("", "self"):
        raise ConsumersError('needs another name ("self" stands for this server)')
    values: dict[str, Any] = {}
    for written, value in entry.items():
        if (key := _known_key(written, _FORMS)) in values:
            raise ConsumersError(f"key {key!r} is given twice, in different spellings")
        values[key] = _read(key, value)
    kind = values.get("kind", "")
    for key in ("kind", *_REQUIRED.get(kind, ())):
        if key not in values:
            raise ConsumersError(f"missing key {key!r}, which takes {_FORMS[key][1]}")
    for key in values:
        if key not in _ANY_KIND and _ONLY_FOR[key] != kind:
            raise ConsumersError(f"key {key!r} is only for the kind {_ONLY_FOR[key]}, not {kind}")
    for key in ("unload", "busy"):
        if values.get(key, "").startswith("/"):
            if "url" not in values:
                raise ConsumersError(f"key {key!r} is a path, so add 'url' or give a whole URL")
            values[key] = values["url"] + values[key]
    return Consumer(name, **values)


def _check_distinct(one: Consumer, other: Consumer) -> None:
    if units.folded(one.name) == units.folded(other.name):
        same = "name"
    elif one.unit and (one.unit, one.user) == (other.unit, other.user):
        same = "'unit'"
    elif one.kind == other.kind == "ollama" and one.url == other.url:
        same = "'url'"
    else:
        return
    raise ConsumersError(f"has the same {same} as [consumers.{other.name}]")


def _known_key(written: str, known: Collection[str]) -> str:
    if (key := units.folded(written)) in known:
        return key
    nearest = difflib.get_close_matches(key, known, n=1)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"expected {', '.join(known)}"
    raise ConsumersError(f"unknown key {written!r}; {hint}")


def _read(key: str, value: object) -> object:
    form, accepted = _FORMS[key]
    try:
        return form(value)
    except (ValueError, httpx.InvalidURL):
        shown = "" if key in ("url", "unload", "busy") else f", not {value!r}"
        raise ConsumersError(f"key {key!r} takes {accepted}{shown}") from None


def _text(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError
    return value.strip()


def _kind(value: object) -> str:
    if (kind := units.folded(_text(value))) not in _REQUIRED:
        raise ValueError
    return kind


def _whole_url(text: str) -> httpx.URL:
    url = httpx.URL(text if "://" in text else f"http://{text}")
    is_port = url.port is None or 0 < url.port < 65536
    if url.scheme not in ("http", "https") or not _HOST.fullmatch(url.host) or not is_port:
        raise ValueError
    return url


def _base_url(value: object) -> str:
    url = _whole_url(_text(value))
    # A bare port would be read as a host, and "http:/host" as the host "http".
    if url.query or url.fragment or url.host.isdigit() or url.host in ("http", "https"):
        raise ValueError
    return str(url).rstrip("/")


def _endpoint(value: object) -> str:
    text = _text(value)
    if re.search(r"\s", text):
        raise ValueError
    return str(_whole_url(text) if _HAS_HOST.match(text) else httpx.URL("/" + text.lstrip("/")))


def _unit(value: object) -> str:
    if not _UNIT.fullmatch(unit := _text(value)):
        raise ValueError
    return unit


def _flag(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "1", "false", "no", "0"):
        raise ValueError
    return word in ("true", "yes", "1")


def _names(value: object) -> frozenset[str]:
    items = [item for item in value.split(",") if item] if isinstance(value, str) else value
    if not isinstance(items, list):
        raise ValueError
    return frozenset(units.folded(_text(item)) for item in items)


_FORMS: dict[str, tuple[Callable[[object], object], str]] = {
    "kind": (_kind, "ollama, comfyui, systemd or http"),
    "url": (_base_url, 'an http or https URL with no query, such as "http://127.0.0.1:8766"'),
    "unload": (_endpoint, 'a path such as "/api/unload", or a whole URL'),
    "busy": (_endpoint, 'a path such as "/api/busy", or a whole URL'),
    "unit": (_unit, 'the name of one unit, such as "whisper.service"'),
    "user": (_flag, "true or false"),
    "restore_after": (units.duration, 'a duration such as "10m"'),
    "can_coexist_with": (_names, 'a list of names such as ["self"]'),
}
