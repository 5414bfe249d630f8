"""The public traces, through the middleware and a modelled GPU, in virtual time."""

import argparse
import gc
import itertools
import os
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from ..peers.figures import print_table
from ..replay import CARDS
from .classes import batch, lull, tenants
from .no_worse import CASES as QUIET_CASES
from .no_worse import no_worse, worst
from .one_class import changes, overload, patient, targets
from .policies import policies

PLOT = Path(__file__).parents[2] / "docs" / "overload.svg"
_TRACES = ("conv", "code")
_PLOTTED = {load: ("A100", "conv", load) for load in (0.5, 1, 1.2, 1.5, 2, 4, 10)}
_CHANGES = [(what, times) for what in ("load", "speed") for times in (2, 0.5)]
_CHAT = [("A100", 1, 0.05), ("H100", 0.5, 0.025)]
# Each case is the arguments for one row.
CASES = {
    overload: [
        *_PLOTTED.values(),
        *(("A100", "conv", 2, *more) for more in [(20,), (90,), (45, 0.45)]),
        *[("H100", "conv", 2), ("H100", "conv", 4), ("A100", "code", 2), ("A100", "code", 4)],
        ("H100", "code", 2),
    ],
    no_worse: QUIET_CASES,
    targets: list(itertools.product(CARDS, _TRACES)),
    patient: [
        *[("A100", "code", 0.35, 1200), ("A100", "code", 0.8, 600), ("H100", "code", 0.8, 300)],
        *[("A100", "conv", 0.9, 240), ("H100", "conv", 0.9, 120)],
    ],
    changes: [*(("A100", *each) for each in _CHANGES), ("A100", "speed", 0.5, True)],
    batch: [*_CHAT, ("A100", 2, 0.08), (*_CHAT[0], False, 0.1)],
    lull: [(*_CHAT[0], False), (*_CHAT[0], True), (*_CHAT[0], True, 256)],
    tenants: _CHAT[:1],
    policies: [("A100", name) for name in ("fifo", "shortest_first", "fair")],
}
MORE_CASES = {
    overload: list(itertools.product(CARDS, _TRACES, (2, 4, 10))),
    changes: [(card, *each, *s) for card in CARDS for each in _CHANGES for s in [(), (True,)]],
    batch: [("H100", 1, 0.05), (*_CHAT[0], True)],
    lull: [(*_CHAT[1], False), (*_CHAT[1], True)],
    tenants: _CHAT[1:],
}


def parse_arguments():
    parts = {part.__name__: part for part in CASES}
    parser = argparse.ArgumentParser("python -m benchmarks.overload", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; all by default")
    parser.add_argument("--more", action="store_true", help="also the slow cases, mostly on H100")
    parser.add_argument("--plot", action="store_true", help=f"draw {PLOT}; needs matplotlib")
    parser.add_argument("--processes", type=int, default=2)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    arguments.parts = [parts[name] for name in arguments.parts or parts]
    if arguments.plot and overload not in arguments.parts:
        parser.error("--plot needs the part `overload`")
    if arguments.processes < 1:
        parser.error("--processes must be 1 or more")
    return arguments


def cells(row):
    return [f"{each:.1%}" if isinstance(each, float) else each for each in row.values()]


def main():
    arguments, began = parse_arguments(), time.monotonic()
    if arguments.plot:
        from ..plots import draw_overload
    for name in [name for name in os.environ if name.startswith("ADMISSION_")]:
        del os.environ[name]
    with ProcessPoolExecutor(
        arguments.processes, initializer=gc.set_threshold, initargs=(50_000,)
    ) as pool:
        runs = {}
        for part in arguments.parts:
            cases = CASES[part] + MORE_CASES.get(part, []) * arguments.more
            runs[part] = {case: pool.submit(part, *case) for case in dict.fromkeys(cases)}
        for part, by_case in runs.items():
            rows = [run.result() for run in by_case.values()]
            rows = worst(rows) if part is no_worse else rows
            print_table(f"{part.__name__}: {part.__doc__}", list(rows[0]), map(cells, rows))
            if arguments.plot and part is overload:
                draw_overload(
                    {load: by_case[case].result() for load, case in _PLOTTED.items()}, PLOT
                )
    print(f"\n({time.monotonic() - began:.0f} s)")


if __name__ == "__main__":
    main()
