"""A progress bar on stderr, if that is a terminal and rich is installed."""

import contextlib
import importlib.util
import sys
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bar(total_bytes: int | None) -> Iterator[Callable[[int, int], None]]:
    """Gives a function to call with the bytes and the lines read so far."""
    if not sys.stderr.isatty() or importlib.util.find_spec("rich") is None:
        yield lambda _bytes, _lines: None
        return

    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

    from ..drawing import open_console

    columns = (BarColumn(), TaskProgressColumn(), "{task.fields[lines]:,} lines")
    with Progress(
        *("Reading", *columns, TimeRemainingColumn()),
        console=open_console(stderr=True),
        transient=True,
        refresh_per_second=4,
    ) as progress:
        task = progress.add_task("", total=total_bytes, lines=0)
        yield lambda done, lines: progress.update(task, completed=done, lines=lines)
