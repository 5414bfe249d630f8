"""The `asgi-admission` command.

Each command's module has `add_arguments(parser)` and `run(options)`, and imports what only an
extra provides once it runs.
"""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from ..config.settings import SettingsError
from ..startup.announce import installed_version
from ..telemetry.log import tell_operator
from . import check, demo, gpu, plan, proxy, report, top
from .errors import CommandError
from .wording import printable

_COMMANDS = {
    "check": (check, "show the settings in force, and those that can have no effect"),
    "demo": (demo, "play clients against a simulated engine"),
    "top": (top, "watch a server's permits, queue and requests"),
    "report": (report, "sum up a log, or tell one request's story"),
    "plan": (plan, "find a server's capacity from its log, and compare settings on its traffic"),
    "gpu": (gpu, "show who holds the GPU's memory, and what a request needs"),
    "proxy": (proxy, "forward to llama-server, Ollama or another server, behind the middleware"),
}
_EXTRAS = {  # by package
    **dict.fromkeys(("rich", "uvicorn"), "cli"),
    **dict.fromkeys(("jinja2", "plotly"), "html"),
    **dict.fromkeys(("numpy", "scipy"), "plan"),
    **dict.fromkeys(("aiohttp", "yarl"), "proxy"),
}


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except SettingsError as error:
        tell_operator(str(error))
        return 2
    except CommandError as error:
        tell_operator(printable(str(error)))
        return error.exit_status


def _dispatch(arguments: list[str]) -> int:
    if arguments[:1] == ["sglang"]:  # the rest is SGLang's, `--help` included
        from .sglang import launch

        return launch(arguments[1:])
    if arguments[:1] == ["run"]:  # the rest is the program's
        from . import run

        return run.launch(arguments[1:])
    options = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may not fit the locale
    try:
        exit_status: int = options.run(options)
        sys.stdout.flush()
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in _EXTRAS:
            raise
        extra = "proxy" if options.command == "proxy" else _EXTRAS[package]
        raise CommandError(
            f"{options.command} needs {package}: pip install 'asgi-admission[{extra}]'"
        ) from None
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as after `| head`; the flush at exit must not raise it again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return exit_status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="asgi-admission", description="Admission control for inference servers."
    )
    version = installed_version() or "(not installed, so its version is unknown)"
    parser.add_argument("--version", action="version", version=f"%(prog)s {version}")
    commands = parser.add_subparsers(required=True, dest="command")
    for name, (module, purpose) in _COMMANDS.items():
        command = commands.add_parser(name, help=purpose)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    commands.add_parser("run", help="start a program that uses uvicorn behind the middleware")
    commands.add_parser("sglang", help="start SGLang behind the middleware, with its own arguments")
    return parser
