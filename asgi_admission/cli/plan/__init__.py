"""`asgi-admission plan`: what the server behind a log can do, and what other settings would do."""

import argparse
import contextlib
import itertools
import json
import os
from pathlib import Path

import msgspec

from ...config import units
from ..errors import CommandError
from ..reading import add_files_argument, read_logs, require_entries

_LEAST_LOAD, _MOST_LOAD = 0.01, 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_files_argument(parser)
    parser.add_argument(
        "--load", type=_load, default=1.0, metavar="TIMES", help="scale the traffic (default: 1)"
    )
    parser.add_argument(
        "--config",
        action="append",
        default=[],
        metavar="FILE",
        help="a TOML file of settings to compare; may be repeated",
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print the same as one JSON object")
    form.add_argument("--html", type=Path, metavar="FILE", help="write one page, with charts")


def _load(text: str) -> float:
    with contextlib.suppress(ValueError):
        if _LEAST_LOAD <= (load := units.number(text.strip().lower().rstrip("x"))) <= _MOST_LOAD:
            return float(load)
    raise argparse.ArgumentTypeError(
        f"{text!r} is not a number from {_LEAST_LOAD} to {_MOST_LOAD}, such as 2 or 1.5"
    )


def _named(paths: list[str]) -> dict[str, str]:
    """Without their folders, unless it takes those to tell them apart."""
    if not all(each.strip() for each in paths):
        raise CommandError("--config needs the name of a file")
    names = [os.path.basename(each) for each in paths]
    names = names if len(set(names)) == len(set(paths)) else paths
    return dict(zip(names, map(os.path.expanduser, paths), strict=True))


def run(options: argparse.Namespace) -> int:
    # All are imported before the reading, in case the extra that they need is missing.
    from .planner import make_plan  # isort: skip
    from ..drawing import progress_bar
    from .excerpt import read_excerpt
    from .server import settings_of
    from .terminal import show_plan
    from .trials import USUAL_RUNS

    if options.html:
        from .html import write_plan

        inputs = map(os.path.realpath, (*options.files, *options.config))
        if os.path.realpath(options.html) in inputs:
            raise CommandError(f"--html would overwrite the input {options.html}")
    configs = {name: settings_of(config=path) for name, path in _named(options.config).items()}
    entries, account = read_logs(options.files)
    excerpt = read_excerpt(entries)
    require_entries(account)
    with progress_bar("Replaying", 1) as show_progress:
        runs = USUAL_RUNS + len(configs) + 1
        shares = (done / max(runs, done + 1) for done in itertools.count(1))
        plan = make_plan(
            excerpt, account, configs, options.load, lambda: show_progress(next(shares))
        )
    if options.html:
        write_plan(options.html, plan)
    elif options.json:
        print(json.dumps(msgspec.to_builtins(plan), indent=2))
    else:
        show_plan(plan)
    return 0
