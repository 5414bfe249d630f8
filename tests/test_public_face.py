"""What programs are written against. Things may be added here, but none may change or go."""

import dataclasses
import inspect
import re
from pathlib import Path
from typing import get_args

import pytest

import asgi_admission
from asgi_admission import AdmissionMiddleware, AdmittedRequest, Demand, MemoryReading, Settings
from asgi_admission.cli import main
from asgi_admission.config.routes import DEFAULT_EXEMPT
from asgi_admission.gate.ticket import Blocker
from asgi_admission.protocols import refusal
from asgi_admission.telemetry.record import Outcome, Phase
from asgi_admission.telemetry.status import NotHolding
from tests.harness import Call, HeldApp, client_of
from tests.request.test_endings import forever, sends

ROOT = Path(__file__).parent.parent
TOKEN = {"authorization": "Bearer t"}


def signature(function):
    bare = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in bare.parameters.values()]
    return str(bare.replace(parameters=parameters, return_annotation=bare.empty))


def manual(page):
    return (ROOT / "docs" / f"{page}.md").read_text()


def undocumented(names, page):
    return [name for name in names if not re.search(rf"`[\w.]*\b{name}`", manual(page))]


def test_names_and_signatures():
    assert {name: signature(getattr(asgi_admission, name)) for name in asgi_admission.__all__} | {
        "Settings": None
    } == {
        "AdmissionMiddleware": (
            "(app, *, classify=None, on_memory_pressure=None, memory_monitor=None, **settings)"
        ),
        "AdmittedRequest": "()",
        "Demand": (
            "(*, tokens=None, memory=None, priority=None, tenant=None, request_class=None, "
            "permits=None)"
        ),
        "Refused": "(code, retry_after=None)",
        "admit": "(demand=None, *, name='call')",
        "register_metrics": "(registry)",
        "MemoryReading": "(total, free)",
        "Settings": None,
        "current_request": "()",
    }
    members = {name: v for name, v in vars(AdmittedRequest).items() if not name.startswith("_")}
    assert {name: signature(v) if callable(v) else v for name, v in members.items()} == {
        "id": None,
        "disconnected": False,
        "wait_disconnected": "(self)",
        "on_disconnect": "(self, callback)",
        "report": (
            "(self, *, prompt_tokens=None, completion_tokens=None, reasoning_tokens=None, "
            "cached_tokens=None, finish_reason=None)"
        ),
        "hold": "(self)",
    }
    assert dataclasses.is_dataclass(Demand)
    assert {"release", "__enter__", "__exit__"} <= set(dir(AdmittedRequest().hold()))


SETTINGS = {
    "config": None,
    "classes": {},
    "tenants": {},
    "classify": None,
    "max_concurrent": None,
    "max_queue": 16384,
    "queue_timeout": None,
    "reject_status": 503,
    "routes": None,
    "exempt_routes": DEFAULT_EXEMPT,
    "on_disconnect": "auto",
    "disconnect_grace": 1,
    "max_body": 128 << 20,
    "max_buffered": 512 << 20,
    "body_timeout": 60,
    "send_timeout": 60,
    "stall_warning": 120,
    "run_timeout": None,
    "keepalive": None,
    "log_client": False,
    "drain_on_sigterm": True,
    "log": "stderr",
    "log_format": "json",
    "policy": "adaptive",
    "overload": "auto",
    "ttft_target": None,
    "tpot_target": None,
    "starvation_timeout": 120,
    "deadlines": True,
    "priority_header": None,
    "tenant_header": None,
    "tenant_max_concurrent": None,
    "tenant_weights": None,
    "cache_tokens": None,
    "cache_wait": None,
    "cached_weight": 0.1,
    "observe": False,
    "token_budget": None,
    "memory": "off",
    "headroom": 1 << 30,
    "model": None,
    "kv_bytes_per_token": None,
    "request_memory": None,
    "consumers": None,
    "shared": None,
    "pool": "default",
    "shared_fallback": "local",
    "shared_lease": 10,
    "admin_prefix": "/admission",
    "admin_token": None,
}


def test_settings_and_their_defaults():
    assert Settings().model_dump() == SETTINGS


def test_the_settings_reference_is_true():
    rows = re.findall(r"^\| `([A-Z_]+)` \| ([^|]+) \| (.+) \|$", manual("settings"), re.MULTILINE)
    assert sorted(name.lower() for name, _, _ in rows) == sorted(SETTINGS)
    for name, default, meaning in rows:
        name, field = name.lower(), Settings.model_fields[name.lower()]
        if field.default in (None, {}):
            assert default == "unset" or "engine" in default, name
        elif name != "exempt_routes":
            assert getattr(Settings(**{name: default.strip("`")}), name) == field.default, name
        choices = get_args(field.annotation) if field.default not in (None, {}) else ()
        if name != "exempt_routes":
            assert [c for c in choices if str(c) not in default + meaning] == [], name
    exempt = {route.removeprefix("* *") for route in DEFAULT_EXEMPT}
    listed = manual("settings").partition("By default these are exempt")[2].partition("Setting")[0]
    assert set(re.findall(r"`(/[^`]+)`", listed)) == exempt


def test_codes():
    assert get_args(Outcome) == ("completed", "failed", "disconnected", "rejected")
    assert get_args(Phase) == ("receiving", "queued", "running", "streaming")
    assert " ".join(get_args(Blocker)) == "permit tokens memory tenant engine pace class cache"
    retryable = "queue_full queue_timeout insufficient_memory deadline displaced draining"
    statuses = dict.fromkeys(
        [*retryable.split(), "shared_unavailable", "engine_unavailable"], 503
    ) | {
        "tenant_limit": 429,
        "body_too_large": 413,
        "too_large": 413,
        "body_timeout": 408,
        "quota": 429,
        "run_timeout": 504,
        "cancelled": 503,
        "exception": 500,
        "upstream_unavailable": 502,
        "bad_path": 400,
    }
    assert {c: refusal.refusal(c, "/", 503, 0).status for c in refusal._MESSAGES} == statuses
    assert undocumented(statuses, "requests") == []
    not_holding = "observe disaggregated several_processes settings misses no_conversations"
    assert " ".join(get_args(NotHolding)) == not_holding
    assert undocumented(get_args(NotHolding), "monitoring") == []


WARNINGS = """bad_report cache_misses callback_failed classify_failed engine_failed
engine_hook_missing engine_disaggregated engine_unavailable
eviction_failed insufficient_memory limits_not_shared log_lines_dropped memory_not_used
memory_unreadable parser_failed pressure_hook_failed restore_failed shared_recovered
shared_unavailable span_failed status_failed
hold_ended late_hold reload_failed restart_needed routes_gated setting_without_effect
target_out_of_reach upstream_recovered upstream_unavailable"""


def test_warning_codes():
    source = "".join(path.read_text() for path in (ROOT / "asgi_admission").rglob("*.py"))
    places = r'(?:\.warn(?:_again)?[(,]|_say\(|RejectedChange\(|"code": |yield \()\s*"([a-z_]+)",'
    assert set(re.findall(places, source)) == set(WARNINGS.split())
    assert undocumented(WARNINGS.split(), "log") == []


EVENTS = {
    "started": "message version settings sources limits engine",
    "request": """request_id trace_id method path model stream tenant priority status outcome reason
        phase finish_reason prompt_tokens completion_tokens reasoning_tokens cached_tokens
        tokens_exact queue_ms ttft_ms total_ms overrun_ms queue_depth peak_in_flight waited_for
        bytes_sent error_type tpot_ms within_target class preemptions response_id max_tokens
        sequences conversation expected_cached_tokens timeout_ms client""",
    "stalled": "request_id method path model tenant phase bytes_sent silent_ms disconnected",
    "lease": "id name memory_bytes outcome queue_ms held_ms",
    "warning": """code message error_type request_id lease card needed_bytes missing_bytes
        free_bytes own_bytes promised_bytes leased_bytes consumers not_reclaimable_bytes""",
}
STATUS = """in_flight queued max_concurrent max_queue tokens_in_flight token_budget policy draining
oldest_wait_ms stalled engine workers shared outcomes completion_tokens memory limit
buffered_bytes classes gates max_concurrent_source idle observe config_rejected cache
requests requests_omitted consumers not_reclaimable_bytes leases tenants config_error"""
CACHE = "tokens declared_tokens tokens_in_use warm waiting cached_share not_holding"
MEMORY = "source total_bytes free_bytes promised_bytes leased_bytes headroom_bytes"
LIVE = """request_id method path model tenant priority phase age_ms queue_ms completion_tokens
silent_ms waiting_for disconnected stalled worker class"""
METRICS = """in_flight queued stalled oldest_wait_seconds tokens_in_flight max_concurrent max_queue
token_budget draining buffered_bytes
shared_available pool_in_flight pool_queued memory_total_bytes
memory_free_bytes memory_promised_bytes memory_leased_bytes requests_total prompt_tokens_total
completion_tokens_total abandoned_tokens_total abandoned_seconds_total stalls_total
dropped_log_lines_total wait_seconds first_token_seconds duration_seconds limit
class_in_flight class_queued class_requests_total within_target_total missed_target_total
preemptions_total tenant_in_flight tenant_queued tenant_requests_total tenant_tokens_total
observe config_rejected cached_tokens_total class_priority class_ttft_target_seconds
class_tpot_target_seconds class_queue_timeout_seconds
recomputed_tokens_total cache_holds_total cache_held_seconds_total cache_tokens cache_tokens_in_use
cache_warm cache_waiting cache_cached_share cache_not_holding"""


@pytest.mark.anyio
async def test_routes_log_fields_status_and_metrics(log, tmp_path):
    async def app(scope, receive, send):
        await (sends(forever) if scope["type"] == "http" else HeldApp())(scope, receive, send)

    gated = AdmissionMiddleware(
        app,
        memory_monitor=lambda: MemoryReading(total=8 << 30, free=4 << 30),
        admin_token="t",
        shared=tmp_path.as_uri(),
        token_budget=9999,
        cache_tokens=9999,
        stall_warning="1ms",
        on_disconnect="cancel",
        disconnect_grace=0,
    )
    async with client_of(gated) as client:
        client.headers.update(TOKEN)
        call = Call(gated)
        await log.wait("stalled")
        asked = {"name": "n", "memory": "2GiB", "ttl": 60}
        lease = (await client.post("/admission/leases", json=asked)).json()
        status = (await client.get("/admission/status")).json()
        metrics = (await client.get("/admission/metrics")).text
        answers = {
            "GET /ready": 200,
            "GET /live": 200,  # a plain reply that is just long
            "POST /pause?class=default": 200,
            "DELETE /pause?class=default": 200,
            "DELETE /requests/none": 404,
            "DELETE /requests?tenant=none": 200,
            "POST /leases": 503,
            f"PUT /leases/{lease['id']}": 200,
            f"DELETE /leases/{lease['id']}": 204,
            "POST /drain": 200,
            "DELETE /drain": 200,
        }
        for route, expected in answers.items():
            method, path = route.split()
            body = asked if route == "POST /leases" else None
            reply = await client.request(method, f"/admission{path}", json=body)
            assert reply.status_code == expected, route
        call.leave()
        await call

    for event, fields in EVENTS.items():
        assert list(log.all(event)[-1]) == ["time", "event", *fields.split()]
        assert undocumented(fields.split(), "log") == []
    assert list(lease) == ["id", "name", "memory_bytes", "expires_in_ms"]
    for shown, fields in (
        (status, STATUS),
        (status["cache"], CACHE),
        (status["memory"], MEMORY),
        (*status["requests"], LIVE),
    ):
        assert list(shown) == fields.split()
        assert undocumented(shown, "monitoring") == []
    names = re.findall(r"^# TYPE admission_(\w+)", metrics, re.MULTILINE)
    assert sorted(names) == sorted(METRICS.split())
    assert undocumented([f"admission_{name}" for name in names], "monitoring") == []


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ([], "check demo top report gpu sglang proxy"),
        (["proxy"], "URL --host --port"),
        (["check"], "FILE --digest"),
        (["demo"], "--serve --port"),
        (["top"], "URL --token --interval --once"),
        (["report"], "FILE --json --request"),
        (["gpu"], "--model --tokens --consumers --need"),
    ],
)
def test_commands(capsys, command, words):
    with pytest.raises(SystemExit):
        main([*command, "--help"])
    usage = capsys.readouterr().out.partition("\n\n")[0]
    assert set(words.split()) <= set(re.findall(r"[\w-]+", usage))
