"""`asgi-admission proxy`: the middleware, in front of a server that cannot take it in."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", metavar="URL", help="of the server, such as http://127.0.0.1:8080")
    parser.add_argument("--host", default="127.0.0.1", help="to listen on (default: %(default)s)")
    parser.add_argument("--port", type=int, default=8000, help="(default: %(default)s)")


def run(options: argparse.Namespace) -> int:
    from .server import serve

    return serve(options.url, options.host, options.port)
