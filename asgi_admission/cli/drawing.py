"""What `top` and `report` draw with."""

import math
from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from .wording import UNKNOWN, printable

OUTCOME_STYLES = {
    "completed": "green",
    "failed": "red",
    "disconnected": "yellow",
    "rejected": "magenta",
}


def open_console(*, stderr: bool = False) -> Console:
    """No string that it prints is taken for markup."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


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
