"""The engine's own settings that bear on ours."""

from types import SimpleNamespace as Fields

import pytest

from tests.harness import Call, turns

from . import sglang_double, vllm_double
from .inside import started

pytestmark = pytest.mark.anyio
LAST = 2**53 - 1


@pytest.mark.parametrize(
    ("policy", "body", "header", "expected"),
    [
        ("fcfs", 5, b"3", 0),
        ("priority", None, None, 0),
        ("priority", -5, None, -5),
        ("priority", 5, b" -3", -3),
        ("priority", 5, b"soon", 5),
        ("priority", 10**30, None, LAST),
    ],
)
async def test_vllms_priority(log, policy, body, header, expected):
    engine = vllm_double.Double()
    engine.config.scheduler_config.policy = policy
    link = await started(engine)
    assert link.orders_by_priority == (policy == "priority")
    assert link.priority_of(body, {b"x-vllm-priority": header}.get) == expected


@pytest.mark.parametrize(
    ("settings", "overrides", "body", "expected"),
    [
        ({}, "", 5, -5),
        ({}, "", None, LAST),
        ({}, "1", 5, -9),
        ({"default_priority_value": 2}, "", None, -2),
        ({"schedule_low_priority_values_first": True}, "", 5, 5),
        ({"schedule_low_priority_values_first": True}, "", None, LAST),
        ({"enable_priority_scheduling": False}, "1", 5, 0),
    ],
)
async def test_sglangs_priority(log, monkeypatch, settings, overrides, body, expected):
    monkeypatch.setenv("SGLANG_ENABLE_REQUEST_HEADER_OVERRIDES", overrides)
    engine = sglang_double.Double(monkeypatch)
    vars(engine.server_args).update({"enable_priority_scheduling": True, **settings})
    link = await started(engine)
    assert link.priority_of(body, {b"x-override-priority": b"9"}.get) == expected


@pytest.mark.parametrize(("interval", "advice"), [(0, []), (15, ["ADMISSION_KEEPALIVE=15."])])
async def test_vllms_own_keepalive(log, interval, advice):
    engine = vllm_double.Double()
    engine.app.state.args.sse_keep_alive_interval = interval
    await started(engine)
    assert [each["message"].split()[-1] for each in log.all("warning")] == advice


@pytest.mark.parametrize(
    ("connector", "role", "joined", "expected"),
    [
        ("NixlConnector", "kv_both", [], True),
        ("MooncakeConnector", "kv_both", [], True),
        ("MooncakePullConnector", "kv_both", [], True),
        ("LMCacheConnectorV1", "kv_consumer", [], True),
        ("MultiConnector", "kv_both", ["OffloadingConnector", "NixlConnector"], True),
        ("MultiConnector", "kv_both", ["OffloadingConnector"], False),
        ("LMCacheConnectorV1", "kv_both", [], False),
        ("MooncakeStoreConnector", "kv_both", [], False),
        (None, None, [], False),
    ],
)
async def test_a_cache_between_nodes_is_told_from_one_on_disk(
    log, connector, role, joined, expected
):
    engine = vllm_double.Double()
    extra = {"connectors": [{"kv_connector": name} for name in joined]}
    engine.config.kv_transfer_config = Fields(
        kv_connector=connector, kv_role=role, kv_connector_extra_config=extra
    )
    assert (await started(engine)).must_not_wait == expected
    assert len(log.all("warning", code="engine_disaggregated")) == expected


@pytest.mark.parametrize("mode", ["prefill", "decode"])
async def test_on_one_node_of_a_pair_nobody_waits_but_all_are_logged_and_stopped(
    log, monkeypatch, mode
):
    engine = sglang_double.Double(monkeypatch, max_concurrent=1, tenant_max_concurrent=1)
    engine.disaggregation_mode = Fields(value=mode)
    calls = [Call(engine.app, str(number), body={"rid": f"r{number}"}) for number in range(20)]
    await turns()
    assert {rid.split("~")[0] for rid in engine.rid_to_state} == {f"r{n}" for n in range(20)}
    calls[5].leave()
    await turns()
    assert {rid.split("~")[0] for rid in engine.aborts} == {"r5"}
    await engine.finish(*calls)
    assert (len(log.all(queue_ms=0)), log.only(outcome="disconnected")["request_id"]) == (20, "5")


async def test_a_priority_header_has_an_effect_where_the_engine_gives_the_policy(log):
    engine = vllm_double.Double(priority_header="x-urgency")
    engine.config.scheduler_config.policy = "priority"
    await started(engine)
    assert log.all("warning") == []


@pytest.mark.parametrize(
    ("window", "policy", "has_cache", "expected"),
    [
        (64, "fcfs", True, 96),
        (0, "fcfs", True, 0),
        (64, "priority", True, 0),
        (64, "fcfs", False, 0),
    ],
)
async def test_vllms_window_for_warm_waiters(log, window, policy, has_cache, expected):
    engine = vllm_double.Double(engines=3, processes=2)
    vars(engine.config.scheduler_config).update(cache_aware_admission_window=window, policy=policy)
    engine.config.cache_config.enable_prefix_caching = has_cache
    await started(engine)
    share, usual_slack = 6, 3
    assert log.only("started")["settings"]["max_concurrent"] == share + (expected or usual_slack)


@pytest.mark.parametrize(
    ("policy", "has_cache", "expected"),
    [("lpm", True, 128), ("dfs-weight", True, 128), ("fcfs", True, 0), ("lpm", False, 0)],
)
async def test_sglangs_policies_that_go_by_its_cache(log, monkeypatch, policy, has_cache, expected):
    engine = sglang_double.Double(monkeypatch)
    vars(engine.server_args).update(schedule_policy=policy, disable_radix_cache=not has_cache)
    assert (await started(engine)).options.cache_window == expected


@pytest.mark.parametrize("setting", ["elastic_worker_count", "dp_size"])
async def test_sglangs_ranks_count_before_each_has_given_a_load(log, monkeypatch, setting):
    engine = sglang_double.Double(monkeypatch, ranks=1)
    setattr(engine.server_args if setting == "dp_size" else engine, setting, 4)
    assert (await started(engine)).capacity.data_parallel_size == 4
