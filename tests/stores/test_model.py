"""Random changes give the decisions of the rules in `base`, written out in the plainest way."""

import itertools
import math
import random
import time
from dataclasses import dataclass, replace

import pytest

from asgi_admission.stores import records, redis
from asgi_admission.stores.base import POOL_LINE, Change, ClassLimits, PoolLimits

from .members import entry

TENANTS, CLASSES = ("x", "y", "z"), ("chat", "batch", "default")
LINES = [POOL_LINE, *(("tenant", name) for name in TENANTS), *(("class", name) for name in CLASSES)]


@dataclass
class Place:
    process: object
    line: tuple  # POOL_LINE, ("tenant", name) or ("class", name)
    turn: int
    wanted: object
    at_cap: bool = False


def permits(entries, **having):
    return sum(e.permits for e in entries if all(getattr(e, k) == v for k, v in having.items()))


def passes(cap, taken, wanted):
    return cap == 0 or (cap is not None and taken + min(cap, wanted.permits) > cap)


class Model:
    def __init__(self, pools):
        self.pools = pools
        self.held = {}  # entry -> process
        self.places = {}  # (process, line) -> Place
        self.turns = itertools.count()

    def settle(self, process, change):
        for each in change.release:
            del self.held[each]
        self.held.update(dict.fromkeys(change.register, process))
        ours = [place for place in self.places.values() if place.process is process]
        self.give_up(*(place for place in ours if place.line not in change.keep))
        return [self.ask(process, each, change.limits) for each in change.ask]

    def in_pool(self, pool):
        return [each for each, holder in self.held.items() if self.pools[holder] == pool]

    def give_up(self, *places):
        for place in filter(None, places):
            del self.places[place.process, place.line]

    def wait(self, process, line, wanted, *replacing, at_cap=False):
        turn = min((place.turn for place in replacing if place), default=next(self.turns))
        self.give_up(*replacing)
        self.places[process, line] = Place(process, line, turn, wanted, at_cap)

    def ahead(self, process, *ours):
        turn = min((place.turn for place in ours if place), default=math.inf)
        return [p for p in self.places.values() if p.process is not process and p.turn < turn]

    def ask(self, process, wanted, limits):
        name, pool = wanted.request_class, self.pools[process]
        own = limits.classes.get(name, ClassLimits())
        total = math.inf if limits.permits is None else limits.permits
        reserved = {other: each.reserved for other, each in limits.classes.items() if other != name}
        wanted = replace(
            wanted, permits=max(1, min(wanted.permits, total - sum(reserved.values())))
        )
        lines = ("tenant", wanted.tenant), ("class", name), POOL_LINE
        of_tenant, of_class, of_pool = (self.places.get((process, line)) for line in lines)
        same_class = of_pool if of_pool and of_pool.wanted.request_class == name else None

        ahead = [p.wanted for p in self.ahead(process, of_tenant) if p.line == lines[0]]
        if passes(wanted.tenant_cap, permits([*self.held, *ahead], tenant=wanted.tenant), wanted):
            self.wait(process, lines[0], wanted, of_tenant)
            self.give_up(of_class and of_class.wanted.tenant == wanted.tenant and of_class)
            return "tenant"

        running = self.in_pool(pool)
        places = self.ahead(process, of_class, of_pool)
        places = [p for p in places if p.line[0] != "tenant" and self.pools[p.process] == pool]
        in_class = permits(running + [p.wanted for p in places], request_class=name)
        if passes(own.cap, in_class, wanted):
            self.wait(process, lines[1], wanted, of_class, same_class, at_cap=True)
            return "class"

        taken = running + [p.wanted for p in places if not p.at_cap]
        if is_covered := permits(taken, request_class=name) + wanted.permits <= own.reserved:
            taken, places, reserved = running, [], {}
        set_aside = sum(max(0, n - permits(taken, request_class=c)) for c, n in reserved.items())
        lacks_permits = permits(taken) + set_aside + wanted.permits > total
        is_unused = any(permits(running, request_class=c) < n for c, n in reserved.items())
        if lacks_permits and is_unused and permits(running) < total:
            self.wait(process, lines[1], wanted, of_class, same_class)
            return "class"
        in_pool_line = [p.wanted for p in places if p.line == POOL_LINE]
        tokens = sum(each.tokens for each in (*running, *in_pool_line, wanted))
        if lacks_permits or (taken and limits.tokens is not None and tokens > limits.tokens):
            self.wait(process, lines[2], wanted, of_class, of_pool)
            return "permit" if lacks_permits else "tokens"

        self.held[wanted] = process
        self.give_up(of_tenant, of_class, same_class if is_covered else of_pool)
        return "granted"


RESERVING = {"chat": ClassLimits(reserved=2), "batch": ClassLimits(cap=3)}
RELOADED = {"chat": ClassLimits(3, 1), "batch": ClassLimits(0), "default": ClassLimits(None, 3)}


@pytest.mark.parametrize(
    ("limits", "tenant_caps", "heaviest", "decisions"),
    [
        ([PoolLimits(4, 20)], (3, 3, 3), 1, {"permit", "tokens", "tenant"}),
        ([PoolLimits(2)], (None,) * 3, 1, {"permit"}),
        (
            [PoolLimits(None, 8, {"batch": ClassLimits(1)})],
            (2, 2, 2),
            1,
            {"tokens", "tenant", "class"},
        ),
        ([PoolLimits(5, None, RESERVING)], (None,) * 3, 1, {"permit", "class"}),
        (
            [PoolLimits(7, 30, RESERVING), PoolLimits(9, None, RELOADED)],
            (3, 8, None),
            7,
            {"permit", "tokens", "tenant", "class"},
        ),
    ],
)
def test_the_store_agrees_with_the_model(
    members, limits, tenant_caps, heaviest, decisions, monkeypatch
):
    for module in (records, redis):
        monkeypatch.setattr(module, "PLACE_SECONDS", 60)
    rng, seen = random.Random(1), set()
    pools = {members.join(pool=pool): pool for pool in "aaabb"}
    model = Model(pools)

    def any_entry():
        tenant, cap = rng.choice(list(zip(TENANTS, tenant_caps, strict=True)))
        weight, name = rng.choice([1, 1, rng.randint(1, heaviest)]), rng.choice(CLASSES)
        return entry(tenant, rng.randrange(11), permits=weight, request_class=name, tenant_cap=cap)

    for step in range(400):
        store = rng.choice(list(pools))
        ours = [each for each, holder in model.held.items() if holder is store]
        change = Change(
            release=[each for each in ours if rng.random() < 0.5],
            register=[any_entry()] * (rng.random() < 0.05),
            keep=frozenset(line for line in LINES if rng.random() < 0.7),
            ask=[any_entry() for _ in range(rng.randrange(4))],
            limits=limits[step // 50 % len(limits)],
        )
        answer, census = store.settle(change), store.census()
        assert list(answer.decisions) == model.settle(store, change)
        waiting = [e for e, v in zip(change.ask, answer.decisions, strict=True) if v != "granted"]
        # Nothing that expires is in the way of a paused class.
        if all(change.limits.classes.get(e.request_class) != ClassLimits(0) for e in waiting):
            assert (answer.retry_in is not None) == bool(waiting)
        in_pool = model.in_pool(pools[store])
        assert (census.permits, census.tokens) == (permits(in_pool), sum(e.tokens for e in in_pool))
        seen.update(answer.decisions)
    assert seen == {"granted", *decisions}


def test_quotas_agree_with_a_plain_bucket(members):
    rng, stores = random.Random(1), [members.join(pool=pool) for pool in "ab"]
    size, levels, seen = 60, dict.fromkeys(TENANTS, 60), set()
    began = time.monotonic()
    for _ in range(200):
        store, tenant = rng.choice(stores), rng.choice(TENANTS)
        # In steps of 20, so that a refill of one token a second changes no decision.
        tokens = 20 * rng.randrange(5)
        if rng.random() < 0.5:
            store.settle(Change(refunds=[(tenant, tokens - 20, size)]))
            levels[tenant] = min(size, levels[tenant] + tokens - 20)
            continue
        is_paid = levels[tenant] >= min(tokens, size)
        levels[tenant] -= tokens * is_paid
        granted, level = store.charge(tenant, tokens, size)
        assert granted == is_paid
        assert -1e-6 <= level - levels[tenant] <= time.monotonic() - began + 0.01
        seen.add((granted, level < 0))
    assert len(seen) == 4
