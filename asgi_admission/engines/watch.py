"""Keeps the gate, and the other API processes, informed of how the engine is."""

import asyncio
import functools
import time
from contextvars import Context

import anyio

from ..controller import Controller
from ..gate.limits import EngineQueue
from ..gate.ticket import Ticket
from .availability import Availability, EngineHealth
from .base import Capacity, Engine
from .faults import Faults
from .load import waiting_of
from .server_state import ServerState, Waiting
from .vllm_sleep import Sleeper

LOOK_EVERY = 0.1
READ_EVERY = 0.02
LONGEST_READING = 1.0
_MAX_SHARE_OF_LOOP = 0.02  # a reading looks at every running request
_NO_QUEUE = EngineQueue(0, standing=False)


class EngineWatch:
    def __init__(
        self,
        engine: Engine,
        health: EngineHealth,
        server: ServerState,
        faults: Faults,
        controller: Controller,
        sleeper: Sleeper | None,
    ) -> None:
        self._engine, self._health, self._server = engine, health, server
        self._faults, self._controller, self._sleeper = faults, controller, sleeper
        self._reader: asyncio.Task[None] | None = None
        self._resets_seen = server.cache_resets
        with controller.lock:
            controller.limits.add(Availability(health, engine.unavailable_code))
        self._looker = Context().run(asyncio.create_task, self._keep_looking())

    def stop(self) -> None:
        self._looker.cancel()
        if self._sleeper is not None:
            self._sleeper.stop()
        self._server.leave()

    def own_waiters(self) -> list[Ticket]:
        """Those that are paused do not wait for the engine."""
        with self._controller.lock:
            waiters = list(self._controller.gate.queue.requests)
        return [each for each in waiters if not each.line.is_paused]

    def all_waiting(self) -> Waiting:
        self._server.set_waiting(waiting_of(self.own_waiters()))
        return self._server.all_waiting()

    def follow_resets(self) -> None:
        if self._resets_seen != self._server.cache_resets:
            self._resets_seen = self._server.cache_resets
            self._controller.empty_cache()

    def read_queue(self, capacity: Capacity, orders_by_cache: bool) -> None:
        """From now until the engine has no job left."""
        if self._reader is None or self._reader.done():
            reading = self._keep_reading(capacity, orders_by_cache)
            self._reader = Context().run(asyncio.create_task, reading)

    async def _keep_reading(self, capacity: Capacity, orders_by_cache: bool) -> None:
        pause = READ_EVERY
        while True:
            await asyncio.sleep(pause)
            reading, began = None, time.thread_time()
            # An engine that starts its warm waiters first must see them, unless the mirror does so.
            if not orders_by_cache or self._mirror_holds():
                with self._faults.guarded("queue"), anyio.move_on_after(LONGEST_READING):
                    reading = await self._engine.queue(capacity)
            pause = max(READ_EVERY, (time.thread_time() - began) / _MAX_SHARE_OF_LOOP)
            self._controller.read_engine(reading or _NO_QUEUE)
            if not (self._engine.jobs and self._faults.can_read_queue):
                return

    def _mirror_holds(self) -> bool:
        rules = self._controller.gate.rules
        return rules.cache_tokens is not None and rules.why_cache_holds_nothing is None

    async def _keep_looking(self) -> None:
        controller = self._controller
        while True:
            await asyncio.sleep(LOOK_EVERY)
            if self._server.is_shared:
                self.follow_resets()
                self._server.set_waiting(waiting_of(self.own_waiters()))
            if self._server.is_shared or controller.gate.queued:
                with self._faults.guarded("jobs"):
                    self._server.add_progress(self._engine.take_progress())
                controller.limits.progress.engine_output = self._server.all_progress()
            if self._health.is_dead:
                self._refuse_waiters()
            elif self._health.is_asleep and self._sleeper is not None:
                self._sleeper.look_soon(is_needed=bool(self.own_waiters() or self._engine.jobs))
            if not self._faults.can_read_queue:
                controller.limits.backlog.switch_off()
            if controller.gate.queued:  # it may have woken, or recovered
                controller.step(controller.gate.decide)

    def _refuse_waiters(self) -> None:
        controller, code = self._controller, self._engine.unavailable_code
        controller.step(functools.partial(controller.gate.refuse_waiters, code))
        # An upstream tells of its own outages. While we terminate, an engine was told to stop.
        if not (self._engine.is_apart or controller.terminating):
            message = f"{self._engine.name} has stopped working, so requests are refused."
            self._faults.log.warn("engine_unavailable", message)
