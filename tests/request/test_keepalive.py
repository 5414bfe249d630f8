import asyncio
import json
import re

import pytest
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import JSONResponse

from tests.harness import CHAT, DONE, QUESTION, SSE, Call, chunk, start, token

from .test_endings import LAST, Stage, ending, forever, sends

pytestmark = pytest.mark.anyio
VIRTUAL_TIME = True
STREAM = {**QUESTION, "stream": True}
COMMENT = b": keep-alive\n\n"
KEEPALIVE_EVENT = b'event: keepalive\ndata: {"type": "keepalive"}\n\n'
RESPONSES = "/v1/responses"
ANSWERS = sends(start(), chunk(token()), chunk(DONE, more=False))


async def after_waiting(seconds, script, body=STREAM, settings=(), **request):
    stage = Stage(script, keepalive=10, **{"queue_timeout": 100, **dict(settings)})
    holder, call = Call(stage.app, "holder"), Call(stage.app, body=body, **request)
    await asyncio.sleep(seconds)
    stage.others.finish("holder")
    await asyncio.wait([holder.task, call.task])
    await stage.assert_clean()
    return call


def last_event(call):
    assert (call.status, call.sent[-1].get("more_body", False)) == (200, False)
    assert call.body.endswith(DONE)
    return json.loads(call.body.split(b"data: ")[-2])


async def test_a_waiting_stream_gets_comments_and_then_its_answer(log):
    call = await after_waiting(35, ANSWERS)
    assert call.body == COMMENT * 3 + token() + DONE
    assert [message["type"] for message in call.sent].count("http.response.start") == 1
    assert (call.headers["x-request-id"], call.headers["x-accel-buffering"]) == ("a", "no")
    line = log.only(request_id="a")
    assert (*ending(line), line["completion_tokens"]) == ("completed", None, 200, 1)


async def test_comments_go_on_until_the_first_bytes_of_the_answer(log):
    steps = (start(), lambda _: asyncio.sleep(10), chunk(b"da"), lambda _: asyncio.sleep(30))
    call = await after_waiting(15, sends(*steps, chunk(b"ta: {}\n\n", more=False)))
    assert call.body == COMMENT * 2 + b"data: {}\n\n"


async def test_comments_go_on_while_an_answer_that_is_no_event_stream_is_collected(log):
    steps = (start(headers=[]), chunk(b"[1,"), lambda _: asyncio.sleep(20), chunk(b"2]"), LAST)
    call = await after_waiting(15, sends(*steps))
    assert call.body == COMMENT * 3 + b"data: [1, 2]\n\n" + DONE


@pytest.mark.parametrize(
    ("seconds", "asked"),
    [(4, {}), (35, {"body": QUESTION}), (35, {"path": "/api/chat"})],
    ids=["a short wait", "no stream", "lines of JSON"],
)
async def test_who_keeps_a_real_status(log, seconds, asked):
    script = sends(lambda _: asyncio.sleep(5), start(400), LAST)
    call = await after_waiting(seconds, script, **asked)
    assert (call.status, call.body) == (400, b"")


async def test_a_late_refusal_is_an_error_event_with_the_hint(log):
    error = last_event(await after_waiting(150, ANSWERS))["error"]
    assert (error["code"], error["retry_after_ms"] > 0) == ("queue_timeout", True)
    assert ending(log.only(request_id="a")) == ("rejected", "queue_timeout", 200)


@pytest.mark.parametrize(
    ("script", "code", "reason"),
    [
        (JSONResponse({"error": {"message": "No", "code": "mine"}}, 400), "mine", "http_error"),
        (GZipMiddleware(JSONResponse({"detail": "x" * 999}, 422)), 422, "http_error"),
        (sends(ValueError()), "exception", "exception"),
        (sends(start(), ValueError()), "exception", "exception"),
        (sends(), "exception", "truncated"),
        (sends(forever), "run_timeout", "run_timeout"),
        (sends(start(headers=[]), chunk(b"{"), forever), "run_timeout", "run_timeout"),
    ],
)
async def test_a_late_failure_is_an_error_event(log, script, code, reason):
    headers, settings = {"accept-encoding": "gzip"}, {"run_timeout": 50}
    call = await after_waiting(15, script, headers=headers, settings=settings)
    assert last_event(call)["error"]["code"] == code
    assert "\ufffd" not in last_event(call)["error"]["message"]
    assert ending(log.only(request_id="a")) == ("failed", reason, 200)


async def test_a_timeout_on_silence_is_no_deadline_for_a_client_that_is_kept_alive(log):
    call = await after_waiting(50, ANSWERS, headers={"x-stainless-read-timeout": "20"})
    assert call.body.endswith(DONE)
    call = await after_waiting(50, ANSWERS, headers={"x-stainless-read-timeout": "5"})
    assert (call.status, call.error_code) == (503, "deadline")
    call = await after_waiting(50, ANSWERS, headers={"x-request-timeout": "20"})
    assert last_event(call)["error"]["code"] == "deadline"


async def test_a_browser_can_read_it_and_a_client_can_leave(log):
    stage = Stage(ANSWERS, keepalive=10)
    stage.app.app = CORSMiddleware(stage, allow_origins=["*"])
    holder = Call(stage.app, "holder")
    call = Call(stage.app, body=STREAM, headers={"origin": "http://a.example"})
    await call.got_bytes.wait()
    call.leave()
    assert (await call).headers["access-control-allow-origin"] == "*"
    assert (log.only()["outcome"], log.only()["phase"]) == ("disconnected", "queued")
    stage.others.finish("holder")
    await holder
    await stage.assert_clean()


async def test_events_that_are_not_labelled_stay_events(log):
    call = await after_waiting(
        15, sends(start(headers=[]), chunk(token()), chunk(DONE, more=False))
    )
    assert call.body == COMMENT + token() + DONE


async def test_a_stream_of_speech_gets_no_comments(log):
    script = sends(
        start(headers=[(b"content-type", b"audio/mpeg")]), chunk(b"\xff\xfb", more=False)
    )
    assert (await after_waiting(15, script, path="/v1/audio/speech")).body == b"\xff\xfb"


async def test_comments_cover_a_prefill_that_follows_a_short_wait_or_none(log):
    script = sends(lambda _: asyncio.sleep(30), start(), chunk(token()), chunk(DONE, more=False))
    assert (await after_waiting(3, script)).body == COMMENT * 3 + token() + DONE


async def test_a_stream_that_begins_in_time_keeps_its_headers_and_is_kept_alive_too(log):
    own = start(headers=[*SSE, (b"x-own", b"1")])
    call = await after_waiting(3, sends(own, lambda _: asyncio.sleep(20), chunk(DONE, more=False)))
    assert (call.headers["x-own"], call.body) == ("1", COMMENT * 2 + DONE)


@pytest.mark.parametrize(
    ("path", "headers", "sent"),
    [
        (RESPONSES, {"originator": "codex_cli_rs"}, KEEPALIVE_EVENT),
        (RESPONSES, {"session-id": "1", "thread-id": "2"}, KEEPALIVE_EVENT),
        (RESPONSES, {"user-agent": "OpenAI/Python"}, COMMENT),
        (CHAT, {"originator": "codex_cli_rs"}, b""),
    ],
)
async def test_no_client_is_sent_what_would_make_it_leave(log, path, headers, sent):
    """Codex waits for headers without end, but only events reset its timer after them."""
    call = await after_waiting(15, ANSWERS, path=path, headers=headers)
    assert call.body == sent + token() + DONE


def events_of(call):
    events = re.findall(r"event: (.*)\ndata: (.*)\n\n", call.body.decode())
    assert all(name == json.loads(data)["type"] for name, data in events)
    return [json.loads(data) for _, data in events]


@pytest.mark.parametrize(("seconds", "code"), [(15, "400"), (150, "queue_timeout")])
async def test_a_late_failure_of_a_response_ends_as_that_api_does(log, seconds, code):
    script = JSONResponse({"error": {"message": "No", "code": 400}}, 400)
    error, failed = events_of(await after_waiting(seconds, script, path=RESPONSES))
    assert (error["type"], error["code"], error["sequence_number"]) == ("error", code, 0)
    assert (failed["type"], failed["sequence_number"]) == ("response.failed", 1)
    assert failed["response"]["error"] == {"code": code, "message": error["message"]}


async def test_a_late_failure_of_a_message_ends_as_that_api_does(log):
    call = await after_waiting(15, JSONResponse({"detail": "No"}, 400), path="/v1/messages")
    (error,) = events_of(call)
    assert (error["type"], error["error"]["type"]) == ("error", "invalid_request_error")
    assert DONE not in call.body
