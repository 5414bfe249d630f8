"""Looks at the engine ten times a second, and tells the gate and the other API processes."""

import asyncio
from contextvars import Context
from typing import TYPE_CHECKING

from ..controller import Controller
from ..gate.limits import EngineQueue
from ..gate.ticket import Ticket
from .availability import Availability
from .load import waiting_of
from .server_state import Waiting

if TYPE_CHECKING:
    from .link import EngineLink
    from .vllm_sleep import Sleeper

LOOK_EVERY = 0.1
LONGEST_READING = 1.0


class EngineWatch:
    def __init__(
        self, link: "EngineLink", controller: Controller, sleeper: "Sleeper | None"
    ) -> None:
        self._link, self._controller, self._sleeper = link, controller, sleeper
        self._waking: asyncio.Task[None] | None = None
        with controller.lock:
            controller.gate.add_limit(Availability(link))
        self._task = Context().run(asyncio.create_task, self._run())

    def stop(self) -> None:
        for task in filter(None, (self._task, self._waking)):
            task.cancel()

    def own_waiters(self) -> list[Ticket]:
        """Those that are paused do not wait for the engine."""
        with self._controller.lock:
            waiters = list(self._controller.gate.queue.requests)
        return [each for each in waiters if not each.line.is_paused]

    def all_waiting(self) -> Waiting:
        self._link.server.set_waiting(waiting_of(self.own_waiters()))
        return self._link.server.all_waiting()

    async def _run(self) -> None:
        link = self._link
        while True:
            await asyncio.sleep(LOOK_EVERY)
            if link.server.is_shared:
                link.server.set_waiting(waiting_of(self.own_waiters()))
                link.progress()
            self._look_for_death()
            self._look_at_sleep()
            self._look_at_readings()
            if self._controller.gate.queued:  # it may have woken, or recovered
                self._controller.step(self._controller.gate.decide)

    def _look_for_death(self) -> None:
        gate = self._controller.gate

        def refuse(now: float) -> list[Ticket]:
            gate.refuse_waiters("engine_unavailable", now)
            return gate.decide(now)

        if self._link.is_dead:
            self._controller.step(refuse)
            if not self._controller.terminating:  # then it was told to stop
                message = f"{self._link.engine.name} has stopped working, so requests are refused."
                self._link.log.warn("engine_unavailable", message)

    def _look_at_sleep(self) -> None:
        link = self._link
        # In a task of its own, since the engine may take long to answer, or never do.
        if link.is_asleep and not link.is_dead and (self._waking is None or self._waking.done()):
            self._waking = asyncio.create_task(self._see_to_waking())

    async def _see_to_waking(self) -> None:
        if self._sleeper is not None:
            try:
                await self._sleeper.look(is_needed=bool(self.own_waiters() or self._link.live_jobs))
            except Exception as error:
                if not self._link.is_dead:
                    self._link.warn("The engine did not say whether it is asleep.", error)

    def _look_at_readings(self) -> None:
        """A reading of the engine's queue that is late, or will never come, holds nobody back."""
        link, controller = self._link, self._controller
        if link.reads_queue:
            if link.reading_since and controller.now() - link.reading_since > LONGEST_READING:
                link.on_reading(EngineQueue(0, standing=False))
        elif controller.limits.backlog is not None:
            controller.limits.backlog.switch_off()
