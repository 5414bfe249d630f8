"""What a request costs its tenant, what the gate is told of it, and what its client is told."""

import asyncio
import json

import pytest
from starlette.responses import JSONResponse

from asgi_admission import AdmissionMiddleware
from asgi_admission.controller import Controller
from tests.harness import QUESTION, Call, chunk, start, token, turns

from .test_endings import ERROR_EVENT, LAST, ending, sends

pytestmark = pytest.mark.anyio
VIRTUAL_TIME = True
LONG = {"prompt": "word " * 24_000, "max_tokens": 10}
REMAINING = "x-ratelimit-remaining-tokens"


def with_quota(app, tokens=100_000, **settings):
    return AdmissionMiddleware(app, tenants={"default": {"tokens_per_minute": tokens}}, **settings)


@pytest.mark.parametrize(
    ("steps", "is_refunded"),
    [
        *(((start(status), LAST), True) for status in (400, 429, 500, 503, 504)),
        ((start(), ERROR_EVENT, LAST), True),
        ((KeyError(),), True),
        ((start(),), True),
        ((start(), chunk(token()), ERROR_EVENT, LAST), False),
        ((start(), chunk(token()), KeyError()), False),
    ],
)
async def test_what_was_never_served_is_refunded(log, steps, is_refunded):
    app = with_quota(sends(*steps))
    for _ in range(6):
        await asyncio.gather(Call(app, body=LONG).task, return_exceptions=True)
    assert (log.all(reason="quota") == []) == is_refunded


async def test_cached_tokens_count_for_little(log):
    usage = {"prompt_tokens": 30_000, "completion_tokens": 0}
    usage["prompt_tokens_details"] = {"cached_tokens": 29_500}
    app = with_quota(JSONResponse({"choices": [], "usage": usage}))
    assert {(await Call(app, body=LONG)).status for _ in range(10)} == {200}


@pytest.mark.parametrize(
    ("theirs", "limit"), [("5000000", "100000"), ("7", "9000000"), ("many", "100000")]
)
async def test_of_the_apps_quota_headers_and_ours_the_lower_stands(log, theirs, limit):
    headers = {REMAINING: theirs, "x-ratelimit-limit-tokens": "9000000", "x-request-id": "own"}
    call = await Call(with_quota(JSONResponse({}, headers=headers)))
    assert int(call.headers[REMAINING]) <= (7 if theirs == "7" else 100_000)
    assert (call.headers["x-ratelimit-limit-tokens"], call.headers["x-request-id"]) == (
        limit,
        "own",
    )


@pytest.mark.parametrize("settings", [{}, {"max_body": 1}])
async def test_anthropics_client_finds_the_request_id(log, settings):
    call = await Call(AdmissionMiddleware(JSONResponse({}), **settings), path="/v1/messages")
    assert call.headers["request-id"] == log.only()["request_id"] == "a"


@pytest.mark.parametrize("cache_tokens", [None, 100_000])
async def test_the_gate_and_the_log_learn_of_the_conversation(log, monkeypatch, cache_tokens):
    def leave(controller, ticket, served, leave=Controller.leave):
        told.extend((ticket, served))
        ticket.conversation, ticket.expected_cached = "c1", 64
        return leave(controller, ticket, served)

    told, usage = [], {"input_tokens": 900, "input_tokens_details": {"cached_tokens": 800}}
    monkeypatch.setattr(Controller, "leave", leave)
    reply = JSONResponse({"id": "resp_2", "object": "response", "output": [], "usage": usage})
    body = {"input": "word " * 900, "previous_response_id": "resp_1", "min_tokens": 5}
    app = AdmissionMiddleware(reply, cache_tokens=cache_tokens)
    await Call(app, path="/v1/responses", body=body, headers={"x-stainless-timeout": "600"})
    ticket, served = told
    assert (ticket.continues, ticket.size.min_tokens) == ("resp_1", 5)
    assert (served.cached_tokens, served.response_id) == (800, "resp_2")
    names = ("conversation", "expected_cached_tokens", "timeout_ms")
    assert [log.only()[name] for name in names] == ["c1", 64, 600_000]
    await Call(app, body={**QUESTION, "messages": [{"role": "user", "content": "word " * 900}]})
    assert bool(told[2].pieces) == bool(cache_tokens)


class Talk:
    """Responses over a WebSocket. Each turn reads 400 tokens and writes 100."""

    def __init__(self, **settings):
        self.sent, self._incoming = [], asyncio.Queue()
        self.app = with_quota(self._respond, routes=["WS /*", "POST /*"], **settings)
        scope = {"type": "websocket", "path": "/v1/responses", "headers": []}
        scope["client"] = ("192.0.2.1", 1)
        self.task = asyncio.create_task(self.app(scope, self._incoming.get, self._send))

    async def ask(self, text="whole"):
        self._incoming.put_nowait({"type": "websocket.receive", "text": text})
        await turns()

    async def leave(self):
        self._incoming.put_nowait({"type": "websocket.disconnect", "code": 1000})
        await self.task

    async def _send(self, message):
        self.sent.append(message)

    async def _respond(self, scope, receive, send):
        if scope["type"] == "http":
            return await JSONResponse({})(scope, receive, send)
        await send({"type": "websocket.accept"})
        while text := (await receive()).get("text"):
            usage = {"input_tokens": 400, "output_tokens": 100}
            events = [{"type": "response.output_text.delta", "delta": "Hi"}] * 3
            if text == "whole":
                response = {"id": "resp_1", "status": "completed", "usage": usage}
                events.append({"type": "response.completed", "response": response})
            for each in events:
                await send({"type": "websocket.send", "text": json.dumps(each)})
        return None


@pytest.mark.parametrize(
    ("last", "output", "is_exact"), [("whole", 300, True), ("cut", 203, False)]
)
async def test_a_websockets_turns_are_added_up(log, last, output, is_exact):
    talk = Talk()
    for text in ("whole", "whole", last):
        await talk.ask(text)
    await talk.leave()
    line = log.only()
    assert (line["completion_tokens"], line["tokens_exact"]) == (output, is_exact)
    assert line["prompt_tokens"] == (1200 if is_exact else 800)


async def test_a_websockets_turns_use_up_the_quota_while_it_is_open(log):
    talk = Talk(tokens=1200)
    for _ in range(3):
        await talk.ask()
    assert (await Call(talk.app)).error_code == "quota"
    await talk.ask()
    await talk.task
    assert talk.sent[-1] == {"type": "websocket.close", "code": 1013, "reason": "quota"}
    line = log.only(method="WS")
    assert (*ending(line), line["completion_tokens"]) == ("failed", "quota", None, 300)
