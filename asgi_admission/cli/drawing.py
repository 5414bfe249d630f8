"""What the commands draw with, on a terminal."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

import rich.table
from rich.console import Console, Group
from rich.padding import Padding
from rich.progress import Progress
from rich.text import Text

from .wording import UNKNOWN, Table, printable

OUTCOME_STYLES = {
    "completed": "green",
    "failed": "red",
    "disconnected": "yellow",
    "rejected": "magenta",
}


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


def draw_table(console: Console, table: Table, bar_lengths: Sequence[float] = ()) -> Group | None:
    """None if it has no rows. Where they do not fit, it is their names that are cut."""
    if not table.rows:
        return None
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
        if any(bar_lengths) and longest_bar > 0:
            bar = block * round(bar_lengths[place] / max(bar_lengths) * longest_bar)
            row.append(Text(bar, "cyan"))
        drawn.add_row(*row)
    note = Padding(Text(printable(table.note), "dim"), (0, 0, 0, 2), expand=False)
    return Group(drawn, note) if table.note else Group(drawn)


def labelled(rows: list[tuple[str, str]], label_style: str = "", gap: int = 2) -> rich.table.Table:
    grid = rich.table.Table.grid(padding=(0, gap, 0, 0))
    grid.add_column(style=label_style, no_wrap=True)
    grid.add_column(overflow="fold")
    for label, text in rows:
        grid.add_row(label, printable(text))
    return grid
