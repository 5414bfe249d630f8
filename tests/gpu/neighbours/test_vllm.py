import pytest

from .stand_ins import MIB, vllm_metrics


def test_an_idle_vllm_is_put_to_sleep_as_an_eviction_that_aborts_nothing(street, watch, events):
    vllm = street.add("chat", "vllm", holds=9 * MIB, keeps=MIB)
    watch().evict_for(lambda: vllm.holds - MIB)
    assert [path for path, *_ in vllm.requests()] == ["/sleep?level=1&mode=wait"]
    assert vllm.sleep_headers()["x-admission-evicted"] == "1"
    assert events.results() == [("chat", "freed")]


def test_a_vllm_that_is_not_known_to_be_awake_and_idle_is_spared(street, watch):
    vllm = street.add("chat", "vllm", holds=MIB)
    neighbours = watch()
    for metrics, asleep, why in [
        (vllm_metrics(running=(0, 1)), False, "is busy"),
        (vllm_metrics(waiting=(2, 0)), False, "is busy"),
        (vllm_metrics(running=(float("nan"),)), False, "is busy"),
        ("process_open_fds 9.0\n", False, "--disable-log-stats"),
        (vllm_metrics().replace("0.0", "none"), False, "its metrics cannot be read"),
        (vllm_metrics(), None, "VLLM_SERVER_DEV_MODE=1"),
        (vllm_metrics(), True, "is asleep already"),
    ]:
        vllm.set(metrics=metrics, asleep=asleep)
        neighbours.evict_for(lambda: MIB)
        assert why in neighbours.plan(MIB).reason
    assert vllm.requests() == []
    vllm.set(asleep=False)
    neighbours.refresh()
    assert neighbours.plan(MIB).evict == ("chat",)


@pytest.mark.parametrize(("used", "evicted"), [("a", "b"), ("b", "a")])
def test_a_vllm_that_worked_between_two_looks_is_idle_for_less_long(street, watch, used, evicted):
    servers = {name: street.add(name, "vllm", holds=MIB) for name in "ab"}
    neighbours = watch()
    servers[used].set(metrics=vllm_metrics(tokens=7))
    neighbours.refresh()
    assert neighbours.plan(MIB).evict == (evicted,)
