import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from benchmarks.soak.faults import FAULTS
from benchmarks.soak.run import soak


def soak_in_virtual_time(**arguments):
    # In a new process, since `admit()` takes a process's first gate and memory is counted.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(soak, is_virtual=True, **arguments).result()


def test_a_short_soak_over_sockets_leaves_nothing_behind():
    result = soak(seed=1, requests=300)

    result.failures.pop("never seen", None)  # too few for the rare events, on a real clock
    assert result.failures == {}
    assert result.events["a reload"]
    assert {(outcome, reason) for outcome, reason, _ in result.endings} >= {
        ("completed", None),
        ("disconnected", None),
        ("failed", "exception"),
        ("failed", "truncated"),
        ("rejected", "body_too_large"),
    }


def test_a_short_soak_in_virtual_time_has_every_event():
    assert soak_in_virtual_time(seed=1, requests=1200).failures == {}


def test_every_check_can_fail():
    failures = soak_in_virtual_time(seed=1, requests=1200, faults=FAULTS, settle_seconds=0).failures

    assert failures.keys() == {
        *("limit", "quota", "permits", "left", "lines", "replies", "errors", "never seen"),
        *("tasks", "descriptors", "blocks", "resident_bytes"),
    }
    assert failures["limit"].keys() >= {
        "fifo: the total",
        "fair: a tenant's cap",
        "shortest_first: a reservation",
    }
    assert any(name.endswith("a class's cap") for name in failures["limit"])
    assert failures["permits"] == list(failures["left"]) == ["priority"]
