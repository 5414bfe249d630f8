"""`asgi-admission demo`: shows an overload, agents, and each way in which a request can end."""

import argparse
import asyncio
import contextlib
import socket

from ..errors import CommandError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--serve", action="store_true", help="skip the tables, and stay up for curl"
    )
    parser.add_argument("--port", type=int, default=0, help="on 127.0.0.1 (default: any free one)")


def run(options: argparse.Namespace) -> int:
    from .endings import show_endings
    from .tables import show_agents, show_overload

    try:
        listener = socket.create_server(("127.0.0.1", options.port))
    except (OSError, OverflowError) as error:
        raise CommandError(f"cannot listen on port {options.port}: {error}") from None
    with listener, contextlib.suppress(KeyboardInterrupt):
        if not options.serve:
            show_overload()
            show_agents()
        asyncio.run(show_endings(listener, options.serve))
    return 0
