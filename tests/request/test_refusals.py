import asyncio
import json

import pytest
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Mount

from asgi_admission import AdmissionMiddleware
from asgi_admission.request import receive
from tests.harness import Call, HeldApp, turns

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def no_wait_for_the_rest_of_an_upload(monkeypatch):
    monkeypatch.setattr(receive, "_DISCARD_SILENCE", 0)


@pytest.fixture
async def held():
    app = HeldApp()
    yield app
    app.finish_all()
    await turns()


async def occupied(held, **settings):
    app = AdmissionMiddleware(held, max_concurrent=1, **settings)
    await Call(app, "holder").got_bytes.wait()
    return app


async def test_waiters_that_leave_free_their_places_at_once(log, held):
    app = await occupied(held, max_queue=20)
    large = json.dumps({"prompt": "x" * 2_000_000}).encode()
    leavers = [Call(app, f"leaver-{i}") for i in range(19)]
    survivor = Call(app, "survivor", body=large[:999], more=True)
    survivor.upload(large[999:])
    await turns()
    for leaver in leavers:
        leaver.leave()
    await asyncio.gather(*(leaver.task for leaver in leavers))
    assert len(log.all(outcome="disconnected", phase="queued")) == 19
    assert held.started == ["holder"]
    held.finish_all()
    await survivor
    assert (held.started, held.bodies["survivor"]) == (["holder", "survivor"], large)


async def test_waiters_start_in_arrival_order(log, held):
    app = await occupied(held)
    calls = [Call(app, str(number)) for number in range(10)]
    await turns()
    held.finish_all()
    await asyncio.gather(*(call.task for call in calls))
    assert held.started[1:] == list("0123456789")
    assert [log.only(request_id=name)["queue_depth"] for name in "059"] == [0, 5, 9]


@pytest.mark.parametrize(
    ("settings", "code", "status"),
    [
        ({"max_queue": 0}, "queue_full", 503),
        ({"max_queue": 0, "reject_status": 429}, "queue_full", 429),
        ({"queue_timeout": "5ms"}, "queue_timeout", 503),
        ({"max_queue": 0, "tenant_max_concurrent": 1}, "tenant_limit", 429),
    ],
)
async def test_a_refusal_is_a_real_status_with_a_hint(log, held, settings, code, status):
    call = await Call(await occupied(held, **settings), body={"stream": True, "model": "m"})
    assert (call.status, call.error_code, call.headers["x-request-id"]) == (status, code, "a")
    assert 1000 <= int(call.headers["retry-after-ms"]) <= 1000 * int(call.headers["retry-after"])
    line = log.only(request_id="a")
    assert (line["outcome"], line["reason"], line["status"]) == ("rejected", code, status)
    assert (line["model"], line["stream"], line["prompt_tokens"]) == ("m", True, None)
    assert held.started == ["holder"]


async def test_the_messages_route_refuses_in_anthropics_shape(log, held):
    call = await Call(await occupied(held, max_queue=0), path="/v1/messages")
    body = json.loads(call.body)
    assert (body["type"], body["error"]["type"]) == ("error", "overloaded_error")


@pytest.mark.parametrize("headers", [{}, {"content-length": "9999999999"}])
async def test_a_body_past_the_limit_gets_413_before_it_has_ended(log, held, headers):
    app = AdmissionMiddleware(held, max_body=100)
    call = await Call(app, body=b"x" * (1 if headers else 101), headers=headers, more=True)
    assert (call.status, call.error_code) == (413, "body_too_large")
    assert "retry-after" not in call.headers
    assert call.headers["connection"] == "close"
    assert (log.only()["phase"], held.started) == ("receiving", [])


async def test_a_body_of_just_the_limit_passes(log, held):
    held.finish_all()
    assert (await Call(AdmissionMiddleware(held, max_body=100), body=b"x" * 100)).status == 200


async def test_an_upload_that_waits_for_100_continue_is_not_invited(log, held):
    async def must_not_read():
        raise AssertionError

    app, headers = AdmissionMiddleware(held, max_body=1), {"expect": "100-continue"}
    call = await Call(
        lambda scope, _, send: app(scope, must_not_read, send),
        headers={**headers, "content-length": "2"},
    )
    assert call.status == 413


async def test_a_silent_upload_gets_408_and_holds_no_permit(log, held):
    app = AdmissionMiddleware(held, max_concurrent=1, body_timeout="20ms")
    silent = Call(app, body=b"{", more=True)
    await Call(app, "b").got_bytes.wait()
    assert ((await silent).status, silent.error_code) == (408, "body_timeout")


async def test_held_bodies_are_bounded_and_their_room_comes_back(log, held):
    app = await occupied(held, max_buffered=1000)
    first = Call(app, "first", body=b"x" * 600)
    assert (await Call(app, "second", body=b"x" * 600)).error_code == "queue_full"
    assert (await Call(app, "never", body=b"x" * 1001)).error_code == "body_too_large"
    first.leave()
    await first
    third = Call(app, "third", body=b"x" * 1000)
    held.finish_all()
    assert (await third).status == 200


async def test_a_mounted_apps_cors_counts_behind_its_parents_for_another_origin(log, held):
    def cors(origin):
        return Middleware(CORSMiddleware, allow_origins=[origin])

    inner = Starlette(routes=[Mount("", held)], middleware=[cors("http://a.example")])
    ours = Middleware(AdmissionMiddleware, max_concurrent=1, max_queue=0)
    app = Starlette(routes=[Mount("", inner)], middleware=[ours, cors("http://b.example")])
    origin = {"origin": "http://a.example"}
    await Call(app, "holder", headers=origin).got_bytes.wait()
    call = await Call(app, headers=origin)
    allowed = call.headers.get_list("access-control-allow-origin")
    assert (call.status, allowed) == (503, ["http://a.example"])


@pytest.mark.parametrize("position", ["inside", "outside", "wrapped"])
@pytest.mark.parametrize("origin", ["http://allowed.example", "http://other.example"])
async def test_a_browser_can_read_a_refusal(log, held, position, origin):
    cors = Middleware(CORSMiddleware, allow_origins=["http://allowed.example"])
    settings = {"max_concurrent": 1, "max_queue": 0}
    ours = Middleware(AdmissionMiddleware, **settings)
    layers = {"inside": [ours, cors], "outside": [cors, ours], "wrapped": [cors]}[position]
    app = Starlette(routes=[Mount("", held)], middleware=layers)
    if position == "wrapped":
        app = AdmissionMiddleware(app, **settings)
    await Call(app, "holder").got_bytes.wait()
    call = await Call(app, headers={"origin": origin})
    assert call.status == 503
    allowed = call.headers.get_list("access-control-allow-origin")
    assert allowed == ([origin] if "allowed" in origin else [])
    assert "retry-after" in call.headers["access-control-expose-headers"]
