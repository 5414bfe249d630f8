"""Admission by tokens and by memory, in units that stand for GiB."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asgi_admission.gate.memory import Memory, Reading
from asgi_admission.gate.ticket import Served, Size, TicketState

from .driver import Driver

RUNNING, WAITING = TicketState.RUNNING, TicketState.WAITING


class Card(Driver):
    """24 in all, of which the model has 10, and 1 is headroom."""

    def __init__(self, stranger=4, exact=True, opaque=False, can_shed=False, **rules):
        super().__init__(limit=50, memory=Memory(1, lambda t: t.declared_memory, can_shed), **rules)
        self.own, self.stranger, self.exact, self.opaque = 10, stranger, exact, opaque
        self.read()

    def read(self, own=0, stranger=0):
        self.own, self.stranger = self.own + own, self.stranger + stranger
        used = self.own + self.stranger
        reading = Reading(24, 24 - used, self.own if self.exact else used, self.exact, self.opaque)
        self.read_memory(reading)

    def ask(self, *needs, **fields):
        return [self.arrive(declared_memory=need, **fields) for need in needs]

    def lease(self, need, wait=100):
        return self.arrive(declared_memory=need, lease="render", timeout=wait)


def states(tickets):
    return [ticket.state for ticket in tickets]


def test_the_budget_counts_the_stated_maximum_of_each_choice():
    driver = Driver(limit=8, token_budget=1000)
    for _ in range(20):  # replies have been far shorter than their caps
        ticket = driver.arrive(size=Size(text=10, prompts=1, max_tokens=400))
        driver.leave(ticket, Served("completed", 10, 3))
    sizes = (Size(text=10, prompts=1, choices=n, max_tokens=400) for n in (2, 1))
    first, second = (driver.arrive(size=size) for size in sizes)
    assert (first.claim.tokens, second.state, second.waited_for) == (810, WAITING, "tokens")


def test_a_request_larger_than_the_budget_runs_alone():
    driver = Driver(limit=8, token_budget=100)
    small, huge, later = (driver.arrive(tokens=tokens) for tokens in (10, 5000, 10))
    driver.leave(small)
    assert states([huge, later]) == [RUNNING, WAITING]


def test_a_burst_cannot_outrun_a_stale_reading():
    tickets = Card().ask(*[4] * 8)
    assert states(tickets) == [RUNNING] * 2 + [WAITING] * 6
    assert tickets[2].waited_for == "memory"


@pytest.mark.parametrize("exact", [True, False])
def test_what_a_request_has_taken_is_not_counted_twice(exact):
    card = Card(exact=exact)
    card.ask(4)
    card.read(own=4)
    assert states(card.ask(4, 4)) == [RUNNING, WAITING]


def test_a_strangers_growth_does_not_stand_in_for_a_promise():
    card = Card()
    card.ask(4)
    card.read(stranger=4)
    assert states(card.ask(4)) == [WAITING]


def test_memory_that_an_ended_request_left_behind_does_not_stand_in_for_a_promise():
    card = Card(stranger=0)
    _, cached = card.ask(1, 4)
    card.read(own=4)
    card.leave(cached)
    card.read()
    card.ask(4)
    card.read()
    assert states(card.ask(4, 2)) == [RUNNING, WAITING]


@pytest.mark.parametrize(("seen_to_keep", "third"), [(False, RUNNING), (True, WAITING)])
def test_a_level_that_stays_as_one_ends_and_one_starts(seen_to_keep, third):
    card = Card(stranger=3)
    card.advance(1)
    card.leave(*card.ask(1))
    card.advance(1)
    card.read(own=seen_to_keep)
    (first,) = card.ask(4)
    card.read(own=4)
    card.leave(first)
    card.ask(4)
    card.read()
    assert states(card.ask(4)) == [third]


def test_memory_that_is_freed_after_the_last_chunk_lets_the_next_one_in():
    card = Card()
    first, _, third = card.ask(4, 4, 4)
    card.read(own=8)
    card.leave(first)
    card.read()
    assert third.state is WAITING
    card.read(own=-4)
    assert third.state is RUNNING


def test_a_waiter_for_our_own_memory_is_not_passed():
    card = Card()
    first, large, small = card.ask(4, 8, 1)
    card.read(own=4)
    card.leave(first)
    assert states([large, small]) == [WAITING, WAITING]
    card.read(own=-4)
    assert states([large, small]) == [RUNNING, RUNNING]


def test_a_waiter_for_a_strangers_memory_is_passed_and_keeps_its_place():
    card = Card()
    large, small, later = card.ask(12, 8, 8)
    assert states([large, small, later]) == [WAITING, RUNNING, WAITING]
    card.read(stranger=-4)
    card.leave(small)
    assert states([large, later]) == [RUNNING, WAITING]


def test_a_wait_for_memory_ends_in_insufficient_memory_and_leaves_nothing():
    card = Card(queue_timeout=5)
    held_up, running, behind_us = card.ask(12, 8, 8)
    card.advance(5)
    assert {held_up.refusal, behind_us.refusal} == {"insufficient_memory"}
    card.leave(running)
    assert (card.gate.queued, card.limits.memory.promised) == (0, 0)


def test_those_that_stand_aside_count_as_waiters():
    card = Card(max_queue=1, policy="priority")
    assert [ticket.refusal for ticket in card.ask(12, 12, 1)] == [None, "queue_full", None]


def test_too_large_is_what_cannot_fit_beside_the_model():
    assert [ticket.refusal for ticket in Card().ask(13, 14)] == [None, "too_large"]


def test_memory_that_may_be_a_strangers_never_makes_a_need_too_large():
    assert [ticket.refusal for ticket in Card(exact=False).ask(23, 24)] == [None, "too_large"]


def test_with_a_hook_a_need_is_too_large_only_once_the_app_has_shed_what_it_can():
    card = Card(can_shed=True)
    (ticket,) = card.ask(16)
    assert card.limits.memory.short_of_memory() == [ticket]
    card.limits.memory.may_shed_more = False
    card.read()
    assert ticket.refusal == "too_large"


def test_growth_of_an_unknown_allocator_does_not_shut_an_idle_gate():
    card = Card(opaque=True)
    earlier = card.ask(9)
    card.read(own=9)
    card.leave(*earlier)
    card.advance(1)
    card.read()
    assert states(card.ask(4, 4)) == [RUNNING, WAITING]


def test_a_model_that_is_loaded_later_is_not_taken_for_such_a_cache():
    card = Card(opaque=True)
    card.read(own=9)
    assert states(card.ask(4)) == [WAITING]


def test_what_a_stranger_frees_beside_running_requests_is_room_to_wait_for():
    card = Card(exact=False, stranger=8)
    small, large = card.ask(4, 12)
    card.read(own=4)
    card.read(stranger=-8)
    assert states([large, *card.ask(1)]) == [WAITING, WAITING]
    card.leave(small)
    card.read(own=-4)
    assert large.state is RUNNING


def test_without_a_reading_only_the_other_limits_hold_and_no_lease_is_granted():
    card = Card(token_budget=25)
    tickets = card.ask(12, 12, 12, tokens=10)
    card.read_memory(None)
    assert states(tickets) == [RUNNING, RUNNING, WAITING]
    assert card.lease(1, wait=0).refusal == "insufficient_memory"


def test_a_lease_takes_memory_and_no_permit():
    card = Card(max_queue=0)
    lease = card.lease(6)
    assert (lease.state, len(card.gate.permits)) == (RUNNING, 0)
    card.read(stranger=6)  # its holder is another process
    assert [ticket.refusal for ticket in card.ask(3, 1)] == [None, "insufficient_memory"]


def test_requests_and_leases_take_turns_by_arrival():
    card = Card()
    (first,) = card.ask(6)
    lease = card.lease(6)
    (small,) = card.ask(2)
    assert states([lease, small]) == [WAITING, WAITING]
    card.leave(first)
    assert states([lease, small]) == [RUNNING, RUNNING]


def test_later_leases_do_not_starve_a_request_that_a_lease_holds_up():
    card = Card()
    first, (request,), second = card.lease(4), card.ask(8), card.lease(4)
    assert states([request, second]) == [WAITING, WAITING]
    card.leave(first)
    assert request.state is RUNNING


@pytest.mark.parametrize("by_process", [True, False])
def test_what_others_free_is_not_counted_against_a_lease(by_process):
    card = Card()

    def read(others):
        free = 14 - sum(others.values())
        reading = Reading(24, free, 10, True, strangers=others if by_process else {})
        card.read_memory(reading)

    read({7: 4})
    card.lease(8)
    read({7: 4, 8: 8})
    (request,) = card.ask(5)
    read({8: 8})
    assert request.state is RUNNING


def test_a_lease_in_a_consumers_name_is_taken_only_by_that_consumer():
    card = Card(stranger=0)
    card.limits.memory.leases.processes_of = {"render": [8]}.get
    untaken = []
    for others in ({}, {7: 4}, {7: 4, 8: 3}, {7: 4}):
        card.read_memory(Reading(24, 14 - sum(others.values()), 10, True, strangers=others), 0)
        card.started or card.lease(4)
        untaken.append(card.limits.memory.untaken)
    assert untaken == [4, 4, 1, 4]


def test_a_lease_waits_no_longer_than_it_said():
    card = Card()
    lease = card.lease(12, wait=3)
    card.advance(2.9)
    assert lease.state is WAITING
    card.advance(0.2)
    assert lease.refusal == "insufficient_memory"


def test_a_reading_from_before_a_request_ended_is_not_its_successors_growth():
    card = Card()
    first, second, *later = card.ask(4, 4, 4, 4, 4)
    began = card.now
    card.advance(0.01)
    card.leave(first)
    card.leave(second)
    # Our level was read while two ran, and the free memory after they had ended.
    card.read_memory(Reading(24, 10, 18, True), began)
    assert states(later) == [RUNNING, RUNNING, WAITING]


def test_growth_that_a_reading_caught_half_way_is_not_a_leases_for_good():
    card = Card(stranger=0)
    card.lease(4)
    card.ask(4)
    card.read_memory(Reading(24, 10, 10, True, is_steady=False))
    card.read(own=4)
    assert card.limits.memory.leases.untaken == 4


@pytest.mark.parametrize(("running", "largest"), [([], 3), ([6], 3), ([8], 1)])
def test_a_lease_gets_only_what_is_free_beside_our_cache(running, largest):
    card = Card()
    card.read_memory(Reading(24, 10, 10, True, reusable=6))
    card.ask(*running)
    assert card.lease(largest + 1, wait=0).refusal == "insufficient_memory"
    assert card.lease(largest, wait=0).state is RUNNING


def test_requests_do_not_wait_behind_a_lease_for_memory_that_would_only_be_cached():
    card = Card()
    card.ask(6)
    card.read_memory(Reading(24, 4, 16, True, reusable=0))
    assert states([card.lease(6), *card.ask(2)]) == [WAITING, RUNNING]


STEPS = st.tuples(st.sampled_from(["ask", "ask", "take", "end", "read"]), st.integers(1, 9))


@settings(max_examples=150)
@given(st.lists(STEPS, max_size=40), st.booleans())
def test_whatever_the_order_the_running_requests_fit(steps, exact):
    card, taken = Card(exact=exact), {}
    for step, amount in steps:
        running = [ticket for ticket in card.started if ticket.state is RUNNING]
        chosen = running[amount % len(running)] if running else None
        if step == "ask":
            card.ask(amount)
        elif step == "read":
            card.read()
        elif chosen and step == "take":
            more = min(amount, chosen.claim.memory - taken.get(chosen, 0))
            taken[chosen], card.own = taken.get(chosen, 0) + more, card.own + more
        elif chosen:
            card.own -= taken.pop(chosen, 0)
            card.leave(chosen)
        assert sum(ticket.claim.memory for ticket in card.started if ticket.state is RUNNING) <= 9
    while card.gate.queued:  # and everybody gets a turn
        waiting = card.gate.queued
        card.serve_all()
        card.own = 10
        card.read()
        assert card.gate.queued < waiting
