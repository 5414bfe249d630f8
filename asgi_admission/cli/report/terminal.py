"""The report and the story, for a terminal."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import rich.table
from rich.console import Console, Group, RenderableType
from rich.text import Text

from ...telemetry.reader import InputAccount
from ..drawing import OUTCOME_STYLES, bars, draw_table, labelled, open_console
from ..wording import counted, duration, number, printable, round_duration
from . import sections
from .story import Story
from .summary import Report
from .timeline import Load

_MAX_WIDTH = 136
_LABELS_WIDTH = 26
_WIDEST_BAR = 4


def show_report(report: Report) -> None:
    console = open_console()
    console.width = min(console.width, _MAX_WIDTH)
    console.print(_heading(sections.headline(report), sections.caveats(report), report.input))
    for section in _sections(console, report):
        if section is not None:
            console.print()
            console.print(section)


def show_story(story: Story) -> None:
    console = open_console()
    title = f"Request {story.request_id}"
    if day := next((step.time for step in story.steps if step.time), None):
        title += f", {day:%Y-%m-%d} UTC"
    caveats = list(sections.doubts_about(story.input))
    if story.requests > 1:
        caveats.append(f"{story.requests:,} requests have this id. Their steps may mingle.")
    if story.entries_omitted:
        caveats.append(f"Not shown: {counted(story.entries_omitted, 'more line')} with this id.")
    steps = [(f"{s.time:%H:%M:%S.%f}"[:-3] if s.time else "", s.text) for s in story.steps]
    console.print(Group(_heading(title, caveats, story.input), "", labelled(steps, "dim")))


def _sections(console: Console, report: Report) -> Iterator[RenderableType | None]:
    yield draw_table(console, sections.outcomes(report))
    yield draw_table(console, sections.times(report))
    if report.load.periods:
        yield _load_chart(console, report.load)
    yield draw_table(console, sections.slow_spells(report))
    medians = [band.tpot_ms.p50 or 0 for band in report.time_per_token]
    yield draw_table(console, sections.time_per_token(report), bar_lengths=medians)
    if facts := list(sections.facts(report)):
        yield labelled(facts, label_style="bold")
    for table in (sections.classes, sections.tenants, sections.slowest):
        yield draw_table(console, table(report))
    if report.advice:
        advice = [("  -", advice.text) for advice in report.advice]
        yield Group(Text("Advice", "bold"), labelled(advice, gap=1))


def _heading(title: str, caveats: Iterable[str], account: InputAccount) -> Group:
    return Group(
        Text(printable(title), "bold"),
        Text(sections.lines_read(account), "dim"),
        *(Text(printable(caveat), "yellow") for caveat in caveats),
    )


def _load_chart(console: Console, load: Load) -> rich.table.Table:
    periods = load.periods
    bar_width = max(1, min(_WIDEST_BAR, (console.width - _LABELS_WIDTH) // len(periods)))
    chart = rich.table.Table(box=None, padding=(0, 2, 0, 0), pad_edge=False, header_style="dim")
    chart.add_column(Text("Load", "not dim bold"), no_wrap=True, min_width=14)
    chart.add_column("peak", justify="right", no_wrap=True)
    chart.add_column(f"by arrival, {round_duration(load.period_seconds)} to a bar", overflow="crop")

    def add(
        label: str,
        known: Sequence[float | None],
        style: str,
        worded: Callable[[float], str] = number,
        height: int = 1,
    ) -> None:
        values = [value or 0 for value in known for _ in range(bar_width)]
        if any(values):
            rows = Text("\n".join(bars(console, values, height)), style, no_wrap=True)
            chart.add_row(f"  {label}", worded(max(values)), rows)

    add("requests", [p.requests for p in periods], "cyan", height=3)
    add("in flight", [p.peak_in_flight for p in periods], "green")
    add("queued", [p.peak_queue_depth for p in periods], "blue")
    add("longest wait", [p.max_queue_ms for p in periods], "cyan", duration)
    for outcome in ("rejected", "disconnected", "failed"):
        add(outcome, [getattr(p, outcome) for p in periods], OUTCOME_STYLES[outcome])
    chart.add_row("", "", Text(_axis(load, len(periods) * bar_width), "dim", no_wrap=True))
    return chart


def _axis(load: Load, width: int) -> str:
    first, last = load.periods[0].start, load.periods[-1].start
    clock = "%H:%M:%S" if load.period_seconds < 60 else "%H:%M"
    if load.period_seconds >= 86400:
        clock = "%Y-%m-%d"
    elif first.date() != last.date():
        clock = f"%b %d {clock}"
    left, right = first.strftime(clock), last.strftime(clock)
    return left + right.rjust(width - len(left)) if width > len(left + right) else left
