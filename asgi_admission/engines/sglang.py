"""SGLang, from inside the HTTP server that `asgi-admission sglang` starts."""

import asyncio
import os
import sys
import time
from typing import Any

from starlette.types import Scope

from ..gate.permits import EngineQueue
from .base import STANDING_SECONDS, SUBMITTING_SECONDS, Capacity, Engine, Job, Warn
from .sglang_jobs import SGLangJob, hook_manager
from .sglang_warm_up import is_warm_up

SERVER_MODULE = "sglang.srt.entrypoints.http_server"
_PUT_PATHS = ("/generate", "/encode", "/classify", "/v1/rerank")
_PATHS = (
    *_PUT_PATHS,
    *("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/classify", "/v1/score"),
    *("/v1/decisions", "/v1/systemone", "/v1/responses", "/v1/messages"),
    *("/v1/audio/transcriptions", "/invocations", "/v2/embed"),
)
_MOVABLE_PATHS = {
    "SGLANG_OLLAMA_CHAT_ROUTE": "/api/chat",
    "SGLANG_OLLAMA_GENERATE_ROUTE": "/api/generate",
    "AIP_PREDICT_ROUTE": "/vertex_generate",
}
_FIRST_LOAD_SECONDS = 10


class SGLang(Engine):
    name = "sglang"

    @classmethod
    def find(cls, outer_app: object) -> "SGLang | None":
        server = sys.modules.get(SERVER_MODULE)
        return cls(server) if server and getattr(server, "app", None) is outer_app else None

    def __init__(self, server: Any) -> None:
        self.version = getattr(sys.modules.get("sglang"), "__version__", None)
        moved = (os.environ.get(name, path) for name, path in _MOVABLE_PATHS.items())
        self.routes = (
            *(f"POST {path}" for path in (*_PATHS, *moved)),
            *(f"PUT {path}" for path in _PUT_PATHS),
        )
        self._server = server
        self._jobs: dict[SGLangJob, None] = {}
        self._last_seen_empty = 0.0

    @property
    def _manager(self) -> Any:
        return self._server.get_global_state().tokenizer_manager

    async def capacity(self) -> Capacity:
        give_up = time.monotonic() + _FIRST_LOAD_SECONDS
        # Each scheduler publishes its first load a moment after it reports ready.
        while not (loads := await self._manager.get_loads()) or not loads[0].max_running_requests:
            if time.monotonic() > give_up:
                raise AttributeError(name="max_running_requests")
            await asyncio.sleep(0.05)
        ranks = getattr(self._manager, "elastic_worker_count", None) or len(loads)
        return Capacity(
            batch_size=int(loads[0].max_running_requests),
            data_parallel_size=ranks,
            api_processes=self._manager.server_args.tokenizer_worker_num,
            kv_cache_tokens=loads[0].max_total_num_tokens or None,
        )

    def hook_jobs(self, on_fault: Warn) -> None:
        hook_manager(self._manager, on_fault)

    def begin(self, scope: Scope) -> Job:
        if not self._jobs:
            self._last_seen_empty = time.monotonic()
        job = SGLangJob(self._manager, self._jobs.pop)
        self._jobs[job] = None
        return job

    async def queue(self, capacity: Capacity) -> EngineQueue | None:
        loads, now = await self._manager.get_loads(), time.monotonic()
        if not loads:
            return None
        if not all(load.num_waiting_reqs for load in loads):  # some rank could take more
            self._last_seen_empty = now
        # A load is some steps old: what was sent since then is not in it.
        taken_at = now - (time.time() - min(load.timestamp for load in loads))
        unseen = sum(
            now - job.admitted < SUBMITTING_SECONDS if job.submitted is None
            else job.submitted > taken_at
            for job in self._jobs
        )  # fmt: skip
        waiting = sum(load.num_waiting_reqs for load in loads) / capacity.api_processes
        has_room = any(load.num_running_reqs < load.max_running_requests for load in loads)
        standing = has_room and now - self._last_seen_empty > STANDING_SECONDS
        # A request that waits for its LoRA adapter is skipped, and keeps nobody else out.
        skips = getattr(self._manager.server_args, "enable_lora", False)
        return EngineQueue(round(waiting) + unseen, standing and not skips)

    def is_own_request(self, scope: Scope) -> bool:
        return is_warm_up(scope)
