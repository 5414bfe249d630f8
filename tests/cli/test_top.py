import asyncio
import io
import json
import socket
import socketserver
import threading
from types import SimpleNamespace

import pytest
from rich.console import Console

from asgi_admission import AdmissionMiddleware
from asgi_admission.cli import main
from asgi_admission.cli.top import client
from asgi_admission.cli.top.client import Status, Watch
from asgi_admission.cli.top.view import View
from tests.harness import Call, HeldApp, turns

from .terminal import Terminal

TOKEN = "top-secret-token"
GIB = 2**30
TOTALS = {
    "in_flight": 2,
    "queued": 1,
    "max_concurrent": 2,
    "max_queue": 1024,
    "policy": "fifo",
    "oldest_wait_ms": 3200.0,
    "outcomes": {"completed": 1200, "failed": 0, "disconnected": 3, "rejected": 9},
}


def live(request_id, phase="streaming", **fields):
    known = {"path": "/v1/chat/completions", "tenant": "key-0123456789ab", "age_ms": 5000.0}
    return {"request_id": request_id, "phase": phase, **known, **fields}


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


def screen(server, status, width=80, height=24):
    server.answer = http(TOTALS | status)
    watch = Watch(client.StatusClient(client.status_url(server.address, ""), TOKEN))
    watch.look()
    watch.client.close()
    console = Console(file=io.StringIO(), width=width, height=height)
    console.print(View(watch, fills_screen=True))
    return console.file.getvalue()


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
    shown = " ".join(screen(server, json.loads(answer.body)).split())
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
    status = {
        "memory": memory | {"promised_bytes": 2 * GIB},
        "consumers": {"voice": {"kind": "http", "resident_bytes": None, "reason": "no process"}},
        "leases": [{"name": "job", "memory_bytes": GIB // 2, "expires_in_ms": 9000}],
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
    ("permits", "reason", "words"),
    [
        (320, "max_concurrent", "320, which is MAX_CONCURRENT"),
        (40, "overload", "40 of at most 320, so that replies end before clients give up"),
        (40, "target", "40 of at most 320, to keep a latency target"),
        (40, "newer", "40 of at most 320, because of newer"),
    ],
)
def test_the_present_limit_is_shown_with_its_reason(server, permits, reason, words):
    shown = screen(server, {"max_concurrent": 320, "limit": {"permits": permits, "reason": reason}})
    assert (words in shown, f"2 of {permits}" in shown) == (True, True)


def load(running=0, waiting=0, **fields):
    return {"running": running, "waiting": waiting, "paused": False, **fields}


def test_classes_and_named_tenants_are_shown(server):
    status = {
        "classes": {
            "batch": load(0, 90, priority=10, paused=True, within_target=None),
            "default": load(2, 1, priority=0, within_target=0.97),
        },
        "tenants": {"search": load(2, 1, tokens_left=-1500), "ads": load(tokens_left=None)},
        "requests": [live("nightly", "queued", waiting_for="class", **{"class": "batch"})],
    }
    shown = " ".join(screen(server, status).split())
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
        "limit": {"permits": 1, "reason": text},
        "classes": {text: {}},
        "tenants": {text: {}},
        "consumers": {text: {"reason": text}},
        "requests": [live(text, text, tenant=text, model=text, path=text, **{"class": text})],
    }
    shown = screen(server, status, width=200)
    assert shown.count(r"[b]\x1b[2J\u202e\n") == 13
    assert shown.replace("\n", "").isprintable()


def test_the_rate_is_recent_and_survives_a_restart():
    looks = [(0, 0), (5, 5000), (10, 6000), (15, 7000), (20, 10), (25, 510)]
    seen = SimpleNamespace()
    source = SimpleNamespace(fetch=lambda: Status(0, 0, 1, completion_tokens=seen.tokens))
    watch, rates = Watch(source, clock=lambda: seen.at), []
    for seen.at, seen.tokens in looks:
        watch.look()
        rates.append(watch.rates[-1].tokens_per_second if watch.rates else None)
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
