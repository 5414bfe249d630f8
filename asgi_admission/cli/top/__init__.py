"""`asgi-admission top`: what a server is doing now."""

import argparse
import contextlib
import os
import select
import signal
import sys
import time
from collections.abc import Callable, Iterator

from ...config import units
from ...config.settings import Settings
from ..errors import CommandError, option

_DEFAULT_URL = "http://127.0.0.1:8000"
_REDRAW_SECONDS = 1.0  # however long the interval, a resized terminal is soon right again


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "url",
        nargs="?",
        default=_DEFAULT_URL,
        metavar="URL",
        help="host:port, the server's URL, or that of its status route (default: %(default)s)",
    )
    parser.add_argument(
        "--token", type=_token, help="shows each request (default: ADMISSION_ADMIN_TOKEN)"
    )
    interval = option(units.duration, "a duration of 50ms or more, such as 2s", lambda s: s >= 0.05)
    parser.add_argument(
        "--interval", type=interval, default=1.0, help="between two looks (default: 1s)"
    )
    parser.add_argument(
        "--once", action="store_true", help="print one view and end, as it does into a pipe"
    )


def run(options: argparse.Namespace) -> int:
    from rich.live import Live

    from ..drawing import open_console
    from .client import Poller, status_url
    from .view import View

    settings = Settings(admin_token=options.token)
    token = settings.admin_token and settings.admin_token.get_secret_value()
    console = open_console()
    url = status_url(options.url, settings.admin_prefix)
    with contextlib.closing(Poller(url, token or None)) as poller:
        if not options.once and console.file.isatty() and not console.is_dumb_terminal:
            signal.signal(signal.SIGTERM, signal.default_int_handler)  # so the terminal is restored
            view = View(poller, fills_screen=True)
            with (
                contextlib.suppress(KeyboardInterrupt),
                _keyboard() as read_keys,
                Live(view, console=console, screen=True, auto_refresh=False) as live,
            ):
                due = wait = 0.0
                while b"q" not in read_keys(wait).lower():
                    if time.monotonic() >= due:
                        due = time.monotonic() + options.interval
                        poller.look()
                    live.refresh()
                    wait = min(max(due - time.monotonic(), 0), _REDRAW_SECONDS)
            return 0
        poller.look()
    if poller.problem is not None:
        raise CommandError(f"no status from {poller.address}: {poller.problem}", exit_status=1)
    console.print(View(poller))
    return 0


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


def _token(text: str) -> str | None:
    try:
        return units.bearer_token(token) if (token := units.unquoted(text)) else None
    except ValueError:  # argparse's own message would quote it
        raise argparse.ArgumentTypeError("it accepts printable ASCII with no spaces") from None
