"""Finds the engine, answers what the package asks about it, and keeps the gate informed of it."""

import asyncio
import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable
from contextvars import Context
from typing import Any

import anyio
from starlette.types import ASGIApp, Message, Scope

from ..controller import Controller
from ..gate.limit import Answer, Limit, go_if
from ..gate.limits import EngineQueue
from ..gate.ticket import GateRefusal, Ticket
from ..host.holds import Hold
from ..telemetry.log import Log
from .base import Capacity, Engine, HasEmptied, Options
from .hooks import Faults, after_each_call
from .job import Job, note_background_tasks
from .load import add_to_gauge, rewriting, waiting_of
from .server_state import ServerState, Sleep, Waiting
from .sglang import SGLang
from .vllm import VLLM
from .vllm_sleep import ReadMemory, Sleeper, noting_eviction

LOOK_EVERY = 0.1
READ_EVERY = 0.02
LONGEST_READING = 1.0
_MAX_SHARE_OF_LOOP = 0.02  # a reading looks at every running request
_NO_QUEUE = EngineQueue(0, standing=False)
_LAST_PRIORITY = 2**53 - 1  # the largest integer that every reader of JSON keeps exactly


def find_engine(outer_app: object, inner_app: ASGIApp) -> Engine:
    if isinstance(upstream := getattr(inner_app, "admission_engine", None), Engine):
        return upstream
    return VLLM.find(outer_app, inner_app) or SGLang.find(outer_app) or Engine()


class EngineLink:
    capacity: Capacity | None = None
    options = Options()
    must_not_wait = orders_by_priority = False
    _sleeper: Sleeper | None = None
    _looker: asyncio.Task[None] | None = None
    _reader: asyncio.Task[None] | None = None

    def __init__(self, engine: Engine, log: Log) -> None:
        self.engine = engine
        self.checks_keys = type(engine).own_refusal is not Engine.own_refusal
        self.is_generic = type(engine) is Engine
        self._faults = Faults(f"{engine.name} {engine.version or '(unknown version)'}", log)
        self._server = ServerState()

    async def connect(self) -> None:
        engine, guarded = self.engine, self._faults.guarded
        with guarded("jobs"):
            engine.hook_jobs(self._faults)
        with guarded("sizing"):
            self.capacity = await engine.capacity()
        with guarded("cache"):
            self.capacity = self.capacity and await engine.with_cache(self.capacity)
        with guarded("options"):
            self.options = engine.options()
            self.must_not_wait = self.options.is_disaggregated
            self.orders_by_priority = self.options.priorities is not None
        with guarded("background"):
            note_background_tasks(engine.app_state)
        if self.capacity is not None and self.capacity.api_processes > 1:
            with guarded("processes", "cannot write to the temporary folder"):
                self._server = ServerState.shared()

    def start(
        self, controller: Controller, read_memory: ReadMemory, resize: Callable[[], None]
    ) -> None:
        if self.is_generic:
            return

        def note_restart(capacity: Capacity | None) -> None:
            self.capacity = capacity
            resize()
            controller.empty_cache()

        engine, guarded, log = self.engine, self._faults.guarded, self._faults.log
        self._controller, self._resets_seen = controller, self._server.cache_resets
        engine.hook_restarts(note_restart)
        with guarded("resets"):
            owner, methods = engine.emptying_methods()
            for name, has_emptied in methods.items():
                after_each_call(owner, name, functools.partial(self._note_call, has_emptied))
        if isinstance(engine, VLLM):
            with guarded("sleep"):
                self._sleeper = Sleeper(
                    engine.client, engine.config, self._server, read_memory, log
                )
        if self.capacity is not None:
            with guarded("load"):
                engine.hook_load(self._all_waiting, self.capacity)
        with controller.lock:
            controller.limits.add(_Availability(self))
        self._looker = Context().run(asyncio.create_task, self._keep_looking())
        if self.must_not_wait:
            log.warn(
                "engine_disaggregated",
                f"{engine.name} has prefill and decode on separate nodes, where a wait can "
                "lose a request's KV cache or block the pair. So no limit makes a request wait "
                "here. Requests are still logged, and stopped when their clients leave.",
            )

    def stop(self) -> None:
        if self._looker is not None:
            self._looker.cancel()
        if self._sleeper is not None:
            self._sleeper.stop()
        self._server.leave()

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
        return bool(self._server.sleep != Sleep.AWAKE)

    @property
    def unavailable_code(self) -> GateRefusal:
        return "upstream_unavailable" if self.engine.is_apart else "engine_unavailable"

    @property
    def reads_queue(self) -> bool:
        has_queue = self.capacity is not None and not self.engine.is_apart
        return has_queue and not self._faults.broken & {"jobs", "queue"}

    def progress(self) -> int:
        """A count that grows while the engine makes tokens, for any of its API processes."""
        with self._faults.guarded("jobs"):
            self._server.own.progress += self.engine.take_progress()
        return self._server.all_progress()

    def describe(self) -> dict[str, object]:
        found = dataclasses.asdict(self.capacity) if self.capacity else {}
        slack = {"slack": self.capacity.slack} if self.capacity and self.capacity.share else {}
        name = {"name": self.engine.name, "version": self.engine.version}
        return {**name, **found, **slack, "missing": sorted(self._faults.broken)}

    # A request

    def priority_of(
        self, body_priority: int | None, header: Callable[[bytes], bytes | None]
    ) -> int:
        """Lower first, whichever way the engine counts. `header` takes a lower-case name."""
        if (priorities := self.options.priorities) is None:
            return 0
        priority = priorities.default if body_priority is None else body_priority
        if priorities.header and (stated := header(priorities.header)):
            with contextlib.suppress(ValueError):
                priority = int(stated)
        if priority is None:
            return _LAST_PRIORITY
        priority = priority if priorities.lower_first else -priority
        return max(-_LAST_PRIORITY, min(priority, _LAST_PRIORITY))

    async def own_refusal(self, scope: Scope) -> list[Message]:
        if "authentication" not in self._faults.broken:
            with self._faults.guarded("authentication"):
                return await self.engine.own_refusal(scope)
        return []

    def begin(self, scope: Scope, hold: Callable[[], Hold], in_background: bool) -> Job | None:
        job, broken = None, self._faults.broken
        # Unless we can see it go into the background, we would abort it when its client leaves.
        if "jobs" not in broken and not (in_background and "background" in broken):
            with self._faults.guarded("jobs"):
                job = self.engine.begin(scope)
        if job is not None:
            job.admit(self.engine.jobs, self._faults, hold)
            if self.capacity and self.reads_queue and (not self._reader or self._reader.done()):
                self._reader = Context().run(asyncio.create_task, self._read_queue(self.capacity))
        return job

    # Its reports of its load

    def around(self, method: str, path: str, app: ASGIApp) -> ASGIApp:
        """The app, with what we add to this route of the engine's."""
        match method, path.rstrip("/"), self.engine:
            case "GET", "/metrics", _ if not self.is_generic:
                return rewriting(app, "text/plain", self._add_to_metrics)
            case "GET", "/load", VLLM() as vllm:
                return rewriting(
                    app, "application/json", functools.partial(self._add_to_load, vllm)
                )
            case "POST", "/sleep", VLLM():
                return noting_eviction(app)
        return app

    async def _add_to_metrics(self, page: bytes) -> bytes:
        with self._faults.guarded("load"):
            if waiting := self._all_waiting().sequences:
                for gauge in self.engine.waiting_gauges:
                    page = add_to_gauge(page, gauge, waiting)
        return page

    async def _add_to_load(self, vllm: VLLM, body: bytes) -> bytes:
        with self._faults.guarded("load"):
            return vllm.add_to_server_load(body, len(self._own_waiters()))
        return body

    def _own_waiters(self) -> list[Ticket]:
        """Those that are paused do not wait for the engine."""
        with self._controller.lock:
            waiters = list(self._controller.gate.queue.requests)
        return [each for each in waiters if not each.line.is_paused]

    def _all_waiting(self) -> Waiting:
        self._server.set_waiting(waiting_of(self._own_waiters()))
        return self._server.all_waiting()

    # Keeping the gate, and the other API processes, informed

    def _note_call(self, has_emptied: HasEmptied, call: dict[str, Any], result: Any) -> None:
        with self._faults.guarded("resets"):
            if has_emptied(call, result):
                self._server.cache_resets += 1
                self._follow_resets()

    def _follow_resets(self) -> None:
        if self._resets_seen != self._server.cache_resets:
            self._resets_seen = self._server.cache_resets
            self._controller.empty_cache()

    async def _read_queue(self, capacity: Capacity) -> None:
        """Until the engine has no job left."""
        pause = READ_EVERY
        while True:
            await asyncio.sleep(pause)
            reading, began, rules = None, time.thread_time(), self._controller.gate.rules
            mirror_holds = rules.cache_tokens is not None and rules.why_cache_holds_nothing is None
            # An engine that starts its warm waiters first must see them, unless the mirror does so.
            if mirror_holds or not self.options.cache_window:
                with self._faults.guarded("queue"), anyio.move_on_after(LONGEST_READING):
                    reading = await self.engine.queue(capacity)
            pause = max(READ_EVERY, (time.thread_time() - began) / _MAX_SHARE_OF_LOOP)
            self._controller.read_engine(reading or _NO_QUEUE)
            if not (self.engine.jobs and self.reads_queue):
                return

    async def _keep_looking(self) -> None:
        controller, is_shared = self._controller, self._server.path is not None
        while True:
            await asyncio.sleep(LOOK_EVERY)
            if is_shared:
                self._follow_resets()
                self._server.set_waiting(waiting_of(self._own_waiters()))
            if is_shared or controller.gate.queued:
                controller.limits.progress.engine_output = self.progress()
            if self.is_dead:
                self._refuse_waiters()
            elif self.is_asleep and self._sleeper is not None:
                self._sleeper.look_soon(is_needed=bool(self._own_waiters() or self.engine.jobs))
            if not self.reads_queue:
                controller.limits.backlog.switch_off()
            if controller.gate.queued:  # it may have woken, or recovered
                controller.step(controller.gate.decide)

    def _refuse_waiters(self) -> None:
        controller = self._controller
        controller.step(functools.partial(controller.gate.refuse_waiters, self.unavailable_code))
        # An upstream tells of its own outages. While we terminate, an engine was told to stop.
        if not (self.engine.is_apart or controller.terminating):
            message = f"{self.engine.name} has stopped working, so requests are refused."
            self._faults.log.warn("engine_unavailable", message)


class _Availability(Limit):
    """Keeps requests out of an engine that is asleep or dead."""

    name = "engine"

    def __init__(self, link: EngineLink) -> None:
        self._link = link

    def answer(self, ticket: Ticket, now: float) -> Answer:
        return go_if(not (self._link.is_asleep or self._link.is_dead))

    def freed_by_preemption(self, waiter: Ticket) -> None:
        return None

    def refusal(self, ticket: Ticket, now: float) -> GateRefusal | None:
        return self._link.unavailable_code if self._link.is_dead else None
