"""Makes room for a waiter that does not fit: first the app's own cache, then idle neighbours."""

import asyncio
import concurrent.futures
import contextlib
import inspect
import math
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from ..door import Door
from ..gate.memory import Memory
from ..gate.ticket import State, Ticket
from ..observe.log import Log
from ..threads import in_background
from .watch import Watch

if TYPE_CHECKING:
    from .neighbours import Neighbours

OnPressure = Callable[[int], Awaitable[None] | None]

HOOK_SECONDS = 10.0
_RETRY_PAUSE = 1.0  # for the same waiter
_SHORTEST_PAUSE = 0.02
_SURVEY_PAUSE = 2.0


class Relief:
    def __init__(
        self,
        watch: Watch | None,
        door: Door,
        log: Log,
        hook: OnPressure | None,
        neighbours: "Neighbours | None",
    ) -> None:
        self.neighbours = neighbours
        self.eviction_turn: Callable[[], AbstractContextManager[bool]]
        self.eviction_turn = lambda: contextlib.nullcontext(True)
        self._watch, self._door, self._log, self._hook = watch, door, log, hook
        self._wake, self._stopped = threading.Event(), threading.Event()
        self._helped: Ticket | None = None
        self._helped_at = self._surveyed_at = -math.inf
        self._turned_away: tuple[Ticket, asyncio.AbstractEventLoop] | None = None
        self._hook_call: concurrent.futures.Future[Any] | None = None

    def start(self) -> None:
        if self._hook is not None or self.neighbours is not None:
            self._door.observers.append(self._gate_changed)
            in_background("relief", self._run)

    def stop(self) -> None:
        self._stopped.set()
        self._wake.set()

    async def fresh_reading(self) -> None:
        if self._watch is not None:
            await self._watch.fresh_reading()

    def explain_refusal(self, ticket: Ticket, request_id: str | None) -> None:
        memory, neighbours = self._memory, self.neighbours
        with self._door.lock:
            reading, missing = memory.reading, memory.missing(ticket)
            promised, leased = memory.requests.promised, memory.leases.promised
        why = "No consumers are listed." if reading else "Memory cannot be read."
        if neighbours is not None and reading:
            why = neighbours.plan(missing, _holder(ticket)).reason or "No time was left to evict."
        fields = {
            "code": "insufficient_memory",
            "message": why,
            "error_type": None,
            "request_id": request_id,
            "lease": ticket.lease,
            "needed_bytes": ticket.memory,
            "missing_bytes": reading and missing,
            "free_bytes": reading and reading.free,
            "own_bytes": reading.own if reading and reading.own_is_exact else None,
            "promised_bytes": promised,
            "leased_bytes": leased,
        }
        self._log.emit("warning", fields | self.describe_neighbours())
        # With no queue there is never a waiter, and the app's cache would keep the gate shut.
        self._turned_away = (ticket, asyncio.get_running_loop())
        self._wake.set()

    def describe_neighbours(self) -> dict[str, Any]:
        if self.neighbours is not None:
            return self.neighbours.describe()
        return {"consumers": {}, "not_reclaimable_bytes": None}

    @property
    def _memory(self) -> Memory:
        assert self._door.gate.memory is not None
        return self._door.gate.memory

    def _gate_changed(self) -> None:
        gate = self._door.gate
        if gate.has_waiters and (short := gate.short_of_memory()) and short[-1] is not self._helped:
            self._wake.set()
        if self.neighbours and gate.memory and (gate.memory.promised or gate.has_waiters):
            self.neighbours.memory_was_needed()

    def _run(self) -> None:
        while not self._stopped.is_set():
            self._wake.clear()
            try:
                self._survey_if_due()
                self._relieve_if_due()
            except Exception as error:
                self._log.warn("eviction_failed", "The neighbours could not be handled.", error)
            self._stopped.wait(_SHORTEST_PAUSE)
            self._wake.wait(_RETRY_PAUSE / 2)
        if self.neighbours is not None:
            self.neighbours.close()

    def _survey_if_due(self) -> None:
        if self.neighbours is not None and time.monotonic() >= self._surveyed_at + _SURVEY_PAUSE:
            self._surveyed_at = time.monotonic()
            self.neighbours.refresh()
            self.neighbours.restore_due()

    def _relieve_if_due(self) -> None:
        turned_away, self._turned_away = self._turned_away, None
        short, is_due = self._short(), time.monotonic() >= self._helped_at + _RETRY_PAUSE
        if short and (is_due or short[-1] is not self._helped):
            self._helped = short[-1]
            self._call_hook(short[0], self._door.loop_of(short[0]))
            self._evict()
            self._helped_at = time.monotonic()
        elif turned_away is not None and not short:
            self._call_hook(*turned_away)

    def _measure(self) -> bool:
        return self._watch is not None and self._watch.sample() is not None

    def _short(self) -> list[Ticket]:
        with self._door.lock:
            return self._door.gate.short_of_memory()

    def _missing(self, ticket: Ticket, alone: bool = False) -> int:
        with self._door.lock:
            return self._memory.missing_alone(ticket) if alone else self._memory.missing(ticket)

    def _call_hook(self, ticket: Ticket, loop: asyncio.AbstractEventLoop | None) -> None:
        hook, missing = self._hook, self._missing(ticket)
        if hook is None or loop is None or not missing:
            return
        if self._hook_call is not None and not self._hook_call.done():
            return  # one call at a time, however long it takes
        was_idle = not self._memory.requests
        self._hook_call = in_background("pressure", lambda: _call(hook, missing, loop))
        try:
            self._hook_call.result(HOOK_SECONDS)
        except Exception as error:
            was_idle = False
            self._log.warn("pressure_hook_failed", "on_memory_pressure failed or is slow.", error)
        if self._measure() and was_idle and self._missing(ticket, alone=True):
            self._door.step(self._door.gate.app_has_shed_all)

    def _evict(self) -> None:
        neighbours = self.neighbours
        if neighbours is None or not self._short():
            return
        with self.eviction_turn() as is_our_turn:
            if not is_our_turn:
                return
            neighbours.refresh()
            # If it cannot be made to fit now, then at least once the running requests have ended.
            for ticket, alone in ((t, alone) for t in self._short() for alone in (False, True)):
                missing = self._missing(ticket, alone)
                if missing and neighbours.plan(missing, _holder(ticket)).evict:
                    neighbours.evict_for(self._gauge(ticket, alone), _holder(ticket))
                    return

    def _gauge(self, ticket: Ticket, alone: bool) -> Callable[[], int]:
        def still_missing() -> int:
            self._measure()
            waits = ticket.state is State.WAITING and not self._stopped.is_set()
            return self._missing(ticket, alone) if waits else 0

        return still_missing


def _holder(ticket: Ticket) -> str:
    return ticket.lease or "self"


def _call(hook: OnPressure, missing: int, loop: asyncio.AbstractEventLoop) -> None:
    async def finish(result: Awaitable[None]) -> None:
        await result

    if inspect.isawaitable(result := hook(missing)):
        on_the_loop = asyncio.run_coroutine_threadsafe(finish(result), loop)
        while not (concurrent.futures.wait([on_the_loop], 1)[0] or loop.is_closed()):
            pass
        on_the_loop.result(0)
