"""The adapter against a double that has the shape of SGLang 0.5's tokenizer manager."""

import asyncio
import sys
from types import SimpleNamespace as Fields

import pytest
from starlette.background import BackgroundTask
from starlette.responses import StreamingResponse

from asgi_admission.cli.sglang import launch
from asgi_admission.engines import link, sglang
from tests.harness import DONE, Call, event, turns, until

from .inside import until_its_queue_stands
from .sglang_double import Double

pytestmark = pytest.mark.anyio


async def test_sizing_and_routes(log, monkeypatch):
    monkeypatch.setenv("SGLANG_OLLAMA_CHAT_ROUTE", "/moved")
    engine = Double(monkeypatch, ranks=4, workers=2)
    calls = [Call(engine.app, path[1:], path) for path in ("/moved", "/flush_cache")]
    await engine.finish(*calls, Call(engine.app, "put", "/generate", method="PUT"))
    assert {line["request_id"] for line in log.all()} == {"moved", "put"}
    assert log.only("started")["settings"]["max_concurrent"] == 8 * 4 // 2 + 8


async def test_an_abort_spares_an_id_with_the_same_prefix_and_keeps_the_permit(log, monkeypatch):
    engine = Double(monkeypatch, max_concurrent=2, disconnect_grace="1h")
    leaver, other = (Call(engine.app, rid, body={"rid": rid}) for rid in ("req-1", "req-10"))
    waiter = Call(engine.app, "waiter")
    await turns()
    engine.step(5)
    await turns()
    leaver.leave()
    await turns()
    assert (len(engine.aborts) > 0, waiter.sent) == (True, [])
    engine.step()
    await leaver
    line = log.only(request_id="req-1")
    assert (line["prompt_tokens"], line["completion_tokens"], line["tokens_exact"]) == (37, 6, True)
    assert line["cached_tokens"] == 32
    assert not other.task.done()
    await engine.finish(other, waiter)
    assert other.body == event(id="req-10", choices=[{"text": "Hi"}]) * 3 + DONE


@pytest.mark.parametrize("has_beams", [False, True])
async def test_cached_tokens_are_logged_though_the_reply_has_none(log, monkeypatch, has_beams):
    engine = Double(monkeypatch)
    engine.has_beams = has_beams
    await engine.finish(call := Call(engine.app, body={"rid": "mine"}))
    assert call.body == event(id="mine", choices=[{"text": "Hi"}]) + DONE
    assert (log.only()["prompt_tokens"], log.only()["cached_tokens"]) == (37, 32)


async def test_an_explicit_abort_takes_the_chosen_id(log, monkeypatch):
    engine = Double(monkeypatch)
    call = Call(engine.app, body={"rid": "mine"})
    await turns()
    engine.abort_request(rid="mine")
    engine.step()
    assert (await call).body.endswith(DONE)


@pytest.mark.parametrize(("running", "held"), [(1, True), (8, False)])
async def test_a_standing_queue_holds_requests_if_the_batch_has_room(
    log, monkeypatch, running, held
):
    monkeypatch.setattr(sglang, "STANDING_SECONDS", 0)
    engine = Double(monkeypatch)
    calls = [Call(engine.app, str(number)) for number in range(3)]
    await turns()
    engine.load.num_running_reqs, engine.load.num_waiting_reqs = running, 2
    engine.was_read.clear()
    await engine.was_read.wait()
    late = Call(engine.app, "late")
    await turns()
    assert bool(late.sent) != held
    await engine.finish(*calls, late)


async def test_the_warm_up_passes_a_full_gate_and_a_guess_does_not(log, monkeypatch):
    monkeypatch.setenv(sglang._WARM_UP_SECRET, "shared by the workers")
    engine = Double(monkeypatch, max_concurrent=1, max_queue=0)
    engine.server.requests = Fields(
        post=lambda path, headers: Call(engine.app, "warm-up", path, headers=headers)
    )
    assert sglang.mark_warm_up(engine.server)
    holder, warm_up = (
        Call(engine.app, "holder"),
        engine.server.requests.post("/generate", headers={}),
    )
    guess = await Call(engine.app, headers={"x-admission-warm-up": "guess"})
    await engine.finish(holder, warm_up)
    assert (warm_up.status, guess.status) == (200, 503)


async def test_a_missing_hook_gives_one_warning_and_the_generic_behaviour(log, monkeypatch):
    engine = Double(monkeypatch, disconnect_grace=0)
    monkeypatch.delattr(Double, "abort_request")
    for name in "ab":
        call = Call(engine.app, name)
        await turns()
        call.leave()
        await call
    assert "has no `abort_request`" in log.only("warning")["message"]
    assert len(log.all(outcome="disconnected")) == 2


@pytest.mark.parametrize("cause", ["stale load", "no answer", "lora_paths", "enable_lora"])
async def test_a_queue_that_says_nothing_holds_nobody_back(log, monkeypatch, cause):
    monkeypatch.setattr(sglang, "STANDING_SECONDS", 0)
    monkeypatch.setattr(link, "LONGEST_READING", 0)
    engine, answers, own_loads = Double(monkeypatch), asyncio.Event(), Double.get_loads
    answers.set()

    async def slow_loads():
        await answers.wait()
        return await own_loads(engine)

    engine.get_loads = slow_loads
    calls = [Call(engine.app, str(number)) for number in range(3)]
    engine.load.num_running_reqs, engine.load.num_waiting_reqs = 1, 2
    await turns()
    await until_its_queue_stands(engine)
    late = Call(engine.app, "late")
    await turns()
    assert not late.sent
    if cause == "stale load":
        engine.load_age = 60
    elif cause == "no answer":
        answers.clear()
    else:
        setattr(engine.server_args if cause == "lora_paths" else engine, cause, True)
    await until(lambda: late.sent)
    await engine.finish(*calls, late)


@pytest.mark.parametrize(
    ("workers", "names_its_app", "starts"), [(1, False, True), (2, False, False), (2, True, True)]
)
def test_workers_that_would_run_ungated_are_not_started(
    monkeypatch, capfd, workers, names_its_app, starts
):
    started, variable = [], "SGLANG_HTTP_SERVER_APP_PATH"
    modules = {
        "sglang": Fields(__spec__=Fields()),
        "sglang.srt.plugins": Fields(),
        "sglang.srt.utils": Fields(),
        "sglang.srt.environ": Fields(envs=Fields(**{variable: None} if names_its_app else {})),
        "sglang.srt.server_args": Fields(
            prepare_server_args=lambda argv: Fields(tokenizer_worker_num=workers)
        ),
        "sglang.launch_server": Fields(run_server=started.append),
        "asgi_admission.cli.sglang_app": Fields(),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setenv(variable, "sglang.srt.entrypoints.http_server:app")
    assert (launch([]), bool(started)) == (0 if starts else 2, starts)
    assert ("--tokenizer-worker-num" in capfd.readouterr().err) != starts


async def test_a_stream_that_was_left_does_not_wait_for_sglangs_own_late_abort(log, monkeypatch):
    class Streaming(Double):
        async def serve(self, scope, receive, send):
            events = (b"data: {}\n\n" async for _ in self.generate_request(Fields(rid=None)))
            late_abort = BackgroundTask(asyncio.Event().wait)
            await StreamingResponse(events, background=late_abort)(scope, receive, send)

    engine = Streaming(monkeypatch)
    call = Call(engine.app)
    await turns()
    call.leave()
    await until(lambda: engine.aborts)
    engine.step()
    await asyncio.wait_for(call.task, 10)
    assert log.only()["outcome"] == "disconnected"
