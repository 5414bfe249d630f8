"""Where the result of `report` or `plan` goes: to the terminal, to a page, or out as JSON."""

import argparse
import functools
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import msgspec

from .document import Document
from .errors import CommandError


def add_output_arguments(parser: argparse.ArgumentParser) -> "argparse._MutuallyExclusiveGroup":
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print the same as one JSON object")
    form.add_argument("--html", type=Path, metavar="FILE", help="write one page, with charts")
    return form


def open_view(page: Path | None, inputs: Iterable[str]) -> Callable[[Document], None]:
    """Call it before a long reading, since the extra that it needs may be missing."""
    if page is None:
        from .drawing import show

        return show
    from .page import write_page

    if os.path.realpath(page) in map(os.path.realpath, inputs):
        raise CommandError(f"--html would overwrite the log or the settings in {page}")
    return functools.partial(write_page, page)


def as_json(value: object, enc_hook: Callable[[Any], Any] | None = None) -> str:
    return json.dumps(msgspec.to_builtins(value, enc_hook=enc_hook), indent=2)
