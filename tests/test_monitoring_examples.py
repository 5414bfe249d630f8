"""Prometheus's own evaluator runs the examples' queries, on the series that a real run exposes."""

import asyncio
import json
import re
import subprocess

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from asgi_admission import AdmissionMiddleware, MemoryReading
from benchmarks.playback import in_virtual_time
from tests.harness import QUESTION, Call, HeldApp, client_of
from tests.processes import ROOT
from tests.programs import needs_program
from tests.test_classes import ask, serving
from tests.test_reload import file  # noqa: F401

EXAMPLES = ROOT / "examples" / "monitoring"
RULES = EXAMPLES / "rules.yaml"
GROWING, MINUTES = "0+60x20", 20


@pytest.fixture(scope="module")
def series(tmp_path_factory):
    """A healthy server's, as if its one request came each minute."""
    folder = tmp_path_factory.mktemp("run")

    async def scrape():
        gated = AdmissionMiddleware(
            app := HeldApp(),
            log=str(folder / "log"),
            shared=(folder / "store").as_uri(),
            memory_monitor=lambda: MemoryReading(total=8 << 30, free=4 << 30),
            ttft_target="60s",
            cache_tokens="100k",
            tenant_header="x-team",
            tenants={"search": {"max_concurrent": 4}},
        )
        app.finish_all()
        async with client_of(gated) as client:
            long = {"messages": [{"role": "user", "content": "word " * 2000}]}
            await Call(gated, body=long, headers={"x-team": "search"})
            return (await client.get("/admission/metrics")).text

    return each_minute(asyncio.run(scrape()))


def each_minute(metrics):
    """As if what these metrics count happened again each minute."""
    found = {}
    for family in text_string_to_metric_families(metrics):
        for name, labels, value, *_ in family.samples:
            labels = {**labels, "job": "vllm", "instance": "a"}
            selector = name + "{" + ",".join(f'{k}="{v}"' for k, v in labels.items()) + "}"
            step = 0 if family.type == "gauge" else value
            found[selector] = f"{value:f}+{step:f}x{MINUTES}"
    return found


def after_a_wait(seconds, tier, **settings):
    """The series of a server on which a request of this service tier waited for so long."""

    async def run():
        async with serving(**settings) as app:
            paused = f"/admission/pause?class={'batch' if tier == 'flex' else 'default'}"
            await app.client.post(paused)
            call = await ask(app, "a", body={**QUESTION, "service_tier": tier})
            await asyncio.sleep(seconds)
            app.app.finish_all()
            await app.client.delete(paused)
            assert (await call).status == 200
            return (await app.client.get("/admission/metrics")).text

    return each_minute(in_virtual_time(run()))


def changed(series, pattern, values):
    matching = [selector for selector in series if re.search(pattern, selector)]
    assert matching, pattern
    return series | dict.fromkeys(matching, values)


def case(series, expected):
    """Each query, and the one number that it must give."""
    return {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [
            {"expr": query, "eval_time": f"{MINUTES}m", "exp_samples": [{"value": value}]}
            for query, value in expected.items()
        ],
    }


def evaluate(tmp_path, *cases):
    (tmp_path / "test.yaml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": cases}))
    command = [needs_program("promtool"), "test", "rules", tmp_path / "test.yaml"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def firing(name=".+"):
    return f'count(ALERTS{{alertstate="firing",alertname=~"{name}"}}) or vector(0)'


def test_each_alert_fires_for_its_own_trouble_and_none_on_a_healthy_server(series, tmp_path):
    no_quick_waits = changed(series, r'^admission_wait_seconds_bucket.*le="\d', "0x20")
    troubles = {
        "Wedged": changed(series, r"^admission_stalled\{", "1x20"),
        "RefusingRequests": changed(series, r'^admission_requests_total.*"queue_full"', GROWING),
        "GeneratingForNobody": changed(series, "^admission_abandoned_tokens", GROWING),
        "LongWaits": no_quick_waits,
        "MissingTargets": changed(series, "^admission_missed_target", GROWING),
        "Overloaded": {k.replace('"max_concurrent"', '"overload"'): v for k, v in series.items()},
        "MissingThePrefixCache": changed(series, '^admission_cache_not_holding.*"misses"', "1x20"),
        "ConfigRejected": changed(series, "^admission_config_rejected.*reload_failed", "1x20"),
        "LimitsNotShared": changed(series, "^admission_shared_available", "0x20"),
        "LosingLogLines": changed(series, "^admission_dropped_log_lines", GROWING),
    }
    (group,) = yaml.safe_load(RULES.read_text())["groups"]
    assert [rule["alert"] for rule in group["rules"]] == list(troubles)
    cases = (case(each, {firing(name): 1, firing(): 1}) for name, each in troubles.items())
    observing = changed(troubles["Overloaded"], "^admission_observe", "1x20")
    evaluate(tmp_path, case(series, {firing(): 0}), case(observing, {firing(): 0}), *cases)


def test_each_class_is_judged_by_its_own_bound_on_waits(log, tmp_path):
    manuals = {"config": ROOT / "examples" / "admission.toml", "stall_warning": "1h"}
    unbounded = {"classes": {"batch": {"service_tiers": ["flex"], "priority": 10}}}
    evaluate(
        tmp_path,
        case(after_a_wait(1500, "flex", **manuals), {firing(): 0}),
        case(after_a_wait(2000, "flex", **manuals), {firing("LongWaits"): 1}),
        case(after_a_wait(0.4, "auto", **manuals), {firing(): 0}),
        case(after_a_wait(3, "auto", **manuals), {firing("LongWaits"): 1}),
        case(after_a_wait(300, "flex", **unbounded), {firing(): 0}),
        case(after_a_wait(3, "auto", **unbounded), {firing(): 0}),
        case(after_a_wait(30, "auto", **unbounded), {firing("LongWaits"): 1}),
    )


@pytest.mark.anyio
async def test_a_file_that_is_rejected_raises_an_alert_until_it_is_mended(file, tmp_path):  # noqa: F811
    async with serving(config=file.write("max_queue = 5\n")) as app:
        await file.change("max_queue = -\n", "warning")
        rejected = each_minute((await app.client.get("/admission/metrics")).text)
        await file.change("max_queue = 6\n")
        mended = each_minute((await app.client.get("/admission/metrics")).text)
    evaluate(tmp_path, case(rejected, {firing("ConfigRejected"): 1}), case(mended, {firing(): 0}))


def test_a_tenant_at_its_own_limits_neither_raises_an_alert_nor_hides_one(series, tmp_path):
    limited = changed(series, r'^admission_requests_total.*"(quota|tenant_limit)"', "0+9000x20")
    also_full = changed(limited, r'^admission_requests_total.*"queue_full"', GROWING)
    evaluate(tmp_path, case(limited, {firing(): 0}), case(also_full, {firing("Refusing.*"): 1}))


def test_each_query_of_the_dashboard_draws_something(series, tmp_path):
    dashboard = (EXAMPLES / "dashboard.json").read_text()
    for variable, value in {"$job": "vllm", "$instance": ".*", "$__rate_interval": "5m"}.items():
        dashboard = dashboard.replace(variable, value)
    exposed = {selector.partition("{")[0] for selector in series}
    assert set(re.findall(r"admission_\w+", dashboard)) <= exposed
    expected = {}
    for target in (each for panel in json.loads(dashboard)["panels"] for each in panel["targets"]):
        legend = "".join(re.findall(r"{{(\w+)}}", target["legendFormat"]))
        drawn = f"({target['expr']}) >= 0"  # not NaN
        labelled = f"({drawn}) unless on ({legend}) vector(0)" if legend else drawn
        expected[f"count({labelled}) > bool 0"] = 1
    refusing = changed(series, r'^admission_requests_total.*"queue_full"', GROWING)
    evaluate(tmp_path, case(refusing, expected))


def test_the_autoscaler_and_the_manual_ask_for_enough_replicas(series, tmp_path):
    scaler = yaml.safe_load((EXAMPLES / "keda.yaml").read_text())["spec"]
    deployment = yaml.safe_load((ROOT / "examples/vllm/deployment.yaml").read_text())
    assert scaler["scaleTargetRef"]["name"] == deployment["metadata"]["name"]
    manual = re.findall(r"```promql\n(.*?)```", (ROOT / "docs/monitoring.md").read_text(), re.S)
    queries = [scaler["triggers"][0]["metadata"]["query"], *manual]
    busy = changed(changed(series, "^admission_in_flight", "8x20"), "^admission_queued", "24x20")
    lowered = changed(busy, "^admission_limit", "4x20")
    evaluate(
        tmp_path,
        case(series, dict.fromkeys(queries, 0)),
        case(busy, dict.fromkeys(queries, 5)),
        case(lowered, dict.fromkeys(queries, 10)),
    )
