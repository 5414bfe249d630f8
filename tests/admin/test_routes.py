import asyncio
import contextlib
import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families

from asgi_admission import AdmissionMiddleware, MemoryReading
from tests.harness import Call, HeldApp, chunk, client_of, start, token, turns, until
from tests.programs import needs_program
from tests.request.test_endings import Stage, forever, sends

pytestmark = pytest.mark.anyio
TOKEN = {"authorization": "Bearer s3cret-token"}
ANY = {"x-request-id": "other"}
CHANGES = [
    ("POST", "/admission/drain"),
    ("DELETE", "/admission/drain"),
    ("POST", "/admission/leases"),
    ("PUT", "/admission/leases/1"),
    ("DELETE", "/admission/leases/1"),
]


@contextlib.asynccontextmanager
async def serving(**settings):
    held = HeldApp()
    settings = {"max_concurrent": 1, "admin_token": "s3cret-token", **settings}
    app = AdmissionMiddleware(held, **settings)
    async with client_of(app) as client:
        yield held, app, client
        held.finish_all()
        await turns()


def samples(text):
    families = text_string_to_metric_families(text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


async def test_status_shows_totals_to_anyone_and_requests_only_with_the_token(log):
    async with serving() as (_, app, client):
        Call(app, "a"), Call(app, "b"), Call(app, "c", more=True).leave()
        uploading = Call(app, "d", more=True)
        await turns()
        for headers in ({}, {"authorization": "Bearer wrong"}, {"authorization": "s3cret-token"}):
            totals = (await client.get("/admission/status", headers=headers)).json()
            assert (totals["in_flight"], totals["queued"], totals["max_concurrent"]) == (1, 1, 1)
            assert totals["outcomes"]["disconnected"] == 1
            assert not {"requests", "consumers", "leases"} & totals.keys()
        rows = (await client.get("/admission/status", headers=TOKEN)).json()["requests"]
        uploading.leave()
    seen = {r["request_id"]: (r["phase"], r["completion_tokens"], r["waiting_for"]) for r in rows}
    assert seen == {
        "a": ("streaming", 1, None),
        "b": ("queued", None, "permit"),
        "d": ("receiving", None, None),
    }
    assert [row["silent_ms"] is None for row in rows] == [False, True, True]
    assert {line["path"] for line in log.all()} == {"/v1/chat/completions"}


async def test_status_counts_tokens_that_have_not_been_parsed_yet(log):
    stage = Stage(sends(start(), *[chunk(token())] * 40, forever), admin_token="s3cret-token")
    call = Call(stage.app)
    await turns(1000)
    shown = await Call(stage.app, "s", "/admission/status", b"", TOKEN, method="GET")
    assert b'"completion_tokens":40,' in shown.body
    call.task.cancel()
    await asyncio.wait([call.task])


async def test_a_request_that_talks_on_after_its_client_left_is_stalled_once(log):
    may_end = asyncio.Event()

    async def talk_on(scope, receive, send):
        await send(start())
        while not may_end.is_set():
            await send(chunk(token()))
            await asyncio.sleep(0)

    settings = {"on_disconnect": "wait", "stall_warning": "200ms", "admin_token": "s3cret-token"}
    stage = Stage(talk_on, **settings)
    call = Call(stage.app)
    await call.got_bytes.wait()
    call.leave()
    assert (await log.wait("stalled"))["disconnected"]
    shown = await Call(stage.app, "s", "/admission/status", b"", TOKEN, method="GET")
    assert b'"disconnected":true,"stalled":true' in shown.body
    may_end.set()
    await call
    assert len(log.all("stalled")) == 1


async def test_ready_fails_only_while_draining(log):
    async with serving(max_queue=1) as (held, app, client):
        running, waiter = Call(app, "a"), Call(app, "b")
        assert (await Call(app, "c")).error_code == "queue_full"
        assert (await client.get("/admission/ready")).status_code == 200

        assert (await client.post("/admission/drain", headers=TOKEN)).json()["draining"]
        assert (await client.get("/admission/ready")).status_code == 503
        assert (await waiter).error_code == (await Call(app, "d")).error_code == "draining"
        held.finish_all()
        assert (await running).status == 200

        await client.delete("/admission/drain", headers=TOKEN)
        assert (await client.get("/admission/ready")).status_code == 200
        assert (await Call(app, "e")).status == 200


async def test_a_drain_for_sigterm_cannot_be_undone(log):
    async with serving() as (_, app, client):
        app._runtime.controller.drain()
        assert (await client.delete("/admission/drain", headers=TOKEN)).json()["draining"]


@pytest.mark.parametrize(
    ("configured", "given", "status"),
    [
        (None, "Bearer ", 404),
        (None, "Bearer None", 404),
        ("s3cret-token", "", 401),
        ("s3cret-token", "Bearer s3cret", 401),
        ("s3cret-token", "Basic s3cret-token", 401),
        ("s3cret-token", "Bearer é".encode(), 401),
    ],
)
async def test_without_the_token_no_route_changes_anything(log, configured, given, status):
    def monitor():
        return MemoryReading(total=8 << 30, free=8 << 30)

    async with serving(admin_token=configured, memory_monitor=monitor) as (held, _, client):
        lease = {"name": "x", "memory": 1, "ttl": 60}
        for method, path in CHANGES:
            reply = await client.request(method, path, json=lease, headers={"authorization": given})
            assert reply.status_code == status
            now = (await client.get("/admission/status")).json()
            assert (now["draining"], now["memory"]["leased_bytes"]) == (False, 0)
    assert held.started == []


@pytest.mark.parametrize(
    ("prefix", "ours", "apps"),
    [
        (None, ["/admission/ready", "/admission/ready/"], ["/admission/forms", "/admissionready"]),
        ("ops/gate/", ["/ops/gate/ready"], ["/admission/ready"]),
        ("OFF", [], ["/admission/ready", "/off/ready"]),
    ],
)
async def test_other_paths_are_the_apps(log, prefix, ours, apps):
    async with serving(admin_prefix=prefix) as (held, _, client):
        held.finish_all()
        for path in (*ours, *apps):
            reply = await client.get(path, headers=ANY)
            assert (b"ready" in reply.content) == (path in ours)


async def a_little_of_everything(held, app):
    secret = {"model": "m", "messages": [{"role": "user", "content": "private words"}]}
    key = {"authorization": "Bearer sk-private"}
    done, left = (Call(app, name, f"/{name}", secret, key) for name in ("done", "left"))
    await Call(app, "refused")
    held.finish("done")
    await left.got_bytes.wait()
    left.leave()
    await turns()
    held.finish("left")
    await asyncio.gather(done.task, left.task)
    running = Call(app, "running", body=secret, headers=key)
    await running.got_bytes.wait()


async def test_metrics(log):
    async with serving(max_queue=1) as (held, app, client):
        before = samples((await client.get("/admission/metrics")).text)
        await a_little_of_everything(held, app)
        after = samples((await client.get("/admission/metrics")).text)
    assert after.keys() == before.keys()  # so no client can add a label
    assert after["admission_abandoned_seconds_total",] > 0
    expected = {
        ("admission_in_flight",): 1,
        ("admission_queued",): 0,
        ("admission_max_concurrent",): 1,
        ("admission_requests_total", "completed", ""): 1,
        ("admission_requests_total", "disconnected", ""): 1,
        ("admission_requests_total", "rejected", "queue_full"): 1,
        ("admission_completion_tokens_total",): 2,
        ("admission_abandoned_tokens_total",): 1,
        ("admission_wait_seconds_count", "default"): 2,
        ("admission_first_token_seconds_bucket", "default", "+Inf"): 2,
        ("admission_duration_seconds_count", "default"): 2,
        ("admission_dropped_log_lines_total",): 0,
    }
    assert {key: after[key] for key in expected} == expected


@pytest.mark.parametrize("with_a_store", [False, True])
async def test_promtool_accepts_the_metrics(log, tmp_path, with_a_store):
    promtool = needs_program("promtool")
    settings = {"memory_monitor": lambda: MemoryReading(total=8 << 30, free=4 << 30)}
    settings |= {"shared": tmp_path.as_uri(), "token_budget": 5000}
    async with serving(**settings if with_a_store else {}) as (held, app, client):
        held.finish_all()
        await Call(app)
        text = (await client.get("/admission/metrics")).content
    checked = subprocess.run([promtool, "check", "metrics"], input=text, capture_output=True)
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, b"")


async def test_no_prompt_or_key_appears_in_any_output(log):
    async with serving(max_queue=1) as (held, app, client):
        await a_little_of_everything(held, app)
        pages = [
            (await client.get(f"/admission/{page}", headers=TOKEN)).text
            for page in ("status", "metrics")
        ]
    await until(lambda: len(log.all()) == 4)
    output = " ".join(map(str, [*pages, *log.all(), *log.all("started")]))
    assert "running" in output
    assert "private" not in output
    assert "s3cret" not in output


@pytest.mark.parametrize("name", ["admin_token", "shared"])
def test_a_bad_secret_is_not_repeated(name):
    with pytest.raises(ValueError, match=name) as raised:
        AdmissionMiddleware(HeldApp(), **{name: "rdis://:hunter2 @host"})
    assert "hunter2" not in str(raised.value)
