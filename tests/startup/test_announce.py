"""Warnings about routes. They reach stderr, wherever the log goes."""

import re

import pytest
from fastapi import APIRouter, FastAPI
from starlette.responses import Response
from starlette.staticfiles import StaticFiles

from asgi_admission import AdmissionMiddleware, current_request
from tests.harness import Call, client_of

pytestmark = pytest.mark.anyio


def with_posts(app, *paths):
    for path in paths:
        app.post(path)(lambda: None)
    return app


def site():
    app, api = with_posts(FastAPI(), "/login", "/health", "/discord/hook"), APIRouter(prefix="/api")
    api.include_router(with_posts(APIRouter(), "/{name}/predict", "/enrollment"), prefix="/models")
    app.include_router(api)
    app.mount("/sub", with_posts(FastAPI(), "/v1/embeddings", "/feedback"))
    app.mount("/static", StaticFiles())
    app.mount("/other", Response())
    app.websocket("/talk")(lambda: None)
    return app


@pytest.fixture(params=["added", "wrapped"])
def said(request, log, capfd):
    async def start(app, **settings):
        if request.param == "added":
            app.add_middleware(AdmissionMiddleware, **settings)
        async with client_of(app if app.user_middleware else AdmissionMiddleware(app, **settings)):
            return capfd.readouterr().err

    return start


async def test_routes_that_match_nothing_are_named(said):
    matching = [
        *("/login/", "/api/models/a/predict", "/api/models/*/predict", "/api/models/a/*"),
        *("*/v1/embeddings", "/sub/v1/embeddings", "/other", "/other/generate", "WS /talk"),
        "* /login",
    ]
    wrong = ["POST /predict", "GET /login", "POST /static/a", "POST /v2/*", "POST /talk"]
    stderr = await said(site(), routes=[*matching, *wrong])
    assert re.findall(r"ADMISSION_ROUTES has '(.*)', which matches none", stderr) == wrong


async def test_routes_that_are_gated_by_accident_are_named_with_the_way_out(said, log):
    stderr = await said(site())
    assert "model: /login, /discord/hook, /api/models/enrollment, /sub/feedback. " in stderr
    (routes,) = re.findall(r"ADMISSION_ROUTES='(.*)'", stderr)
    app = AdmissionMiddleware(site(), routes=routes)
    gated = ["/api/models/a/predict", "/sub/v1/embeddings", "/other/generate"]
    for path in ("/login", "/sub/feedback", *gated):
        await Call(app, path=path)
    assert [line["path"] for line in log.all()] == gated


@pytest.mark.parametrize("paths", [["/v1/chat/completions", "/embed"], ["/the-only-one"], []])
async def test_an_app_that_only_infers_gets_no_warning(said, paths):
    assert await said(with_posts(FastAPI(), *paths)) == ""


async def test_a_model_that_is_mounted_at_the_root_is_never_left_out(said):
    app = with_posts(FastAPI(), "/login", "/predict")
    app.mount("/", Response())
    stderr = await said(app)
    assert ("/login" in stderr, "ADMISSION_ROUTES='" in stderr) == (True, False)


async def test_a_late_hold_is_named_once(log, capfd):
    async def app(scope, receive, send):
        await Response()(scope, receive, send)
        current_request().hold()

    gated = AdmissionMiddleware(app)
    for _ in range(2):
        await Call(gated)
    assert capfd.readouterr().err.count("hold() was called after") == 1


async def message_for(log, *paths):
    app = AdmissionMiddleware(with_posts(FastAPI(), *paths))
    await Call(app, path="/admission/status", method="GET", body=b"")
    return log.only("warning", code="routes_gated")["message"]


async def test_the_suggestion_keeps_routes_for_images_and_video_gated(log):
    message = await message_for(log, "/login", "/v1/images/edits", "/v1/videos")
    assert message.endswith("ADMISSION_ROUTES='/v1/images/edits,/v1/videos'.")


async def test_gating_gradios_queue_is_said_to_limit_nothing(log):
    assert "admit()" in await message_for(log, "/gradio_api/queue/join", "/gradio_api/upload")
