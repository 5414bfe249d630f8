"""Headers, bodies and the `classify` hook, as they reach the log and the queue."""

import asyncio
import json
import math
import threading

import pytest

from asgi_admission import AdmissionMiddleware, Demand
from asgi_admission.protocols.reply import ReplyReader
from asgi_admission.request import classify as classifying
from asgi_admission.request.headers import Caller
from tests.harness import DONE, QUESTION, Call, HeldApp, chunk, event, start, token, turns

pytestmark = pytest.mark.anyio
INF = float("inf")


async def served(log, settings=(), **request):
    held = HeldApp()
    held.finish_all()
    call = await Call(AdmissionMiddleware(held, **dict(settings)), **request)
    return call, held, log.all()[-1]


async def order_of_starts(requests, **settings):
    held = HeldApp()
    app = AdmissionMiddleware(held, max_concurrent=1, **settings)
    await Call(app, "holder").got_bytes.wait()
    calls = [Call(app, name, **request) for name, request in requests.items()]
    await turns()
    held.finish_all()
    await asyncio.gather(*(call.task for call in calls))
    return held.started[1:]


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"\xff\x00 not json",
        b"[" * 100_000,
        b'{"messages":' + b"[" * 100_000 + b"]" * 100_000 + b"}",
        b'{"messages": 5, "model": [], "stream": "yes", "max_tokens": {}, "n": 1e999}',
        b'{"model": null, "text": "\\ud800", "prompt": [null, 1.5, {"type": []}]}',
    ],
    ids=range(6),
)
async def test_any_body_reaches_the_app_unchanged(log, body):
    _, held, line = await served(log, body=body)
    assert (held.bodies["a"], line["outcome"], line["model"]) == (body, "completed", None)


@pytest.mark.parametrize("forged", ["a\r\nset-cookie: x", "a b", "x" * 129, "\x1b[2J", "é", ""])
async def test_an_odd_request_id_is_replaced(log, forged):
    call, _, line = await served(log, name=forged)
    assert call.headers["x-request-id"] == line["request_id"]
    assert line["request_id"].isalnum()
    assert len(line["request_id"]) == 32


async def test_a_clients_text_is_cut_and_no_prompt_or_key_is_logged(log):
    body = {"model": "m" * 5000, "prompt": "my diagnosis"}
    headers = {"authorization": "Bearer sk-secret"}
    _, _, line = await served(log, body=body, headers=headers, path="/" + "p" * 5000)
    assert (len(line["model"]), len(line["path"])) == (200, 200)
    assert not any(secret in json.dumps(line) for secret in ("diagnosis", "sk-secret"))


async def test_a_line_has_every_field_in_its_order(log):
    trace = "4bf92f3577b34da6a3ce929d0e0e4736"
    _, _, line = await served(log, headers={"traceparent": f"00-{trace}-00f067aa0ba902b7-01"})
    assert " ".join(line) == (
        "time event request_id trace_id method path model stream tenant priority status outcome "
        "reason phase finish_reason prompt_tokens completion_tokens reasoning_tokens cached_tokens "
        "tokens_exact queue_ms ttft_ms total_ms overrun_ms queue_depth peak_in_flight waited_for "
        "bytes_sent error_type tpot_ms within_target class preemptions response_id max_tokens "
        "sequences conversation expected_cached_tokens timeout_ms client"
    )
    assert (line["trace_id"], line["priority"]) == (trace, 0)
    assert 0 <= line["ttft_ms"] <= line["total_ms"]


async def test_a_fault_in_the_parser_is_reported_once_and_serving_goes_on(log, monkeypatch):
    monkeypatch.setattr(ReplyReader, "feed", lambda *_: 1 / 0)
    call, _, line = await served(log)
    assert (call.body, line["outcome"]) == (token() + DONE, "completed")
    assert log.only("warning")["code"] == "parser_failed"


def caller(**headers):
    pairs = [(name.replace("_", "-").encode(), value.encode()) for name, value in headers.items()]
    return Caller({"headers": pairs, "client": None})


def test_a_key_gives_the_same_tenant_in_any_header():
    tenant = caller(authorization="Bearer sk-1").tenant(None)
    assert tenant == caller(x_api_key="sk-1").tenant(None)
    assert tenant == caller(x_goog_api_key="sk-1").tenant("x-goog-api-key")
    assert tenant == caller(authorization="bearer  sk-1").tenant("x-tenant")
    assert tenant != caller(authorization="Bearer sk-2").tenant(None)
    assert caller(x_tenant="gold", authorization="k").tenant("x-tenant") == ("gold", False)
    assert caller().tenant(None)[0] is None


@pytest.mark.parametrize(("text", "value"), [("-3", -3), (" +2", 2), ("high", 0), ("9" * 5000, 0)])
def test_priority_is_read_only_from_the_configured_header(text, value):
    assert caller(x_priority=text).priority("x-priority") == value
    assert caller(x_priority=text).priority(None) == 0


@pytest.mark.parametrize(
    ("headers", "stream", "first_and_last"),
    [
        ({"x_stainless_read_timeout": "20"}, False, (INF, 20)),
        ({"x_stainless_read_timeout": "20.5"}, True, (20.5, INF)),
        ({"x_envoy_expected_rq_timeout_ms": "1500"}, True, (INF, 1.5)),
        ({"x_request_timeout": "3", "x_stainless_read_timeout": "600"}, False, (INF, 3)),
        *(
            ({"x_request_timeout": bad}, False, (INF, INF))
            for bad in ("0", "-1", "nan", "soon", "")
        ),
    ],
)
def test_declared_timeouts(headers, stream, first_and_last):
    assert caller(**headers).patience(stream) == first_and_last


@pytest.mark.parametrize(("deadlines", "code"), [(True, "deadline"), (False, "queue_timeout")])
async def test_a_waiter_past_its_declared_timeout_is_refused(log, deadlines, code):
    held = HeldApp()
    app = AdmissionMiddleware(held, max_concurrent=1, deadlines=deadlines, queue_timeout=0.2)
    holder = Call(app, "holder", headers={"x-request-timeout": "0.000001"})
    assert (await Call(app, headers={"x-request-timeout": "0.01"})).error_code == code
    held.finish_all()
    assert (await holder).status == 200, "it could start at once"


async def test_the_priority_header_orders_the_queue(log):
    requests = {name: {"headers": {"x-rank": name}} for name in ("5", "-1", "3")}
    order = await order_of_starts(requests, policy="priority", priority_header="X_Rank")
    assert order == ["-1", "3", "5"]


async def test_the_body_orders_the_queue_under_shortest_first(log):
    caps = {"missing": None, "negative": -1, "absurd": 10**30, "long": 900, "short": 9}
    requests = {name: {"body": {**QUESTION, "max_tokens": cap}} for name, cap in caps.items()}
    requests = {"unreadable": {"body": b"?"}, **requests}
    order = await order_of_starts(requests, policy="shortest_first")
    assert order == ["short", "long", "missing", "negative", "absurd", "unreadable"]


async def test_an_async_classify_overrides_the_cost(log):
    async def classify(scope, body):
        return Demand(tokens=int(body)) if body.isdigit() else None

    requests = {name: {"body": name.encode()} for name in ("30", "10", "20")}
    order = await order_of_starts(requests, policy="shortest_first", classify=classify)
    assert order == ["10", "20", "30"]


async def test_a_plain_classify_runs_off_the_event_loop(log):
    def classify(scope, body):
        assert threading.current_thread() is not threading.main_thread()
        return Demand(tenant=json.loads(body)["model"], priority=-2)

    _, _, line = await served(log, {"classify": classify})
    assert (line["tenant"], line["priority"]) == ("m", -2)


async def never(scope, body):
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    "classify",
    [
        lambda scope, body: 1 / 0,
        lambda scope, body: {"tokens": 1},
        lambda scope, body: Demand(tokens=-1, priority="high"),
        lambda scope, body: Demand(tokens=float("nan")),
        lambda scope, body: Demand(tokens=10**400),
        never,
    ],
)
async def test_a_faulty_classify_never_breaks_serving(log, monkeypatch, classify):
    monkeypatch.setattr(classifying, "HOOK_TIMEOUT", 0.05)
    call, _, line = await served(log, {"classify": classify})
    assert (call.status, line["priority"]) == (200, 0)
    assert log.only("warning")["code"] == "classify_failed"


async def test_a_client_may_leave_during_classify(log):
    call = Call(AdmissionMiddleware(HeldApp(), classify=never))
    await turns()
    call.leave()
    await call
    assert (log.only()["outcome"], log.all("warning")) == ("disconnected", [])


@pytest.mark.parametrize(("log_client", "address"), [(False, None), (True, "192.0.2.1")])
async def test_a_line_names_the_response_and_what_was_asked_for(log, log_client, address):
    async def app(scope, receive, send):
        await send(start())
        await send(chunk(event(id="chatcmpl-1", choices=[{"delta": {"content": "Hi"}}]), False))

    body = {"prompt": ["a", "b"], "n": 3, "max_tokens": 7}
    gated = AdmissionMiddleware(app, log_client=log_client)
    await Call(gated, path="/v1/completions", body=body, headers={"authorization": "Bearer k"})
    names = ("response_id", "max_tokens", "sequences", "client")
    assert [log.only()[name] for name in names] == ["chatcmpl-1", 7, 6, address]


@pytest.mark.parametrize(
    ("seconds", "patience"), [("600", 300), ("20", 20), ("NOT_GIVEN", math.inf)]
)
def test_the_timeout_of_the_node_clients_is_read(seconds, patience):
    caller = Caller({"headers": [(b"X-Stainless-Timeout", seconds.encode())]})
    assert (caller.patience(True), caller.patience(False)) == (
        (patience, math.inf),
        (math.inf, patience),
    )
