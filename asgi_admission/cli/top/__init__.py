"""`asgi-admission top`: what a server is doing now."""

import argparse
import contextlib

from ...config import units
from ...config.settings import Settings
from ..errors import CommandError

_DEFAULT_URL = "http://127.0.0.1:8000"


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
    parser.add_argument(
        "--interval", type=_interval, default=1.0, help="between two looks (default: 1s)"
    )
    parser.add_argument(
        "--once", action="store_true", help="print one view and end, as it does into a pipe"
    )


def run(options: argparse.Namespace) -> int:
    from ..drawing import open_console
    from .client import StatusClient, status_url
    from .screen import watch_live
    from .view import View
    from .watch import Watch

    settings = Settings(admin_token=options.token)
    token = settings.admin_token and settings.admin_token.get_secret_value()
    console = open_console()
    url = status_url(options.url, settings.admin_prefix)
    with contextlib.closing(StatusClient(url, token or None)) as client:
        watch = Watch(client)
        if not options.once and console.file.isatty() and not console.is_dumb_terminal:
            watch_live(console, watch, options.interval)
            return 0
        watch.look()
    if watch.problem is not None:
        raise CommandError(f"no status from {client.address}: {watch.problem}", exit_status=1)
    console.print(View(watch))
    return 0


def _token(text: str) -> str | None:
    try:
        return units.bearer_token(token) if (token := units.unquoted(text)) else None
    except ValueError:  # argparse's own message would quote it
        raise argparse.ArgumentTypeError("it accepts printable ASCII with no spaces") from None


def _interval(text: str) -> float:
    with contextlib.suppress(ValueError):
        if (seconds := units.duration(text)) >= 0.05:
            return seconds
    raise argparse.ArgumentTypeError(f"{text!r} is no duration of 50ms or more, such as 2s")
