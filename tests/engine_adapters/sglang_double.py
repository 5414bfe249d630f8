"""A double that has the shape of SGLang 0.5's tokenizer manager."""

import asyncio
import json
import sys
import time
import uuid
from types import SimpleNamespace as Fields

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.routing import Mount

from asgi_admission import AdmissionMiddleware
from asgi_admission.engines import sglang
from tests.harness import DONE, chunk, event, start, turns


class Double:
    last_receive_tstamp = 0
    load_age = 0
    has_beams = False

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
        self.load.timestamp = time.time() - self.load_age
        return [Fields(**vars(self.load), dp_rank=rank) for rank in range(self.ranks)]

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
            output = state.out_list.pop()
            yield output["beam_results"][0] if self.has_beams else output

    def abort_request(self, rid=""):
        if rid in self.rid_to_state:
            self.aborts.append(rid)

    async def flush_cache(self, timeout_s=None):
        return Fields(success=not self.rid_to_state)

    async def update_weights_from_disk(self, obj, request=None):
        return not self.rid_to_state, "message", 0

    async def release_memory_occupation(self, obj, request=None):
        pass

    def step(self, tokens=1, finish=False):
        self.last_receive_tstamp += 1
        for rid, state in list(self.rid_to_state.items()):
            state.made += tokens
            state.finished = finish or rid.startswith(tuple(self.aborts))
            meta = {"id": rid, "prompt_tokens": 37, "completion_tokens": state.made}
            meta["cached_tokens"] = 32
            output = {"meta_info": meta}
            state.out_list.append({"beam_results": [output]} if self.has_beams else output)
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
