from benchmarks.soak.faults import FAULTS
from benchmarks.soak.run import soak


def test_a_short_soak_leaves_nothing_behind():
    result = soak(seed=1, requests=400)

    assert result.failures == {}
    assert {(outcome, reason) for outcome, reason, _ in result.endings} >= {
        ("completed", None),
        ("disconnected", None),
        ("failed", "exception"),
        ("failed", "truncated"),
        ("rejected", "body_too_large"),
    }


def test_every_check_can_fail():
    result = soak(seed=1, requests=300, faults=FAULTS, settle_seconds=0)

    assert result.failures.keys() == {
        *("limit", "permits", "lines", "errors"),
        *("tasks", "descriptors", "blocks", "resident_bytes"),
    }
    assert result.failures["permits"] == ["priority"]
