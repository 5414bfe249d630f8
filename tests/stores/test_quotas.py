"""Tokens a minute, on both stores. Levels allow for what a slow machine refills meanwhile."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from asgi_admission.stores.base import Change
from tests.processes import ROOT, eventually

from .members import release, take

KILLED_PAYER = """
import os, signal, sys
from tests.stores.members import Members

for url in sys.argv[1:]:
    Members(url).join().charge("x", 1000, 10)
os.kill(os.getpid(), signal.SIGKILL)
"""


def level(store, per_minute=10):
    granted, found = store.charge("x", 0, per_minute)
    assert granted == (found >= 0)
    return pytest.approx(found, abs=0.9)


def test_all_pools_pay_from_one_bucket_and_a_refusal_costs_nothing(members):
    a, b = members.join(), members.open(pool="other")
    assert a.charge("x", 7, 10) == (True, 3)
    assert b.charge("x", 7, 10) == (False, pytest.approx(3, abs=0.9))
    assert b.charge("x", 3, 10) == (True, pytest.approx(0, abs=0.9))
    assert b.charge("../y\ud800", 7, 10) == (True, 3)


def test_more_than_the_whole_needs_a_full_bucket_and_leaves_a_debt(members):
    a = members.join()
    assert a.charge("x", 10**15, 1) == (True, 1 - 10**15)
    assert not a.charge("x", 0, 1)[0]
    a.charge("y", 5, 10)
    assert not a.charge("y", 25, 10)[0]


def test_it_refills(members):
    a = members.join()
    assert a.charge("x", 60_000, 60_000) == (True, 0)
    eventually(lambda: a.charge("x", 100, 60_000)[0])
    assert not a.charge("x", 30_000, 60_000)[0]


def test_refunds_go_both_ways_and_never_past_the_size(members):
    a, b = members.join(), members.join()
    a.charge("x", 8, 10)
    for tokens, expected in ((3, 5), (-20, -15), (500, 10), (-4, 6)):
        b.settle(Change(refunds=[("x", tokens, 10)]))
        assert level(a) == expected


def test_a_smaller_quota_applies_at_once(members):
    a = members.join()
    a.charge("x", 500, 1000)
    assert a.charge("x", 4, 10) == (True, 6)


def test_a_debt_outlives_the_process_that_made_it(in_files, in_redis):
    command = [sys.executable, "-c", KILLED_PAYER, in_files.url, in_redis.url]
    assert subprocess.run(command, cwd=ROOT, check=False).returncode == -9
    assert [level(members.join()) for members in (in_files, in_redis)] == [-990, -990]


def test_threads_that_charge_beside_settle_pay_no_more_than_there_is(members):
    stores = [members.join(permits=2) for _ in range(2)]
    with ThreadPoolExecutor(4) as threads:
        paid = threads.map(lambda store: store.charge("x", 1, 5)[0], stores * 30)
        for store in stores * 10:
            release(store, take(store))
        assert sum(paid) == 5
