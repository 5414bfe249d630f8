"""Calls `on_memory_pressure`: one call at a time, and less often while it frees nothing."""

import asyncio
import concurrent.futures
import inspect
import math
import time
from collections.abc import Awaitable, Callable
from typing import Any

from ..controller import Controller
from ..process.concurrency import in_background
from ..scheduler.memory import Memory
from ..scheduler.ticket import State, Ticket
from ..telemetry.log import Log
from .watch import Watch

OnPressure = Callable[[int], Awaitable[None] | None]

HOOK_SECONDS = 10.0
_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 30.0
_CALLS_TO_BE_SURE = 3  # that it has nothing more to free


class Pressure:
    def __init__(
        self, hook: OnPressure, watch: Watch, controller: Controller, memory: Memory, log: Log
    ):
        self._hook, self._watch, self._log = hook, watch, log
        self._controller, self._memory = controller, memory
        self._call: concurrent.futures.Future[Any] | None = None
        self._seen_up_to = 0  # a ticket's number
        self._called_at = -math.inf
        self._fruitless = self._fruitless_when_idle = 0

    def is_due(self, newest: Ticket) -> bool:
        """A waiter that it has not been called for cuts a long pause short."""
        doublings = self._fruitless if self.has_seen(newest) else min(self._fruitless, 1)
        pause = min(_FIRST_PAUSE * 2 ** min(doublings - 1, 10), _LONGEST_PAUSE) if doublings else 0
        return time.monotonic() >= self._called_at + pause

    def has_seen(self, ticket: Ticket) -> bool:
        return ticket.number <= self._seen_up_to

    def apply(self, ticket: Ticket, loop: asyncio.AbstractEventLoop, newest: Ticket) -> None:
        """Blocks until the hook has had its turn, and memory has been read again."""
        with self._controller.lock:
            missing, was_idle = self._memory.missing(ticket), not self._memory.requests
        if not missing or (self._call is not None and not self._call.done()):
            return
        self._call = in_background("pressure", lambda: _call(self._hook, missing, loop))
        try:
            self._call.result(HOOK_SECONDS)
        except Exception as error:
            was_idle = False
            self._log.warn("pressure_hook_failed", "on_memory_pressure failed or is slow.", error)
        self._watch.sample()
        self._seen_up_to, self._called_at = max(self._seen_up_to, newest.number), time.monotonic()
        self._controller.step(lambda now: self._note(ticket, missing, was_idle, now))

    def _note(self, ticket: Ticket, missing: int, was_idle: bool, now: float) -> list[Ticket]:
        got_in = ticket.state in (State.RUNNING, State.GONE)
        if got_in or self._memory.missing(ticket) < missing:
            self._fruitless = self._fruitless_when_idle = 0
        else:
            self._fruitless += 1
            self._fruitless_when_idle += was_idle
        self._memory.may_shed_more = self._fruitless_when_idle < _CALLS_TO_BE_SURE
        return self._controller.gate.decide(now)


def _call(hook: OnPressure, missing: int, loop: asyncio.AbstractEventLoop) -> None:
    async def finish(result: Awaitable[None]) -> None:
        await result

    if inspect.isawaitable(result := hook(missing)):
        on_the_loop = asyncio.run_coroutine_threadsafe(finish(result), loop)
        while not (concurrent.futures.wait([on_the_loop], 1)[0] or loop.is_closed()):
            pass
        on_the_loop.result(0)
