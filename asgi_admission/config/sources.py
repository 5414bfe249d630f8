"""Where values come from: a keyword wins over the environment, and that over the file.

Classes and tenants are merged key by key. Any other setting is taken whole from one source.
"""

import difflib
import os
import re
import stat
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, SecretStr
from pydantic_settings import BaseSettings, TomlConfigSettingsSource

from . import units
from .fields import TABLES
from .keys import without_keys

PREFIX = "ADMISSION_"
MAX_FILE_BYTES = 8 << 20

Origin = Literal["file", "environment", "keyword"]
Place = tuple[str, ...]  # ("policy",), ("classes", "batch") or ("classes", "batch", "priority")

_SAFE_NAME = re.compile(r"[\w.@:+-]{1,64}")


class SettingsError(ValueError):
    """Its message names each bad setting and what it accepts."""


class Sources:
    """The values as they were written, merged. Raises SettingsError for a bad shape or name."""

    def __init__(self, model: type[BaseSettings], keywords: Mapping[str, object]) -> None:
        self.values: dict[str, Any] = {}
        self.origins: dict[Place, Origin] = {}
        self._known = model.model_fields
        self._spellings: dict[Place, str] = {}
        variables, given = _variables(self._known), _cleaned(keywords)
        self.file = given.get("config", dict(variables).get(("config",)))
        if isinstance(self.file, str):
            self._add_file(read_file(self.file))
        for place, value in variables:
            self._add(place, value, "environment")
        for name, value in given.items():
            self._add((name,), value, "keyword")

    def describe(self, place: Place, origin: Origin | None = None) -> str:
        """The subject of a sentence: what to look for, where it was written."""
        origin = origin or self.origins[place]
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

    def unknown(self, place: Place) -> str:
        if len(place) == 1:
            name = nearest(place[0], self._known)
            return f"{self.describe(place)} is not a setting. The nearest is {name}."
        kind = "class" if place[0] == "classes" else "tenant"
        name = nearest(place[2], TABLES[place[0]].model_fields)
        message = f"{self.describe(place)} is not a setting of a {kind}. The nearest is {name}."
        if place[2] in self._known and self.origins[place] == "file":
            message += " A setting of the whole server goes above the file's first table."
        return message

    def _add_file(self, document: Mapping[str, object]) -> None:
        for name, value in self._entries((), document, "file"):
            name = units.folded(name)
            if name == "config" or name.startswith("_"):  # the latter would be pydantic's options
                subject = self.describe((name,), "file")
                raise SettingsError(f"{subject} cannot be set in the file. Remove it.")
            if (value := _clean(value)) is not None:
                self._add((name,), value, "file")

    def _add(self, place: Place, value: object, origin: Origin) -> None:
        if (place, value) == (("consumers",), self.file):
            return  # the file's own [consumers.*] tables are meant
        if place[0] not in TABLES:
            self.values[place[0]], self.origins[place] = value, origin
            return
        self.origins[place[:1]] = origin
        if len(place) == 1:
            for name, table in self._entries(place, value, origin):
                self._add((*place, name), table, origin)
            return
        place = (place[0], self._name(place[:2], origin), *place[2:])
        self.origins.setdefault(place[:2], origin)
        merged = self.values.setdefault(place[0], {}).setdefault(place[1], {})
        if len(place) == 4:  # one header, from one variable
            is_same_source = self.origins.get(place[:3]) == origin
            others = merged[place[2]] if is_same_source else {}
            value = {**(others if isinstance(others, dict) else {}), place[3]: value}
        entries = self._entries(place, value, origin) if len(place) == 2 else [(place[2], value)]
        for key, each in _cleaned(dict(entries)).items():
            merged[key], self.origins[(*place[:2], key)] = each, origin

    def _name(self, place: Place, origin: Origin) -> str:
        name = units.unquoted(place[1]).lower()
        if not _SAFE_NAME.fullmatch(name):
            raise SettingsError(
                f"{self.describe(place, origin)} needs another name: "
                "up to 64 letters, digits and any of _ - . @ : +"
            )
        # A shell's variable cannot hold `-`, so LOW_COST must find the file's low-cost.
        return self._spellings.setdefault((place[0], units.folded(name)), name)

    def _entries(self, place: Place, table: object, origin: Origin) -> Iterator[tuple[str, Any]]:
        if isinstance(table, BaseModel):
            table = table.model_dump(exclude_unset=True)
        elif isinstance(table, str):
            try:
                table = units.from_json(table)
            except ValueError:
                table = None
        if not isinstance(table, Mapping):
            wanted = "a table of settings" if place[1:] else "a table for each name"
            example = {
                "file": f"[{place[0]}.NAME]",
                "environment": f"{PREFIX}{place[0].upper()}__NAME__MAX_CONCURRENT=4",
                "keyword": f'{place[0]}={{"NAME": {{"max_concurrent": 4}}}}',
            }[origin]
            raise SettingsError(f"{self.describe(place, origin)} needs {wanted}, as in {example}.")
        seen = set()
        for written, value in table.items():
            if (name := units.folded(str(written))) in seen:
                twice = self.describe((*place, str(written)), origin)
                raise SettingsError(f"{twice} is given twice, in different spellings.")
            seen.add(name)
            yield str(written), value


class _Toml(TomlConfigSettingsSource):
    def _read_file(self, file_path: Any) -> dict[str, Any]:
        if sys.version_info >= (3, 11):
            import tomllib
        else:
            import tomli as tomllib
        # The stock source refuses the byte order mark that Windows editors write.
        return tomllib.loads(file_path.read_text(encoding="utf-8-sig"))


def read_file(path: str) -> dict[str, Any]:
    try:
        file = Path(os.path.expanduser(path))
        found = file.stat()  # the source would take a missing file for an empty one
        if not stat.S_ISREG(found.st_mode):
            problem = "is not a regular file"
        elif found.st_size > MAX_FILE_BYTES:
            problem = f"is larger than {MAX_FILE_BYTES >> 20} MiB"
        else:
            return _Toml(BaseSettings, file).toml_data
    except OSError as error:
        problem = f"cannot be read ({error.strerror})"
    except UnicodeDecodeError:
        problem = "is not UTF-8 text. Save it as UTF-8"
    except (ValueError, RecursionError) as error:
        problem = f"is not valid TOML: {without_keys(str(error))}"
    raise SettingsError(f"{path} ({PREFIX}CONFIG) {problem}.")


def misspelt_variables(known: Collection[str]) -> Iterator[tuple[str, str]]:
    """Each `ADMISSION_*` that is no setting, and the nearest that is."""
    for place in _environment():
        if not _is_known(place, known):
            right = [nearest(place[0] if place[2:] else "_".join(place), known)]
            if right[0] in TABLES and place[1:]:
                right += [place[1], nearest(place[-1], TABLES[right[0]].model_fields)]
            wrong, meant = ("__".join(map(without_keys, parts)).upper() for parts in (place, right))
            yield PREFIX + wrong, PREFIX + meant


def nearest(name: str, known: Collection[str]) -> str:
    return difflib.get_close_matches(name[:100], known, n=1, cutoff=0)[0]


def _variables(known: Collection[str]) -> list[tuple[Place, object]]:
    """By name, since the environment's own order is nothing to rely on."""
    cleaned = ((place, _clean(value)) for place, value in sorted(_environment().items()))
    return [(place, v) for place, v in cleaned if v is not None and _is_known(place, known)]


def _environment() -> dict[Place, str]:
    found = {}
    # Of two spellings of one name, the documented one comes last and wins.
    for name in sorted(os.environ, key=lambda name: name == units.folded(name).upper()):
        written = name.lstrip("\ufeff").strip().lower()
        if units.folded(written).startswith(PREFIX.lower()):
            parts = enumerate(written[len(PREFIX) :].split("__"))
            found[tuple(p if n == 1 else units.folded(p) for n, p in parts)] = os.environ[name]
    return found


def _is_known(place: Place, known: Collection[str]) -> bool:
    match place:
        case (name,):
            return name in known
        case (kind, _) | ("classes" as kind, _, "headers", _):
            return kind in TABLES
        case (kind, _, key):
            return kind in TABLES and key in TABLES[kind].model_fields
    return False


def _clean(value: object) -> object:
    if isinstance(value, SecretStr):
        value = value.get_secret_value()
    if isinstance(value, str | os.PathLike):
        return units.unquoted(os.fspath(value)) or None
    return value


def _cleaned(values: Mapping[str, object]) -> dict[str, Any]:
    cleaned = ((units.folded(name), _clean(value)) for name, value in values.items())
    return {name: value for name, value in cleaned if value is not None}
