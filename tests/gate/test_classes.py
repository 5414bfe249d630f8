"""Classes, listed tenants, quotas and preemption, as the gate keeps them."""

from collections import Counter
from dataclasses import replace

import pytest

from asgi_admission.gate.limits import EngineQueue
from asgi_admission.gate.memory import Memory, Reading
from asgi_admission.gate.rules import ClassRules, TenantRules
from asgi_admission.gate.sharing import Sharing
from asgi_admission.gate.ticket import Served, Size, TicketState

from .driver import Driver

RUNNING, WAITING = TicketState.RUNNING, TicketState.WAITING


def with_batch(limit=1, default=None, rules=(), **batch):
    classes = {"batch": ClassRules(**{"priority": 9, **batch}), "default": default or ClassRules()}
    return Driver(limit, classes=classes, **dict(rules))


def batch(driver, count=1, **fields):
    fields = {"request_class": "batch", "can_be_preempted": True, **fields}
    return [driver.arrive(**fields) for _ in range(count)]


def states(tickets):
    return [ticket.state for ticket in tickets]


def resize(driver, **changes):
    driver.limits.resize(replace(driver.gate.rules, **changes))
    driver.note(driver.gate.decide(driver.now))


def test_the_classs_priority_decides_first_and_then_its_policy():
    driver = with_batch(policy="shortest_first")
    driver.arrive()
    long, short = batch(driver, tokens=90) + batch(driver, tokens=9)
    chats = [driver.arrive(tokens=tokens) for tokens in (900, 90)]
    assert driver.serve_all() == [*chats, short, long]


def test_classes_of_one_priority_go_in_arrival_order():
    driver = with_batch(priority=0)
    driver.arrive()
    tickets = [driver.arrive(request_class=name) for name in ("batch", "default", "batch")]
    assert driver.serve_all() == tickets


def test_a_class_at_its_cap_blocks_no_other():
    driver = with_batch(4, priority=-1, max_concurrent=1)
    first, second = batch(driver, 2)
    assert (second.waited_for, driver.arrive().state) == ("class", RUNNING)
    driver.leave(first)
    assert second.state is RUNNING


@pytest.mark.parametrize("group", ["class", "tenant"])
def test_a_request_too_large_for_the_rest_of_a_cap_blocks_no_other(group):
    caps = {"tenants": {"a": TenantRules(max_concurrent=3 if group == "tenant" else None)}}
    driver = with_batch(8, rules=caps, priority=0, max_concurrent=3 if group == "class" else None)
    first, large = (batch(driver, tenant="a", declared_permits=n)[0] for n in (1, 5))
    assert (large.waited_for, driver.arrive().state) == (group, RUNNING)
    driver.leave(first)
    assert large.state is RUNNING, "it takes at most the whole"


def test_other_classes_leave_reserved_permits_free():
    driver = with_batch(4, ClassRules(reserved=2))
    flood = batch(driver, 4)
    assert [ticket.waited_for for ticket in flood] == [None, None, "class", "class"]
    chats = [driver.arrive() for _ in range(3)]
    assert states(chats) == [RUNNING, RUNNING, WAITING]
    driver.leave(flood[0])
    driver.leave(chats[0])
    assert states(flood[2:]) == [RUNNING, WAITING]


def test_a_less_urgent_class_gets_its_reservation_past_more_urgent_waiters():
    driver = with_batch(3, reserved=1)
    assert states([driver.arrive() for _ in range(3)]) == [RUNNING, RUNNING, WAITING]
    assert states(batch(driver, 2)) == [RUNNING, WAITING]


def test_the_starved_never_take_a_reserved_permit_nor_block_its_class():
    driver = with_batch(2, ClassRules(reserved=1), {"starvation_timeout": 1})
    _, starved = batch(driver, 2)
    driver.advance(5)
    assert states([starved, driver.arrive()]) == [WAITING, RUNNING]


def test_an_engines_slack_does_not_count_as_a_free_permit():
    driver = with_batch(6, ClassRules(reserved=1), {"slack": 2})
    assert Counter(states(batch(driver, 6)))[RUNNING] == 3
    assert Counter(states([driver.arrive() for _ in range(6)]))[RUNNING] == 3


@pytest.mark.parametrize(("slack", "permits"), [(None, [1, 1]), (2, [4, 6])])
def test_with_an_engines_limit_each_sequence_takes_a_permit(slack, permits):
    driver = Driver(6, slack=slack)
    tickets = [driver.arrive(size=Size(text=1, prompts=1, choices=n)) for n in (4, 64)]
    assert [ticket.claim.permits for ticket in tickets] == permits
    assert driver.serve_all() == (tickets[1:] if slack else [])


def test_a_flood_of_batch_cannot_keep_chat_out_of_the_queue():
    driver = with_batch(rules={"max_queue": 2})
    _, older, newer, surplus = batch(driver, 4)
    assert driver.arrive().state is WAITING
    assert [each.refusal for each in (older, newer, surplus)] == [None, "displaced", "queue_full"]
    assert batch(driver)[0].refusal == "queue_full"


def test_a_class_may_have_its_own_queue_and_timeout():
    driver = with_batch(rules={"max_queue": 1, "queue_timeout": 5}, max_queue=2, queue_timeout=50)
    tickets = [*batch(driver, 4), driver.arrive(), driver.arrive()]
    driver.advance(10)
    refusals = [None, None, None, "queue_full", "queue_timeout", "queue_full"]
    assert [ticket.refusal for ticket in tickets] == refusals


def test_a_paused_class_or_tenant_waits_until_the_rules_change():
    driver = with_batch(
        4, rules={"tenants": {"a": TenantRules(max_concurrent=0)}}, max_concurrent=0
    )
    tickets = [*batch(driver), driver.arrive(tenant="A")]
    assert [ticket.waited_for for ticket in tickets] == ["class", "tenant"]
    resize(driver, classes={}, tenants={})
    assert states(tickets) == [RUNNING, RUNNING]


def test_a_lower_limit_cuts_nothing_and_starts_nothing_above_it():
    driver = Driver(3)
    tickets = [driver.arrive() for _ in range(4)]
    resize(driver, max_concurrent=2)
    driver.leave(tickets[0])
    assert states(tickets[1:]) == [RUNNING, RUNNING, WAITING]
    driver.leave(tickets[1])
    assert tickets[3].state is RUNNING


def test_waiters_follow_a_new_policy_and_a_new_timeout():
    driver = Driver()
    _, low, high, last = (driver.arrive(priority=priority) for priority in (0, 5, 1, 9))
    resize(driver, policy="priority", queue_timeout=5)
    driver.leave(driver.started[-1])
    driver.leave(driver.started[-1])
    driver.advance(6)
    assert (driver.started[1:], last.refusal) == ([high, low], "queue_timeout")


def test_listed_tenants_share_a_class_by_weight():
    tenants = {"a": TenantRules(4), "b": TenantRules(2), "default": TenantRules(1)}
    driver = with_batch(rules={"tenants": tenants, "starvation_timeout": 999}, policy="fair")
    for name in "abc" * 200:
        batch(driver, seconds=1, tenant=name)
    driver.advance(140)
    served = Counter(ticket.tenant for ticket in driver.completed)
    assert [served[name] for name in "abc"] == pytest.approx([80, 40, 20], abs=2)


def test_one_large_request_leaves_reserved_permits_free_too():
    driver = with_batch(8, ClassRules(reserved=2))
    (large,) = batch(driver, declared_permits=64)
    assert states([large, driver.arrive(), driver.arrive()]) == [RUNNING] * 3


@pytest.mark.parametrize("cap", [0, 1])
def test_a_capped_tenants_backlog_gets_no_other_refused(cap):
    driver = Driver(4, tenants={"bulk": TenantRules(max_concurrent=cap)})
    driver.learn(1)
    for _ in range(200):
        driver.arrive(1, tenant="bulk")
    tickets = [driver.arrive(1, timeout=10) for _ in range(8)]
    driver.advance(10)
    assert set(tickets) <= set(driver.completed)


def test_fairness_starts_afresh_when_it_is_switched_on_again():
    driver = Driver(policy="fair")
    driver.learn(1, times=50, tenant="old")
    resize(driver, policy="fifo")
    resize(driver, policy="fair")
    for name in ("new", "old") * 6:
        driver.arrive(1, tenant=name)
    driver.advance(6)
    assert Counter(ticket.tenant for ticket in driver.completed[50:]) == {"new": 3, "old": 3}


def test_waiters_follow_a_target_that_is_set_or_removed():
    driver = Driver()
    _, late = driver.arrive(), driver.arrive()
    resize(driver, ttft_target=1)
    driver.advance(2)
    timely = driver.arrive()
    driver.leave(driver.started[-1])
    assert states([late, timely]) == [WAITING, RUNNING]
    resize(driver, ttft_target=None)
    last = driver.arrive()
    assert driver.serve_all() == [late, last]


# Quotas


def with_quota(limit=8, **rules):
    return Driver(limit, tenants={"default": TenantRules(tokens_per_minute=600)}, **rules)


def level(driver, tenant=""):
    return driver.limits.quotas.level(tenant, 600, driver.now)


def test_a_quota_refuses_with_the_true_wait_and_refills_evenly():
    driver = with_quota()
    driver.arrive(tokens=500)
    refused = driver.arrive(tokens=300)
    assert (refused.refusal, refused.retry_after) == ("quota", pytest.approx(20))
    assert driver.arrive(tokens=300, tenant="another").state is RUNNING
    driver.advance(19.9)
    assert driver.arrive(tokens=300).refusal == "quota"
    driver.advance(0.2)
    assert driver.arrive(tokens=300).state is RUNNING


@pytest.mark.parametrize(("used", "left"), [(100, 500), (900, -300)])
def test_the_charge_is_corrected_at_the_end(used, left):
    driver = with_quota()
    driver.leave(driver.arrive(tokens=400), Served("completed", 40, used - 40))
    assert level(driver) == pytest.approx(left)


def test_one_that_never_ran_is_refunded():
    driver = with_quota(1, max_queue=1)
    _, waiter, refused = (driver.arrive(tokens=100) for _ in range(3))
    driver.leave(waiter, Served("abandoned"))
    assert (refused.refusal, refused.quota.level) == ("queue_full", pytest.approx(400))
    assert level(driver) == pytest.approx(500)


def test_one_larger_than_the_quota_runs_when_it_is_full_and_leaves_a_debt():
    driver = with_quota()
    assert driver.arrive(tokens=900).state is RUNNING
    assert driver.arrive(tokens=900).retry_after == pytest.approx(90)


@pytest.mark.parametrize("own_queue", [None, 3])
def test_a_paused_tenants_waiters_give_way_at_a_full_queue(own_queue):
    tenants = {"paused": TenantRules(max_concurrent=0)}
    driver = with_batch(1, ClassRules(max_queue=own_queue), {"max_queue": 3, "tenants": tenants})
    driver.arrive()
    paused = [driver.arrive(tenant="paused") for _ in range(4)]
    assert driver.arrive().state is WAITING
    assert [ticket.refusal for ticket in paused] == [None, None, "displaced", "queue_full"]


# Preemption


def told(driver):
    return list(driver.gate.preemption.take_orders())


def requeue(driver, ticket):
    driver.note(driver.gate.requeue(ticket, driver.now))


def test_the_newest_is_preempted_for_each_urgent_waiter_and_goes_back_to_the_head():
    driver = with_batch(3, preemptible=True, policy="shortest_first")
    running, waiter = batch(driver, 3, tokens=90), batch(driver, tokens=1)
    assert told(driver) == []
    chats = [driver.arrive() for _ in range(2)]
    assert told(driver) == [running[2], running[1]]
    assert states(chats) == [WAITING, WAITING], "until their work has stopped"
    for ticket in running[1:]:
        requeue(driver, ticket)
    assert (states(chats), told(driver)) == ([RUNNING, RUNNING], [])
    assert driver.serve_all() == [*running[1:], *waiter]


def test_it_happens_to_a_request_at_most_twice():
    driver = with_batch(preemptible=True)
    (victim,) = batch(driver)
    for _ in range(2):
        chat = driver.arrive()
        assert told(driver) == [victim]
        requeue(driver, victim)
        driver.leave(chat)
    driver.arrive()
    assert (told(driver), victim.preemptions, victim.state) == ([], 2, RUNNING)


def test_with_a_target_a_permit_may_first_come_by_itself():
    driver = with_batch(1, ClassRules(ttft_target=10), preemptible=True)
    victim = batch(driver)
    driver.arrive()
    driver.advance(4)
    assert told(driver) == []
    driver.advance(1)
    assert told(driver) == victim


@pytest.mark.parametrize("why_not", ["not preemptible", "as urgent", "has answered", "capped"])
def test_who_is_not_preempted(why_not):
    default = ClassRules(max_concurrent=0 if why_not == "capped" else None)
    priority = 0 if why_not == "as urgent" else 9
    driver = with_batch(1, default, preemptible=why_not != "not preemptible", priority=priority)
    (ticket,) = batch(driver)
    if why_not == "has answered":
        driver.gate.preemption.spare(ticket)
    driver.arrive()
    assert told(driver) == []


@pytest.mark.parametrize("refusal", ["queue_full", "deadline"])
def test_nothing_is_preempted_for_one_that_is_refused_as_it_arrives(refusal):
    driver = with_batch(rules={"max_queue": 0 if refusal == "queue_full" else 9}, preemptible=True)
    driver.learn(10)
    batch(driver)
    assert (driver.arrive(timeout=1).refusal, told(driver)) == (refusal, [])


def test_on_an_engine_an_urgent_request_gets_a_seat_and_not_just_a_permit():
    driver = with_batch(6, rules={"slack": 2}, preemptible=True)
    flood = batch(driver, 5)
    assert driver.arrive().state is RUNNING
    assert told(driver) == [flood[4], flood[3]]
    for ticket in flood[3:]:
        requeue(driver, ticket)
    assert states(flood[3:]) == [WAITING, WAITING]


def test_time_spent_running_does_not_count_as_waiting():
    driver = with_batch(preemptible=True, queue_timeout=10)
    (victim,) = batch(driver)
    driver.advance(60)
    chat = driver.arrive()
    requeue(driver, victim)
    driver.advance(3)
    driver.leave(chat)
    assert (victim.state, victim.waited) == (RUNNING, 3)


def test_a_permit_freed_by_preemption_does_not_go_to_the_starved():
    driver = with_batch(rules={"starvation_timeout": 5}, preemptible=True)
    victim, _ = batch(driver, 2)
    driver.advance(10)
    chat = driver.arrive()
    requeue(driver, *told(driver))
    assert (states([chat, victim]), told(driver)) == ([RUNNING, WAITING], [])


def test_no_more_are_preempted_than_a_tenants_cap_lets_run():
    driver = with_batch(8, rules={"tenant_max_concurrent": 2}, preemptible=True)
    for name in "abcd":
        batch(driver, 2, tenant=name)
    for _ in range(5):
        driver.arrive(tenant="chat")
    assert len(told(driver)) == 2


def test_permits_that_are_free_count_towards_what_a_waiter_needs():
    driver = with_batch(8, preemptible=True)
    flood = batch(driver, 5)
    large = driver.arrive(declared_permits=4)
    assert told(driver) == flood[4:]
    requeue(driver, flood[4])
    assert large.state is RUNNING


def test_what_runs_on_its_classs_reservation_is_not_preempted():
    driver = with_batch(3, preemptible=True, reserved=2)
    flood = batch(driver, 3)
    for _ in range(3):
        driver.arrive()
    assert told(driver) == flood[2:]


def stop_all_that_are_told(driver):
    stopped = []
    while orders := told(driver):
        stopped += orders
        for ticket in orders:
            requeue(driver, ticket)
    return stopped


def test_an_engines_backlog_is_preempted_only_as_far_as_it_is_in_the_way():
    driver = with_batch(20, rules={"engine_reserve": 2}, preemptible=True)
    batch(driver, 10)
    driver.read_engine(EngineQueue(3, standing=True))
    chat = driver.arrive()
    assert (len(stop_all_that_are_told(driver)), chat.state) == (2, RUNNING)


def test_the_next_preemption_for_memory_waits_for_a_reading():
    memory = Memory(0, lambda ticket: 1)
    driver = with_batch(20, rules={"memory": memory}, preemptible=True)

    def read(used):
        driver.advance(1)
        driver.read_memory(Reading(8, 8 - used, used))

    read(0)
    batch(driver, 8)
    read(8)
    chat = driver.arrive()
    assert len(stop_all_that_are_told(driver)) == 1
    read(8)
    assert len(stop_all_that_are_told(driver)) == 1
    read(6)
    assert chat.state is RUNNING


def shared_batch():
    sharing = Sharing()
    driver = with_batch(8, rules={"sharing": sharing}, preemptible=True)
    driver.limits.hear_store([(ticket, None) for ticket in batch(driver, 4)], driver.now)
    chat = driver.arrive()
    driver.limits.hear_store([(chat, "permit")], driver.now)
    return driver, sharing, chat


def test_after_a_preemption_the_store_is_asked_before_the_next():
    driver, sharing, chat = shared_batch()
    assert (len(stop_all_that_are_told(driver)), sharing.asks()) == (1, [chat])


def test_one_that_was_preempted_does_not_run_again_without_a_store_that_is_required():
    driver, _, _ = shared_batch()
    driver.limits.fall_back("reject", 1, driver.now)
    (victim,) = stop_all_that_are_told(driver)
    assert victim.refusal == "shared_unavailable"


def test_one_that_was_preempted_still_has_its_deadline():
    driver = with_batch(preemptible=True)
    (victim,) = batch(driver, timeout=10)
    driver.arrive()
    stop_all_that_are_told(driver)
    driver.advance(10)
    assert victim.refusal == "deadline"
