"""A real primary, replica and sentinel."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis
from redis.sentinel import MasterNotFoundError

from tests.processes import eventually

from .members import Members, Wakes, ask, entry, release, take
from .redis_server import PASSWORD, SENTINEL_PASSWORD, RedisServer, SentinelServer
from .workers import Stream, most_at_once, share


@pytest.fixture
def group(tmp_path):
    """The primary, the replica, and a URL whose first sentinel is down."""
    with RedisServer(tmp_path, arguments=["--repl-diskless-sync-delay", 0]) as primary:
        following = ["--replicaof", "127.0.0.1", primary.port, "--masterauth", PASSWORD]
        with RedisServer(tmp_path, arguments=following) as replica, socket.socket() as down:
            down.bind(("127.0.0.1", 0))  # it never listens
            eventually(lambda: replica.client.info("replication")["master_link_status"] == "up")
            with SentinelServer(tmp_path, primary) as sentinel:
                replicas = sentinel.client.sentinel_slaves
                eventually(lambda: [r for r in replicas("main") if r["master-link-status"] == "ok"])
                hosts = f"127.0.0.1:{down.getsockname()[1]},127.0.0.1:{sentinel.port}"
                login = f"sentinel_password={SENTINEL_PASSWORD}"
                yield primary, replica, f"redis+sentinel://:{PASSWORD}@{hosts}/main/3?{login}"


def has_quota(server):
    with redis.Redis("127.0.0.1", server.port, 3, PASSWORD, protocol=2) as client:
        return client.keys("*:quota")


def test_a_failover_under_traffic_fails_no_request_and_the_limit_holds_after_it(group, workers):
    primary, replica, url = group
    pair = share(workers[:2], url, max_concurrent=4, shared_lease="2s")
    long = [Stream(worker).started() for worker in pair]
    finished, served_before = threading.Event(), len(pair[0].lines())

    def keep_asking(worker):
        streams = []
        while not finished.is_set():
            streams.append(Stream(worker, seconds=0.02).ended())
        return streams

    with Members(url.replace("/main/", "/misspelt/")) as lost, pytest.raises(MasterNotFoundError):
        lost.join()

    with Members(url) as members, ThreadPoolExecutor(4) as threads:
        a, b = (members.join(pool="other") for _ in range(2))
        wakes, first = Wakes(b), take(a)
        a.charge("x", 1000, 10)
        eventually(lambda: has_quota(replica))
        traffic = threads.map(keep_asking, pair * 2)
        try:
            eventually(lambda: len(pair[0].lines()) > served_before)
            primary.stop()
            eventually(lambda: all("shared_recovered" in w.warnings() for w in pair), 60)
        finally:
            finished.set()
        assert all(traffic)

        wakes.expect()  # it has subscribed at the new primary
        assert ask(b, entry()) == ["permit"]
        release(a, first)
        wakes.expect()
        assert not a.charge("x", 1, 10)[0]

    more = [Stream(pair[0]).started() for _ in range(2)]
    last = pair[1].waiter(seconds=0)
    assert pair[1].status()["in_flight"] == 4
    for stream in (*long, *more, last):
        stream.finish()
    assert most_at_once(pair[0].folder, [*long, *more, last]) == 4
    for worker in pair:
        assert worker.warnings() == ["shared_unavailable", "shared_recovered"]
        shown = worker.all_it_wrote() + str(worker.status())
        assert PASSWORD not in shown
        assert SENTINEL_PASSWORD not in shown
