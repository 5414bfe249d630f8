"""On a busy route, most requests that need not wait are not measured. Nobody can tell."""

import asyncio

import pytest
from starlette.responses import JSONResponse

from asgi_admission.gate import history
from asgi_admission.gate.scheduler import Gate
from tests.harness import Call, turns

from .test_endings import Stage

pytestmark = pytest.mark.anyio
REPLY = {"choices": [{"message": {"content": "A right to run."}, "finish_reason": "stop"}]}


@pytest.fixture
def measured(monkeypatch):
    monkeypatch.setattr(history, "_WELL_KNOWN", 0)
    monkeypatch.setattr(history, "_LESSON_PAUSE", 3600)
    tickets, arrive = [], Gate.arrive

    def noting_arrive(gate, ticket, now):
        tickets.append(ticket)
        return arrive(gate, ticket, now)

    monkeypatch.setattr(Gate, "arrive", noting_arrive)
    return tickets


@pytest.mark.parametrize("usage", [None, {"prompt_tokens": 9, "completion_tokens": 4}])
async def test_its_line_is_the_same(log, measured, usage):
    stage = Stage(JSONResponse({**REPLY, "usage": usage}))
    for _ in range(3):
        await Call(stage.app)
    _, first, second = ({**line, "time": None, "total_ms": None} for line in log.all())
    assert (len(measured), first) == (2, second)
    assert (first["prompt_tokens"], first["tokens_exact"]) == ((9, True) if usage else (5, False))


async def test_it_holds_a_permit_like_any_other(log, measured):
    stage = Stage(JSONResponse(REPLY))
    for _ in range(2):
        await Call(stage.app)
    calls = [Call(stage.app, name) for name in "bc"]
    await turns()
    assert (len(measured), stage.others.started) == (3, ["b"])
    stage.others.finish_all()
    await asyncio.gather(*(call.task for call in calls))
    assert log.only(request_id="c")["waited_for"] == "permit"


@pytest.mark.parametrize(
    "settings", [{"policy": "fair"}, {"token_budget": 99}, {"tenant_max_concurrent": 1}]
)
async def test_a_limit_that_needs_the_size_or_the_tenant_gets_it(log, measured, settings):
    stage = Stage(JSONResponse(REPLY), **settings)
    for _ in range(3):
        await Call(stage.app)
    assert len(measured) == 3
