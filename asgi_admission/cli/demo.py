"""`asgi-admission demo`: shows an overload, and each way in which a request can end."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--serve", action="store_true", help="then keep it up, for curl")
    parser.add_argument("--port", type=int, default=0, help="on 127.0.0.1 (default: any free one)")


def run(options: argparse.Namespace) -> int:
    from .demo_script import run_demo

    return run_demo(serve=options.serve, port=options.port)
