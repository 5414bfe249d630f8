"""Responses that the engine goes on with after it has answered."""

import pytest

from asgi_admission.engines.job import Job
from tests.harness import turns

from .vllm_double import Double

pytestmark = pytest.mark.anyio


def in_background(engine, **options):
    return engine.call("job", path="/v1/responses", body={"background": True, **options})


@pytest.mark.parametrize("ending", ["finished", "cancelled", "cancelled by us"])
async def test_it_keeps_its_permit_until_the_engine_has_let_go(log, ending, monkeypatch):
    engine, jobs, follow = Double(max_concurrent=1), [], Job.follow
    monkeypatch.setattr(Job, "follow", lambda job, *a: (jobs.append(job), follow(job, *a)))
    assert (await in_background(engine)).status == 200
    waiter = engine.call("waiter")
    await turns()
    assert (len(engine.sequences), waiter.sent) == (1, [])
    engine.between_steps.clear()
    if ending == "finished":
        engine.step(5, finish=True)
    elif ending == "cancelled":
        await engine.cancel_responses("resp")
    else:
        jobs[0].cancel_background()
    await turns()
    assert (engine.sequences, waiter.sent) == ({}, [])
    engine.between_steps.set()
    await waiter.got_bytes.wait()
    await engine.finish(waiter)
    line = log.only(request_id="job")
    assert (line["outcome"], line["tokens_exact"]) == ("completed", False)


async def test_it_outlives_its_client_and_still_has_the_permit(log):
    engine = Double(max_concurrent=1, disconnect_grace=0)
    call, waiter = in_background(engine, stream=True), engine.call("waiter")
    await call.got_bytes.wait()
    call.leave()
    await call
    await turns()
    assert (list(engine.sequences), waiter.sent) == (["id-0"], [])
    engine.step(9, finish=True)
    await engine.finish(waiter)
    line = log.only(request_id="job")
    assert (line["outcome"], line["completion_tokens"]) == ("disconnected", 9)


async def test_where_it_cannot_be_followed_it_is_still_not_aborted(log):
    engine = Double(disconnect_grace=0)
    engine.app.state.openai_serving_responses = object()
    call = in_background(engine, stream=True)
    await call.got_bytes.wait()
    call.leave()
    await call
    assert len(engine.sequences) == 1
    assert "has no `background_tasks`" in log.only("warning")["message"]
