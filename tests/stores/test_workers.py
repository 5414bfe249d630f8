"""Real processes that share a store, judged by what their apps wrote down."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

from asgi_admission.stores.base import PLACE_SECONDS
from tests.processes import eventually

from .workers import Stream, Worker, most_at_once, notes, share, start_order


def test_a_stream_three_times_the_ttl_keeps_its_permit(redis_server, workers):
    """Only in Redis does a permit expire."""
    a, b = share(workers[:2], redis_server.url, max_concurrent=1, shared_lease="600ms")
    long = Stream(a, seconds=1.8).started()
    waiter = b.waiter(seconds=0)
    assert most_at_once(a.folder, [long.ended(), waiter.ended()]) == 1
    assert a.warnings() == b.warnings() == []


def test_a_killed_holder_frees_its_permits_while_traffic_goes_on(store_url, workers):
    a, b = workers[:2]
    with Worker(a.folder) as victim:
        share([a, b, victim], store_url, max_concurrent=3, shared_lease="600ms")
        held = [Stream(victim).started() for _ in range(2)]
        before = [Stream(worker, seconds=0.01) for worker in (a, b, a, b)]
        assert most_at_once(a.folder, [stream.ended() for stream in before]) == 1
        running, waiters = Stream(a).started(), [a.waiter(), b.waiter()]
    # The survivors renew the keys that the dead permits are in, which must not keep those alive.
    for stream in waiters:
        stream.started()
    last = b.waiter(seconds=0)
    for stream in (running, *waiters, last):
        stream.finish()
    assert most_at_once(a.folder, [running, *waiters, last]) == 3
    assert a.warnings() == b.warnings() == []
    for stream in held:
        stream.leave()


def test_clients_that_leave_at_any_moment_leak_nothing(store_url, workers):
    # No permit expires during the test, so a leak would stay.
    share(workers, store_url, max_concurrent=2, shared_lease="10m")

    def come_and_go(seed):
        rng = random.Random(seed)
        stream = Stream(rng.choice(workers), seconds=rng.choice([0, None]))
        time.sleep(rng.choice([0, 0.001, 0.003, 0.02]) * rng.random())
        stream.leave()
        return stream

    with ThreadPoolExecutor(4) as threads:
        streams = list(threads.map(come_and_go, range(120)))
    streams += [Stream(worker).started() for worker in workers[:2]]
    streams.append(workers[2].waiter())
    for stream in streams[-3:]:
        stream.finish()
    assert most_at_once(workers[0].folder, streams) == 2
    eventually(lambda: workers[0].status()["in_flight"] == 0)


def test_the_token_budget_is_a_total(store_url, workers):
    a, b = share(workers[:2], store_url, token_budget=100)
    large, small = Stream(a, tokens=60).started(), Stream(b, tokens=40).started()
    waiter = b.waiter(seconds=0, tokens=50)
    assert a.status()["tokens_in_flight"] == 100
    small.finish()
    eventually(lambda: a.status()["tokens_in_flight"] == 60)
    assert most_at_once(a.folder, [large.finish(), waiter.ended()]) == 1
    assert b.line(waiter.id)["waited_for"] == "tokens"


def test_a_tenant_cap_holds_across_pools_and_holds_up_no_other_tenant(store_url, workers):
    a, b = workers[:2]
    a.open_gate(shared=store_url, pool="chat", max_concurrent=1, tenant_max_concurrent=1)
    b.open_gate(shared=store_url, pool="embed", max_concurrent=1, tenant_max_concurrent=1)
    first = Stream(a, tenant="x").started()
    second = b.waiter(seconds=0, tenant="x")
    Stream(b, seconds=0, tenant="y").ended()
    assert most_at_once(a.folder, [first.finish(), second.ended()]) == 1
    assert b.line(second.id)["waited_for"] == "tenant"


def test_a_waiter_that_its_tenant_holds_up_gives_up_its_place_in_the_pool(store_url, workers):
    a, b = share(workers[:2], store_url, max_concurrent=1, tenant_max_concurrent=1)
    workers[2].open_gate(shared=store_url, pool="other", tenant_max_concurrent=1)
    first, held_up = Stream(a, tenant="y").started(), b.waiter(seconds=0, tenant="x")
    elsewhere = Stream(workers[2], tenant="x").started()
    first.finish()
    Stream(a, seconds=0, tenant="z").ended()
    assert most_at_once(a.folder, [elsewhere.finish(), held_up.ended()]) == 1


def test_a_place_is_kept_through_a_long_wait(redis_server, workers):
    a, b = share(workers[:2], redis_server.url, max_concurrent=1, shared_lease="10m")
    long = Stream(a, seconds=PLACE_SECONDS + 0.3).started()
    waiters = [b.waiter(seconds=0), a.waiter(seconds=0)]
    long.ended()
    assert start_order(a.folder, [stream.ended() for stream in waiters]) == waiters


def test_a_worker_with_a_long_queue_starves_no_other(store_url, workers):
    busy, b, c = share(workers, store_url, max_concurrent=1)
    first = Stream(busy).started()
    backlog = [busy.waiter(seconds=0) for _ in range(8)]
    others = [b.waiter(seconds=0), c.waiter(seconds=0)]
    first.finish()
    order = start_order(busy.folder, [stream.ended() for stream in backlog + others])
    assert [stream for stream in order[:3] if stream in others] == others


def test_a_worker_that_never_waits_refuses_at_the_shared_limit(store_url, workers):
    a, b = share(workers[:2], store_url, max_concurrent=1, max_queue=0, shared_lease="10m")
    first, refused = Stream(a).started(), Stream(b)
    assert (refused.status(), b.line(refused.id)["reason"]) == (503, "queue_full")
    assert notes(a.folder, [refused]) == []
    first.finish()
    refused.leave()
    eventually(lambda: b.status()["in_flight"] == 0)
    Stream(b, seconds=0).ended()


def test_workers_on_one_card_see_each_others_promises(tmp_path, workers):
    a, b = share(workers[:2], tmp_path.as_uri(), free_memory=1000, headroom=0)
    first, fitting = Stream(a, memory=600).started(), Stream(b, memory=400).started()
    waiter = b.waiter(seconds=0, memory=500)
    fitting.finish()
    assert most_at_once(a.folder, [first.finish(), waiter.ended()]) == 1
    assert b.line(waiter.id)["waited_for"] == "memory"
    assert a.warnings() == b.warnings() == []
