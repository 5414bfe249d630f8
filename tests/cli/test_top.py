import asyncio
import io
import json
import socket
import socketserver
import threading
from typing import get_args

import msgspec
import pytest
from rich.console import Console

from asgi_admission import AdmissionMiddleware
from asgi_admission.cli import main
from asgi_admission.cli.top import client
from asgi_admission.cli.top.client import Poller
from asgi_admission.cli.top.view import View
from asgi_admission.simulation.batch import Batch
from asgi_admission.simulation.engine import SimulatedEngine
from asgi_admission.simulation.traffic import chat_traffic
from asgi_admission.telemetry.status import LimitStatus, NotHolding, ServerStatus
from benchmarks.playback import in_virtual_time, play
from tests.admin.test_cache import agents_done
from tests.engine_adapters import vllm_double
from tests.engine_adapters.conftest import one_quick_server  # noqa: F401
from tests.harness import Call, HeldApp, turns
from tests.test_classes import BATCH, IS_BATCH, ask, serving, status
from tests.test_reload import file  # noqa: F401

from .terminal import Terminal

TOKEN = "top-secret-token"
GIB = 2**30
STATUS = ServerStatus(
    in_flight=2,
    queued=1,
    max_concurrent=2,
    max_queue=1024,
    tokens_in_flight=None,
    token_budget=None,
    policy="fifo",
    draining=False,
    oldest_wait_ms=3200.0,
    stalled=0,
    engine="generic",
    workers=1,
    shared=None,
    outcomes={"completed": 1200, "failed": 0, "disconnected": 3, "rejected": 9},
    completion_tokens=0,
    memory=None,
    limit=LimitStatus(2, "max_concurrent"),
    buffered_bytes=0,
    classes={},
    gates=[],
    max_concurrent_source="setting",
    idle=None,
    observe=False,
    config_rejected=None,
    cache=None,
)
TOTALS = msgspec.to_builtins(STATUS)
DETAILS = {
    "requests": [],
    "requests_omitted": 0,
    "consumers": {},
    "not_reclaimable_bytes": None,
    "leases": [],
    "tenants": {},
    "config_error": None,
}


def live(request_id, phase="streaming", **fields):
    row = dict.fromkeys(("model", "queue_ms", "completion_tokens", "silent_ms", "waiting_for"))
    row |= {"method": "POST", "path": "/v1/chat/completions", "tenant": "key-0123456789ab"}
    row |= {"priority": 0, "age_ms": 5000.0, "disconnected": False, "stalled": False}
    return {"request_id": request_id, "phase": phase, **row, **fields}


def consumer(**fields):
    return {"kind": "http", **dict.fromkeys(("resident_bytes", "busy", "idle_ms")), **fields}


def load(running=0, waiting=0, **fields):
    """Of a class or a tenant."""
    unset = {"paused": False, "priority": 0, "within_target": None, "tokens_left": None}
    return {"running": running, "waiting": waiting, **unset, **fields}


def http(body, status=200):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {len(body)}\r\n\r\n"
    return head.encode() + body


class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        self.server.asked = b"".join(iter(self.rfile.readline, b"\r\n")).decode()
        self.wfile.write(self.server.answer)


@pytest.fixture
def server():
    """Sends the bytes of its `answer` to whoever asks."""
    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as server:
        server.answer, server.address = http(TOTALS), f"127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=(0.005,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def top(capfd):
    def run(*arguments):
        return main(["top", *arguments]), *capfd.readouterr()

    return run


def screen(server, fields, width=80, height=24):
    server.answer = http(TOTALS | DETAILS | fields)
    poller = Poller(client.status_url(server.address, ""), TOKEN)
    poller.look()
    poller.close()
    console = Console(file=io.StringIO(), width=width, height=height)
    console.print(View(poller, fills_screen=True))
    return console.file.getvalue()


def words(server, fields):
    return " ".join(screen(server, fields).split())


@pytest.mark.parametrize(
    ("given", "prefix", "url"),
    [
        ("box:9000", "/admission", "http://box:9000/admission/status"),
        (":9000", "/admission", "http://127.0.0.1:9000/admission/status"),
        ("[::1]:9000", "/", "http://[::1]:9000/status"),
        ("https://box/llm/v1/", "/ops", "https://box/llm/ops/status"),
        ("http://box/admission", "/admission", "http://box/admission/status"),
        ("http://box/other/status/", "off", "http://box/other/status"),
    ],
)
def test_an_address_has_many_forms(given, prefix, url):
    assert client.status_url(given, prefix) == url


@pytest.mark.parametrize("given", ["", "ftp://box", "box:port", "box:99999", "a..b"])
def test_a_bad_address_is_refused(given):
    with pytest.raises(client.CommandError, match="host:port"):
        client.status_url(given, "/admission")


def test_a_pipe_gets_one_view(top, server):
    status, out, _ = top(server.address)
    assert status == 0
    for fact in ("QUEUEING", "2 of 2", "1 of 1,024, the oldest for 3.2 s", "1,200 completed"):
        assert fact in out
    assert "set ADMISSION_ADMIN_TOKEN" in out
    assert "authorization" not in server.asked.lower()


@pytest.mark.anyio
async def test_it_shows_what_the_middleware_answers(server, log):
    held = HeldApp()
    app = AdmissionMiddleware(held, max_concurrent=1, token_budget=9000, admin_token=TOKEN)
    calls = []
    for name in ("first", "second"):
        calls.append(Call(app, name))
        await turns()
    headers = {"authorization": f"Bearer {TOKEN}"}
    answer = await Call(app, path="/admission/status", body=b"", method="GET", headers=headers)
    held.finish_all()
    await asyncio.gather(*calls)
    shown = words(server, json.loads(answer.body))
    for fact in ("1 of 1 ", "of 9,000 tokens", "first streaming", "second queued: permit"):
        assert fact in shown


def test_the_token_is_sent_and_never_shown(top, server, monkeypatch, capfd):
    monkeypatch.setenv("ADMISSION_ADMIN_PREFIX", "ops/")
    monkeypatch.setenv("ADMISSION_ADMIN_TOKEN", "from-environment")
    assert "the token is not the server's" in top(server.address)[1]
    assert server.asked.startswith("GET /ops/status ")
    assert "Bearer from-environment" in server.asked
    shown = [top(server.address, "--token", TOKEN)]
    assert f"Bearer {TOKEN}" in server.asked
    shown.append(top(f"http://me:{TOKEN}@{server.address}?key={TOKEN}"))
    server.answer = f"Bearer {TOKEN}\r\n\r\n".encode()
    shown.append(top(server.address, "--token", TOKEN))
    with pytest.raises(SystemExit):
        top(server.address, "--token", f"{TOKEN} é")
    assert TOKEN not in str([shown, capfd.readouterr()])


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (http({}, 404), "ADMISSION_ADMIN_PREFIX"),
        (http({}, 302), "Redirects are not followed"),
        (http(b"<html>"), "not JSON"),
        (http({"status": "ok"}), "not this middleware's status"),
        (http(TOTALS | {"queued": "many"}), "$.queued"),
        (http(TOTALS)[:-5], "broke off"),
        (http(b" " * 2000), "does not end"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_answer_is_explained(top, server, monkeypatch, answer, cause):
    monkeypatch.setattr(client, "MAX_ANSWER_BYTES", 1000)
    server.answer = answer
    status, out, err = top(server.address)
    assert (status, out, cause in err, server.address in err) == (1, "", True, True)


def test_a_server_that_is_down_or_silent_is_explained(top, monkeypatch):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{ours.getsockname()[1]}"
        assert "cannot connect" in top(address)[2]
        ours.listen()
        monkeypatch.setattr(client, "TIMEOUT_SECONDS", 0.02)
        assert "no answer within" in top(address)[2]


@pytest.mark.parametrize(("width", "height"), [(80, 24), (50, 14), (160, 30)])
def test_it_fits_and_puts_trouble_first(server, width, height):
    requests = [live(f"run-{n:028}", model="m" * 200, completion_tokens=12345) for n in range(40)]
    requests += [live(f"wait-{n}", "queued", waiting_for="memory") for n in range(20)]
    requests += [live("left", disconnected=True), live("wedged", stalled=True)]
    status = {"requests": requests, "requests_omitted": 7, "stalled": 1}
    lines = screen(server, status, width, height).splitlines()
    assert (len(lines), max(map(len, lines)) <= width) == (height, True)
    assert "1 STALLED" in lines[0]
    heading = next(n for n, line in enumerate(lines) if line.startswith("REQUEST"))
    assert [line.split()[0] for line in lines[heading + 1 : heading + 3]] == ["wedged", "left"]
    assert "queued: memory" in lines[-2]
    assert lines[-1].startswith("Also ")
    assert ("PATH" in lines[heading]) == (width == 160)


def test_memory_and_neighbours_are_shown(server):
    memory = {"source": "nvml", "total_bytes": 80 * GIB, "free_bytes": 20 * GIB}
    memory |= {"promised_bytes": 2 * GIB, "leased_bytes": 0, "headroom_bytes": 0}
    status = {
        "memory": memory,
        "consumers": {"voice": consumer(reason="no process")},
        "leases": [{"id": "1", "name": "job", "memory_bytes": GIB // 2, "expires_in_ms": 9000}],
        "shared": {"store": "redis", "pool": "a", "available": False},
    }
    shown = screen(server, status)
    for fact in (
        "60.0 GiB of 80.0 GiB, 20.0 GiB free",
        "2.0 GiB promised",
        "voice (http): size unknown, no process",
        "job: 512 MiB, expires in 9.0 s",
        "unavailable: pool a",
    ):
        assert fact in shown
    assert "no reading from nvml" in screen(server, {"memory": memory | {"free_bytes": None}})


@pytest.mark.parametrize(
    ("permits", "reason", "source", "expected"),
    [
        (320, "max_concurrent", "setting", "320, set by MAX_CONCURRENT"),
        (320, "max_concurrent", "default", "320, the default under SHARED"),
        (320, "found", "found", "320, found by trying"),
        (40, "overload", "engine", "40, so that replies end before clients give up; at most 320"),
        (40, "target", "engine", "40, to keep a latency target; at most 320, from the engine"),
    ],
)
def test_the_limit_is_shown_with_its_reason_and_source(server, permits, reason, source, expected):
    limit = {"permits": permits, "reason": reason}
    shown = words(server, {"max_concurrent": 320, "limit": limit, "max_concurrent_source": source})
    assert f"2 of {permits} Limit {expected}" in shown


@pytest.mark.anyio
async def test_permits_that_a_reservation_keeps_idle_on_an_engine_are_explained(server, log):
    classes = {"batch": IS_BATCH, "default": {"reserved": 2}}
    engine = vllm_double.Double(batch=4, classes=classes)
    await engine.get("/admission/status")
    calls = [engine.call(f"job-{n}", vllm_double.KEY | BATCH) for n in range(10)]
    await turns()
    shown = words(server, json.loads((await engine.get("/admission/status")).body))
    await engine.finish(*calls)
    assert "2 of 6 Limit 6, from the engine" in shown
    assert "Idle 4 of the permits: 2 reserved for default; 2 with no seat in the engine Q" in shown


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"tenant_max_concurrent": 1}, "3 of the permits: a tenant is at its cap, or paused Q"),
        ({"token_budget": 1}, "3 of the permits: the token budget is full Q"),
        (
            {"classes": {"batch": {**IS_BATCH, "max_concurrent": 1}, "default": {"reserved": 1}}},
            "3 of the permits: 1 reserved for default; a class is at its cap, or paused Q",
        ),
    ],
)
@pytest.mark.anyio
async def test_other_idle_permits_are_explained_to_anybody(server, top, log, settings, expected):
    async with serving(max_concurrent=4, **settings) as app:
        del app.client.headers["authorization"]
        await ask(app, "runs", headers=BATCH)
        assert (await status(app))["idle"] is None
        await ask(app, "waits", headers=BATCH)
        server.answer = http(await status(app))
    assert expected in " ".join(top(server.address)[1].split())


@pytest.mark.parametrize(
    ("settings", "patience", "reason", "expected"),
    [
        ({}, 600, "found", "Limit {permits}, found by trying"),
        ({"max_concurrent": 64}, 4, "overload", "give up; at most 64, set by MAX_CONCURRENT"),
    ],
)
def test_a_limit_that_traffic_has_moved_is_explained(
    server, log, settings, patience, reason, expected
):
    async def under_load():
        async with serving(SimulatedEngine(Batch()), **settings) as app:
            traffic = asyncio.create_task(play(app, chat_traffic(25, 20, patience), until=20))
            await asyncio.sleep(19)
            seen = await status(app)
            await traffic
            return seen

    seen = in_virtual_time(under_load())
    assert seen["limit"]["reason"] == reason
    assert seen["limit"]["permits"] != settings.get("max_concurrent", 8)
    assert expected.format(**seen["limit"]) in words(server, seen)


def test_conversations_that_take_turns_are_shown(server, log):
    async def work():
        async with agents_done(8, turns=3, watch=looks.append):
            pass

    looks = []
    in_virtual_time(work())
    seen = max(looks, key=lambda seen: seen["cache"]["waiting"])
    shown = words(server, seen)
    assert "{warm} conversations warm, {waiting} waiting, ".format(**seen["cache"]) in shown
    assert "conversations take turns in the prefix cache" in shown
    assert "queued: cache" in shown


def test_the_cache_is_shown_with_why_nothing_is_held(server):
    cache = {"tokens": 1_000_000, "declared_tokens": 1_000_000, "tokens_in_use": 840_000}
    cache |= {"warm": 11, "waiting": 7, "cached_share": 0.94, "not_holding": None}
    expected = "840k of 1.0M tokens 11 conversations warm, 7 waiting, 94% of prompt tokens cached E"
    assert expected in words(server, {"cache": cache})
    assert "of 500k tokens (1.0M declared)" in words(server, {"cache": cache | {"tokens": 500_000}})
    for why in get_args(NotHolding):
        unheld = cache | {"not_holding": why, "waiting": 0, "cached_share": None}
        assert "11 conversations active nothing is held: " in words(server, {"cache": unheld})
    assert "Cache" not in words(server, {})


@pytest.mark.parametrize(
    ("settings", "limit"), [({"max_concurrent": 1}, "1, set by MAX_CONCURRENT"), ({}, "found")]
)
@pytest.mark.anyio
async def test_it_says_that_the_server_only_observes(server, log, settings, limit):
    async with serving(observe=True, **settings) as app:
        await ask(app, "a"), await ask(app, "b")
        shown = words(server, await status(app))
    assert shown.startswith("OBSERVING")
    assert f"Permits 2 in use, with no limit Limit not in force; it would be {limit}" in shown


@pytest.mark.anyio
async def test_a_rejected_change_is_shown_with_or_without_the_token(server, top, file):  # noqa: F811
    async with serving(config=file.write("max_queue = 5\n")) as app:
        await file.change("max_concurent = 5\n", "warning")
        shown = words(server, await status(app))
        del app.client.headers["authorization"]
        server.answer = http(await status(app))
    assert "Change rejected. Nothing has changed" in shown
    assert "max_concurent" in shown
    assert "Change rejected. The file has an error" in top(server.address)[1]


def test_classes_and_named_tenants_are_shown(server):
    status = {
        "classes": {
            "batch": load(0, 90, priority=10, paused=True, within_target=None),
            "default": load(2, 1, priority=0, within_target=0.97),
        },
        "tenants": {"search": load(2, 1, tokens_left=-1500), "ads": load(tokens_left=None)},
        "requests": [live("nightly", "queued", waiting_for="class", **{"class": "batch"})],
    }
    shown = words(server, status)
    assert "default 2 1 0 97% batch paused 0 90 10 -" in shown
    assert "ads 0 0 - search 2 1 -1,500" in shown
    assert shown.endswith(" batch")
    assert "CLASS" not in screen(server, {"classes": {"default": load(within_target=None)}})
    assert "CLASS" in screen(server, {"classes": {"default": load(within_target=0.0)}})


def test_many_classes_and_tenants_leave_room_for_requests(server, top):
    status = {
        "classes": {f"class-{n}": load(n) for n in range(50)},
        "tenants": {f"{n}-" + "t" * 99: load(waiting=n, paused=n == 7) for n in range(100)},
        "requests": [live(f"run-{n}") for n in range(40)],
    }
    shown = screen(server, status)
    assert (len(shown.splitlines()), max(map(len, shown.splitlines())) <= 80) == (24, True)
    assert all(fact in shown for fact in ("class-49", "paused", "--once lists", "run-1"))
    assert top(server.address)[1].count("-ttt") == 100


def test_a_servers_text_stays_text(server):
    text = "[b]\x1b[2J\u202e\n"
    status = {
        "policy": text,
        "outcomes": {text: 1},
        "idle": {"permits": 2, "waiting_for": [text], "reserved": {text: 1}, "slack": 0},
        "config_rejected": "reload_failed",
        "config_error": text,
        "classes": {text: load()},
        "tenants": {text: load()},
        "consumers": {text: consumer(reason=text)},
        "requests": [live(text, tenant=text, model=text, path=text, **{"class": text})],
    }
    shown = screen(server, status, width=200)
    assert shown.count(r"[b]\x1b[2J\u202e\n") == 14
    assert shown.replace("\n", "").isprintable()


def test_the_rate_is_recent_and_survives_a_restart(server, monkeypatch):
    looks = [(0, 0), (5, 5000), (10, 6000), (15, 7000), (20, 10), (25, 510)]
    poller, rates = Poller(client.status_url(server.address, ""), None), []
    for at, tokens in looks:
        monkeypatch.setattr(client, "monotonic", lambda at=at: at)
        server.answer = http(TOTALS | {"completion_tokens": tokens})
        poller.look()
        rates.append(poller.rates[-1].tokens_per_second if poller.rates else None)
    poller.close()
    assert rates == [None, 1000, 600, 200, None, 100]


def test_it_outlives_the_server_and_restores_the_terminal(server):
    with Terminal("top", server.address, "--interval", "50ms") as terminal:
        terminal.read_until("QUEUEING")
        assert not terminal.echoes
        server.answer = b""
        terminal.read_until("NO ANSWER")
        terminal.read_until("Below is its status of")
        server.answer = http(TOTALS | {"draining": True})
        terminal.read_until("DRAINING")
        terminal.type("q")
        terminal.read_until("\x1b[?1049l")  # back from the alternate screen
        assert (terminal.process.wait(), terminal.echoes) == (0, True)
