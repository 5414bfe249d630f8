"""A worker of the first release beside one of this tree, as during a rolling upgrade."""

import shutil
import subprocess

import pytest

from asgi_admission.stores.base import ClassLimits
from tests.processes import ROOT, eventually

from .members import Members, ask, entry, release, take
from .workers import Stream, Worker, most_at_once, share, start_order

RELEASED = "0db9908"


@pytest.fixture(scope="module")
def running_released(tmp_path_factory, running_workers):
    if shutil.which("git") is None:
        pytest.skip("git is not installed, and the released code comes from it")
    command = ["git", "archive", RELEASED, "asgi_admission"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=False)
    if archive.returncode:
        pytest.skip(f"this checkout lacks the released commit {RELEASED}; fetch the whole history")
    tree = tmp_path_factory.mktemp("released")
    subprocess.run(["tar", "-x", "-C", tree], input=archive.stdout, check=True)
    with Worker(running_workers[0].folder, arguments=["--app-dir", tree]) as worker:
        assert worker.call("GET", "/package")[1].decode().startswith(str(tree))
        yield worker


@pytest.fixture
def old(store_url, running_released):
    yield running_released
    running_released.close_gate()
    assert "Traceback" not in running_released.output


@pytest.fixture
def new(store_url, workers):
    assert workers[0].call("GET", "/package")[1].decode().startswith(str(ROOT))
    return workers[0]


def test_together_they_keep_one_limit_and_take_turns(store_url, old, new):
    share([old, new], store_url, max_concurrent=2)
    first, staying = Stream(old).started(), Stream(new).started()
    assert old.status()["in_flight"] == new.status()["in_flight"] == 2
    waiters = [worker.waiter(seconds=0) for worker in (new, old)]
    first.finish()
    assert start_order(new.folder, [stream.ended() for stream in waiters]) == waiters
    burst = [Stream(worker, seconds=0.02) for worker in (old, new) * 8]
    streams = [first, staying.finish(), *waiters, *(stream.ended() for stream in burst)]
    assert most_at_once(new.folder, streams) == 2
    eventually(lambda: old.status()["in_flight"] == new.status()["in_flight"] == 0)
    assert old.warnings() == new.warnings() == []


@pytest.mark.parametrize(
    ("limit", "blocker"),
    [({"token_budget": 100}, "tokens"), ({"tenant_max_concurrent": 1}, "tenant")],
)
def test_each_counts_the_others_tokens_and_tenants(store_url, old, new, limit, blocker):
    share([old, new], store_url, **limit)
    for holder, other in ((old, new), (new, old)):
        first = Stream(holder, tenant="x", tokens=60).started()
        waiter = other.waiter(seconds=0, tenant="x", tokens=60)
        assert most_at_once(new.folder, [first.finish(), waiter.ended()]) == 1
        assert other.line(waiter.id)["waited_for"] == blocker


def test_it_counts_each_permit_of_an_entry_and_passes_over_what_is_new(store_url, old):
    old.open_gate(shared=store_url, max_concurrent=4, tenant_max_concurrent=3)
    with Members(store_url) as members:
        new = members.join(pool="default", permits=4, classes={"batch": ClassLimits(cap=3)})
        heavy = take(new, tenant="x", permits=3, request_class="batch")
        assert new.charge("x", 1000, 10) == (True, -990)
        assert ask(new, entry("y", request_class="batch")) == ["class"]
        of_tenant = old.waiter(seconds=0, tenant="x")
        last = Stream(old, tenant="y").started()
        of_pool = old.waiter(seconds=0, tenant="z")
        assert old.status()["in_flight"] == new.census().permits == 4
        release(new, heavy)
        for stream in (of_tenant, of_pool, last):
            stream.finish()
        assert not new.charge("x", 1, 10)[0]
    assert old.warnings() == []
