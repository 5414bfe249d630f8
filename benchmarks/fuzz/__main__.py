"""Fuzzes a reader with atheris, which has to be installed.

What it finds belongs in the tests of tests/protocols.
"""

import argparse
import importlib
import random
import sys
import tempfile
from pathlib import Path

import atheris

# Below the sizes at which the readers begin to skip, by design, according to the chunks.
MAX_INPUT_BYTES = 6000


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.fuzz", description=__doc__)
    parser.add_argument("reader", choices=("reply", "prompt"))
    parser.add_argument("--seconds", type=int, default=120)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--folder", help="for the corpus and failing inputs; a temporary one")
    arguments = parser.parse_args()

    with atheris.instrument_imports(include=["asgi_admission.protocols"]):
        target = importlib.import_module(f"{__package__}.{arguments.reader}")
    from .mutate import with_another_field

    def mutate(data, max_size, seed):
        rng = random.Random(seed)
        if rng.random() < 0.5:
            return with_another_field(data, rng)[:max_size]
        return atheris.Mutate(data, max_size)

    folder = Path(arguments.folder or tempfile.mkdtemp(prefix="fuzz-"))
    corpus = folder / arguments.reader
    corpus.mkdir(parents=True, exist_ok=True)
    for position, seed in enumerate(target.seeds()):
        (corpus / f"seed-{position}").write_bytes(seed)
    options = {
        "max_total_time": max(1, arguments.seconds),  # 0 would be for ever
        "seed": arguments.seed,
        "max_len": MAX_INPUT_BYTES,
        "timeout": 10,
        "artifact_prefix": f"{folder}/",
    }
    flags = [f"-{name}={value}" for name, value in options.items()]
    atheris.Setup([sys.argv[0], str(corpus), *flags], target.check, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
