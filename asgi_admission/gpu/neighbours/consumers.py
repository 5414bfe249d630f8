"""The `[consumers.*]` tables. No error repeats an address, which may hold a credential."""

import difflib
import os
import re
from collections.abc import Collection, Mapping
from typing import Annotated, Literal

import httpx
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    StringConstraints,
    ValidationError,
)

from ...config import units
from ...config.sources import SettingsError, read_toml

_REQUIRED = {"systemd": ("unit",), "http": ("url", "unload")}  # any other kind needs only `url`
_ONLY_FOR = {"unload": "http", "unit": "systemd", "user": "systemd", "restore_after": "systemd"}
# No wildcard, and nothing that systemctl would take for an option or a path.
_UNIT = r"^[A-Za-z0-9_][A-Za-z0-9_:.@\\-]{0,254}$"
_HOST = re.compile(r"[\w.:-]+", re.ASCII)
_HAS_HOST = re.compile(r"\w+://|[^/?]*:\d+(/|$)")
_NOT_A_TABLE = "each consumer must be a table, [consumers.NAME]"


def _url(text: str) -> httpx.URL:
    try:
        return httpx.URL(text)
    except httpx.InvalidURL:  # which is no ValueError
        raise ValueError from None


def _whole_url(text: str) -> httpx.URL:
    url = _url(text if "://" in text else f"http://{text}")
    is_port = url.port is None or 0 < url.port < 65536
    if url.scheme not in ("http", "https") or not _HOST.fullmatch(url.host) or not is_port:
        raise ValueError
    return url


def _base_url(text: str) -> str:
    url = _whole_url(text)
    # A bare port would be read as a host, and "http:/host" as the host "http".
    if url.query or url.fragment or url.host.isdigit() or url.host in ("http", "https"):
        raise ValueError
    return str(url).rstrip("/")


def _endpoint(text: str) -> str:
    if re.search(r"\s", text):
        raise ValueError
    return str(_whole_url(text) if _HAS_HOST.match(text) else _url("/" + text.lstrip("/")))


def _split(value: object) -> object:
    return [item for item in value.split(",") if item] if isinstance(value, str) else value


_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
_Endpoint = Annotated[_Text, AfterValidator(_endpoint)]
_Name = Annotated[_Text, AfterValidator(units.folded)]
_ANY_CASE = BeforeValidator(units.choice)


class Consumer(BaseModel, frozen=True):
    """A description ends the sentence "key ... takes". Once read, each address is a whole URL."""

    name: str
    kind: Annotated[Literal["ollama", "comfyui", "vllm", "systemd", "http"], _ANY_CASE] = Field(
        description="ollama, comfyui, vllm, systemd or http"
    )
    url: Annotated[_Text, AfterValidator(_base_url)] = Field(
        "",
        repr=False,
        description='an http or https URL with no query, such as "http://127.0.0.1:8766"',
    )
    unload: _Endpoint = Field(
        "", repr=False, description='a path such as "/api/unload", or a whole URL'
    )
    busy: _Endpoint = Field(
        "", repr=False, description='a path such as "/api/busy", or a whole URL'
    )
    unit: Annotated[str, StringConstraints(strip_whitespace=True, pattern=_UNIT)] = Field(
        "", description='the name of one unit, such as "whisper.service"'
    )
    user: Annotated[bool, _ANY_CASE] = Field(False, description="true or false")
    restore_after: Annotated[float | None, BeforeValidator(units.duration)] = Field(
        None, description='a duration such as "10m"'
    )
    can_coexist_with: Annotated[frozenset[_Name], BeforeValidator(_split)] = Field(
        frozenset(), description='a list of names such as ["self"]'
    )


_KEYS = {key: field for key, field in Consumer.model_fields.items() if key != "name"}


def load_consumers(source: str | os.PathLike[str] | Mapping[str, object]) -> tuple[Consumer, ...]:
    """From a file, or from its tables by their names. Raises SettingsError."""
    if isinstance(source, Mapping):
        return _consumers(source.items())
    try:
        tables: list[tuple[str, object]] = []
        for written, by_name in read_toml(source).items():
            _known_key(written, ("consumers",))
            if not isinstance(by_name, dict):
                raise SettingsError(_NOT_A_TABLE)
            tables += by_name.items()
        return _consumers(tables)
    except SettingsError as error:
        raise SettingsError(f"{os.fspath(source)}: {error}") from None


def _consumers(tables: Collection[tuple[str, object]]) -> tuple[Consumer, ...]:
    found: list[Consumer] = []
    for name, table in tables:
        try:
            consumer = _consumer(name, table)
            for earlier in found:
                _check_distinct(consumer, earlier)
        except SettingsError as error:
            raise SettingsError(f"[consumers.{name}]: {error}") from None
        found.append(consumer)
    return tuple(found)


def _consumer(name: str, table: object) -> Consumer:
    if not isinstance(table, Mapping):
        raise SettingsError(_NOT_A_TABLE)
    if units.folded(name) in ("", "self"):
        raise SettingsError('needs another name ("self" stands for this server)')
    given: dict[str, object] = {}
    for written, value in table.items():
        if (key := _known_key(written, _KEYS)) in given:
            raise SettingsError(f"key {key!r} is given twice, in different spellings")
        given[key] = value
    try:
        consumer = Consumer.model_validate({"name": name, **given})
    except ValidationError as error:
        bad_key = str(error.errors()[0]["loc"][0])
    else:
        return _completed(consumer, given)
    raise _mistake(bad_key, given)  # out here, since pydantic's error holds the value


def _completed(consumer: Consumer, given: Mapping[str, object]) -> Consumer:
    kind = consumer.kind
    for key in _REQUIRED.get(kind, ("url",)):
        if key not in given:
            raise _mistake(key, given)
    for key in given:
        if _ONLY_FOR.get(key, kind) != kind:
            raise SettingsError(f"key {key!r} is only for the kind {_ONLY_FOR[key]}, not {kind}")
    for key, path in (("unload", consumer.unload), ("busy", consumer.busy)):
        if path.startswith("/"):
            if not consumer.url:
                raise SettingsError(f"key {key!r} is a path, so add 'url' or give a whole URL")
            consumer = consumer.model_copy(update={key: consumer.url + path})
    return consumer


def _mistake(key: str, given: Mapping[str, object]) -> SettingsError:
    field = _KEYS[key]
    if key not in given:
        return SettingsError(f"missing key {key!r}, which takes {field.description}")
    shown = f", not {given[key]!r}" if field.repr else ""
    return SettingsError(f"key {key!r} takes {field.description}{shown}")


def _check_distinct(one: Consumer, other: Consumer) -> None:
    if units.folded(one.name) == units.folded(other.name):
        same = "name"
    elif one.unit and (one.unit, one.user) == (other.unit, other.user):
        same = "'unit'"
    elif one.kind == other.kind in ("ollama", "vllm") and one.url == other.url:
        same = "'url'"
    else:
        return
    raise SettingsError(f"has the same {same} as [consumers.{other.name}]")


def _known_key(written: str, known: Collection[str]) -> str:
    if (key := units.folded(written)) in known:
        return key
    nearest = difflib.get_close_matches(key, known, n=1)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"expected {', '.join(known)}"
    raise SettingsError(f"unknown key {written!r}; {hint}")
