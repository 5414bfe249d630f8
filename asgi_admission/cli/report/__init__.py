"""`asgi-admission report`: what a log says about all of its requests, or about one."""

import argparse
import json
import sys

import msgspec

from ..errors import CommandError
from ..wording import counted
from .advice import advise
from .reader import LogReader
from .story import Story, find_story
from .summary import Report, summarise


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="+", metavar="FILE", help="logs, in any order; - for standard input"
    )
    parser.add_argument("--json", action="store_true", help="print the same as one JSON object")
    parser.add_argument(
        "--request", metavar="ID", help="tell one request's story; the id's start is enough"
    )


def run(options: argparse.Namespace) -> int:
    if options.json:
        show = _show_as_json
    else:
        from .view import show  # before the reading, in case rich is missing

    reader = LogReader(options.files)
    with reader.entries() as entries:
        if options.request is None:
            report = summarise(entries, reader.account)
            report.advice = list(advise(report))
            result: Report | Story = report
        else:
            result = find_story(entries, options.request, reader.account)
    show(result)
    if reader.account.lines and reader.account.lines == reader.account.skipped_lines:
        raise CommandError(
            f"found no entry of the admission log in {counted(reader.account.lines, 'line')}. "
            "Each must be on a line of its own, as the middleware writes it.",
            exit_status=1,
        )
    return 0


def _show_as_json(result: Report | Story) -> None:
    # Unlike msgspec's encoder, this one writes pure ASCII, which is safe on a terminal.
    json.dump(msgspec.to_builtins(result), sys.stdout, indent=2)
    print()
