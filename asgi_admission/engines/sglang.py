"""SGLang, from inside the HTTP server that `asgi-admission sglang` starts.

SGLang aborts by prefix, and clients may choose their `rid`: leaving `req-1` would end `req-10`.
So a chosen id gets a unique mark inside the engine, and loses it again on the way out.
"""

import asyncio
import copy
import hashlib
import os
import re
import sys
import time
import uuid
from collections.abc import Callable
from typing import Any

from starlette.types import Scope

from ..gate.limits import EngineQueue
from ..protocols.tokens import Usage, first_count, total
from .base import (
    STANDING_SECONDS,
    SUBMITTING_SECONDS,
    Capacity,
    Engine,
    Job,
    Options,
    Priorities,
    Warn,
    current_job,
    now,
    require,
)
from .load import Gauge, part_of
from .server_state import Waiting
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
_STALE_LOAD_SECONDS = 10  # a scheduler publishes at each prefill, and every 15 steps
_WAITING_TOKENS = ("num_waiting_uncached_tokens", "num_total_tokens", "num_active_tokens")


class SGLang(Engine):
    name = "sglang"
    # With priority scheduling, the total is the series whose `priority` is empty.
    waiting_gauges = (Gauge(b"sglang:num_queue_reqs", b"dp_rank", (b"priority", b"")),)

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
        self.app_state = getattr(server.app, "state", None)
        self._engines_loads: Any = None
        self._last_output: object = None
        self._last_output_when_unhealthy: object = None

    @property
    def _manager(self) -> Any:
        return self._server.get_global_state().tokenizer_manager

    def _setting(self, name: str) -> Any:
        """`server_args` is only what was typed. The manager has some as SGLang resolved them."""
        manager = self._manager
        return getattr(manager, name, getattr(manager.server_args, name, None))

    def options(self) -> Options:
        priorities = None
        if self._setting("enable_priority_scheduling"):
            overrides = is_switched_on("SGLANG_ENABLE_REQUEST_HEADER_OVERRIDES")
            priorities = Priorities(
                lower_first=bool(self._setting("schedule_low_priority_values_first")),
                header=b"x-override-priority" if overrides else None,
                default=self._setting("default_priority_value"),
            )
        mode = self._setting("disaggregation_mode")
        is_disaggregated = getattr(mode, "value", mode) not in (None, "null")
        return Options(priorities, is_disaggregated=is_disaggregated)

    async def _loads(self) -> Any:
        """Without our waiters."""
        return await (self._engines_loads or self._manager.get_loads)()

    async def capacity(self) -> Capacity:
        give_up = now() + _FIRST_LOAD_SECONDS
        # Each scheduler publishes its first load a moment after it reports ready.
        while not (loads := await self._loads()) or not loads[0].max_running_requests:
            if now() > give_up:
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
        require(self._manager, "last_receive_tstamp")
        hook_manager(self._manager, on_fault)

    def hook_load(self, waiting: Callable[[], Waiting], capacity: Capacity) -> None:
        engines_own = self._engines_loads = self._manager.get_loads

        async def with_our_waiters(*args: Any, **kwargs: Any) -> list[Any]:
            loads, ours = await engines_own(*args, **kwargs), waiting()
            return [_with_waiting(load, ours, capacity.data_parallel_size) for load in loads]

        self._manager.get_loads = with_our_waiters

    def is_dead(self) -> bool:
        """Its own health check has failed, and it has sent nothing since.

        A scheduler that dies takes the whole server with it, so this finds one that hangs."""
        manager = self._manager
        if getattr(getattr(manager, "server_status", None), "name", None) != "UnHealthy":
            self._last_output_when_unhealthy = None
            return False
        if self.is_paused():  # its check fails for that, and says nothing until it has passed again
            self._last_output_when_unhealthy = -1
        elif self._last_output_when_unhealthy is None:
            self._last_output_when_unhealthy = manager.last_receive_tstamp
        return bool(self._last_output_when_unhealthy == manager.last_receive_tstamp)

    def is_paused(self) -> bool:
        return bool(getattr(self._manager, "is_pause", False))

    def take_progress(self) -> int:
        before, self._last_output = self._last_output, self._manager.last_receive_tstamp
        return int(before != self._last_output)

    def begin(self, scope: Scope) -> Job:
        if not self._jobs:
            self._last_seen_empty = now()
        job = SGLangJob(self._manager, self._jobs.pop)
        self._jobs[job] = None
        return job

    async def queue(self, capacity: Capacity) -> EngineQueue | None:
        loads, read_at = await self._loads(), now()
        # Its stamps are of the wall clock.
        if (
            not loads
            or (age := time.time() - min(load.timestamp for load in loads)) > _STALE_LOAD_SECONDS
        ):
            return None
        if not all(load.num_waiting_reqs for load in loads):  # some rank could take more
            self._last_seen_empty = read_at
        # A load is some steps old: what was sent since then is not in it.
        taken_at = read_at - age
        unseen = sum(
            read_at - job.admitted < SUBMITTING_SECONDS if job.submitted is None
            else job.submitted > taken_at
            for job in self._jobs
        )  # fmt: skip
        waiting = sum(load.num_waiting_reqs for load in loads) / capacity.api_processes
        has_room = any(load.num_running_reqs < load.max_running_requests for load in loads)
        standing = has_room and read_at - self._last_seen_empty > STANDING_SECONDS
        # A request that waits for its LoRA adapter is skipped, and keeps nobody else out.
        skips = self._setting("enable_lora") or self._setting("lora_paths")
        return EngineQueue(round(waiting) + unseen, standing and not skips)

    def is_own_request(self, scope: Scope) -> bool:
        return is_warm_up(scope)


def is_switched_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "n")


def _with_waiting(load: Any, waiting: Waiting, ranks: int) -> Any:
    load = copy.copy(load)
    sequences, tokens = (
        part_of(all_of, getattr(load, "dp_rank", 0) or 0, ranks) for all_of in waiting
    )
    load.num_waiting_reqs += sequences
    for name in _WAITING_TOKENS:
        if hasattr(load, name):
            setattr(load, name, getattr(load, name) + tokens)
    if getattr(load, "queues", None) is not None:
        load.queues = copy.copy(load.queues)
        load.queues.waiting += sequences
    return load


_MARK = "~adm"
_MARKED = re.compile(_MARK + "[0-9a-f]{16}")
_COUNTS = ("prompt_tokens", "completion_tokens", "reasoning_tokens", "cached_tokens")
_POLL_SECONDS = 0.01


def hook_manager(manager: Any, on_fault: Warn) -> None:
    require(manager, "rid_to_state")
    generate, init_state, abort = (
        manager.generate_request,
        manager._init_req_state,
        manager.abort_request,
    )

    def noting_generate(obj: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(job := current_job.get(), SGLangJob):
            try:
                job.prepare(obj)
            except Exception as error:
                on_fault("jobs", error)
        return generate(obj, *args, **kwargs)

    def noting_init_state(obj: Any, *args: Any, **kwargs: Any) -> Any:
        result = init_state(obj, *args, **kwargs)
        if isinstance(job := current_job.get(), SGLangJob):
            try:
                job.add(obj)
            except Exception as error:
                on_fault("jobs", error)
        return result

    def abort_by_either_id(rid: str = "", *args: Any, **kwargs: Any) -> Any:
        # For `/abort_request` and a response's `/cancel`, which know only the id that was chosen.
        if rid and rid not in manager.rid_to_state:
            inner_ids = [inner for inner in manager.rid_to_state if _as_chosen(inner) == rid]
            for inner in inner_ids:
                abort(inner, *args, **kwargs)
            if inner_ids:
                return None
        return abort(rid, *args, **kwargs)

    manager.generate_request = noting_generate
    manager._init_req_state = noting_init_state
    manager.abort_request = abort_by_either_id


def _as_chosen(rid: str) -> str:
    return _MARKED.sub("", rid) if _MARK in rid else rid


def _renamed(rid: object, rename: Callable[[str], str]) -> object:
    if isinstance(rid, list):
        return [_renamed(one, rename) for one in rid]
    return rename(rid) if isinstance(rid, str) else rid


class _Sequence(asyncio.Event):
    """Stands in for a state's event, which is set for each output, read or not."""

    def __init__(self, rid: str, state: Any, *, counts_prompt: bool, counts_output: bool) -> None:
        super().__init__()
        require(state, "event", "out_list", "finished", "dispatched")
        self.rid, self.state = rid, state
        self.counts_prompt, self.counts_output = counts_prompt, counts_output
        self.meta: dict[str, Any] = {}
        state.event = self

    def set(self) -> None:
        for output in self.state.out_list[-1:] if _MARK not in self.rid else self.state.out_list:
            meta = output.get("meta_info") if isinstance(output, dict) else None
            if isinstance(meta, dict):
                if meta.get("id") == self.rid:
                    meta["id"] = _as_chosen(self.rid)
                self.meta.update({name: meta[name] for name in _COUNTS if name in meta})
        super().set()


class SGLangJob(Job):
    # Left alone, the app notices a disconnect only after seconds.
    cancels_at_once = True

    def __init__(self, manager: Any, on_end: Callable[["SGLangJob"], None]) -> None:
        self.admitted = now()
        self.submitted: float | None = None
        self._manager = manager
        self._on_end = on_end
        self._sequences: list[_Sequence] = []
        self._requests: list[Any] = []
        self._primers_to_come = 0

    def prepare(self, request: Any) -> None:
        self._requests.append(request)
        session = getattr(request, "session_params", None)
        if isinstance(session, dict) and session.get("id"):
            # Its turns name one another by their ids, so they all get the same mark.
            mark = _MARK + hashlib.sha256(ascii(session["id"]).encode()).hexdigest()[:16]
            request.rid = _renamed(request.rid or uuid.uuid4().hex, lambda rid: mark + rid)
            if session.get("rid"):
                request.session_params = {**session, "rid": f"{mark}{session['rid']}"}
        else:
            request.rid = _renamed(request.rid, lambda rid: rid + _MARK + uuid.uuid4().hex[:16])

    def add(self, request: Any) -> None:
        self.submitted = self.submitted or now()
        # With n > 1 the request itself is never run. Each prompt runs once to fill the cache,
        # and then n times to generate.
        if any(request is known for known in self._requests):
            if getattr(request, "parallel_sample_num", 1) > 1:
                self._primers_to_come = request.batch_size
                return
            counts_prompt = counts_output = True
        else:
            counts_prompt = self._primers_to_come > 0
            counts_output = not counts_prompt
            self._primers_to_come -= counts_prompt
        for rid in request.rid if isinstance(request.rid, list) else [request.rid]:
            state = self._manager.rid_to_state[rid]
            self._sequences.append(
                _Sequence(rid, state, counts_prompt=counts_prompt, counts_output=counts_output)
            )

    def usage(self) -> Usage:
        def count(name: str, of_prompts: bool) -> int | None:
            wanted = (
                s for s in self._sequences if (s.counts_prompt if of_prompts else s.counts_output)
            )
            return total([first_count(sequence.meta.get(name)) for sequence in wanted])

        return Usage(
            prompt_tokens=count("prompt_tokens", of_prompts=True),
            completion_tokens=count("completion_tokens", of_prompts=False),
            reasoning_tokens=count("reasoning_tokens", of_prompts=False),
            cached_tokens=count("cached_tokens", of_prompts=True),
        )

    async def stop(self) -> None:
        # A state goes when the scheduler's last output for it arrives, which confirms the abort.
        states = self._manager.rid_to_state
        while live := [s for s in self._sequences if states.get(s.rid) is s.state]:
            if not any(sequence.state.dispatched for sequence in live):
                return  # an abort ahead of its request would be lost; the cancel drops these
            for sequence in live:
                if sequence.state.dispatched:
                    self._manager.abort_request(sequence.rid)  # SGLang sends it only once
            await asyncio.sleep(_POLL_SECONDS)

    def end(self) -> None:
        self._on_end(self)
