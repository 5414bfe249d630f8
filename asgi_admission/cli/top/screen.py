"""Keeps the view on the terminal until `q`, Ctrl-C or SIGTERM."""

import contextlib
import os
import select
import signal
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.live import Live

from .view import View
from .watch import Watch

_REDRAW_SECONDS = 1.0  # however long the interval, a resized terminal is soon right again


def watch_live(console: Console, watch: Watch, interval: float) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so the terminal is restored
    view = View(watch, fills_screen=True)
    with (
        contextlib.suppress(KeyboardInterrupt),
        _keyboard() as read_keys,
        Live(view, console=console, screen=True, auto_refresh=False) as live,
    ):
        due = 0.0
        while b"q" not in read_keys(min(max(due - time.monotonic(), 0), _REDRAW_SECONDS)).lower():
            if time.monotonic() >= due:
                due = time.monotonic() + interval
                watch.look()
            live.refresh()


@contextlib.contextmanager
def _keyboard() -> Iterator[Callable[[float], bytes]]:
    """Gives a function that waits so many seconds for keys, which are not echoed."""
    if sys.platform == "win32" or not sys.stdin.isatty():
        yield _no_keys
        return

    import termios
    import tty

    def read_keys(seconds: float) -> bytes:
        if not select.select([sys.stdin], [], [], seconds)[0]:
            return b""
        return os.read(sys.stdin.fileno(), 1024) or b"q"  # nothing to read: the terminal is gone

    before = termios.tcgetattr(sys.stdin)
    try:
        tty.setcbreak(sys.stdin)
        yield read_keys
    finally:
        with contextlib.suppress(termios.error):
            termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, before)


def _no_keys(seconds: float) -> bytes:
    time.sleep(seconds)
    return b""
