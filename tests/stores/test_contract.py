"""What both stores must do alike."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from asgi_admission.stores import records, redis
from asgi_admission.stores.base import POOL_LINE, Change, Forgotten
from tests.processes import eventually

from .members import Wakes, ask, entry, release, settle, take


def test_permits_are_a_total_of_the_pool(members):
    a, b = members.join(permits=3), members.join(permits=3)
    first = take(a, tokens=5)
    assert ask(b, entry(), entry(), entry()) == ["granted", "granted", "permit"]
    assert ask(members.join(pool="other"), entry()) == ["granted"]
    assert (a.census().permits, a.census().tokens) == (3, 7)
    release(a, first)
    assert ask(b, entry()) == ["granted"]


def test_asking_or_releasing_twice_counts_once(members):
    a, b = members.join(permits=2), members.join(permits=2)
    first, second = take(a), take(a)
    assert ask(a, first) == ["granted"]
    release(a, first, first, entry())
    release(b, second)
    assert b.census().permits == 1


def test_running_work_is_registered_past_the_limit(members):
    a = members.join(entry(), entry())
    a.settle(Change(register=[entry()]))
    assert a.census().permits == 3
    assert ask(a, entry()) == ["permit"]


def test_joining_again_leaves_exactly_what_is_named_and_no_place(members):
    a, b = members.join(permits=2, tenant_permits=2), members.join(permits=2, tenant_permits=2)
    kept, _ = take(a, tokens=7), take(a)
    assert ask(a, entry(), entry("other")) == ["tenant", "permit"]
    a.join([kept])
    assert (b.census().permits, b.census().tokens) == (1, 7)
    assert ask(b, entry()) == ["granted"]


def test_tokens_are_a_total_but_one_request_may_run_alone(members):
    a, b = (members.join(permits=None, tokens=100) for _ in range(2))
    huge = take(a, tokens=10**15 + 1)
    assert a.census().tokens == 10**15 + 1
    assert ask(b, entry(tokens=60)) == ["tokens"]
    release(a, huge)
    assert ask(a, entry(tokens=40), entry(tokens=1)) == ["granted", "tokens"]
    assert ask(b, entry(tokens=60)) == ["granted"]


def test_a_tenant_cap_spans_pools(members):
    a, b = (members.join(pool=pool, permits=5, tenant_permits=1) for pool in "ab")
    first = take(a, tenant="x")
    assert ask(b, entry("x"), entry("y")) == ["tenant", "granted"]
    release(a, first)
    assert ask(a, entry("x")) == ["tenant"]
    assert ask(b, entry("x")) == ["granted"]


def test_the_oldest_place_goes_first(members):
    a, b, c = (members.join() for _ in range(3))
    first, of_b, of_c = take(a), entry(), entry()
    assert ask(b, of_b) == ask(c, of_c) == ask(b, of_b) == ["permit"]
    assert ask(a, entry(), release=[first]) == ask(c, of_c) == ["permit"]
    assert ask(b, of_b) == ["granted"]
    assert ask(b, entry(), release=[of_b]) == ask(a, entry()) == ["permit"]
    assert ask(c, of_c) == ["granted"]


def test_a_place_expires_and_does_not_come_back(members, monkeypatch):
    for module in (records, redis):
        monkeypatch.setattr(module, "PLACE_SECONDS", 0.5)
    a, silent = members.join(), members.join()
    first, second = take(a), entry()
    assert ask(silent, entry()) == ["permit"]
    answer = settle(a, release=[first], ask=[second])
    assert list(answer.decisions) == ["permit"]
    assert 0 < answer.retry_in <= 0.51
    eventually(lambda: ask(a, second) == ["granted"])
    silent.settle(Change(keep=frozenset([POOL_LINE])))
    assert ask(a, entry(), release=[second]) == ["granted"]


def test_an_entry_without_a_permit_holds_nothing_and_keeps_our_place(members):
    a, b = members.join(), members.join()
    first, memory_only = take(a), entry(permits=0, memory=1)
    assert ask(b, entry(), memory_only) == ["permit", "granted"]
    assert b.beat([memory_only], b"", None) == [b""]
    assert ask(a, entry(), release=[first]) == ["permit"]
    assert a.census().permits == 0


def test_any_text_names_a_pool_or_a_tenant_of_its_own(members):
    names = ["", "a", "A", "a:leases", "../a", "a/b", "{a}", "a\0", "\ud800", "é", "x" * 5000]
    for name in names:
        assert ask(members.join(pool=name, tenant_permits=1), entry(name)) == ["granted"]


@pytest.mark.parametrize("freed_by", ["release", "place", "tenant", "join", "close"])
def test_what_is_freed_wakes_a_waiting_process(members, freed_by):
    a = members.join(tenant_permits=1)
    b = members.join(tenant_permits=1, pool="other" if freed_by == "tenant" else "pool")
    wakes, first = Wakes(b), take(a)
    if freed_by == "place":
        holder, a = a, members.join()
        assert ask(a, entry()) == ["permit"]
        release(holder, first)
    wanted = entry("tenant" if freed_by == "tenant" else "another")
    assert ask(b, wanted) != ["granted"]
    {"join": lambda: a.join([]), "close": a.close}.get(freed_by, lambda: release(a, first))()
    wakes.expect()
    assert ask(b, wanted) == ["granted"]


def test_notes_and_reports_reach_the_rest_of_the_pool(members):
    a, b, c = (members.join() for _ in range(3))
    members.join(pool="other").beat([], b"elsewhere", b"elsewhere")
    report = bytes(range(256)) * 1000
    assert a.beat([], b"\xff\0a", report) == [b"", b""]
    assert sorted(b.beat([], b"b", None)) == [b"", b"\xff\0a"]
    a.beat([], b"later", None)
    assert sorted(c.beat([], b"", None)) == [b"b", b"later"]
    assert (list(a.census().reports), list(b.census().reports)) == ([], [report])
    a.close()
    assert (c.beat([], b"", None), list(c.census().reports)) == ([b"b"], [])


def test_a_beat_does_not_bring_back_a_released_permit(members):
    a = members.join()
    first = take(a)
    release(a, first)
    a.beat([first], b"", None)
    assert a.census().permits == 0


def test_a_process_is_unknown_before_it_joins_and_after_it_leaves(members):
    left = members.join(entry())
    left.close()
    left.close()
    for store in (left, members.open()):
        with pytest.raises(Forgotten):
            store.settle(Change())
        with pytest.raises(Forgotten):
            store.beat([], b"", None)
    assert members.join().census().permits == 0


def test_closing_ends_the_listener(members):
    before = set(threading.enumerate())
    a = members.join()
    Wakes(a)
    (listener,) = set(threading.enumerate()) - before
    a.close()
    listener.join(20)
    assert not listener.is_alive()


def test_threads_that_settle_and_beat_at_once_keep_the_limit(members):
    stores = [members.join(permits=2) for _ in range(4)]
    running, finished = {}, threading.Event()

    def work(store):
        peak = 0
        for _ in range(15):
            wanted = entry()
            while ask(store, wanted) != ["granted"]:
                pass
            running[store] = wanted
            peak = max(peak, len(running), store.census().permits)
            release(store, running.pop(store))
        return peak

    def beat():
        while not finished.is_set():
            for store, held in running.copy().items():
                store.beat([held], b"", None)
            stores[0].beat([], b"", None)

    with ThreadPoolExecutor(5) as threads:
        beats = threads.submit(beat)
        try:
            peak = max(threads.map(work, stores))
        finally:
            finished.set()
        beats.result()
    assert 1 <= peak <= 2
    assert stores[0].census().permits == 0


def test_all_pools_get_the_secret_that_was_proposed_first(members):
    first, second = members.open(pool="a"), members.join(pool="b")
    secret = bytes(range(240, 256))
    assert first.agree_on_secret(secret) == secret
    first.close()
    assert second.agree_on_secret(b"a later proposal") == secret
