import random

import pytest

from asgi_admission.control.service import CostModel
from asgi_admission.gate.ticket import Served, Size, Ticket


def taught(examples):
    model = CostModel()
    for size, served in examples:
        model.observe(Ticket(size=size), served)
    model.solve()
    return lambda **size: model.estimate(Ticket(size=Size(**{"prompts": 1, **size})))


def test_replies_correct_each_part_of_the_prompt_estimate():
    rng = random.Random(1)
    sizes = [
        Size(rng.uniform(5, 900), rng.choice([0, 300]), rng.choice([0, 0, 1000]), prompts=1)
        for _ in range(100)
    ]
    estimate = taught(
        (
            size,
            Served("completed", round(30 + 1.2 * size.text + 3 * size.non_ascii + size.media / 4)),
        )
        for size in sizes
    )
    assert estimate(text=5).prompt == pytest.approx(36, rel=0.1)
    assert estimate(text=10_000).prompt == pytest.approx(12_030, rel=0.05)
    assert estimate(non_ascii=1000).prompt == pytest.approx(3030, rel=0.05)
    assert estimate(media=2000).prompt == pytest.approx(530, rel=0.05)
    assert estimate(token_ids=77).prompt == 77


def test_output_is_what_recent_requests_made_under_the_cap():
    estimate = taught((Size(), Served("completed", None, n)) for n in [100, 300] * 50)
    assert estimate().output == pytest.approx(200, abs=1)
    assert estimate(max_tokens=200).output == pytest.approx(150, abs=1)
    assert estimate(max_tokens=10, choices=3).output == 30
    assert estimate(max_tokens=5000, runs_to_cap=True).output == 5000


def test_capped_replies_do_not_make_uncapped_ones_look_short():
    capped = [(Size(max_tokens=16), Served("completed", None, 16))] * 95
    estimate = taught([*capped, *[(Size(), Served("completed", None, 400))] * 5])
    assert estimate().output == pytest.approx(400, rel=0.02)


@pytest.mark.parametrize("seen", [0, 3, 200])
def test_a_higher_cap_costs_more_and_no_cap_the_most(seen):
    estimate = taught([(Size(), Served("completed", 10, 20))] * seen)
    outputs = [estimate(max_tokens=cap).output for cap in (1, 20, 21, 4000, 10**7, None)]
    assert outputs == sorted(set(outputs))
