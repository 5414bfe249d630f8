"""`asgi-admission report`: what a log says about all of its requests, or about one."""

import argparse
import json
import sys

import msgspec

from ..errors import CommandError
from ..wording import counted
from .advice import advise
from .reader import LogReader
from .selection import Selection, moment
from .story import Story, find_story
from .summary import Report, summarise

_NO_ENTRY = (
    "Each must be on a line of its own, as the middleware writes it. Split one large JSON document "
    "first: an array with jq -c '.[]', Loki's answer with jq -r '.data.result[].values[][1]', or "
    "CloudWatch's with jq -c '.events[]'. If another key holds the line, use jq -r '.KEY'."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="+", metavar="FILE", help="logs, in any order; - for standard input"
    )
    parser.add_argument("--json", action="store_true", help="print the same as one JSON object")
    parser.add_argument(
        "--request", metavar="ID", help="tell one request's story; the id's start is enough"
    )
    parser.add_argument(
        "--since", type=moment, metavar="TIME", help="such as '2030-01-31 14:05' (UTC), or 2h (ago)"
    )
    parser.add_argument("--until", type=moment, metavar="TIME", help="in the same forms")
    for flag, names in (("tenant", "tenants"), ("class", "classes")):
        parser.add_argument(
            f"--{flag}",
            dest=names,
            action="append",
            default=[],
            metavar="NAME",
            help=f"only this {flag}'s requests; may be repeated",
        )


def run(options: argparse.Namespace) -> int:
    if options.json:
        show = _show_as_json
    else:
        from .view import show  # before the reading, in case rich is missing

    selection = Selection(options.since, options.until, options.tenants, options.classes)
    reader = LogReader(options.files)
    account = reader.account
    with reader.entries() as entries:
        if options.request is None:
            report = summarise(entries, selection, account)
            report.advice = list(advise(report))
            result: Report | Story = report
        else:
            result = find_story(entries, options.request, selection, account)
    show(result)
    if account.lines and account.lines == account.skipped_lines:
        lines = counted(account.lines, "line")
        raise CommandError(f"found no entry of the admission log in {lines}. {_NO_ENTRY}", 1)
    if selection.requests_left_out and not result.requests:
        raise CommandError(
            f"of {counted(selection.requests_left_out, 'request')}, there is none "
            f"{selection.in_words()}. The whole report shows the log's times and names.",
            exit_status=1,
        )
    return 0


def _show_as_json(result: Report | Story) -> None:
    # Unlike msgspec's encoder, this one writes pure ASCII, which is safe on a terminal.
    json.dump(msgspec.to_builtins(result), sys.stdout, indent=2)
    print()
