"""The keywords, the environment and the file, brought to one spelling for pydantic-settings.

It merges them, the strongest first. Classes and tenants are merged key by key, and any other
setting is taken whole from one source.
"""

import contextlib
import difflib
import os
import re
import stat
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal

from pydantic import BaseModel, SecretStr
from pydantic_settings import BaseSettings

from . import units
from .fields import TABLES
from .keys import without_keys

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

PREFIX = "ADMISSION_"
MAX_FILE_BYTES = 8 << 20

Origin = Literal["file", "environment", "keyword"]
KeyPath = tuple[str, ...]  # ("policy",), ("classes", "batch") or ("classes", "batch", "priority")

_SAFE_NAME = re.compile(r"[\w.@:+-]{1,64}")


class SettingsError(ValueError):
    """Its message names each bad setting and what it accepts."""


class Sources:
    """Raises SettingsError for a bad shape or name. It reads the file."""

    def __init__(self, model: type[BaseSettings], keywords: Mapping[str, object]) -> None:
        self.origins: dict[KeyPath, Origin] = {}  # of each, the strongest source that has it
        self.written: dict[KeyPath, object] = {}
        self._known = model.model_fields
        self._spellings: dict[KeyPath, str] = {}
        variables = _environment(self._known)
        self.file = _clean(keywords.get("config")) or variables.get("config")
        document = _read_config(self.file) if isinstance(self.file, str) else {}
        # The weakest first, so that a class keeps the name that the file gives it.
        weakest_first = (
            self._respelt((), document, "file"),
            self._respelt((), variables, "environment"),
            self._respelt((), keywords, "keyword"),
        )
        self.by_strength = weakest_first[::-1]

    def describe(self, place: KeyPath, origin: Origin | None = None) -> str:
        """The subject of a sentence: what to look for, where it was written."""
        origin = origin or self.origins.get(place, "file")
        parts = [repr(without_keys(part[:100]))[1:-1] for part in place]
        variable = PREFIX + "__".join(parts).upper()
        if origin == "environment":
            return variable
        if origin == "keyword":
            inner = "".join(f"[{part!r}]" for part in parts[1:])
            is_setting = place[0] in self._known and not inner
            return f"The keyword {parts[0]}{inner}" + f" ({variable})" * is_setting
        table = [f"[{'.'.join(parts[:2])}]", *parts[2:]] if parts[1:] else parts
        return f"{self.file}: {' '.join(table)}"

    def unknown(self, place: KeyPath) -> str:
        if len(place) == 1:
            name = _nearest(place[0], self._known)
            return f"{self.describe(place)} is not a setting. The nearest is {name}."
        kind = "class" if place[0] == "classes" else "tenant"
        name = _nearest(place[2], TABLES[place[0]].model_fields)
        message = f"{self.describe(place)} is not a setting of a {kind}. The nearest is {name}."
        if place[2] in self._known and self.origins.get(place) == "file":
            message += " A setting of the whole server goes above the file's first table."
        return message

    def _respelt(self, at: KeyPath, table: object, origin: Origin) -> dict[str, Any]:
        respelt: dict[str, Any] = {}
        for written, given in self._as_table(at, table, origin).items():
            place, value = (*at, self._name(at, str(written), origin)), _clean(given)
            # Two variables may each hold a part of one table.
            if place[-1] in respelt and origin != "environment":
                twice = self.describe((*at, str(written)), origin)
                raise SettingsError(f"{twice} is given twice, in different spellings.")
            is_own_file = (place, value) == (("consumers",), self.file)  # its tables are meant
            if is_own_file or (value is None and len(at) != 1):
                continue
            self.origins[place], self.written[place] = origin, value
            if place[0] in TABLES and len(place) < 3:
                value = respelt.get(place[-1], {}) | self._respelt(place, value, origin)
            elif isinstance(value, dict):
                value = MappingProxyType(value)  # a dict would be merged with a weaker one
            respelt[place[-1]] = value
        return respelt

    def _name(self, at: KeyPath, written: str, origin: Origin) -> str:
        if len(at) != 1:
            name = units.folded(written)
            # With `_`, it would be one of the library's own options.
            if origin == "file" and not at and (name == "config" or name.startswith("_")):
                subject = self.describe((name,), origin)
                raise SettingsError(f"{subject} cannot be set in the file. Remove it.")
            return name
        name = units.unquoted(written).lower()
        if not _SAFE_NAME.fullmatch(name):
            raise SettingsError(
                f"{self.describe((*at, written), origin)} needs another name: "
                "up to 64 letters, digits and any of _ - . @ : +"
            )
        # A shell's variable cannot hold `-`, so LOW_COST must find the file's low-cost.
        return self._spellings.setdefault((*at, units.folded(name)), name)

    def _as_table(self, place: KeyPath, table: object, origin: Origin) -> Mapping[Any, object]:
        if isinstance(table, BaseModel):
            return table.model_dump(exclude_unset=True)
        if isinstance(table := _decoded(table), Mapping):
            return table
        wanted = "a table of settings" if place[1:] else "a table for each name"
        example = {
            "file": f"[{place[0]}.NAME]",
            "environment": f"{PREFIX}{place[0].upper()}__NAME__MAX_CONCURRENT=4",
            "keyword": f'{place[0]}={{"NAME": {{"max_concurrent": 4}}}}',
        }[origin]
        raise SettingsError(f"{self.describe(place, origin)} needs {wanted}, as in {example}.")


def _environment(known: Collection[str]) -> dict[str, Any]:
    """The library's reader takes neither names as people type them, nor JSON only for tables."""
    nested: dict[str, Any] = {}
    for place, value in sorted(_variables().items()):
        if _is_known(place, known) and (text := units.unquoted(value)):
            table = nested
            for name in place[:-1]:  # past a bad table, which is reported, the value is dropped
                table = inner if isinstance(inner := table.setdefault(name, {}), dict) else {}
            is_table = place[0] in TABLES and place[2:] in ((), ("headers",))
            earlier, given = table.get(place[-1]), _decoded(text) if is_table else text
            if isinstance(earlier, dict) and isinstance(given, dict):
                given = earlier | given
            table[place[-1]] = given
    return nested


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Raises SettingsError, with a message that goes after the file's name."""
    try:
        file = Path(os.path.expanduser(path))
        if not stat.S_ISREG((found := file.stat()).st_mode):
            problem = "is not a regular file"
        elif found.st_size > MAX_FILE_BYTES:
            problem = f"is larger than {MAX_FILE_BYTES >> 20} MiB"
        else:  # the library's own reader refuses the byte order mark that Windows editors write
            return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        problem = f"cannot be read ({error.strerror})"
    except UnicodeDecodeError:
        problem = "is not UTF-8 text. Save it as UTF-8"
    except (ValueError, RecursionError) as error:
        problem = f"is not valid TOML: {without_keys(str(error))}"
    raise SettingsError(problem)


def _read_config(path: str) -> dict[str, Any]:
    try:
        return read_toml(path)
    except SettingsError as error:
        raise SettingsError(f"{path} ({PREFIX}CONFIG) {error}.") from None


def misspelt_variables(known: Collection[str]) -> Iterator[str]:
    """A warning for each `ADMISSION_*` that is no setting."""
    for place in _variables():
        if not _is_known(place, known):
            right = [_nearest(place[0] if place[2:] else "_".join(place), known)]
            if right[0] in TABLES and place[1:]:
                right += [place[1], _nearest(place[-1], TABLES[right[0]].model_fields)]
            wrong, meant = (
                PREFIX + "__".join(map(without_keys, p)).upper() for p in (place, right)
            )
            yield f"{wrong} is not a setting, and is ignored. The nearest is {meant}."


def _nearest(name: str, known: Collection[str]) -> str:
    return difflib.get_close_matches(name[:100], known, n=1, cutoff=0)[0]


def _variables() -> dict[KeyPath, str]:
    found = {}
    # Of two spellings of one name, the documented one comes last and wins.
    for name in sorted(os.environ, key=lambda name: name == units.folded(name).upper()):
        written = name.lstrip("\ufeff").strip().lower()
        if units.folded(written).startswith(PREFIX.lower()):
            parts = enumerate(written[len(PREFIX) :].split("__"))
            found[tuple(p if n == 1 else units.folded(p) for n, p in parts)] = os.environ[name]
    return found


def _is_known(place: KeyPath, known: Collection[str]) -> bool:
    match place:
        case (name,):
            return name in known
        case (kind, _) | ("classes" as kind, _, "headers", _):
            return kind in TABLES
        case (kind, _, key):
            return kind in TABLES and key in TABLES[kind].model_fields
    return False


def _decoded(value: object) -> object:
    if isinstance(value, str) and value.startswith("{"):
        with contextlib.suppress(ValueError):
            return units.from_json(value)
    return value


def _clean(value: object) -> object:
    if isinstance(value, SecretStr):
        value = value.get_secret_value()
    if isinstance(value, str | os.PathLike):
        return units.unquoted(os.fspath(value)) or None
    return value
