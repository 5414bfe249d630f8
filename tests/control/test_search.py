"""An app that tells nothing, and no setting: the limit is found."""

import random

import pytest

from asgi_admission.control.assembly import Limits
from asgi_admission.gate.rules import Rules
from asgi_admission.gate.ticket import Served
from asgi_admission.simulation.batch import A100, Batch, StepCosts, capacity
from asgi_admission.simulation.replay import Replay
from asgi_admission.simulation.traffic import Request, chat_traffic, tokens_a_second
from tests.gate.driver import Driver

either_way = pytest.mark.parametrize("stream", [False, True])


def app(fixed, each):
    """Milliseconds for a token, and more for each request that runs."""
    return StepCosts((fixed, each, 0), (0, 0, 0))


def play(card, requests, until, seats=10_000):
    """Returns them, and the most that ran at once."""
    limits = Limits(Rules(8, 16384, None, 120, finds_limit=True))
    replay, most = Replay(Batch(card, seats, 420_000), limits), 0
    for request in requests:
        replay.add([request])
    for tenth in range(10 * until):
        replay.run(tenth / 10)
        most = max(most, limits.gate.permits.taken)
    return replay.sent, most


def arrivals(rate, seconds, lengths, seed, **fields):
    rng, at = random.Random(seed), 0
    while (at := at + rng.expovariate(rate)) < seconds:
        yield Request(at, 1, rng.randint(*lengths), **fields)


@either_way
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("lengths", [(50, 50), (20, 80)])
def test_an_app_that_batches_serves_everybody(lengths, seed, stream):
    requests = arrivals(8, 60, lengths, seed, patience=20, stream=stream)
    sent, _ = play(app(30, 1.5), requests, 90)
    assert all(each.was_served for each in sent)


@either_way
def test_requests_that_only_wait_on_another_server_soon_run_all_at_once(stream):
    sent, _ = play(app(100, 0), [Request(0, 1, 30, stream) for _ in range(200)], 15)
    assert sum(each.was_served for each in sent) == 200


@either_way
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("lengths", [(20, 20), (2, 40)])
def test_an_app_that_gains_nothing_never_gets_many(lengths, seed, stream):
    _, most = play(app(0, 10), arrivals(10, 200, lengths, seed, stream=stream), 200)
    assert 8 <= most <= 20


@either_way
def test_an_engine_that_tells_nothing_is_filled(stream):
    rate, most = capacity(A100, ((r.prompt, r.output) for r in chat_traffic(1, 1000)))
    requests = chat_traffic(1.5 * rate, 200)
    for each in requests:
        each.stream = stream
    sent, _ = play(A100, requests, 200, seats=256)
    assert tokens_a_second(sent, 120, 200) > 0.88 * most


@pytest.mark.parametrize("needed", [9, 30])
def test_handlers_that_wait_on_each_other_do_not_stay_stuck(needed):
    driver = Driver(8, finds_limit=True)
    tickets = [driver.arrive() for _ in range(needed)]
    driver.advance(70)
    assert driver.started == tickets


@pytest.mark.parametrize("length", [500, 1000])
def test_slow_plain_replies_are_not_taken_for_handlers_that_wait(length):
    limits = Limits(Rules(8, 16384, None, 120, finds_limit=True))
    replay = Replay(Batch(app(0, 10), 10_000, 10**7), limits)
    for _ in range(1000):
        replay.add([Request(0, 1, length)])
    sent = replay.run(3000)
    assert sum(each.was_served for each in sent) > 0.9 * 3000 / (length / 100)
    assert limits.gate.permits.size <= 16


def test_clients_own_mistakes_lower_nothing():
    driver = Driver(8, finds_limit=True, max_queue=10_000)
    for _ in range(3000):
        driver.arrive()
    for second in range(12):
        driver.advance(1)
        for place, ticket in enumerate(list(driver.gate.permits)):
            is_bad = second > 1 and place % 4 == 0
            served = Served("failed", was_invalid=True) if is_bad else Served("completed", 1, 50)
            driver.leave(ticket, served)
    assert driver.gate.limit(driver.now)[0] > 100


def test_it_falls_back_when_errors_rise():
    driver = Driver(8, finds_limit=True, max_queue=10_000)
    for _ in range(3000):
        driver.arrive()
    failures, permits = 0, driver.gate.permits
    for _ in range(60):
        driver.advance(1)
        running = list(permits)
        for place, ticket in enumerate(running):
            driver.leave(ticket, Served("failed") if place >= 32 else Served("completed", 1, 50))
        failures += max(0, len(running) - 32)
    assert driver.gate.limit(driver.now) == (32, "found")
    assert failures < 0.2 * len(driver.completed)


def test_a_limit_that_is_set_stays():
    driver = Driver(8)
    for _ in range(200):
        driver.arrive(1)
    driver.advance(10)
    assert driver.gate.limit(driver.now) == (8, "max_concurrent")
