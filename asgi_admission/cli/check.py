"""`asgi-admission check`: the settings that a server started here would have. It starts nothing."""

import argparse
import getpass
import json
import sys
from collections.abc import Iterator
from typing import Any

from ..config import units
from ..config.fields import TABLES
from ..config.keys import is_digest, key_digest
from ..config.settings import Settings, SettingsError, load_classify, unknown_variables
from ..config.shown import shown
from ..config.sources import Sources
from ..config.warnings import ONLY_OBSERVES, without_a_reading, without_effect
from ..stores.opening import without_password
from .errors import CommandError
from .wording import printable

_WIDEST_ALIGNED = 48
_LONGEST_KEY = 16 << 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    either = parser.add_mutually_exclusive_group()
    either.add_argument(
        "file", nargs="?", metavar="FILE", help="a TOML file (default: ADMISSION_CONFIG)"
    )
    either.add_argument(
        "--digest", action="store_true", help="read an API key from stdin, and print its digest"
    )


def run(options: argparse.Namespace) -> int:
    if options.digest:
        print(_digest_from_stdin())
        return 0
    keywords = {"config": options.file}
    settings = Settings(**keywords)
    _check_consumers(settings)
    for line in _lines(settings, Sources(Settings, keywords)):
        print(printable(line))
    warnings = list(_warnings(settings))
    print()
    if settings.observe:
        print(ONLY_OBSERVES)
    for line in [f"Warning: {warning}" for warning in warnings] or ["No warnings."]:
        print(printable(line))
    return 0


def _digest_from_stdin() -> str:
    try:
        if sys.stdin.isatty():
            text = getpass.getpass("API key: ")
        else:
            text = sys.stdin.buffer.read(_LONGEST_KEY + 1).decode("utf-8-sig")
    except (UnicodeDecodeError, EOFError):
        text = ""
    key = units.unquoted(text)
    if not key or not key.isprintable() or len(text) > _LONGEST_KEY:
        raise CommandError("--digest reads one API key from stdin, as one line of UTF-8 text")
    if is_digest(key):
        raise CommandError("that is a digest already: use it as it is")
    return key_digest(key.encode())


def _check_consumers(settings: Settings) -> None:
    if settings.consumers is None:
        return
    from ..gpu.neighbours import load_consumers

    try:
        load_consumers(settings.consumers)
    except SettingsError as error:
        file = "" if isinstance(settings.consumers, str) else f"{settings.config}: "
        raise CommandError(f"{file}{error}") from None


def _lines(settings: Settings, sources: Sources) -> Iterator[str]:
    values = shown(settings, most_tenants=None)
    if settings.shared is not None:
        values["shared"] = without_password(settings.shared.get_secret_value())
    origins = {at: "argument" if by == "keyword" else by for at, by in sources.origins.items()}
    limit = "8" if settings.shared else "found, starting at 8"
    when_unset = {
        "max_concurrent": f"(from the engine, else {limit})",
        "routes": "(from the engine, else every POST)",
        "cache_tokens": "(from the engine, else off)",
    }
    for name, value in values.items():
        if name not in TABLES:
            text = when_unset.get(name, "(unset)") if value is None else _text(name, value)
            yield _line(name, text, origins.get((name,), "default"))
    for kind in TABLES:
        for name, table in values[kind].items():
            yield from ("", f"[{kind}.{name}]")
            for key, value in (vars(getattr(settings, kind)[name]) | table).items():
                if origin := origins.get((kind, name, key)):
                    yield _line(key, _text(key, value), origin)


def _text(name: str, value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.12g}" + ("" if name.endswith("weight") else "s")
    return json.dumps(value, ensure_ascii=False)


def _line(name: str, text: str, origin: str) -> str:
    return f"{f'{name} = {text}':{_WIDEST_ALIGNED}}  # {origin}"


def _warnings(settings: Settings) -> Iterator[str]:
    yield from unknown_variables()
    yield from without_effect(settings, has_classify=False)
    if settings.memory == "off":
        yield from without_a_reading(settings)
    if settings.classify is not None:
        try:
            load_classify(settings.classify)
        except SettingsError as error:  # the server may have another import path than we do
            yield str(error)
