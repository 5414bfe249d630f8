"""SGLang, from inside the HTTP server that `asgi-admission sglang` starts."""

import asyncio
import copy
import functools
import hmac
import os
import secrets
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from starlette.types import Scope

from ..gate.limits import EngineQueue
from .base import STANDING_SECONDS, Capacity, Engine, HasEmptied, Options, Priorities
from .hooks import Faults, now
from .load import Gauge, part_of
from .server_state import Waiting
from .sglang_job import SGLangJob, hook_manager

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
_SETTING_GROUPS = ("get_memory", "get_schedule")
_ORDERS_BY_CACHE = ("lpm", "dfs-weight", "hrrn", "shortest-prefill-first")
_CACHE_WINDOW = 128  # `lpm` does not sort a longer queue
_WAITING_TOKENS = ("num_waiting_uncached_tokens", "num_total_tokens", "num_active_tokens")
_DEFAULT_HOST_RATIO = 2
_WEIGHT_SOURCES = ("disk", "distributed", "tensor", "ipc")
_WARM_UP_SECRET = "ASGI_ADMISSION_WARM_UP_SECRET"
_WARM_UP_HEADER = "x-admission-warm-up"
_EMPTYING_METHODS: dict[str, HasEmptied] = {
    "flush_cache": lambda _, reply: reply.success,
    "checkpoint_prepare": lambda _, reply: reply.success,
    "release_memory_occupation": lambda call, _: "kv_cache" in (call["obj"].tags or ["kv_cache"]),
    "plugin_weight_update": lambda call, reply: call["obj"].flush_cache and reply.success,
    **dict.fromkeys(
        (f"update_weights_from_{source}" for source in _WEIGHT_SOURCES),
        lambda call, reply: call["obj"].flush_cache and reply[0],
    ),
}


def inference_routes(environment: Mapping[str, str]) -> tuple[str, ...]:
    moved = (environment.get(name, path) for name, path in _MOVABLE_PATHS.items())
    return (
        *(f"POST {path}" for path in (*_PATHS, *moved)),
        *(f"PUT {path}" for path in _PUT_PATHS),
    )


class SGLang(Engine):
    name = "sglang"
    # With priority scheduling, the total is the series whose `priority` is empty.
    waiting_gauges = (Gauge(b"sglang:num_queue_reqs", b"dp_rank", (b"priority", b"")),)

    @classmethod
    def find(cls, outer_app: object) -> "SGLang | None":
        server = sys.modules.get(SERVER_MODULE)
        return cls(server) if server and getattr(server, "app", None) is outer_app else None

    def __init__(self, server: Any) -> None:
        super().__init__()
        self.version = getattr(sys.modules.get("sglang"), "__version__", None)
        self.routes = inference_routes(os.environ)
        self._server = server
        self._last_seen_empty = 0.0
        self.app_state = getattr(server.app, "state", None)
        self._engines_loads: Any = None
        self._last_output: object = None
        self._last_output_when_unhealthy: object = None

    @property
    def _manager(self) -> Any:
        return self._server.get_global_state().tokenizer_manager

    def _setting(self, name: str) -> Any:
        """As SGLang has resolved it, where that can be had: `server_args` is what was typed."""
        context = sys.modules.get("sglang.srt.runtime_context")
        groups = [getattr(context, each)() for each in _SETTING_GROUPS if hasattr(context, each)]
        holders = (self._manager, *groups, self._manager.server_args)
        return next((getattr(each, name) for each in holders if hasattr(each, name)), None)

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
        goes_by_cache = self._setting("schedule_policy") in _ORDERS_BY_CACHE
        window = _CACHE_WINDOW if goes_by_cache and not self._setting("disable_radix_cache") else 0
        return Options(priorities, is_disaggregated=is_disaggregated, cache_window=window)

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
        # Either counts the groups of DP attention too. Some ranks may have no load yet.
        ranks = self._setting("elastic_worker_count") or self._setting("dp_size") or 1
        return Capacity(
            batch_size=int(loads[0].max_running_requests),
            data_parallel_size=max(ranks, len(loads)),
            api_processes=self._manager.server_args.tokenizer_worker_num,
            kv_cache_tokens=loads[0].max_total_num_tokens or None,
        )

    async def with_cache(self, capacity: Capacity) -> Capacity:
        on_device, setting = capacity.kv_cache_tokens, self._setting
        if not on_device or setting("disable_radix_cache"):
            return capacity
        # The host tier keeps a copy of what is on the device, so the two do not add up.
        tokens = max(on_device, int(on_device * await self._host_ratio()))
        return replace(capacity, prefix_cache_tokens=tokens, cache_block=setting("page_size") or 1)

    async def _host_ratio(self) -> float:
        """The size of HiCache's tier in host memory, in device caches."""
        is_only_a_buffer = self._setting("hicache_host_memory_mode") == "buffer_only"
        if not self._setting("enable_hierarchical_cache") or is_only_a_buffer:
            return 0
        if gigabytes := self._setting("hicache_size"):
            return float(gigabytes * 1e9 / ((await self._loads())[0].memory.kv_cache_gb * 2**30))
        return float(self._setting("hicache_ratio") or _DEFAULT_HOST_RATIO)

    def emptying_methods(self) -> tuple[object, dict[str, HasEmptied]]:
        return self._manager, _EMPTYING_METHODS

    def hook_jobs(self, faults: Faults) -> None:
        hook_manager(self._manager, faults)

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

    def begin(self, scope: Scope) -> SGLangJob:
        if not self.jobs:
            self._last_seen_empty = now()
        return SGLangJob(self._manager)

    async def queue(self, capacity: Capacity) -> EngineQueue | None:
        loads, read_at = await self._loads(), now()
        # Its stamps are of the wall clock.
        age = time.time() - min((load.timestamp for load in loads), default=0)
        if age > _STALE_LOAD_SECONDS:
            return None
        if not all(load.num_waiting_reqs for load in loads):  # some rank could take more
            self._last_seen_empty = read_at
        # A load is some steps old: what was sent since then is not in it.
        taken_at = read_at - age
        unseen = sum(
            job.is_submitting(read_at) if job.submitted is None else job.submitted > taken_at
            for job in self.jobs
        )
        waiting = sum(load.num_waiting_reqs for load in loads) / capacity.api_processes
        has_room = any(load.num_running_reqs < load.max_running_requests for load in loads)
        standing = has_room and read_at - self._last_seen_empty > STANDING_SECONDS
        # A request that waits for its LoRA adapter is skipped, and keeps nobody else out.
        skips = self._setting("enable_lora") or self._setting("lora_paths")
        return EngineQueue(round(waiting) + unseen, standing and not skips)

    def is_own_request(self, scope: Scope) -> bool:
        secret = os.environ.get(_WARM_UP_SECRET, "").encode()
        shown = (value for name, value in scope["headers"] if name == _WARM_UP_HEADER.encode())
        return bool(secret) and hmac.compare_digest(next(shown, b""), secret)


def mark_warm_up(server: Any) -> bool:
    """Lets the warm-up pass the gate, if this version's can be marked: any answer but 200 would
    make SGLang kill the server. One worker's warm-up may reach another that is already busy, so
    the request carries a secret that the launcher's processes share."""
    mark = {_WARM_UP_HEADER: os.environ.setdefault(_WARM_UP_SECRET, secrets.token_hex(16))}

    def marking(send: Any) -> Any:
        @functools.wraps(send)
        def marked(*args: Any, **kwargs: Any) -> Any:
            return send(*args, **{**kwargs, "headers": {**(kwargs.get("headers") or {}), **mark}})

        return marked

    if not hasattr(getattr(server, "requests", None), "post"):
        return False
    # A copy of the `requests` module, which only the server's module sees.
    server.requests = SimpleNamespace(**vars(server.requests))
    server.requests.post = marking(server.requests.post)
    if send := getattr(server, "_send_disaggregation_warmup_requests", None):
        server._send_disaggregation_warmup_requests = marking(send)
    return True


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
