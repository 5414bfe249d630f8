"""Finds the engine, and answers what the rest of the package asks about it."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

from starlette.types import ASGIApp, Message, Scope

from ..controller import Controller
from ..host.holds import Hold
from ..telemetry.log import Log
from .base import Capacity, Engine, HasEmptied, Options, after_each_call
from .faults import Faults
from .job import LinkedJob, note_background_tasks
from .load import add_to_gauge, rewriting
from .server_state import ServerState, Sleep
from .sglang import SGLang
from .vllm import VLLM
from .vllm_sleep import ReadMemory, Sleeper, noting_eviction
from .watch import EngineWatch

_LAST_PRIORITY = 2**53 - 1  # the largest integer that every reader of JSON keeps exactly


def find_engine(outer_app: object, inner_app: ASGIApp) -> Engine:
    if isinstance(upstream := getattr(inner_app, "admission_engine", None), Engine):
        return upstream
    return VLLM.find(outer_app, inner_app) or SGLang.find(outer_app) or Engine()


class EngineLink:
    def __init__(self, engine: Engine, log: Log) -> None:
        self.engine = engine
        self.capacity: Capacity | None = None
        self.checks_keys = type(engine).own_refusal is not Engine.own_refusal
        self.is_generic = type(engine) is Engine
        self._faults = Faults(f"{engine.name} {engine.version or '(unknown version)'}", log)
        self._server = ServerState()
        self._options = Options()
        self._watch: EngineWatch | None = None

    async def connect(self) -> None:
        with self._faults.guarded("jobs"):
            self.engine.hook_jobs(self._faults)
        with self._faults.guarded("sizing"):
            self.capacity = await self.engine.capacity()
        if self.capacity is not None:
            with self._faults.guarded("cache"):
                self.capacity = await self.engine.with_cache(self.capacity)
        with self._faults.guarded("resets"):
            owner, methods = self.engine.emptying_methods()
            for name, has_emptied in methods.items():
                after_each_call(owner, name, functools.partial(self._note_call, has_emptied))
        with self._faults.guarded("options"):
            self._options = self.engine.options()
        with self._faults.guarded("background"):
            note_background_tasks(self.engine.app_state)
        if self.capacity is not None and self.capacity.api_processes > 1:
            try:
                self._server.share()
            except Exception as error:
                self._faults.report("processes", error, "cannot write to the temporary folder")

    def start(
        self, controller: Controller, read_memory: ReadMemory, resize: Callable[[], None]
    ) -> None:
        if self.is_generic:
            return

        def note_restart(capacity: Capacity | None) -> None:
            self.capacity = capacity
            resize()
            controller.empty_cache()

        self.engine.hook_restarts(note_restart)
        sleeper = None
        if isinstance(self.engine, VLLM):
            with self._faults.guarded("sleep"):
                sleeper = Sleeper(
                    self.engine.client,
                    self.engine.config,
                    self._server,
                    read_memory,
                    self._faults.log,
                )
        self._watch = EngineWatch(
            self.engine, self, self._server, self._faults, controller, sleeper
        )
        if self.capacity is not None:
            with self._faults.guarded("load"):
                self.engine.hook_load(self._watch.all_waiting, self.capacity)
        if self.must_not_wait:
            self._faults.log.warn(
                "engine_disaggregated",
                f"{self.engine.name} has prefill and decode on separate nodes, where a wait can "
                "lose a request's KV cache or block the pair. So no limit makes a request wait "
                "here. Requests are still logged, and stopped when their clients leave.",
            )

    def stop(self) -> None:
        if self._watch is not None:
            self._watch.stop()

    def _note_call(self, has_emptied: HasEmptied, call: dict[str, Any], result: Any) -> None:
        with self._faults.guarded("resets"):
            if self._watch is not None and has_emptied(call, result):
                self._server.count_cache_reset()
                self._watch.follow_resets()

    # What the engine was started with

    @property
    def must_not_wait(self) -> bool:
        return self._options.is_disaggregated

    @property
    def own_keepalive(self) -> float | None:
        return self._options.keepalive

    @property
    def orders_by_priority(self) -> bool:
        return self._options.priorities is not None

    @property
    def orders_by_cache(self) -> bool:
        return self._options.cache_window > 0

    @property
    def cache_window(self) -> int:
        """This API process's part of the waiters among which the engine picks the warm ones."""
        capacity = self.capacity or Capacity(1)
        return math.ceil(
            self._options.cache_window * capacity.data_parallel_size / capacity.api_processes
        )

    def priority_of(
        self, body_priority: int | None, header: Callable[[bytes], bytes | None]
    ) -> int:
        """Lower first, whichever way the engine counts. `header` takes a lower-case name."""
        if (priorities := self._options.priorities) is None:
            return 0
        priority = priorities.default if body_priority is None else body_priority
        if priorities.header and (stated := header(priorities.header)):
            with contextlib.suppress(ValueError):
                priority = int(stated)
        if priority is None:
            return _LAST_PRIORITY
        priority = priority if priorities.lower_first else -priority
        return max(-_LAST_PRIORITY, min(priority, _LAST_PRIORITY))

    # How it is now

    @property
    def is_dead(self) -> bool:
        try:  # it is asked for each request, and `guarded` would cost more than the answer
            return self.engine.is_dead()
        except Exception as error:
            self._faults.report("health", error)
            return False

    @property
    def is_asleep(self) -> bool:
        return self._server.sleep is not Sleep.AWAKE

    @property
    def is_resting(self) -> bool:
        """It makes no tokens, as it was told."""
        return self.is_asleep or self.engine.is_paused()

    def progress(self) -> int | None:
        """A count that grows while the engine makes tokens, for any of its API processes."""
        if not (self.is_generic or "jobs" in self._faults.broken):
            with self._faults.guarded("jobs"):
                self._server.add_progress(self.engine.take_progress())
                return self._server.all_progress()
        return None

    @property
    def reads_queue(self) -> bool:
        has_queue = self.capacity is not None and not self.engine.is_apart
        return has_queue and self._faults.can_read_queue

    def describe(self) -> dict[str, object]:
        found = dataclasses.asdict(self.capacity) if self.capacity else {}
        slack = {"slack": self.capacity.slack} if self.capacity and self.capacity.share else {}
        name = {"name": self.engine.name, "version": self.engine.version}
        return {**name, **found, **slack, "missing": sorted(self._faults.broken)}

    # Its own routes

    def around(self, method: str, path: str, app: ASGIApp) -> ASGIApp:
        """The app, with what we add to this route of the engine's."""
        route, is_vllm = (method, path.rstrip("/")), isinstance(self.engine, VLLM)
        if route == ("GET", "/metrics") and not self.is_generic:
            return rewriting(app, self._add_to_metrics)
        if route == ("GET", "/load") and is_vllm:
            return rewriting(app, self._add_to_server_load)
        return noting_eviction(app) if route == ("POST", "/sleep") and is_vllm else app

    def _add_to_metrics(self, page: bytes) -> bytes:
        with self._faults.guarded("load"):
            if self._watch is not None and (waiting := self._watch.all_waiting().sequences):
                for gauge in self.engine.waiting_gauges:
                    page = add_to_gauge(page, gauge, waiting)
        return page

    def _add_to_server_load(self, body: bytes) -> bytes:
        with self._faults.guarded("load"):
            if self._watch is not None and isinstance(self.engine, VLLM):
                return self.engine.add_to_server_load(body, len(self._watch.own_waiters()))
        return body

    # A request

    async def own_refusal(self, scope: Scope) -> list[Message]:
        if "authentication" not in self._faults.broken:
            with self._faults.guarded("authentication"):
                return await self.engine.own_refusal(scope)
        return []

    def begin(
        self, scope: Scope, hold: Callable[[], Hold], in_background: bool
    ) -> LinkedJob | None:
        job, broken = None, self._faults.broken
        # Unless we can see it go into the background, we would abort it when its client leaves.
        if "jobs" not in broken and not (in_background and "background" in broken):
            with self._faults.guarded("jobs"):
                job = self.engine.begin(scope)
        if job is None:
            return None
        if self._watch and self.capacity and self.reads_queue:
            self._watch.read_queue(self.capacity, self.orders_by_cache)
        return LinkedJob(job, self.engine, self._faults, hold)
