"""The store fails under real workers that have streams open."""

import pytest

from tests.processes import eventually

from .redis_server import PASSWORD
from .workers import Stream, most_at_once, notes, share

DOWN, UP = "shared_unavailable", "shared_recovered"


def all_warn(workers, *codes):
    eventually(lambda: all(len(worker.warnings()) >= len(codes) for worker in workers))
    for worker in workers:
        assert worker.warnings() == list(codes)
        assert PASSWORD not in worker.all_it_wrote()


@pytest.fixture
def empty_store(request, store_url, tmp_path):
    if store_url.startswith("file:"):
        return lambda: (tmp_path / "store").rename(tmp_path / "gone")
    return request.getfixturevalue("redis_server").client.flushall


@pytest.mark.parametrize("outage", ["stop", "freeze"])
def test_each_fallback_holds_and_no_stream_is_cut(redis_server, workers, outage):
    settings = {"max_concurrent": 7, "shared_lease": "600ms"}
    a, b, strict = workers
    strict.open_gate(shared=redis_server.url, shared_fallback="reject", **settings)
    share([a, b], redis_server.url, **settings)
    old = [Stream(worker).started() for worker in (a, a, a, b, strict)]
    getattr(redis_server, outage)()
    all_warn(workers, DOWN)
    assert not a.status()["shared"]["available"]

    # A third of 7 is 2. One worker is above that already, and one has room for one more.
    within_share = Stream(b).started()
    waiters = [a.waiter(), b.waiter()]
    refused = Stream(strict)
    assert (refused.status(), strict.line(refused.id)["reason"]) == (503, DOWN)
    refused.leave()
    old[0].finish()
    a.line(old[0].id)
    assert notes(a.folder, waiters) == []

    redis_server.revive()  # empty, if it was stopped
    all_warn(workers, DOWN, UP)
    for waiter in waiters:
        waiter.started()
    assert strict.status()["in_flight"] == 7
    last = strict.waiter()
    streams = [stream.finish() for stream in (*old[1:], within_share, *waiters, last)]
    assert most_at_once(a.folder, [old[0], *streams]) == 7
    eventually(lambda: a.status()["in_flight"] == 0)
    all_warn(workers, DOWN, UP)


def test_a_store_that_is_emptied_gets_the_live_permits_again(store_url, workers, empty_store):
    a, b = share(workers[:2], store_url, max_concurrent=2, shared_lease="600ms")
    old = [Stream(worker).started() for worker in (a, b)]
    waiters = [a.waiter(seconds=0), b.waiter(seconds=0)]
    empty_store()
    all_warn([a, b], DOWN, UP)
    assert (a.status()["in_flight"], notes(a.folder, waiters)) == (2, [])
    assert most_at_once(a.folder, [stream.finish() for stream in old + waiters]) == 2


def test_a_worker_starts_while_the_store_is_down(redis_server, workers):
    redis_server.stop()
    (a,) = share(workers[:1], redis_server.url, max_concurrent=1, shared_lease="600ms")
    first = Stream(a).started()
    redis_server.start()
    all_warn([a], DOWN, UP)
    workers[1].open_gate(shared=redis_server.url, max_concurrent=1)
    waiter = workers[1].waiter(seconds=0)
    assert most_at_once(a.folder, [first.finish(), waiter.ended()]) == 1
