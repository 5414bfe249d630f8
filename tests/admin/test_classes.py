"""What an operator sees of classes and tenants, and does to them."""

import asyncio
import json
import subprocess

import pytest
from asgi_lifespan import LifespanManager
from prometheus_client import CollectorRegistry, generate_latest
from starlette.applications import Starlette

from asgi_admission import AdmissionMiddleware, middleware, register_metrics
from asgi_admission.cli import main
from tests.harness import QUESTION, turns
from tests.programs import needs_program
from tests.request.test_preemption import PlainApp
from tests.test_classes import BATCH, IS_BATCH, ask, costing, serving, status, virtual

from .test_routes import samples

SETTINGS = {
    "max_concurrent": 2,
    "ttft_target": 1,
    "classes": {"batch": IS_BATCH},
    "tenants": {"search": {"tokens_per_minute": 6000}},
    "classify": costing(1000),
}


async def busy(app):
    """One chat within its target and one late; then a chat and a job run, and a job waits."""
    await ask(app, "quick"), await ask(app, "job", headers=BATCH), await ask(app, "late")
    await asyncio.sleep(1.2)
    app.app.finish("quick"), app.app.finish("late")
    await turns()
    await ask(app, "chat", "search"), await ask(app, "next", "search", BATCH)


@virtual
async def test_the_status_shows_each_class_and_listed_tenant(log):
    async with serving(**SETTINGS) as app:
        await busy(app)
        seen = await status(app)
        del app.client.headers["authorization"]
        assert "tenants" not in await status(app)
    both = {"running": 1, "paused": False}
    assert seen["classes"] == {
        "default": {**both, "waiting": 0, "priority": 0, "within_target": 0.5},
        "batch": {**both, "waiting": 1, "priority": 10, "within_target": None},
    }
    assert seen["tenants"] == {"search": {**both, "waiting": 1, "tokens_left": 4000}}


@pytest.mark.anyio
async def test_the_metrics_here_and_in_a_registry_of_the_apps(log):
    middleware._started.clear()
    register_metrics(registry := CollectorRegistry(auto_describe=True))
    assert generate_latest(registry) == b""
    async with serving(**SETTINGS | {"ttft_target": 30}) as app:
        app.app.finish("quick")
        await ask(app, "quick", "search")
        for name in "abc":
            await ask(app, name, "search", BATCH)
        texts = (await app.client.get("/admission/metrics")).content, generate_latest(registry)
    for text in texts:
        subprocess.run([needs_program("promtool"), "check", "metrics"], input=text, check=True)
        found = samples(text.decode())
        assert found["admission_class_in_flight", "batch"] == 2
        assert found["admission_tenant_queued", "search"] == 1
        assert found["admission_within_target_total", "default"] == 1
        assert found["admission_tenant_requests_total", "completed", "search"] == 1


def test_the_report_reads_a_real_log(log, tmp_path, capsys):
    @virtual
    async def run():
        async with serving(**SETTINGS) as app:
            await busy(app)

    run()
    (path := tmp_path / "log").write_text("".join(json.dumps(line) + "\n" for line in log.all()))
    assert not main(["report", str(path)])
    shown = capsys.readouterr().out
    assert all(word in shown for word in ("batch", "search", "67%")), shown


@pytest.mark.parametrize(
    ("query", "kind", "name"),
    [("class=Batch", "classes", "batch"), ("tenant=Night", "tenants", "night")],
)
@virtual
async def test_a_pause_cuts_nothing_and_holds_the_rest_until_it_is_lifted(log, query, kind, name):
    async with serving(classes={"batch": IS_BATCH}) as app:
        await ask(app, "a", "Night", BATCH)
        assert (await app.client.post(f"/admission/pause?{query}")).json()["paused"]
        await ask(app, "b", "Night", BATCH), await ask(app, "chat")
        seen = (await status(app))[kind][name]
        assert (seen["paused"], seen["running"], seen["waiting"]) == (True, 1, 1)
        await app.client.delete(f"/admission/pause?{query}")
        await turns()
        assert app.app.started == ["a", "chat", "b"]


@pytest.mark.parametrize(
    ("method", "path", "expected"),
    [
        ("POST", "pause?class=nope", 404),
        ("POST", "pause", 400),
        ("POST", "pause?class=default&tenant=t", 400),
        ("POST", "pause?tenant=%20", 400),
        ("DELETE", "requests", 400),
        ("DELETE", "requests/nope", 404),
        ("GET", "requests/a", 405),
    ],
)
@virtual
async def test_a_wrong_command_changes_nothing_and_each_needs_the_token(
    log, method, path, expected
):
    async with serving() as app:
        await ask(app, "a")
        assert (await app.client.request(method, f"/admission/{path}")).status_code == expected
        del app.client.headers["authorization"]
        assert (await app.client.request(method, f"/admission/{path}")).status_code == 401
    assert log.only()["outcome"] == "completed"


@virtual
async def test_all_of_a_tenants_requests_are_cancelled_wherever_they_are(log):
    async with serving(PlainApp(), max_concurrent=1) as app:
        calls = [await ask(app, "runs", "Night"), await ask(app, "waits", "night")]
        calls.append(await ask(app, "uploads", "night", body=b"", more=True))
        await ask(app, "other")
        answer = await app.client.delete("/admission/requests?tenant=night")
        assert answer.json() == {"cancelled": 3}
        calls[2].upload(json.dumps(QUESTION).encode())
        await asyncio.sleep(2)
        assert app.app.running == {"other"}
        assert [call.error_code for call in calls] == ["cancelled"] * 3
    assert len(log.all(outcome="failed", reason="cancelled", status=503)) == 3


@virtual
async def test_a_stream_that_is_cancelled_ends_with_an_error_event(log):
    async with serving() as app:
        stream, _ = await ask(app, "a/1"), await ask(app, "b")
        assert (await app.client.delete("/admission/requests/a/1")).json() == {"cancelled": 1}
        await stream
        assert app.app.running == {"b"}
    assert json.loads(stream.body.split(b"data: ")[-2])["error"]["code"] == "cancelled"
    assert log.only(request_id="a/1", status=200)["reason"] == "cancelled"


@pytest.mark.anyio
async def test_a_registry_counts_both_of_two_middlewares(log):
    middleware._started.clear()
    register_metrics(registry := CollectorRegistry())
    inner = AdmissionMiddleware(Starlette(), routes=["POST /a"], max_concurrent=1)
    async with LifespanManager(AdmissionMiddleware(inner, routes=["POST /b"], max_concurrent=5)):
        assert registry.get_sample_value("admission_max_concurrent") == 6
