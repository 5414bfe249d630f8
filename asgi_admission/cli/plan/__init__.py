"""`asgi-admission plan`: what the server behind a log can do, and what other settings would do."""

import argparse
import os

from ...config import units
from ..errors import CommandError, option
from ..output import add_output_arguments, as_json, open_view
from ..reading import Logs, add_files_argument

_LEAST_LOAD, _MOST_LOAD = 0.01, 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_files_argument(parser)
    load = option(
        lambda text: float(units.number(text.strip().lower().rstrip("x"))),
        f"a number from {_LEAST_LOAD} to {_MOST_LOAD}, such as 2 or 1.5",
        accepts=lambda times: _LEAST_LOAD <= times <= _MOST_LOAD,
    )
    parser.add_argument(
        "--load", type=load, default=1.0, metavar="TIMES", help="scale the traffic (default: 1)"
    )
    parser.add_argument(
        "--config",
        action="append",
        default=[],
        metavar="FILE",
        help="a TOML file of settings to compare; may be repeated",
    )
    add_output_arguments(parser)


def _named(paths: list[str]) -> dict[str, str]:
    """Without their folders, unless it takes those to tell them apart."""
    if not all(each.strip() for each in paths):
        raise CommandError("--config needs the name of a file")
    names = [os.path.basename(each) for each in paths]
    names = names if len(set(names)) == len(set(paths)) else paths
    return dict(zip(names, map(os.path.expanduser, paths), strict=True))


def run(options: argparse.Namespace) -> int:
    # These need the extra.
    from ..drawing import progress_bar
    from .excerpt import read_excerpt
    from .planner import make_plan
    from .sections import describe
    from .server import settings_of

    show = open_view(options.html, (*options.files, *options.config))
    configs = {name: settings_of(config=path) for name, path in _named(options.config).items()}
    logs = Logs(options.files)
    excerpt = read_excerpt(logs)
    with progress_bar("Replaying", 1) as show_progress:
        plan = make_plan(excerpt, logs.account, configs, options.load, show_progress)
    if options.json:
        print(as_json(plan))
    else:
        show(describe(plan))
    return 0
