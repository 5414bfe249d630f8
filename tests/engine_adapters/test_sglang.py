"""The adapter against a double that has the shape of SGLang 0.5's tokenizer manager."""

import asyncio
import json
import sys
import time
import uuid
from types import SimpleNamespace as Fields

import pytest
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.routing import Mount

from asgi_admission import AdmissionMiddleware
from asgi_admission.engines import sglang, sglang_warm_up
from tests.harness import DONE, Call, chunk, event, start, turns

pytestmark = pytest.mark.anyio


class Double:
    def __init__(self, monkeypatch, ranks=1, workers=1, **settings):
        self.rid_to_state, self.aborts = {}, []
        self.server_args = Fields(tokenizer_worker_num=workers)
        self.load = Fields(max_running_requests=8, max_total_num_tokens=100_000)
        self.load.num_running_reqs = self.load.num_waiting_reqs = 0
        self.ranks, self.was_read = ranks, asyncio.Event()
        layers = [Middleware(AdmissionMiddleware, **settings)]
        self.app = Starlette(routes=[Mount("", self.serve)], middleware=layers)
        self.server = Fields(app=self.app, get_global_state=lambda: Fields(tokenizer_manager=self))
        monkeypatch.setitem(sys.modules, sglang.SERVER_MODULE, self.server)

    async def get_loads(self):
        self.was_read.set()
        self.load.timestamp = time.time()
        return [self.load] * self.ranks

    def _init_req_state(self, obj, request=None):
        state = Fields(event=asyncio.Event(), out_list=[], finished=False, dispatched=True, made=0)
        self.rid_to_state[obj.rid] = state

    async def generate_request(self, obj):
        obj.rid = obj.rid or uuid.uuid4().hex
        self._init_req_state(obj)
        state = self.rid_to_state[obj.rid]
        while not state.finished:
            await state.event.wait()
            state.event.clear()
            yield state.out_list.pop()

    def abort_request(self, rid=""):
        if rid in self.rid_to_state:
            self.aborts.append(rid)

    def step(self, tokens=1, finish=False):
        for rid, state in list(self.rid_to_state.items()):
            state.made += tokens
            state.finished = finish or rid.startswith(tuple(self.aborts))
            meta = {"id": rid, "prompt_tokens": 37, "completion_tokens": state.made}
            state.out_list.append({"meta_info": meta})
            if state.finished:
                del self.rid_to_state[rid]
            state.event.set()

    async def serve(self, scope, receive, send):
        request = Fields(rid=json.loads((await receive())["body"]).get("rid"))
        await send(start())
        async for output in self.generate_request(request):
            await send(chunk(event(id=output["meta_info"]["id"], choices=[{"text": "Hi"}])))
        await send(chunk(DONE, more=False))

    async def finish(self, *calls):
        while not all(call.task.done() for call in calls):
            self.step(finish=True)
            await turns()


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
    assert not other.task.done()
    await engine.finish(other, waiter)
    assert other.body == event(id="req-10", choices=[{"text": "Hi"}]) * 3 + DONE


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
    monkeypatch.setenv(sglang_warm_up._SECRET_VARIABLE, "shared by the workers")
    engine = Double(monkeypatch, max_concurrent=1, max_queue=0)
    engine.server.requests = Fields(
        post=lambda path, headers: Call(engine.app, "warm-up", path, headers=headers)
    )
    assert sglang_warm_up.mark_warm_up(engine.server)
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
