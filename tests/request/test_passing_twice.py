"""A request never waits for a permit that it has."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.middleware import Middleware
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.testclient import TestClient

from asgi_admission import AdmissionMiddleware, current_request
from tests.harness import Call, HeldApp, client_of, turns

pytestmark = pytest.mark.anyio
ONE = {"max_concurrent": 1, "max_queue": 0}  # so a second permit would be refused at once


async def post(app, path):
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://a") as client:
        return str((await client.post(path)).status_code)


async def awaits(request):
    return Response(await post(request.app, "/inner"))


async def fans_out(request):
    return Response(max(await asyncio.gather(*(post(request.app, "/awaits") for _ in "ab"))))


async def streams(request):
    async def chunks():
        yield await post(request.app, "/inner")

    return StreamingResponse(chunks())


def own_loop(request):
    return Response(asyncio.run(post(request.app, "/inner")))


def blocking_client(request):
    return Response(str(TestClient(request.app).post("/inner").status_code))


async def executor(request):
    return await asyncio.get_running_loop().run_in_executor(None, own_loop, request)


class OwnPool(ThreadPoolExecutor):
    pass


async def own_pool(request):
    with OwnPool() as pool:
        return await asyncio.get_running_loop().run_in_executor(pool, own_loop, request)


async def later(request):
    return Response(background=BackgroundTask(post, request.app, "/inner"))


def calling_itself(*layers):
    endpoints = (awaits, fans_out, streams, own_loop, blocking_client, executor, own_pool, later)
    routes = [Route(f"/{each.__name__}", each, methods=["POST"]) for each in endpoints]
    routes.append(Route("/inner", Response(), methods=["POST"]))
    return Starlette(
        routes=routes, middleware=[Middleware(AdmissionMiddleware, **s) for s in layers]
    )


@pytest.mark.parametrize("gates", [1, 2])
@pytest.mark.parametrize(
    "how", ["awaits", "fans_out", "streams", "own_loop", "blocking_client", "executor", "own_pool"]
)
async def test_a_call_to_its_own_app_shares_its_permit_and_its_line(log, how, gates):
    app = calling_itself(*[ONE] * gates)
    for _ in range(2):
        assert (await Call(app, path=f"/{how}")).body == b"200"
    assert [line["path"] for line in log.all()] == [f"/{how}"] * 2 * gates


@pytest.mark.parametrize("gates", [1, 2])
async def test_a_connections_next_request_does_not_inherit_the_permit(log, gates):
    """uvicorn starts a pipelined request from within the last `send` of the one before."""
    holds, next_calls = [], []

    async def app(scope, receive, send):
        holds.append(current_request().hold())
        await Response(status_code=202)(scope, receive, send)

    for _ in range(gates):
        app = AdmissionMiddleware(app, **ONE)

    async def server(scope, receive, send):
        async def starting_the_next(message):
            if message["type"] == "http.response.body":
                next_calls.append(Call(app, "b"))
            await send(message)

        await app(scope, receive, starting_the_next)

    await Call(server)
    assert (await next_calls[0]).error_code == "queue_full"
    assert len(log.all(request_id="b", outcome="rejected")) == 1
    holds[0].release()


async def test_a_call_after_the_response_takes_a_permit_of_its_own(log):
    await Call(calling_itself(ONE), path="/later")
    assert sorted((line["path"], line["status"]) for line in log.all()) == [
        ("/inner", 200),
        ("/later", 200),
    ]


async def test_two_middlewares_of_one_shared_pool_take_one_permit(log, tmp_path):
    shared = {**ONE, "shared": tmp_path.as_uri()}
    async with client_of(calling_itself(shared, shared)) as client:
        assert (await client.post("/awaits")).text == "200"
    assert log.only()["outcome"] == "completed"


async def test_two_middlewares_keep_their_own_limits_and_both_are_shown(log):
    held = HeldApp()
    inner = AdmissionMiddleware(held, routes="/b", max_concurrent=2)
    app = AdmissionMiddleware(inner, routes="/a", max_concurrent=1)
    async with client_of(app) as client:
        calls = [Call(app, f"{path}{n}", f"/{path}") for path in "ab" for n in range(3)]
        await turns()
        assert held.running == {"a0", "b0", "b1"}
        status = json.loads((await client.get("/admission/status")).text)
        assert (status["in_flight"], status["queued"], status["max_concurrent"]) == (3, 3, 3)
        gates = [(gate["routes"], gate["in_flight"], gate["queued"]) for gate in status["gates"]]
        assert gates == [(["POST /a"], 1, 2), (["POST /b"], 2, 1)]
        metrics = (await client.get("/admission/metrics")).text
        for name in ("admission_in_flight", "admission_queued"):
            rows = [
                row for row in metrics.splitlines() if row.startswith((f"{name} ", f"{name}{{"))
            ]
            assert sum(float(row.split()[-1]) for row in rows) == 3
        held.finish_all()
        await asyncio.gather(*(call.task for call in calls))
