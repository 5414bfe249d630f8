"""`asgi-admission report`: what a log says about all of its requests, or about one."""

import argparse
import itertools
from collections.abc import Iterator

import msgspec

from ...telemetry.log import in_ascii, tell_operator
from ..errors import CommandError, option
from ..output import add_output_arguments, as_json, open_view
from ..reading import Logs, add_files_argument, doubts_about, lines_read
from ..wording import counted, printable
from .advice import advise
from .charts import Trends
from .counters import Spread
from .sections import describe
from .selection import TIME_FORMS, Selection, moment, requests_in
from .story import find_story, tell
from .summary import Report, Summary
from .tenants import TenantRow, write_usage

_TENANTS_AT_ONCE = 250


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_files_argument(parser)
    add_output_arguments(parser).add_argument(
        "--usage", action="store_true", help="print CSV, with a row for each day, tenant and model"
    )
    parser.add_argument(
        "--request", metavar="ID", help="tell one request's story, by its id or its response's"
    )
    time = option(moment, TIME_FORMS)
    parser.add_argument(
        "--since", type=time, metavar="TIME", help="such as '2030-01-31 14:05' (UTC), or 2h (ago)"
    )
    parser.add_argument("--until", type=time, metavar="TIME", help="in the same forms")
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
    logs = Logs(options.files)
    if options.request is not None:
        if options.html or options.usage:
            raise CommandError("--request goes with neither --html nor --usage")
        show = None if options.json else open_view(None, options.files)
        story = find_story(logs, options.request.strip(), selection)
        if show:
            show(tell(story))
        else:
            print(as_json(story))
        return 0
    found = _list_usage(logs, selection) if options.usage else _sum_up(logs, selection, options)
    if selection.requests_left_out and not found:
        raise CommandError(
            f"of {counted(selection.requests_left_out, 'request')}, there is none "
            f"{selection.in_words()}. The whole report shows the log's times and names.",
            exit_status=1,
        )
    return 0


def _list_usage(logs: Logs, selection: Selection) -> int:
    rows = write_usage(selection.among(requests_in(batch)) for batch in logs.batches())
    if logs.account.skipped_lines:
        tell_operator(lines_read(logs.account))
    for doubt in doubts_about(logs.account):
        tell_operator(printable(doubt))
    return rows


def _sum_up(logs: Logs, selection: Selection, options: argparse.Namespace) -> int:
    show = None if options.json else open_view(options.html, options.files)
    summary, trends = Summary(selection, logs.account), Trends() if options.html else None
    for batch in logs.batches():
        selected = summary.add(batch)
        if trends:
            trends.add(selected)
    report = summary.finish()
    report.advice = list(advise(report))
    if show:
        show(describe(report, trends.charts(report) if trends else None))
    else:
        _print_as_json(report, summary.tenants.every())
    return report.requests


def _print_as_json(report: Report, tenants: Iterator[TenantRow]) -> None:
    """The tenants come last, a few at a time, since there can be any number."""
    figures = as_json(msgspec.structs.replace(report, tenants=[]), Spread.figures)
    print(figures.removesuffix("]\n}"), end="")
    separator = "\n    "
    while some := list(itertools.islice(tenants, _TENANTS_AT_ONCE)):
        lines = in_ascii(msgspec.json.Encoder().encode_lines(some))
        print(separator + lines.rstrip().replace("\n", ",\n    "), end="")
        separator = ",\n    "
    print("\n  ]\n}")
