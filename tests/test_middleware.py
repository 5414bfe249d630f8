"""Which requests are gated, and how the middleware starts and stops."""

import asyncio
import gc
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from asgi_lifespan import LifespanManager
from fastapi import FastAPI, Request, WebSocket
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Mount
from starlette.testclient import TestClient

from asgi_admission import AdmissionMiddleware, current_request
from tests.processes import eventually

from .harness import CHAT, Call, HeldApp, client_of, turns

pytestmark = pytest.mark.anyio


def fastapi(**settings):
    app = FastAPI()
    app.add_middleware(AdmissionMiddleware, **settings)

    @app.api_route("/{path:path}", methods=["GET", "POST"])
    def echo(request: Request):
        assert request.state.admission is current_request()
        return {"id": current_request().id}

    @app.websocket("/socket")
    async def socket(websocket: WebSocket):
        await websocket.accept()
        await websocket.send_text(await websocket.receive_text())

    return app


@pytest.mark.parametrize(
    ("settings", "method", "path", "gated"),
    [
        ({}, "POST", "/anything", True),
        ({}, "GET", "/anything", False),
        ({}, "POST", "/ping", False),
        ({}, "POST", "/v1/responses/resp_1/cancel", False),
        ({}, "POST", "/v1/messages/count_tokens", False),
        ({"routes": "/v1/*"}, "POST", "/v1/chat/completions", True),
        ({"routes": "/v1/*"}, "POST", "/v2/chat", False),
        ({"routes": "/v1/*"}, "GET", "/v1/models", False),
        ({"routes": "get /stream"}, "GET", "/stream/", True),
        ({"routes": "/generate"}, "POST", "/generate%0A", True),
        ({"routes": "/models/{name}/run"}, "POST", "/models/x/run", True),
        ({"routes": "/a[b]"}, "POST", "/ab", False),
        ({"routes": "* /*"}, "GET", "/health", False),
        ({"routes": "/v1/*", "exempt_routes": "/v1/files*"}, "POST", "/v1/files/1", False),
    ],
)
async def test_which_requests_are_gated(log, settings, method, path, gated):
    async with client_of(fastapi(**settings)) as client:
        response = await client.request(method, path)
    assert len(log.all()) == gated
    if gated:
        assert response.headers["x-request-id"] == log.only()["request_id"]
    else:
        assert response.json()["id"] is None


@pytest.mark.parametrize("path", ["/api/v1/x", "/v1/x"], ids=["uvicorn", "other servers"])
@pytest.mark.parametrize("routes", ["/v1/*", "/api/v1/*"])
async def test_routes_match_under_a_root_path(log, path, routes):
    await Call(AdmissionMiddleware(Response(), routes=routes), path=path, root_path="/api")
    assert log.only()["outcome"] == "completed"


async def test_routes_match_in_a_mounted_app_which_gets_no_lifespan(log):
    async with client_of(Starlette(routes=[Mount("/llm", fastapi(routes="/v1/*"))])) as client:
        await client.post("/llm" + CHAT)
        await client.post("/llm/other")
    assert log.only()["path"] == "/llm" + CHAT
    assert log.only("started")["settings"]["routes"] == ["POST /v1/*"]


async def test_health_checks_answer_while_permits_and_queue_are_full(log):
    held = HeldApp()
    app = AdmissionMiddleware(held, max_concurrent=1, max_queue=1)
    calls = [Call(app, name) for name in "ab"]
    assert (await Call(app, "c")).status == 503
    for method, path in (("GET", "/health"), ("POST", "/ping")):
        held.finish(path)
        assert (await Call(app, path, path, method=method)).status == 200
    held.finish_all()
    await asyncio.gather(*(call.task for call in calls))
    assert len(log.all()) == 3


def test_it_works_under_the_test_client_with_and_without_lifespan(log):
    client = TestClient(fastapi(max_concurrent=1))
    assert client.post(CHAT).status_code == client.post(CHAT).status_code == 200
    with client, client.websocket_connect("/socket") as socket:
        socket.send_text("hello")
        assert socket.receive_text() == "hello"
    assert [line["outcome"] for line in log.all()] == ["completed"] * 2
    assert len(log.all("started")) == 1


def test_the_limit_holds_across_the_event_loops_of_a_threaded_test_client(log):
    alone = threading.Lock()

    async def exclusive(scope, receive, send):
        assert alone.acquire(blocking=False)
        await turns()
        alone.release()
        await Response()(scope, receive, send)

    client = TestClient(AdmissionMiddleware(exclusive, max_concurrent=1))
    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(lambda _: client.post(CHAT).status_code, range(30))) == {200}


async def test_the_started_line_says_where_each_limit_came_from(log, monkeypatch):
    monkeypatch.setenv("ADMISSION_MAX_QUEUE", "7")
    async with LifespanManager(fastapi(queue_timeout="2m")):
        started = log.only("started")
    values = [
        started["settings"][name] for name in ("max_concurrent", "max_queue", "queue_timeout")
    ]
    assert values == [8, 7, 120]
    assert started["sources"].items() >= {
        ("max_concurrent", "default"),
        ("max_queue", "environment"),
        ("queue_timeout", "keyword"),
    }
    assert started["engine"]["name"] == "generic"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_queue": "lots"}, "ADMISSION_MAX_QUEUE"),
        ({"log": "/no/such/folder/x"}, "No such file"),
    ],
)
async def test_a_bad_setting_fails_the_lifespan(settings, message):
    sent = []

    async def receive():
        return {"type": "lifespan.startup"}

    async def send(message):
        sent.append(message)

    with pytest.raises(ValueError, match=message):
        await fastapi(**settings)({"type": "lifespan"}, receive, send)
    assert sent[0]["type"] == "lifespan.startup.failed"
    assert message in sent[0]["message"]


def test_outside_a_server_a_bad_setting_raises_at_once():
    with pytest.raises(ValueError, match="nearest is max_concurrent"):
        AdmissionMiddleware(Response(), max_concurent=1)


def test_an_unknown_variable_is_named_on_stderr_wherever_the_log_goes(log, monkeypatch, capfd):
    monkeypatch.setenv("ADMISSION_MAX_CONCURRENCY", "3")
    AdmissionMiddleware(Response())
    assert "The nearest is ADMISSION_MAX_CONCURRENT." in capfd.readouterr().err


@pytest.mark.parametrize("drains", [True, False])
async def test_sigterm_drains_and_still_reaches_the_server(log, drains):
    heard, held = [], HeldApp()
    previous = signal.signal(signal.SIGTERM, lambda *_: heard.append(True))
    try:
        app = AdmissionMiddleware(held, max_concurrent=1, drain_on_sigterm=drains)
        calls = [Call(app, "running"), Call(app, "waiting")]
        await turns()
        signal.raise_signal(signal.SIGTERM)
        await turns()
        calls.append(Call(app, "newcomer"))
        held.finish_all()
        statuses = [(await call).status for call in calls]
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert (heard, statuses) == ([True], [200, 503, 503] if drains else [200] * 3)
    assert len(log.all(reason="draining")) == 2 * drains


def test_litestars_middleware_for_each_route_gets_one_warning(capfd):
    innermost = type("Layer", (), {"__module__": "litestar.middleware._internal.exceptions"})
    AdmissionMiddleware(type("Litestar", (), {"__module__": "litestar.app"})())
    assert capfd.readouterr().err == ""
    for _ in range(2):
        AdmissionMiddleware(app=innermost())
    assert capfd.readouterr().err.count("app = AdmissionMiddleware(Litestar(...))") == 1


@pytest.mark.parametrize("feature", ["none", "shared", "config", "classify"])
def test_apps_that_get_no_lifespan_leave_no_threads(log, tmp_path, feature):
    (tmp_path / "admission.toml").write_text("max_queue = 5")
    settings = {
        "none": {},
        "shared": {"shared": (tmp_path / "pool").as_uri()},
        "config": {"config": str(tmp_path / "admission.toml")},
        "classify": {"classify": lambda scope, body: None},
    }[feature]
    before = set(threading.enumerate())
    for _ in range(3):
        app = Starlette(routes=[Mount("", Response())])
        app.add_middleware(AdmissionMiddleware, **settings)
        assert TestClient(app).post("/").status_code == 200
    del app
    gc.collect()
    eventually(lambda: not set(threading.enumerate()) - before, 10)


def test_a_stores_threads_end_with_an_app_that_had_no_lifespan(log, tmp_path):
    earlier = set(threading.enumerate())

    def running():
        gc.collect()
        names = {thread.name for thread in set(threading.enumerate()) - earlier}
        return names & {"admission-store", "admission-renewal", "admission-wake"}

    app = FastAPI()
    app.post("/generate")(lambda: 1)
    app.add_middleware(AdmissionMiddleware, shared=f"file://{tmp_path}")
    assert (TestClient(app).post("/generate").status_code, len(running())) == (200, 3)
    del app
    eventually(lambda: not running())
