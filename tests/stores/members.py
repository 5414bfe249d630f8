"""Several members of one store in the test's own process."""

import itertools
import threading
from dataclasses import replace

from asgi_admission.stores.base import POOL_LINE, Change, Membership, PoolLimits, SharedClaim
from asgi_admission.stores.opening import open_store

_numbers = itertools.count()


def membership(pool="pool", ttl=60, timeout=10):
    return Membership(f"p{next(_numbers)}", pool, ttl, timeout)


def entry(tenant="tenant", tokens=1, **fields):
    return SharedClaim(f"c{next(_numbers)}", tenant, tokens, **fields)


def settle(store, ask=(), **change):
    """With the limits that the member was opened with, unless others are named."""
    if store.tenant_cap is not None:
        ask = [replace(each, tenant_cap=store.tenant_cap) for each in ask]
    return store.settle(Change(ask=ask, **{"limits": store.limits, **change}))


def ask(store, *entries, **change):
    """The decisions, of a process that keeps the places it has for these entries."""
    lines = [(("tenant", each.tenant), ("class", each.request_class)) for each in entries]
    keep = frozenset(itertools.chain([POOL_LINE], *lines))
    return list(settle(store, entries, keep=keep, **change).decisions)


def take(store, **fields):
    wanted = entry(**fields)
    assert ask(store, wanted) == ["granted"]
    return wanted


def release(store, *entries):
    store.settle(Change(release=entries))


class Wakes:
    def __init__(self, store):
        self._woken = threading.Semaphore(0)
        store.listen(self._woken.release)
        self.expect()  # it listens

    def expect(self):
        assert self._woken.acquire(timeout=20)


class Members:
    def __init__(self, url):
        self.url = url
        self._stores = []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for store in self._stores:
            store.close()

    def open(self, permits=1, tokens=None, tenant_permits=None, classes=None, **member):
        store = open_store(self.url, membership(**member))
        store.limits, store.tenant_cap = PoolLimits(permits, tokens, classes or {}), tenant_permits
        self._stores.append(store)
        return store

    def join(self, *held, **limits):
        store = self.open(**limits)
        store.join(held)
        return store
