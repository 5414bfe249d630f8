"""`asgi-admission demo`: shows an overload, agents, and each way in which a request can end."""

import argparse
import asyncio
import contextlib
import socket

from ...telemetry.log import tell_operator


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--serve", action="store_true", help="skip the tables, and stay up for curl"
    )
    parser.add_argument("--port", type=int, default=0, help="on 127.0.0.1 (default: any free one)")


def run(options: argparse.Namespace) -> int:
    from .endings import show_endings
    from .tables import show_agents, show_overload

    listener = socket.socket()
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    with listener, contextlib.suppress(KeyboardInterrupt):
        try:
            listener.bind(("127.0.0.1", options.port))
        except (OSError, OverflowError) as error:
            tell_operator(f"cannot listen on port {options.port}: {error}")
            return 2
        listener.listen()
        if not options.serve:
            show_overload()
            show_agents()
        asyncio.run(show_endings(listener, options.serve))
    return 0
