"""The `asgi-admission` command."""

import argparse
import sys
from collections.abc import Sequence

from ..observe.log import tell_operator
from ..settings import SettingsError


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    try:
        if arguments[:1] == ["sglang"]:  # the rest is SGLang's, `--help` included
            from .sglang import launch

            return launch(arguments[1:])
        options = _parser().parse_args(arguments)
        return _demo(options.serve, options.port)
    except SettingsError as error:
        tell_operator(str(error))
        return 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="asgi-admission", description="Admission control for inference servers."
    )
    commands = parser.add_subparsers(required=True, dest="command")
    demo = commands.add_parser("demo", help="play clients against a simulated engine")
    demo.add_argument("--serve", action="store_true", help="then keep it up, for curl")
    demo.add_argument("--port", type=int, default=0, help="on 127.0.0.1 (default: any free one)")
    commands.add_parser("sglang", help="start SGLang behind the middleware, with its own arguments")
    return parser


def _demo(serve: bool, port: int) -> int:
    try:
        from .demo import run_demo
    except ModuleNotFoundError as error:
        tell_operator(f"the demo needs {error.name}: install this package with its [cli] extra")
        return 2
    return run_demo(serve=serve, port=port)
