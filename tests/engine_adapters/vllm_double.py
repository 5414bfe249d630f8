"""A double that has the shape of vLLM 0.32's API server."""

import asyncio
import itertools
import json
from types import SimpleNamespace as Fields

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.responses import JSONResponse
from starlette.routing import Mount

from asgi_admission import AdmissionMiddleware
from tests.harness import DONE, Call, chunk, start, token, turns

KEY = {"authorization": "Bearer key"}


class AuthenticationMiddleware:
    def __init__(self, app):
        self.app = app

    def __call__(self, scope, receive, send):
        wrong = Headers(scope=scope).get("authorization") != KEY["authorization"]
        if wrong and scope["path"].startswith("/v1"):
            return JSONResponse({"error": "Unauthorized"}, 401)(scope, receive, send)
        return self.app(scope, receive, send)


class Sequence:
    def __init__(self, request_id, parent, index):
        self.request_id, self.parent_req, self.request_index = request_id, parent, index
        self.prompt_len, self.num_cached_tokens, self.is_prefilling = 37, 16, True
        self.made, self.ended = 0, asyncio.Event()
        self.detokenizer = Fields(num_output_tokens=lambda: self.made)


class Double:
    """Its app never listens for a disconnect, so only an abort ends a request early."""

    errored = asleep = False

    def __init__(self, *, batch=4, engines=1, processes=1, local_engines=None, **settings):
        self.sequences, self.numbers = {}, itertools.count()
        self.between_steps = asyncio.Event()
        self.between_steps.set()
        self.output_processor = Fields(
            request_states=self.sequences,
            add_request=self.add_request,
            process_outputs=lambda: None,
        )
        layers = [Middleware(AdmissionMiddleware, **settings), Middleware(AuthenticationMiddleware)]
        self.app = Starlette(routes=[Mount("", self.serve)], middleware=layers)
        self.app.state.engine_client, self.app.state.args = self, Fields(api_key=["key"])
        self.app.state.openai_serving_responses = self.responses = Fields(
            background_tasks={}, cancel_responses=self.cancel_responses
        )
        self.app.state.vllm_config = self.config = Fields(
            scheduler_config=Fields(max_num_seqs=batch),
            cache_config=Fields(
                kv_cache_size_tokens=100_000,
                enable_prefix_caching=False,
                block_size=16,
                cache_dtype="auto",
            ),
            parallel_config=Fields(
                data_parallel_size=engines,
                data_parallel_size_local=local_engines,
                local_engines_only=local_engines is not None,
                _api_process_count=processes,
            ),
        )

    def call(self, name="a", headers=KEY, **request):
        return Call(self.app, name, headers=headers, **request)

    async def get(self, path):
        return await self.call("get", path=path, method="GET", body=b"")

    def add_request(self, sequence):
        self.sequences[sequence.request_id] = sequence

    def step(self, tokens, finish=False):
        getattr(self, "output_processor", Fields(process_outputs=list)).process_outputs()
        for sequence in list(self.sequences.values()):
            sequence.made, sequence.is_prefilling = sequence.made + tokens, False
            if finish:
                self.sequences.pop(sequence.request_id).ended.set()

    async def abort(self, ids, internal=False):
        assert internal, "any other id can be chosen by a client"
        for sequence in list(self.sequences.values()):
            if (sequence.parent_req or sequence).request_id in ids:
                self.sequences.pop(sequence.request_id).ended.set()

    async def is_sleeping(self):
        await self.between_steps.wait()
        return self.asleep

    async def sleep(self, level=1, mode="abort", reset_connector=True):
        self.asleep = True

    async def pause_generation(self, *, mode="abort", clear_cache=True):
        self.asleep = True

    async def reset_prefix_cache(self, reset_running_requests=False, reset_connector=False):
        return reset_running_requests or not self.sequences

    async def release_kv_cache_memory(self, reset_connector=True):
        if not self.asleep:
            raise RuntimeError("It must be paused first.")

    async def checkpoint_prepare(self, mode="wait"):
        if self.asleep:
            return "It must be awake."
        self.asleep = True
        return None

    async def checkpoint_state(self):
        return "prepared" if self.asleep else "running", None

    async def wake_up(self, tags=None):
        self.asleep = tags is not None

    async def serve(self, scope, receive, send):
        body = json.loads((await receive())["body"])
        if scope["path"] in ("/sleep", "/wake_up", "/pause_generation", "/checkpoint_prepare"):
            await getattr(self, scope["path"][1:])(**body.get("arguments", {}))
            return await JSONResponse({})(scope, receive, send)
        if body.get("use_beam_search"):
            ended = self.search(len(body["prompt"]), body["n"], body["max_tokens"])
        elif not body.get("background"):
            ended = self.generate(body.get("n", 1))
        else:
            task = self.responses.background_tasks["resp"] = asyncio.create_task(self.later())
            if not body.get("stream"):
                return await JSONResponse({"status": "queued"})(scope, receive, send)
            ended = asyncio.shield(task)
        await send(start())
        await send(chunk(token()))
        await ended
        return await send(chunk(DONE, more=False))

    def generate(self, choices):
        parent = Fields(request_id=f"parent-{next(self.numbers)}") if choices > 1 else None
        mine = [Sequence(f"id-{next(self.numbers)}", parent, i) for i in range(choices)]
        for sequence in mine:
            getattr(self, "output_processor", self).add_request(sequence)
        return asyncio.gather(*(sequence.ended.wait() for sequence in mine))

    async def search(self, prompts, width, tokens):
        for made in range(tokens):
            names = [f"{next(self.numbers)}-beam-{i}-0a1b" for i in range(width if made else 1)]
            beams = [
                Sequence(f"{each}-{name}", None, 0) for each in range(prompts) for name in names
            ]
            for beam in beams:
                beam.prompt_len += made
                self.output_processor.add_request(beam)
            await asyncio.gather(*(beam.ended.wait() for beam in beams))
            if not all(beam.made for beam in beams):  # it was aborted
                return

    async def cancel_responses(self, response_id):
        self.responses.background_tasks[response_id].cancel()

    async def later(self):
        await self.generate(1)

    async def finish(self, *calls):
        while not all(call.task.done() for call in calls):
            self.step(1, finish=True)
            await turns()
