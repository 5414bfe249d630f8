"""Classes, tenants and quotas, as an operator sees them through the middleware."""

import asyncio
import contextlib
import functools
import json
import threading

import pytest
from starlette.applications import Starlette
from starlette.responses import Response

from asgi_admission import AdmissionMiddleware, Demand
from asgi_admission.config.keys import key_digest
from benchmarks.playback import in_virtual_time

from .engine_adapters import vllm_double
from .engine_adapters.conftest import one_quick_server  # noqa: F401
from .harness import QUESTION, Call, HeldApp, block_the_loop, client_of, turns, until

TOKEN = {"authorization": "Bearer s3cret-token"}
BATCH = {"x-kind": "batch"}
IS_BATCH = {"headers": BATCH, "priority": 10}


def virtual(test):
    return functools.wraps(test)(lambda **fixtures: in_virtual_time(test(**fixtures)))


@contextlib.asynccontextmanager
async def serving(inner=None, **settings):
    """The middleware, with its `client` that has the token."""
    settings = {"admin_token": "s3cret-token", "tenant_header": "x-tenant", **settings}
    app = AdmissionMiddleware(inner or HeldApp(), **settings)
    async with client_of(app) as app.client:
        app.client.headers.update(TOKEN)
        try:
            yield app
        finally:
            getattr(app.app, "finish_all", list)()
            await turns()


async def status(app):
    return (await app.client.get("/admission/status")).json()


async def ask(app, name, tenant="t", headers=(), **request):
    call = Call(app, name, headers={"x-tenant": tenant, **dict(headers)}, **request)
    await turns()
    return call


def costing(tokens):
    async def classify(scope, body):
        return Demand(tokens=json.loads(body).get("tokens", tokens))

    return classify


def by_model(scope, body):
    return Demand(request_class=json.loads(body)["model"])


CONDITIONS = {
    "both": {"models": ["big"], "tenants": ["search"]},
    "flex": {"service_tiers": ["flex"]},
    "embed": {"routes": ["POST /v1/embeddings"]},
    "marked": {"headers": {"X-Kind": "Batch"}},
    "named_only": {"priority": 3},
}


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        ({}, "default"),
        ({"body": {**QUESTION, "model": "big"}}, "default"),
        ({"body": {**QUESTION, "model": "big"}, "tenant": "Search"}, "both"),
        ({"body": {**QUESTION, "service_tier": "flex"}}, "flex"),
        ({"body": {**QUESTION, "service_tier": "flex"}, "headers": BATCH}, "flex"),
        ({"path": "/v1/embeddings"}, "embed"),
        ({"headers": BATCH}, "marked"),
    ],
)
@virtual
async def test_the_first_class_whose_conditions_all_hold(log, request_, expected):
    async with serving(classes=CONDITIONS) as app:
        await ask(app, "a", **request_)
    assert log.only()["class"] == expected


@pytest.mark.anyio
async def test_classify_and_a_class_from_the_environment(log, monkeypatch):
    monkeypatch.setenv("ADMISSION_CLASSIFY", f"{__name__}:by_model")
    monkeypatch.setenv("ADMISSION_CLASSES__BATCH__PRIORITY", "10")
    async with serving() as app:
        app.app.finish_all()
        for model in ("Batch", "unlisted"):
            await Call(app, model, body={**QUESTION, "model": model})
    assert [line["class"] for line in log.all()] == ["batch", "default"]
    assert log.only("warning", code="classify_failed")


@virtual
async def test_a_tenants_keys_are_one_tenant_with_one_cap(log):
    keys = [key_digest(b"Bearer one"), key_digest(b"Bearer two")]
    tenants = {"search": {"keys": keys, "max_concurrent": 1}}
    async with serving(tenants=tenants, tenant_header=None) as app:
        for key in ("one", "two", "three"):
            await ask(app, key, headers={"authorization": f"Bearer {key}"})
        assert app.app.started == ["one", "three"]
    assert log.only(request_id="two", waited_for="tenant")["tenant"] == "search"


@virtual
async def test_the_class_decides_first_and_then_its_policy(log):
    classes = {"batch": {**IS_BATCH, "policy": "priority"}}
    async with serving(max_concurrent=1, classes=classes, priority_header="x-p") as app:
        await ask(app, "first")
        await ask(app, "late", headers={**BATCH, "x-p": "5"})
        await ask(app, "soon", headers={**BATCH, "x-p": "-5"})
        await ask(app, "chat", headers={"x-p": "9"})
    assert app.app.started == ["first", "chat", "soon", "late"]


@virtual
async def test_reserved_permits_are_left_free_also_by_the_starved(log):
    classes = {"batch": IS_BATCH, "default": {"reserved": 1}}
    async with serving(max_concurrent=3, classes=classes, starvation_timeout=1) as app:
        for name in "abc":
            await ask(app, name, headers=BATCH)
        await asyncio.sleep(5)
        await ask(app, "chat")
        app.app.finish("chat")
        await turns()
        assert app.app.started == ["a", "b", "chat"]
    assert log.only(request_id="c")["waited_for"] == "class"


@virtual
async def test_a_class_has_its_own_cap_queue_and_timeout(log):
    batch = {**IS_BATCH, "max_concurrent": 1, "max_queue": 1, "queue_timeout": "1h"}
    async with serving(max_concurrent=2, queue_timeout=10, classes={"batch": batch}) as app:
        _, patient, surplus = [await ask(app, name, headers=BATCH) for name in "abc"]
        await ask(app, "chat")
        assert surplus.error_code == "queue_full"
        assert (await (await ask(app, "second chat"))).error_code == "queue_timeout"
        assert (await patient).error_code == "queue_timeout"
    assert log.only(request_id="b")["queue_ms"] == pytest.approx(3_600_000, abs=10)


@pytest.mark.parametrize(
    "paused",
    [
        {"classes": {"batch": {**IS_BATCH, "max_concurrent": 0}}},
        {"tenants": {"night": {"max_concurrent": 0}}},
    ],
)
@virtual
async def test_a_cap_of_zero_makes_its_requests_wait_and_nobody_else(log, paused):
    async with serving(**paused) as app:
        waiters = [await ask(app, name, "night", BATCH) for name in "ab"]
        await ask(app, "chat")
        await asyncio.sleep(300)
        assert (app.app.started, (await status(app))["queued"]) == (["chat"], 2)
        for waiter in waiters:
            waiter.leave()


# Quotas


def quota_of(call, name="x-ratelimit-{}-tokens"):
    return [call.headers[name.format(kind)] for kind in ("limit", "remaining", "reset")]


def with_quota(size=600, tokens=400, **settings):
    return serving(tenants={"t": {"tokens_per_minute": size}}, classify=costing(tokens), **settings)


@virtual
async def test_a_quota_refuses_until_just_when_it_said(log):
    async with with_quota() as app:
        assert quota_of(await ask(app, "a")) == ["600", "200", "40s"]
        refused = await ask(app, "b")
        assert (refused.status, refused.error_code) == (429, "quota")
        assert quota_of(refused) == ["600", "200", "40s"]
        wait = int(refused.headers["retry-after-ms"]) / 1000
        assert wait == pytest.approx(20, abs=0.01)
        await asyncio.sleep(wait - 0.1)
        assert (await ask(app, "early")).status == 429
        await asyncio.sleep(0.1)
        assert (await ask(app, "on time")).status == 200
        assert "x-ratelimit-limit-tokens" not in (await ask(app, "other", "other")).headers


@virtual
async def test_anthropics_routes_have_anthropics_names(log):
    async with with_quota() as app:
        calls = [await ask(app, name, path="/v1/messages") for name in "ab"]
    assert [call.status for call in calls] == [200, 429]
    for call in calls:
        assert quota_of(call, "anthropic-ratelimit-tokens-{}")[:2] == ["600", "200"]


@virtual
async def test_a_quota_is_corrected_at_the_end_and_refunded_if_it_never_ran(log):
    async def left():
        await turns()
        return (await status(app))["tenants"]["t"]["tokens_left"]

    async with with_quota(1000, max_concurrent=1) as app:
        _, waiter = await ask(app, "a"), await ask(app, "b")
        assert await left() == 200
        waiter.leave()
        assert await left() == 600
        app.app.finish("a")
        after, line = await left(), log.only(request_id="a")
    assert after == pytest.approx(1000 - line["prompt_tokens"] - line["completion_tokens"], abs=1)


@virtual
async def test_a_request_larger_than_the_quota_runs_when_that_is_full_and_leaves_a_debt(log):
    async with with_quota(tokens=60) as app:
        assert (await ask(app, "huge", body={**QUESTION, "tokens": 1200})).status == 200
        assert (await ask(app, "small")).headers["retry-after"] in ("66", "67")


@virtual
async def test_the_default_table_gives_each_unlisted_tenant_a_quota_of_its_own(log):
    async with serving(
        tenants={"default": {"tokens_per_minute": 600}}, classify=costing(400)
    ) as app:
        calls = [await ask(app, f"r{n}", tenant) for n, tenant in enumerate("xyx")]
    assert [call.status for call in calls] == [200, 200, 429]


@virtual
async def test_a_refusal_misses_the_target_unless_it_is_the_callers_own_doing(log):
    async with with_quota(max_concurrent=1, max_queue=0, ttft_target=1) as app:
        for name, tenant in (("served", "t"), ("quota", "t"), ("full", "other")):
            await ask(app, name, tenant, body={**QUESTION, "stream": True})
    judged = {line["request_id"]: line["within_target"] for line in log.all()}
    assert judged == {"served": True, "quota": None, "full": False}


# With an engine


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("settings", "choices", "permits"), [({}, 3, 3), ({}, 500, None), ({"max_concurrent": 4}, 3, 1)]
)
async def test_an_engines_limit_counts_sequences(log, settings, choices, permits):
    engine = vllm_double.Double(**settings)
    call = engine.call(body={**QUESTION, "n": choices})
    await call.got_bytes.wait()
    seen = json.loads((await engine.get("/admission/status")).body)
    assert seen["in_flight"] == (permits or seen["max_concurrent"])
    await engine.finish(call)
    assert log.only()["sequences"] == choices


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("settings", "order"), [({}, ["a", "urgent", "b"]), ({"policy": "fifo"}, ["a", "b", "urgent"])]
)
async def test_an_engines_own_priority_orders_the_waiters(log, settings, order):
    engine, calls = vllm_double.Double(max_concurrent=1, **settings), []
    engine.config.scheduler_config.policy = "priority"
    await engine.get("/admission/status")
    for name, priority in (("a", 0), ("b", 0), ("urgent", -1)):
        calls.append(engine.call(name, body={**QUESTION, "priority": priority}))
        await turns()
    await engine.finish(*calls)
    assert [line["request_id"] for line in log.all()] == order


@virtual
async def test_waiting_batch_bodies_leave_room_for_chat(log):
    classes = {"batch": IS_BATCH, "default": {"reserved": 1}}
    body = {"prompt": "word " * 2000}
    async with serving(max_concurrent=2, max_buffered="100KiB", classes=classes) as app:
        flood = [await ask(app, f"b{n}", headers=BATCH, body=body) for n in range(12)]
        await ask(app, "chat", body=body)
        assert (app.app.started, flood[-1].error_code) == (["b0", "chat"], "queue_full")
        assert (await status(app))["queued"] == 7


@pytest.mark.parametrize(("first", "second"), [(400, 400), (408, 408), (503, 503), (200, 429)])
@virtual
async def test_a_request_that_the_app_turns_down_costs_no_quota(log, first, second):
    async def too_long(scope, receive, send):
        await (Starlette() if scope["type"] == "lifespan" else Response(status_code=first))(
            scope, receive, send
        )

    tenants = {"t": {"tokens_per_minute": 2000}}
    async with serving(too_long, tenants=tenants) as app:
        calls = [await ask(app, name, body={"prompt": "word " * 10_000}) for name in "ab"]
        assert [call.status for call in calls] == [first, second]


@pytest.mark.anyio
async def test_a_class_with_its_own_queue_takes_no_room_from_those_that_wait_for_the_hook(log):
    may_answer = threading.Event()

    def classify(scope, body):
        if (b"x-kind", b"batch") not in scope["headers"]:
            may_answer.wait()

    classes = {"batch": {**IS_BATCH, "max_queue": 50, "max_concurrent": 0}}
    async with serving(classify=classify, max_queue=4, max_concurrent=30, classes=classes) as app:
        try:
            for number in range(6):
                await ask(app, f"b{number}", headers=BATCH)
            await until(lambda: app._runtime.controller.gate.queued == 6)
            for number in range(18):
                await ask(app, f"c{number}")
        finally:
            may_answer.set()
        await until(lambda: len(app.app.started) + len(log.all()) == 18)
        assert len(app.app.started) == 18


@virtual
async def test_a_blocked_loop_is_not_an_async_hooks_time(log):
    async def classify(scope, body):
        for _ in range(2):
            await asyncio.sleep(0.1)
        return Demand(tenant="known")

    async with serving(classify=classify) as app:
        app.app.finish_all()
        call = await ask(app, "a")
        block_the_loop(6)
        await call
    assert log.only()["tenant"] == "known"
