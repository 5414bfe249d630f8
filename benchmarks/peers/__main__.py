"""This middleware beside its peers. It needs benchmarks/requirements.txt."""

import argparse
import os
import platform
import resource
import time
from importlib import metadata
from pathlib import Path

import asgi_admission
from tests.processes import ROOT

from . import cpu, large, memory

PARTS = {"cpu": cpu, "memory": memory, "large": large}


def parse_arguments():
    parser = argparse.ArgumentParser("python -m benchmarks.peers", description=__doc__)
    names = list(dict.fromkeys(name for part in PARTS.values() for name in part.NAMES))
    workloads = [workload for part in PARTS.values() for workload in part.WORKLOADS]
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; all by default")
    parser.add_argument("--contenders", type=some_of(names), help=", ".join(names))
    parser.add_argument("--workloads", type=some_of(workloads), help=", ".join(workloads))
    parser.add_argument("--rounds", type=positive, help="instead of each part's own number")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    return arguments


def some_of(choices):
    def parse(text):
        if unknown := set(text.split(",")) - set(choices):
            raise argparse.ArgumentTypeError(f"{', '.join(unknown)}: not in {', '.join(choices)}")
        return text.split(",")

    return parse


def positive(text):
    if int(text) <= 0:
        raise ValueError(text)
    return int(text)


def chosen(available, wanted):
    return [name for name in available if wanted is None or name in wanted]


def main():
    arguments = parse_arguments()
    package = Path(asgi_admission.__file__).parent
    assert package.parent.samefile(ROOT), f"{package} is not of this checkout"
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        del os.environ[name]  # they could make FastAPI export telemetry
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 20_000), most_files))

    versions = (f"{name} {metadata.version(name)}" for name in ("fastapi", "uvicorn", "uvloop"))
    print(f"{package}; Python {platform.python_version()}, {', '.join(versions)}")
    for name in arguments.parts or PARTS:
        part, began = PARTS[name], time.monotonic()
        names = chosen(part.NAMES, arguments.contenders)
        workloads = chosen(part.WORKLOADS, arguments.workloads)
        if names and workloads:
            part.measure(names, workloads, arguments.rounds or part.ROUNDS)
            print(f"\n({name}: {time.monotonic() - began:.0f} s)", flush=True)


if __name__ == "__main__":
    main()
