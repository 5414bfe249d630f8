"""Weights, classes and limits that change, on both stores."""

import pytest

from asgi_admission.stores.base import ClassLimits, PoolLimits

from .members import Wakes, ask, entry, release, take

RESERVING = {"permits": 3, "classes": {"chat": ClassLimits(reserved=1)}}
CAPPED = {"permits": 5, "classes": {"batch": ClassLimits(cap=1)}}


def chat(tenant="tenant", **fields):
    return entry(tenant, request_class="chat", **fields)


def batch(tenant="tenant", **fields):
    return entry(tenant, request_class="batch", **fields)


def test_new_limits_apply_at_once_and_cut_nothing(members):
    a = members.join(permits=1)
    take(a)
    assert ask(a, entry(), entry(), limits=PoolLimits(2)) == ["granted", "permit"]
    assert ask(a, entry(), limits=PoolLimits(1)) == ["permit"]
    assert a.census().permits == 2


def test_an_entry_takes_and_frees_all_its_permits(members):
    a, b = (members.join(permits=5) for _ in range(2))
    heavy = take(a, permits=3, tokens=7)
    assert (b.census().permits, b.census().tokens) == (3, 7)
    assert ask(b, entry(permits=3), entry(permits=2)) == ["permit", "granted"]
    a.join([heavy])
    assert b.census().permits == 5
    release(a, heavy)
    assert b.census().permits == 2


@pytest.mark.parametrize(
    ("limits", "decision", "taken"),
    [
        ({"permits": 3}, "permit", 3),
        ({"permits": 50, "tenant_permits": 3}, "tenant", 8),
        ({"permits": 50, "classes": {"batch": ClassLimits(cap=3)}}, "class", 8),
        ({"permits": 5, "classes": {"chat": ClassLimits(reserved=2)}}, "class", 3),
    ],
)
def test_a_heavy_entry_needs_the_whole_of_a_limit_and_is_not_passed(
    members, limits, decision, taken
):
    a, b = (members.join(**limits) for _ in range(2))
    light, heavy = take(a, request_class="batch"), batch(permits=8)
    assert ask(b, heavy) == ask(a, batch()) == [decision]
    release(a, light)
    assert ask(b, heavy) == ["granted"]
    assert a.census().permits == taken


def test_each_tenant_has_its_own_cap_and_zero_pauses(members):
    a = members.join(permits=9, classes={"batch": ClassLimits(cap=0)})
    asks = [
        entry(name, tenant_cap=cap) for name, cap in {"x": 1, "y": 2, "z": 0}.items() for _ in "12"
    ]
    assert ask(a, *asks) == ["granted", "tenant", "granted", "granted", "tenant", "tenant"]
    assert ask(a, batch()) == ["class"]


def test_a_class_cap_is_a_total_of_the_pool_and_blocks_no_other_class(members):
    a, b, c = (members.join(**CAPPED) for _ in range(3))
    take(a, request_class="batch")
    assert ask(b, batch()) == ["class"]
    assert ask(c, *(chat() for _ in range(5))) == ["granted"] * 4 + ["permit"]
    assert ask(members.join(pool="other", **CAPPED), batch()) == ["granted"]


def test_reserved_permits_are_left_free_until_their_class_uses_them(members):
    a, b = (members.join(**RESERVING) for _ in range(2))
    assert ask(a, batch(), batch(), batch()) == ["granted", "granted", "class"]
    assert ask(b, chat(), chat()) == ["granted", "permit"]
    assert ask(a, batch()) == ["permit"]


def test_a_reservation_passes_the_pools_line_and_costs_no_place(members):
    a, b, c = (members.join(**RESERVING) for _ in range(3))
    of_chat, of_batch = take(a, request_class="chat"), take(a, request_class="batch", permits=2)
    first, second = batch(permits=2), batch(permits=2)
    assert ask(b, first) == ask(c, second) == ["permit"]
    release(a, of_chat)
    assert ask(c, passing := chat()) == ["granted"]
    release(b)
    assert ask(a, batch(), release=[of_batch]) == ["permit"]
    assert ask(c, second, release=[passing]) == ["granted"]


def test_processes_take_turns_at_a_classs_own_reservation(members):
    a, b = (members.join(permits=1, classes={"chat": ClassLimits(reserved=1)}) for _ in range(2))
    first, waiter = take(a, request_class="chat"), chat()
    assert ask(b, waiter) == ask(a, chat(), release=[first]) == ["permit"]
    assert ask(b, waiter) == ["granted"]


@pytest.mark.parametrize(("limits", "name"), [(CAPPED, "batch"), (RESERVING, "default")])
def test_a_process_that_got_class_is_woken_and_goes_first(members, limits, name):
    a, b = (members.join(**limits) for _ in range(2))
    wakes, waiter = Wakes(b), entry(request_class=name)
    first = take(a, request_class="batch", permits=2)
    assert ask(b, waiter) == ["class"]
    assert ask(a, batch(permits=2), release=[first]) == ["class"]
    wakes.expect()
    assert ask(b, waiter) == ["granted"]


def test_a_class_place_that_is_given_up_wakes_the_next(members):
    a, b, c = (members.join(**CAPPED) for _ in range(3))
    wakes, first, waiter = Wakes(c), take(a, request_class="batch"), batch()
    assert ask(b, batch()) == ["class"]
    release(a, first)
    assert ask(c, waiter) == ["class"]
    release(b)
    wakes.expect()
    assert ask(c, waiter) == ["granted"]


def test_a_place_keeps_its_age_while_a_reservation_comes_and_goes(members):
    a, b, c = (members.join(**RESERVING) for _ in range(3))
    running, older, younger = take(a, request_class="batch", permits=2), batch(permits=2), batch()
    assert ask(b, older) == ask(c, younger) == ["class"]
    of_chat = take(a, request_class="chat")
    assert ask(c, younger) == ask(b, older) == ["permit"]
    release(a, of_chat)
    assert ask(c, younger) == ask(b, older) == ["class"]
    release(a, running)
    assert ask(c, younger) + ask(b, older) == ["class", "granted"]


def test_places_for_a_tenant_and_for_a_class_do_not_block_each_other(members):
    a, b, c = (members.join(tenant_permits=1, **CAPPED) for _ in range(3))
    of_class, of_b, of_c = take(a, tenant="y", request_class="batch"), batch("x"), batch("x")
    assert ask(b, of_b) == ["class"]
    of_tenant = take(a, tenant="x")
    assert ask(c, of_c) == ["tenant"]
    release(a, of_class, of_tenant)
    assert ask(b, of_b) + ask(c, of_c) == ["tenant", "granted"]
