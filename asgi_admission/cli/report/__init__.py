"""`asgi-admission report`: what a log says about all of its requests, or about one."""

import argparse
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import msgspec

from ...telemetry.entries import LogEntry, LoggedRequest, Notice
from ...telemetry.log import tell_operator
from ...telemetry.reader import InputAccount
from ..errors import CommandError
from ..reading import add_files_argument, read_logs, require_entries
from ..wording import counted, printable
from .advice import advise
from .sections import doubts_about, lines_read
from .selection import Selection, moment
from .story import find_story
from .summary import Report, Summary
from .tenants import TenantRow, write_usage

_BATCH = 250  # few enough to stay in the processor's cache


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_files_argument(parser)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print the same as one JSON object")
    form.add_argument("--html", type=Path, metavar="FILE", help="write one page, with charts")
    form.add_argument(
        "--usage", action="store_true", help="print CSV, with a row for each day, tenant and model"
    )
    parser.add_argument(
        "--request", metavar="ID", help="tell one request's story, by its id or its response's"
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
    selection = Selection(options.since, options.until, options.tenants, options.classes)
    entries, account = read_logs(options.files)
    if options.request is not None:
        _tell_story(options, entries, selection, account)
        return 0
    if options.usage:
        found = write_usage(map(selection.among, _batches(entries, lambda _notice: None)))
        if account.skipped_lines:
            tell_operator(lines_read(account))
        for doubt in doubts_about(account):
            tell_operator(printable(doubt))
    else:
        found = _sum_up(options, entries, selection, account).requests
    require_entries(account)
    if selection.requests_left_out and not found:
        raise CommandError(
            f"of {counted(selection.requests_left_out, 'request')}, there is none "
            f"{selection.in_words()}. The whole report shows the log's times and names.",
            exit_status=1,
        )
    return 0


# Views are imported before the reading, in case the extra that they need is missing.


def _tell_story(
    options: argparse.Namespace,
    entries: Iterable[LogEntry],
    selection: Selection,
    account: InputAccount,
) -> None:
    if options.html or options.usage:
        raise CommandError("--request goes with neither --html nor --usage")
    if options.json:
        print(_as_json(find_story(entries, options.request, selection, account)))
    else:
        from .terminal import show_story

        show_story(find_story(entries, options.request, selection, account))


def _sum_up(
    options: argparse.Namespace,
    entries: Iterable[LogEntry],
    selection: Selection,
    account: InputAccount,
) -> Report:
    if options.html:
        from .html import ReportPage

        page = ReportPage(options.html, options.files)
    elif not options.json:
        from .terminal import show_report

    summary = Summary(selection)
    for batch in _batches(entries, summary.add_notice):
        selected = summary.add_requests(batch)
        if options.html:
            page.add(selected)
    report = summary.report(account)
    report.advice = list(advise(report))
    if options.html:
        require_entries(account)
        page.write(report)
    elif options.json:
        _print_as_json(report, summary.tenants.every())
    else:
        show_report(report)
    return report


def _batches(
    entries: Iterable[LogEntry], on_notice: Callable[[Notice], None]
) -> Iterator[list[LoggedRequest]]:
    """Each is good only until the next is asked for."""
    batch: list[LoggedRequest] = []
    for entry in entries:
        if not isinstance(entry, LoggedRequest):
            on_notice(entry)
            continue
        batch.append(entry)
        if len(batch) == _BATCH:
            yield batch
            batch.clear()
    yield batch


def _print_as_json(report: Report, tenants: Iterator[TenantRow]) -> None:
    """The tenants come last, a few at a time, since there can be any number."""
    figures = _as_json(msgspec.structs.replace(report, tenants=[]))
    print(figures.removesuffix("]\n}"), end="")
    separator = "\n    "
    while some := list(itertools.islice(tenants, _BATCH)):
        lines = _in_ascii(msgspec.json.Encoder().encode_lines(some))
        print(separator + lines.rstrip().replace("\n", ",\n    "), end="")
        separator = ",\n    "
    print("\n  ]\n}")


def _as_json(value: object) -> str:
    return json.dumps(msgspec.to_builtins(value), indent=2)


def _in_ascii(encoded: bytes) -> str:
    """JSON with escapes for all else, which is safe on a terminal."""
    text = encoded.decode()
    if text.isascii() and "\x7f" not in text:
        return text
    return re.sub("[^\0-~]+", lambda run: json.dumps(run[0])[1:-1], text)
