"""What the gate makes of a prompt: its conversation, its cached tokens and its price."""

from dataclasses import replace

import pytest

from asgi_admission.gate.rules import TenantRules
from asgi_admission.gate.ticket import PIECE_TOKENS, Served, Size
from tests.gate.driver import Driver

from .test_mirror import chained

TOOLS = ["tools"] * 100


def turn(driver, words, ending="completed", output=10, cached=None, **fields):
    tokens = PIECE_TOKENS * len(words) + PIECE_TOKENS // 2
    ticket = driver.arrive(size=Size(text=tokens, prompts=1), pieces=chained(words), **fields)
    driver.advance(1)
    driver.leave(ticket, Served(ending, tokens, output, cached_tokens=cached))
    return ticket


@pytest.fixture
def driver():
    return Driver(8, cache_tokens=100_000)


def test_turns_share_a_name_that_strangers_with_the_same_tools_do_not(driver):
    words = {name: TOOLS + [name] * 20 for name in "abc"}
    rounds = [{n: turn(driver, w + [n] * 3 * k) for n, w in words.items()} for k in range(4)]
    names = [{each[name].conversation for each in rounds} for name in words]
    assert list(map(len, names)) == [1, 1, 1]
    assert len(set.union(*names)) == 3


def test_short_questions_after_one_long_system_prompt_are_no_conversation(driver):
    tickets = [turn(driver, TOOLS + [n] * (1 + n % 3)) for n in range(30)]
    assert len({each.conversation for each in tickets}) > 25
    assert not driver.limits.holds.is_on


def test_a_turn_may_change_the_end_of_the_one_before(driver):
    first = turn(driver, ["a"] * 100 + ["reminder"] * 3)
    assert turn(driver, ["a"] * 110 + ["reminder"] * 3).conversation == first.conversation


def test_the_cached_part_is_expected_until_it_is_evicted_from_its_tail(driver):
    history = ["a"] * 400
    assert turn(driver, history).expected_cached == 0
    assert turn(driver, history).expected_cached == 400 * PIECE_TOKENS
    turn(driver, ["b"] * 600)
    left = 100_000 - 600 * PIECE_TOKENS
    assert turn(driver, history).expected_cached == pytest.approx(left, abs=2 * PIECE_TOKENS)


@pytest.mark.parametrize("ending", ["failed", "abandoned"])
def test_a_prompt_that_was_never_read_is_not_cached_and_evicts_nothing(driver, ending):
    history = ["a"] * 400
    turn(driver, history)
    turn(driver, history + ["b"] * 900, ending, output=None)
    assert turn(driver, history + ["b"] * 9).expected_cached == pytest.approx(51_200, rel=0.01)


def test_a_warm_turn_is_charged_as_cached_from_its_arrival():
    driver = Driver(cache_tokens=10**6, tenants={"default": TenantRules(tokens_per_minute=60_000)})
    tickets = [turn(driver, ["a"] * (234 + n), cached=n and 29_900) for n in range(7)]
    assert [each.refusal for each in tickets] == [None] * 7
    assert tickets[-1].quota.charged == pytest.approx(2990 + 884 + 10)


@pytest.mark.parametrize("cache_tokens", [None, 10**6])
def test_a_chained_turn_costs_its_context_and_a_strangers_prompt_its_own(cache_tokens):
    driver, context, earlier = Driver(cache_tokens=cache_tokens), 0, None
    for number in range(30):
        ticket = driver.arrive(size=Size(text=20, prompts=1), continues=earlier)
        earlier = f"resp_{number}"
        driver.leave(ticket, Served("completed", context + 20, 800, response_id=earlier))
        context += 820
    assert ticket.cost.prompt == pytest.approx(context - 800, rel=0.01)
    assert ticket.cost.cached == pytest.approx(context - 1620 if cache_tokens else 0, rel=0.01)
    assert driver.arrive(size=Size(text=10, prompts=1)).cost.prompt == pytest.approx(10, abs=1)


def test_an_id_that_is_stored_again_is_another_history(driver):
    def ask(tokens, words=(), continues=None, name=None):
        size = Size(text=tokens, prompts=1)
        ticket = driver.arrive(size=size, pieces=chained(words), continues=continues)
        driver.leave(ticket, Served("completed", round(ticket.cost.prompt), 1, response_id=name))
        return ticket

    for history in ("a" * 50, "b" * 2):
        ask(len(history) * PIECE_TOKENS, history, name="resp_x")
        ticket = ask(4 * PIECE_TOKENS, "same", continues="resp_x")
        assert ticket.expected_cached <= len(history) * PIECE_TOKENS


def test_a_request_that_is_declared_to_cost_nothing_may_fail(driver):
    turn(driver, ["a"] * 9, "failed", output=None, tokens=0)
    assert driver.gate.permits.taken == len(driver.gate.lines.tenants) == 0


def test_a_conversation_that_a_larger_cache_makes_small_does_not_stay_warm(driver):
    ticket = driver.arrive(size=Size(text=5000, prompts=1), pieces=chained("a" * 39))
    driver.limits.resize(replace(driver.gate.rules, cache_tokens=10**7))
    driver.leave(ticket)
    assert driver.limits.room.residents(3600) == []
