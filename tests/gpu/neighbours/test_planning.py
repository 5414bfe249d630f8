from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asgi_admission.gpu.neighbours import Consumer, EvictionPlan
from asgi_admission.gpu.neighbours.eviction import choose
from asgi_admission.gpu.neighbours.kinds import Look
from asgi_admission.gpu.neighbours.survey import Seen, Snapshot

from .stand_ins import MIB


def seen(name, mib, idle_since=1, coexists=(), **look):
    consumer = Consumer(name=name, kind="http", can_coexist_with=frozenset(coexists))
    held = (None, "no figures") if mib is None else (mib * MIB, None)
    return Seen(consumer, Look(**look), *held, idle_since)


def plan(mib, *consumers, holder="self", leases=(), cooling=()):
    snapshot = Snapshot({each.consumer.name: each for each in consumers})
    return choose(snapshot, mib * MIB, holder, leases, cooling)


def test_fewest_comes_before_longest_idle():
    street = seen("new", 30, idle_since=3), seen("mid", 10, idle_since=2), seen("old", 10)
    assert plan(10, *street) == EvictionPlan(("old",))
    assert plan(20, *street) == EvictionPlan(("new",))
    assert plan(40, *street) == EvictionPlan(("old", "new"))
    assert plan(0, *street) == EvictionPlan()


@settings(max_examples=60)
@given(st.lists(st.integers(0, 9), max_size=7), st.integers(1, 30))
def test_the_choice_is_the_first_that_trying_every_set_finds(sizes, missing):
    held = {f"c{place}": size for place, size in enumerate(sizes)}
    sets = (some for count in range(len(held) + 1) for some in combinations(held, count))
    best = next((some for some in sets if sum(map(held.get, some)) >= missing), ())
    street = [seen(name, held[name], since) for since, name in enumerate(held, 1)]
    chosen = plan(missing, *reversed(street))
    assert chosen.evict == best
    assert bool(chosen.reason) != bool(best)


@pytest.mark.parametrize(
    ("voice", "asked", "why"),
    [
        (seen("voice", 9, busy=True), {}, "voice holds 9 MiB but is busy"),
        (seen("voice", 9, busy_failure="it hangs"), {}, "but may be busy (it hangs)"),
        (seen("voice", 9, coexists=["self"]), {}, "but may coexist with self"),
        (seen("voice", 9, coexists=["my_job"]), {"holder": "My-Job"}, "may coexist with My-Job"),
        (seen("voice", 9), {"holder": "Voice"}, "but is the one that asks"),
        (seen("voice", 9), {"leases": ["VOICE"]}, "but has a lease"),
        (seen("voice", 9), {"cooling": ["voice"]}, "but is cooling down after an eviction"),
        (seen("voice", None), {}, "what voice holds is unknown (no figures)"),
    ],
)
def test_who_is_spared_is_named_with_the_reason(voice, asked, why):
    chosen = plan(5, voice, **asked)
    assert chosen.evict == ()
    assert chosen.reason.startswith("5 MiB is missing, and no consumer can be evicted; ")
    assert chosen.reason.endswith(why + ".")


def test_coexisting_with_one_holder_does_not_shield_from_another():
    assert plan(5, seen("voice", 9, coexists=["self"]), holder="render").evict == ("voice",)
