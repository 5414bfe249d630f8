"""The chart of load over time."""

from collections.abc import Callable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..drawing import OUTCOME_STYLES, bars
from ..wording import duration, number
from .figures import Load

_LABELS_WIDTH = 26
_WIDEST_BAR = 4


def load_chart(console: Console, load: Load) -> Table:
    periods = load.periods
    bar_width = max(1, min(_WIDEST_BAR, (console.width - _LABELS_WIDTH) // len(periods)))
    chart = Table(box=None, padding=(0, 2, 0, 0), pad_edge=False, header_style="dim")
    chart.add_column(Text("Load", "not dim bold"), no_wrap=True, min_width=14)
    chart.add_column("peak", justify="right", no_wrap=True)
    chart.add_column(f"by arrival, {_length(load.period_seconds)} to a bar", overflow="crop")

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


def _length(seconds: int) -> str:
    units = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))
    return next(f"{seconds // length} {unit}" for unit, length in units if seconds % length == 0)


def _axis(load: Load, width: int) -> str:
    first, last = load.periods[0].start, load.periods[-1].start
    clock = "%H:%M:%S" if load.period_seconds < 60 else "%H:%M"
    if load.period_seconds >= 86400:
        clock = "%Y-%m-%d"
    elif first.date() != last.date():
        clock = f"%b %d {clock}"
    left, right = first.strftime(clock), last.strftime(clock)
    return left + right.rjust(width - len(left)) if width > len(left + right) else left
