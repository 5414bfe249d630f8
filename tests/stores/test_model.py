"""Random changes give the verdicts of the rules in `base`, written out in the plainest way."""

import random

import pytest

from asgi_admission.stores import records, redis
from asgi_admission.stores.base import Change

from .members import entry

TENANTS = ("x", "y", "z")


class Model:
    def __init__(self, pools, permits, tokens, tenant_permits):
        self.pools = pools
        self.limits = permits, tokens, tenant_permits
        self.held = {}  # claim -> process
        self.places = {}  # (line, process) -> tokens, oldest first

    def settle(self, process, change):
        for each in change.release:
            self.held.pop(each, None)
        self.held.update(dict.fromkeys(change.register, process))
        kept = {*change.keep_tenant_places, self.pools[process] if change.keep_pool_place else None}
        for line in {*TENANTS, self.pools[process]} - kept:
            self.places.pop((line, process), None)
        return [self.ask(process, each) for each in change.ask]

    def in_pool(self, pool):
        return [each.tokens for each, holder in self.held.items() if self.pools[holder] == pool]

    def ahead(self, line, process):
        order = [place for place in self.places if place[0] == line] + [(line, process)]
        return [self.places[place] for place in order[: order.index((line, process))]]

    def ask(self, process, wanted):
        permits, tokens, cap = (float("inf") if n is None else n for n in self.limits)
        pool, tenant = self.pools[process], wanted.tenant
        if sum(c.tenant == tenant for c in self.held) + len(self.ahead(tenant, process)) >= cap:
            self.places[tenant, process] = 0
            return "tenant"
        in_the_way = self.in_pool(pool) + self.ahead(pool, process)
        if len(in_the_way) >= permits or (in_the_way and sum(in_the_way) + wanted.tokens > tokens):
            self.places[pool, process] = wanted.tokens
            return "permit" if len(in_the_way) >= permits else "tokens"
        self.held[wanted] = process
        self.places.pop((pool, process), None)
        self.places.pop((tenant, process), None)
        return "granted"


@pytest.mark.parametrize(
    ("limits", "verdicts"),
    [
        ({"permits": 4, "tokens": 20, "tenant_permits": 3}, {"permit", "tokens", "tenant"}),
        ({"permits": 2, "tokens": None, "tenant_permits": None}, {"permit"}),
        ({"permits": None, "tokens": 8, "tenant_permits": 2}, {"tokens", "tenant"}),
    ],
)
def test_the_store_agrees_with_the_model(members, limits, verdicts, monkeypatch):
    for module in (records, redis):
        monkeypatch.setattr(module, "PLACE_SECONDS", 60)
    rng, seen = random.Random(1), set()
    pools = {members.join(pool=pool, **limits): pool for pool in "aaabb"}
    model = Model(pools, **limits)

    def entries(count):
        return [entry(rng.choice(TENANTS), rng.randrange(11)) for _ in range(count)]

    for _ in range(300):
        store = rng.choice(list(pools))
        ours = [each for each, holder in model.held.items() if holder is store]
        change = Change(
            release=[each for each in ours if rng.random() < 0.5],
            register=entries(rng.random() < 0.05),
            keep_pool_place=rng.random() < 0.7,
            keep_tenant_places=frozenset(t for t in TENANTS if rng.random() < 0.7),
            ask=entries(rng.randrange(4)),
        )
        answer, census = store.settle(change), store.census()
        assert list(answer.verdicts) == model.settle(store, change)
        assert (answer.retry_in is None) == (set(answer.verdicts) <= {"granted"})
        in_pool = model.in_pool(pools[store])
        assert (census.permits, census.tokens) == (len(in_pool), sum(in_pool))
        seen.update(answer.verdicts)
    assert seen == {"granted", *verdicts}
