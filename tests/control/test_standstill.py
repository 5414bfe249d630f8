"""With no QUEUE_TIMEOUT, a waiter keeps its place while the queue moves."""

import pytest

from tests.gate.driver import Driver


def test_a_queue_that_moves_refuses_nobody():
    driver = Driver(queue_timeout=None)
    tickets = [driver.arrive(500) for _ in range(10)]
    driver.advance(5000)
    assert driver.completed == tickets


def test_a_queue_that_stands_for_ten_minutes_is_refused():
    driver = Driver(queue_timeout=None)
    _, first = driver.arrive(), driver.arrive()
    driver.advance(300)
    second = driver.arrive()
    driver.advance(295)
    assert first.refusal is None
    driver.advance(10)
    assert (first.refusal, second.refusal) == ("queue_timeout", None)


@pytest.mark.parametrize("output", ["chunks", "engine_output"])
def test_a_long_run_that_makes_progress_is_waited_for(output):
    driver = Driver(queue_timeout=None)
    _, waiter = driver.arrive(), driver.arrive()
    for tokens in range(1, 6):
        setattr(driver.limits.progress, output, tokens)
        driver.advance(400)
    assert waiter.refusal is None
