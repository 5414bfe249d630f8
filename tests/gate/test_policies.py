from collections import Counter

import pytest

from asgi_admission.gate import lines
from asgi_admission.gate.limits import EngineQueue
from asgi_admission.gate.policies import POLICIES
from asgi_admission.gate.ticket import Served, TicketState

from .driver import Driver


def busy(**rules):
    driver = Driver(**rules)
    driver.arrive(tenant="holder", tokens=1)
    return driver


@pytest.mark.parametrize("policy", POLICIES)
def test_ties_go_in_arrival_order(policy):
    driver = busy(policy=policy)
    tickets = [driver.arrive(tenant=tenant) for tenant in "cabed"]
    assert driver.serve_all() == tickets


@pytest.mark.parametrize(("policy", "field"), [("shortest_first", "tokens"), ("priority",) * 2])
def test_the_guard_gives_the_starved_every_other_turn(policy, field):
    driver = busy(policy=policy, starvation_timeout=10)
    old = [driver.arrive(**{field: value}) for value in (90, 80, 70)]
    driver.advance(10)
    new = [driver.arrive(**{field: value}) for value in (2, 1)]
    assert driver.serve_all() == [old[0], new[1], old[1], new[0], old[2]]


def test_a_more_urgent_arrival_displaces_the_newest_of_the_least_urgent():
    driver = busy(policy="priority", max_queue=3)
    older, newer, middle = (driver.arrive(priority=priority) for priority in (5, 5, 3))
    assert driver.arrive(priority=5).refusal == "queue_full"
    urgent = driver.arrive(priority=0)
    assert newer.refusal == "displaced"
    assert driver.serve_all() == [urgent, middle, older]


def test_an_arrival_that_is_itself_refused_displaces_nobody():
    driver = Driver(policy="priority", max_queue=1)
    driver.learn(5)
    driver.arrive()
    waiter = driver.arrive(priority=9)
    assert driver.arrive(priority=0, timeout=1).refusal == "deadline"
    assert waiter.state is TicketState.WAITING


def test_fair_shares_tokens_by_weight_with_output_counting_twice():
    driver = busy(policy="fair", tenant_weights={"gold": 3})
    for _ in range(300):
        driver.arrive(tenant="Gold", tokens=50)
        driver.arrive(tenant="free", tokens=50)
    # Both really take 100 weighted tokens, twice what they declared.
    took = {"Gold": Served("completed", 100, 0), "free": Served("completed", 0, 50)}
    for _ in range(200):
        running = driver.started[-1]
        driver.leave(running, took.get(running.tenant, Served("completed")))
    assert Counter(t.tenant for t in driver.started)["Gold"] == pytest.approx(150, abs=2)


def test_under_fair_a_newcomer_goes_next_but_idleness_earns_no_credit():
    driver = Driver(policy="fair")
    for _ in range(60):
        driver.arrive(1, tenant="flood")
    driver.advance(30.5)
    for _ in range(10):
        driver.arrive(1, tenant="rested")
    driver.advance(10)
    tenants = [ticket.tenant for ticket in driver.started[31:]]
    assert tenants[0] == "rested"
    assert tenants.count("rested") in (5, 6)


def test_under_fair_an_overestimate_of_one_tenant_costs_no_other():
    driver = Driver(4, policy="fair")
    for tenant in ["early"] * 4 + ["late", "early"] * 50:
        driver.arrive(1, tenant=tenant, tokens=5000)
    driver.advance(10)
    assert Counter(t.tenant for t in driver.started)["late"] == pytest.approx(22, abs=2)


def test_under_fair_a_pause_does_not_clear_a_debt():
    driver = Driver(policy="fair")
    greedy = driver.arrive(tenant="greedy", tokens=10_000)
    steady = [driver.arrive(tenant="steady", tokens=10) for _ in range(5)]
    driver.leave(greedy)
    again = driver.arrive(tenant="greedy", tokens=10)
    assert driver.serve_all() == [*steady[1:], again]


def test_fair_displaces_from_the_largest_weighted_backlog_unless_its_own():
    driver = busy(policy="fair", max_queue=5, tenant_weights={"gold": 4})
    tickets = [driver.arrive(tenant=name) for name in ("gold", "free", "gold", "free", "gold")]
    assert driver.arrive(tenant="free").refusal == "queue_full"
    assert driver.arrive(tenant="quiet").state is TicketState.WAITING
    assert [ticket.refusal for ticket in tickets] == [None, None, None, "displaced", None]


@pytest.mark.parametrize("policy", POLICIES)
def test_a_capped_tenant_waits_without_blocking_and_then_meets_its_limit(policy):
    driver = Driver(4, policy=policy, tenant_max_concurrent=1, max_queue=8)
    first, *waiters, surplus = (driver.arrive(tenant="a") for _ in range(4))
    assert [ticket.waited_for for ticket in waiters] == ["tenant"] * 2
    assert surplus.refusal == "tenant_limit"
    assert driver.arrive(tenant="b").state is TicketState.RUNNING
    driver.leave(first)
    assert [ticket.state for ticket in waiters] == [TicketState.RUNNING, TicketState.WAITING]


def test_state_per_tenant_is_bounded(monkeypatch):
    monkeypatch.setattr(lines, "MAX_IDLE_TENANTS", 10)
    driver = Driver(policy="fair")
    for number in range(100):
        driver.leave(driver.arrive(tenant=str(number)))
    assert len(driver.gate.lines) == 10


def test_a_request_larger_than_the_budget_runs_alone_and_is_not_slipped_past():
    driver = Driver(8, token_budget=100)
    _, huge, small = (driver.arrive(tokens=tokens) for tokens in (50, 1000, 10))
    assert (huge.waited_for, small.state) == ("tokens", TicketState.WAITING)
    assert driver.serve_all() == [huge, small]


def test_requests_are_held_back_only_while_the_engines_queue_stands():
    driver = Driver(20, engine_reserve=2)
    for _ in range(5):
        driver.arrive()
    driver.read_engine(EngineQueue(2, standing=True))
    held = [driver.arrive() for _ in range(3)]
    assert {ticket.waited_for for ticket in held} == {"engine"}
    driver.read_engine(EngineQueue(1, standing=True))
    assert driver.started[5:] == held[:1], "it is topped up to its reserve"
    driver.read_engine(EngineQueue(2, standing=False))
    assert driver.started[5:] == held


def test_a_burst_enters_the_engine_one_cache_at_a_time():
    driver = Driver(20, engine_reserve=2, engine_tokens=1000)
    for _ in range(12):
        driver.arrive(tokens=300)
    assert len(driver.started) == 4
    # With a shared prefix they all fit after all, and the engine starts them.
    driver.read_engine(EngineQueue(0, standing=False))
    assert len(driver.started) == 8


def test_under_fair_a_flow_of_new_tenants_does_not_starve_a_regular_one():
    driver = Driver(policy="fair", starvation_timeout=10**6)
    for _ in range(100):
        driver.arrive(1, tenant="regular")
    for number in range(203):
        driver.arrive(1, tenant=str(number))
        driver.advance(number > 2)
    assert Counter(t.tenant for t in driver.started)["regular"] >= 10


def test_a_tenant_that_others_keep_below_its_cap_still_gets_only_its_share():
    driver = Driver(4, tenant_max_concurrent=1, max_queue=8)
    for tenant in "abcd":
        driver.arrive(tenant=tenant)
    refusals = [driver.arrive(tenant="flood").refusal for _ in range(4)]
    assert refusals == [None, None, None, "tenant_limit"]
