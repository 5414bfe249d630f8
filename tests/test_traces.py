"""Short, seeded cuts of `python -m benchmarks.overload`, and checks of the model behind it."""

import functools
import itertools

import pytest

from asgi_admission.simulation.batch import A100, H100, Batch, Sequence
from asgi_admission.simulation.engine import SimulatedEngine
from asgi_admission.simulation.traffic import Request, tokens_a_second
from benchmarks.overload.baselines import best_fixed, served
from benchmarks.overload.classes import beside_a_job
from benchmarks.overload.one_class import ours
from benchmarks.playback import in_virtual_time, play
from benchmarks.replay import arrivals, gated, shuffled


def test_each_step_costs_what_the_card_takes_for_its_work():
    batch = Batch(A100)
    batch.waiting += [Sequence(1000, 3), Sequence(3000, 2)]
    steps = []
    while batch.is_busy:
        steps.append(1000 * batch.begin_step())
        batch.end_step()
    assert steps == pytest.approx(
        [
            7.49 + 0.0546 * 2048 + 0.00000153 * 2048**2,
            11.57 + 0.0327 + 0.0000806 * 1001 + 0.0546 * 1952 + 0.00000153 * (3000**2 - 1048**2),
            11.57 + 0.0327 * 2 + 0.0000806 * (1002 + 3001),
        ]
    )


def test_a_full_cache_preempts_the_newest_which_ends_later_with_no_token_made_twice():
    batch, sequences = Batch(A100, cache_tokens=300), [Sequence(100, 100), Sequence(100, 100)]
    batch.waiting += sequences
    endings = {}
    for step in range(1, 200):
        batch.begin_step()
        endings |= dict.fromkeys(batch.end_step()[1], step)
    assert [endings[each] for each in sequences] == [100, 150]
    assert batch.tokens_made == 200


def test_the_baselines_agree_with_the_engine_as_an_app():
    requests = arrivals("conv", 16, 20, patience=15)
    bare = in_virtual_time(play(SimulatedEngine(), requests))
    limited = ours(A100, requests, max_concurrent=40, queue_timeout=2, overload="off")
    for played, stepped in (
        (bare, served(A100, requests)),
        (limited, served(A100, requests, limit=40, queue_timeout=2)),
    ):
        assert 0 < len(stepped) < len(requests)
        expected = pytest.approx(tokens_a_second(played, 0, 35), rel=0.05)
        assert tokens_a_second(stepped, 0, 35) == expected


def test_the_sweep_finds_a_limit_that_beats_a_bare_engine():
    requests = arrivals("conv", 25, 6, patience=5)
    score = functools.partial(tokens_a_second, start=0, end=11)
    best, limit, timeout = best_fixed(A100, requests, 11, score, 5)
    assert best == score(served(A100, requests, 11, limit, timeout)) > score(served(A100, requests))


def test_an_overload_that_collapses_a_bare_engine_is_survived_on_defaults():
    requests = arrivals("conv", 17, 170, patience=30)
    once_settled = functools.partial(tokens_a_second, start=90, end=170)
    # What `best_fixed` finds for these requests, in some 30 runs.
    tuned = once_settled(served(A100, requests, 170, limit=72, queue_timeout=6))
    assert once_settled(served(A100, requests)) < 0.1 * tuned
    assert once_settled(ours(A100, requests, 170)) > 0.92 * tuned


def test_targets_hold_where_the_engines_seats_run_out_before_its_pace_does():
    requests = arrivals("conv", 50, 25, start=0.3, stream=True)
    app = gated(
        SimulatedEngine(Batch(H100, 64)), max_concurrent=112, ttft_target=2, tpot_target=0.06
    )
    played = [each for each in in_virtual_time(play(app, requests, 25)) if each.was_served]
    assert sum(each.is_within(2, 0.06) for each in played) > 0.85 * len(played) > 300


def test_patient_clients_in_bursts_are_all_served_as_soon_as_without_it():
    requests = arrivals("code", 6, 80, patience=600)
    played = ours(A100, requests)
    assert all(each.was_served for each in played)
    with_us, bare = (sum(r.ended_at - r.at for r in p) for p in (played, served(A100, requests)))
    assert with_us <= 1.1 * bare


def test_chat_keeps_its_targets_beside_a_job_that_gets_the_rest():
    chats = arrivals("conv", 2, 25, after=0.1, stream=True)
    chats.append(Request(0, 100, 100, stream=True))  # so that chat is there before the job
    bare = served(A100, chats, 60, job=(shuffled("conv"), 600))
    assert not any(each.is_within(1, 0.05) for each in bare if each.stream and each.at > 0)
    played = beside_a_job(A100, chats, 60, 1, 0.05)
    on_target = [each.is_within(1, 0.05) for each in played if each.stream]
    assert sum(on_target) >= 0.95 * len(chats)
    job = itertools.filterfalse(lambda each: each.stream, played)
    assert tokens_a_second(job, 20, 60, with_prompts=True) > 5000
