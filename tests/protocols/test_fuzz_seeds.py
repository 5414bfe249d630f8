"""The fuzzers' checks on their seeds and some mutations, which needs no atheris."""

import random

import pytest

from benchmarks.fuzz import prompt, reply
from benchmarks.fuzz.mutate import with_another_field


@pytest.mark.parametrize("target", [reply, prompt], ids=["reply", "prompt"])
def test_a_reader_passes_its_fuzzers_checks(target):
    rng = random.Random(1)
    for data in target.seeds():
        for _ in range(4):
            target.check(data)
            data = with_another_field(data, rng)
