"""Work that runs for too long, and the probe that shows what cannot be stopped."""

import asyncio
import json

import pytest
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Mount

from asgi_admission import AdmissionMiddleware, current_request
from tests.harness import CHAT, DONE, Call, chunk, start, token

from .test_clean_up import POSITIONS, gated, now
from .test_endings import LAST, Stage, ending, forever, sends

pytestmark = pytest.mark.anyio
VIRTUAL_TIME = True


@pytest.mark.parametrize("position", POSITIONS)
@pytest.mark.parametrize("mode", ["cancel", "wait", "release"])
async def test_a_request_that_has_sent_nothing_gets_504_on_time(log, mode, position):
    call, began = Call(gated(forever, position, run_timeout=10, on_disconnect=mode)), now()
    await call.got_bytes.wait()
    assert now() - began == pytest.approx(10, abs=0.6)
    assert ((await call).status, call.error_code) == (504, "run_timeout")
    assert ending(log.only()) == ("failed", "run_timeout", 504)


async def test_the_wait_in_the_queue_does_not_count(log):
    stage = Stage(sends(lambda _: asyncio.sleep(9), start(), LAST), run_timeout=10)
    await asyncio.gather(Call(stage.app, "b").task, Call(stage.app).task)
    assert log.only(request_id="b")["reason"] == "run_timeout"
    assert ending(log.only(request_id="a")) == ("completed", None, 200)
    await stage.assert_clean()


async def test_a_stream_of_events_ends_with_an_error(log):
    stage = Stage(sends(start(), chunk(token()), forever), run_timeout=10)
    call = await Call(stage.app)
    last_event = json.loads(call.body.removesuffix(DONE).split(b"data: ")[-1])
    assert (last_event["error"]["code"], call.sent[-1].get("more_body")) == ("run_timeout", None)
    assert ending(log.only()) == ("failed", "run_timeout", 200)
    await stage.assert_clean()


async def test_any_other_stream_is_broken_off_so_that_it_does_not_look_whole(log):
    steps = (start(headers=[]), chunk(b"x"), lambda _: current_request().wait_disconnected(), LAST)
    call = await Call(Stage(sends(*steps), run_timeout=10).app)
    assert call.sent[-1] == chunk(b"x")


async def forget_a_hold(_):
    current_request().hold()


@pytest.mark.parametrize("then", [(start(), LAST), (forever,)])
async def test_a_forgotten_hold_is_ended(log, then):
    stage = Stage(sends(forget_a_hold, *then), run_timeout=10)
    call, waiter, began = Call(stage.app), Call(stage.app, "b"), now()
    await waiter.got_bytes.wait()
    assert 10 <= now() - began < 12
    assert log.only("warning")["code"] == "hold_ended"
    stage.others.finish("b")
    await asyncio.gather(call.task, waiter.task)


async def test_background_work_that_has_no_permit_is_left_alone(log):
    began = now()
    await Call(Stage(sends(start(), LAST, lambda _: asyncio.sleep(99)), run_timeout=10).app)
    assert (round(now() - began), log.only()["outcome"]) == (99, "completed")


async def test_a_browser_can_read_the_504_of_a_mounted_app(log):
    cors = Middleware(CORSMiddleware, allow_origins=["*"])
    inner = Starlette(routes=[Mount("", sends(forever))], middleware=[cors])
    app = AdmissionMiddleware(Starlette(routes=[Mount("/api", inner)]), run_timeout=1)
    call = await Call(app, path="/api" + CHAT, headers={"origin": "http://a.example"})
    assert (call.status, call.headers["access-control-allow-origin"]) == (504, "*")


async def liveness(app):
    call = await Call(app, "probe", "/admission/live", b"", method="GET")
    assert call.status == (200 if json.loads(call.body)["live"] else 503)
    return json.loads(call.body)["reason"]


async def cannot_be_stopped(_):
    current_request().holds.pool_job()  # as a thread does
    await forever(_)


@pytest.mark.parametrize("settings", [{}, {"run_timeout": 3}])
@pytest.mark.parametrize(("first", "reason"), [((), "stalled"), ((chunk(token()),), None)])
async def test_streams_that_all_end_without_a_word_fail_the_probe(log, first, reason, settings):
    """None of them lasts for STALL_WARNING."""
    app = Stage(
        sends(start(), *first, forever), stall_warning=10, on_disconnect="cancel", **settings
    ).app
    reasons = []
    for _ in range(6):
        call = Call(app)
        await asyncio.sleep(4)
        call.leave()
        await call
        reasons.append(await liveness(app))
    assert (reasons[0], reasons[-2:]) == (None, [reason, reason])
    await asyncio.sleep(11)
    assert await liveness(app) is None


async def trickles(scope, receive, send):
    await send(start())
    while True:
        await send(chunk(token()))
        await asyncio.sleep(9)


@pytest.mark.parametrize(
    ("script", "settings", "reason"),
    [
        (sends(start(), chunk(token()), forever), {}, "stalled"),
        (sends(cannot_be_stopped), {"run_timeout": 5}, "stalled"),
        (sends(forever), {}, None),
        (sends(forget_a_hold, start(), LAST), {}, None),
        (trickles, {}, None),
    ],
)
async def test_the_probe_fails_only_for_work_that_should_have_progressed(
    log, script, settings, reason
):
    app = Stage(script, stall_warning=10, on_disconnect="cancel", **settings).app
    calls = [Call(app, name) for name in "abc"]
    await asyncio.sleep(9)
    assert await liveness(app) is None
    await asyncio.sleep(30)
    assert await liveness(app) == reason
    for call in calls:
        call.leave()
    await asyncio.gather(*(call.task for call in calls))


async def test_neither_idleness_nor_a_client_that_reads_slowly_fails_the_probe(log):
    stage = Stage(trickles, stall_warning=10, send_timeout=100)
    assert await liveness(stage.app) is None
    await asyncio.sleep(1000)
    call = Call(stage.app)
    await call.got_bytes.wait()
    call.reading.clear()
    await asyncio.sleep(50)
    assert await liveness(stage.app) is None
    call.reading.set()
    await asyncio.sleep(10)
    assert await liveness(stage.app) is None
    call.task.cancel()
    await asyncio.wait([call.task])
