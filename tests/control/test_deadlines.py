import math
import random

import pytest

from asgi_admission.gate.policies import POLICIES
from asgi_admission.gate.ticket import Served, Size, TicketState
from tests.gate.driver import Driver


def experienced(seconds=10, **rules):
    driver = Driver(**rules)
    driver.learn(seconds)
    return driver


def test_without_evidence_a_waiter_keeps_its_whole_timeout():
    driver = Driver()
    driver.arrive()
    waiter = driver.arrive(timeout=5)
    driver.advance(4.99)
    assert waiter.state is TicketState.WAITING
    driver.advance(0.02)
    assert waiter.refusal == "deadline"


@pytest.mark.parametrize("policy", POLICIES)
def test_it_is_refused_at_arrival_when_that_is_clear_but_never_if_it_can_start(policy):
    driver = experienced(policy=policy)
    assert driver.arrive(10, timeout=0.1).state is TicketState.RUNNING
    late, in_time = driver.arrive(10, timeout=15), driver.arrive(10, timeout=25)
    assert (late.refusal, late.waited) == ("deadline", 0)
    assert late.retry_after == pytest.approx(10, rel=0.05)
    driver.advance(20)
    assert in_time in driver.completed


def test_those_ahead_count_and_give_the_retry_hint():
    driver = experienced()
    for _ in range(5):
        driver.arrive(10)
    late = driver.arrive(timeout=40)
    assert (late.refusal, late.retry_after) == ("deadline", pytest.approx(50, rel=0.05))
    assert driver.arrive(timeout=65).state is TicketState.WAITING


@pytest.mark.parametrize(
    ("rules", "fields"),
    [
        ({"policy": "priority"}, {"priority": -1}),
        ({"policy": "fair"}, {"tenant": "quiet"}),
        ({"limit": 2, "tenant_max_concurrent": 1}, {"tenant": "quiet"}),
    ],
)
def test_a_queue_that_it_may_pass_is_no_cause_for_refusal(rules, fields):
    driver = experienced(**rules)
    driver.arrive(10, tenant="other")
    for _ in range(20):
        driver.arrive(10)
    assert driver.arrive(10, timeout=25, **fields).state is TicketState.WAITING


def test_the_first_evidence_reaches_those_who_already_wait():
    driver = Driver()
    tickets = [driver.arrive(1, timeout=50) for _ in range(300)]
    driver.advance(4)
    assert all(ticket.refusal == "deadline" for ticket in tickets[70:])
    driver.advance(50)
    assert driver.completed == tickets[: len(driver.completed)]
    assert 48 <= len(driver.completed) <= 50


def test_a_stream_has_only_to_begin_in_time():
    driver = Driver()
    for _ in range(5):
        ticket = driver.arrive()
        driver.advance(10)
        driver.leave(ticket, Served("completed", first_bytes_after=0.1))
    driver.arrive(10)
    stream = driver.arrive(10, answer_by=driver.now + 12)
    driver.advance(20)
    assert stream in driver.completed


def test_one_routes_times_say_nothing_of_another():
    driver = experienced(100)
    driver.arrive(route="/embed")
    assert driver.arrive(route="/embed", timeout=1).state is TicketState.WAITING


def test_a_slow_first_request_does_not_poison_the_forecast():
    driver = Driver()
    ticket = driver.arrive()
    driver.advance(60)
    driver.leave(ticket, Served("completed", 10, 50))
    driver.learn(1, times=2)
    tickets = [driver.arrive(1, timeout=120) for _ in range(100)]
    driver.advance(120)
    assert not any(ticket.refusal for ticket in tickets)


def test_the_forecast_follows_the_cap():
    def capped(tokens):
        return {"size": Size(text=10, prompts=1, max_tokens=tokens)}

    driver = Driver()
    for _ in range(3):
        driver.learn(1, times=1, **capped(50))
        driver.learn(20, times=1, **capped(1000))
    driver.arrive(1, **capped(50))
    assert driver.arrive(timeout=10, **capped(1000)).refusal == "deadline"
    assert driver.arrive(timeout=10, **capped(50)).state is TicketState.WAITING


def steady_load(load, declared, lengths, timeout, **rules):
    """The share of capacity that was of use, and the tickets, over 150 simulated seconds."""
    rng, driver, tickets, seconds = random.Random(1), Driver(8, **rules), [], {}
    while driver.now < 150:
        length = lengths(rng)
        tickets.append(driver.arrive(length, timeout, timeout if declared else math.inf))
        seconds[tickets[-1]] = length
        driver.advance(rng.expovariate(load * 8))
    return sum(seconds[ticket] for ticket in driver.completed) / 8 / 150, tickets


def even(rng):
    return rng.uniform(0.4, 1.6)


def long_tailed(rng):
    return rng.lognormvariate(-0.32, 0.8)


@pytest.mark.parametrize(("lengths", "timeout"), [(even, 6), (long_tailed, 15)])
@pytest.mark.parametrize(("policy", "declared"), [("fifo", True), ("adaptive", False)])
def test_overload_wastes_little(policy, declared, lengths, timeout):
    assert steady_load(2, declared, lengths, timeout, policy=policy)[0] > 0.9


def test_a_plain_queue_wastes_most_of_it():
    assert steady_load(2, False, even, 6, handles_overload=False)[0] < 0.3


@pytest.mark.parametrize(("lengths", "timeout"), [(even, 6), (long_tailed, 15)])
def test_below_capacity_nothing_is_refused(lengths, timeout):
    assert not any(ticket.refusal for ticket in steady_load(0.7, True, lengths, timeout)[1])


def test_a_burst_that_the_engine_holds_back_for_a_moment_is_not_refused():
    driver = experienced(20, limit=320, engine_reserve=16, engine_tokens=10_000)
    tickets = [driver.arrive(20, timeout=120) for _ in range(1000)]
    assert tickets[-1].waited_for == "engine"
    assert not any(ticket.refusal for ticket in tickets)


@pytest.mark.parametrize("policy", ["priority", "fair"])
def test_long_work_behind_it_is_no_cause_for_refusal(policy):
    driver = experienced(0.5, policy=policy)
    driver.learn(60, route="/batch")
    driver.arrive(0.5)
    for _ in range(100):
        driver.arrive(60, route="/batch", priority=10, tenant="batch")
    assert not any(driver.arrive(0.5, timeout=20).refusal for _ in range(10))


def test_below_capacity_a_fair_chance_is_taken():
    driver = Driver()
    for seconds in (1, 2, 9, 1, 2):
        driver.learn(seconds, times=1)
        driver.advance(20)
    driver.arrive(5)
    waiter = driver.arrive(2, timeout=10)
    driver.advance(10)
    assert waiter in driver.completed
