"""What the commands draw with, on a terminal."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

import rich.table
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.progress import Progress
from rich.text import Text

from .document import Document, Facts, Points, Strips, Table
from .wording import UNKNOWN, printable

OUTCOME_STYLES = {
    "completed": "green",
    "failed": "red",
    "disconnected": "yellow",
    "rejected": "magenta",
}
_MAX_WIDTH = 136
_STRIP_STYLES = {"in flight": "green", "queued": "blue", **OUTCOME_STYLES}
_STRIP_LABELS_WIDTH = 26
_WIDEST_BAR = 4


def open_console(*, stderr: bool = False) -> Console:
    """No string that it prints is taken for markup."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


@contextlib.contextmanager
def progress_bar(label: str, total: float | None) -> Iterator[Callable[[float], None]]:
    """Gives a function to call with how much is done. The bar is on stderr, and then goes."""
    console = open_console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(label, total=total)
        yield lambda done: progress.update(task, completed=done)


def foreign(text: str | None, style: str = "", width: int | None = None) -> Text:
    """Text from a log or a server, on one line."""
    shown = Text(printable(text or UNKNOWN), style, no_wrap=True, overflow="ellipsis")
    if width is not None:
        shown.truncate(width)
    return shown


def bars(console: Console, values: Sequence[float], height: int = 1) -> list[str]:
    """A bar chart's rows, from the top. Only a zero is left blank."""
    ramp = " ..::||##" if console.options.ascii_only else " ▁▂▃▄▅▆▇█"
    peak = max(values, default=0) or 1
    eighths = [math.ceil(value / peak * height * 8) for value in values]
    return [
        "".join(ramp[min(8, max(0, level - row * 8))] for level in eighths)
        for row in reversed(range(height))
    ]


def show(document: Document) -> None:
    console = open_console()
    console.width = min(console.width, _MAX_WIDTH)
    console.print(Text(printable(document.title), "bold"))
    console.print(Text(document.note, "dim"))
    for caveat in document.caveats:
        console.print(Text(printable(caveat), "yellow"))
    drawn: RenderableType
    for block in filter(lambda block: block.rows, document.blocks):
        match block:
            case Table():
                drawn = draw_table(console, block)
            case Facts():
                drawn = _labelled(block.rows, "bold", gap=2)
            case Points():
                points = _labelled([("  -", each) for each in block.rows], "", gap=1)
                drawn = Group(Text(block.title, "bold"), points)
            case Strips():
                drawn = _draw_strips(console, block)
            case _:
                continue
        console.print(Group("", drawn))


def draw_table(console: Console, table: Table) -> Group:
    """Where the rows do not fit, it is their names that are cut."""
    drawn = rich.table.Table(box=None, padding=(0, 0, 0, 2), pad_edge=False, header_style="dim")
    drawn.add_column(Text(table.title, "not dim bold"), no_wrap=True)
    for heading in table.headings:
        drawn.add_column(heading, justify="right", no_wrap=True)
    _, *figures = zip((table.title, *table.headings), *table.rows, strict=True)
    room = console.width - sum(2 + max(map(len, column)) for column in figures)
    block = "#" if console.options.ascii_only else "■"
    longest_bar = min(30, room - 24)
    for place, (name, *cells) in enumerate(table.rows):
        row = [Text("  ") + foreign(name, width=max(8, room - 2))]
        row += (Text(printable(cell)) for cell in cells)
        if any(table.bars) and longest_bar > 0:
            bar = block * round(table.bars[place] / max(table.bars) * longest_bar)
            row.append(Text(bar, "cyan"))
        drawn.add_row(*row)
    note = Padding(Text(printable(table.note), "dim"), (0, 0, 0, 2), expand=False)
    return Group(drawn, note) if table.note else Group(drawn)


def _labelled(rows: Sequence[tuple[str, str]], label_style: str, gap: int) -> rich.table.Table:
    grid = rich.table.Table.grid(padding=(0, gap, 0, 0))
    grid.add_column(style=label_style, no_wrap=True)
    grid.add_column(overflow="fold")
    for label, text in rows:
        grid.add_row(label, printable(text))
    return grid


def _draw_strips(console: Console, strips: Strips) -> rich.table.Table:
    count = len(strips.rows[0][2])
    bar_width = max(1, min(_WIDEST_BAR, (console.width - _STRIP_LABELS_WIDTH) // count))
    chart = rich.table.Table(box=None, padding=(0, 2, 0, 0), pad_edge=False, header_style="dim")
    chart.add_column(Text(strips.title, "not dim bold"), no_wrap=True, min_width=14)
    chart.add_column("peak", justify="right", no_wrap=True)
    chart.add_column(strips.note, overflow="crop")
    for place, (name, peak, values) in enumerate(strips.rows):
        widened = [value for value in values for _ in range(bar_width)]
        lines = "\n".join(bars(console, widened, height=1 if place else 3))
        chart.add_row(f"  {name}", peak, Text(lines, _STRIP_STYLES.get(name, "cyan"), no_wrap=True))
    left, right = strips.ends
    room = count * bar_width - len(left)
    axis = left + right.rjust(room) if room > len(right) else left
    chart.add_row("", "", Text(axis, "dim", no_wrap=True))
    return chart
