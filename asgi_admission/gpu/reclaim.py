"""Makes room for a waiter that does not fit: first the app's own cache, then idle neighbours."""

import asyncio
import concurrent.futures
import contextlib
import functools
import inspect
import math
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from ..controller import Controller
from ..gate.memory import Memory
from ..gate.ticket import Ticket, TicketState
from ..host.concurrency import in_background, running_future
from ..telemetry.log import Log
from .sample import format_size
from .watch import Watch

if TYPE_CHECKING:
    from .neighbours import Consumer

OnPressure = Callable[[int], Awaitable[None] | None]

HOOK_SECONDS = 10.0
_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 30.0
_CALLS_TO_BE_SURE = 3  # that it has nothing more to free


def _call(hook: OnPressure, missing: int, loop: asyncio.AbstractEventLoop) -> None:
    async def finish(result: Awaitable[None]) -> None:
        await result

    if inspect.isawaitable(result := hook(missing)):
        on_the_loop = asyncio.run_coroutine_threadsafe(finish(result), loop)
        while not (concurrent.futures.wait([on_the_loop], 1)[0] or loop.is_closed()):
            pass
        on_the_loop.result(0)


_SURVEY_PAUSE = 2.0
_RECENT = 0.5  # a snapshot this new is enough to see that nobody can be evicted


def holder_of(ticket: Ticket) -> str:
    return ticket.lease or "self"


class Evictor:
    """The thread that surveys the neighbours, and evicts them for the waiters it is given."""

    def __init__(
        self, consumers: "Sequence[Consumer]", watch: Watch, controller: Controller, log: Log
    ) -> None:
        from .neighbours import Neighbours

        self.neighbours = Neighbours(consumers, watch.sample, log, watch.threads.stopped)
        self.neighbours.is_observing = lambda: controller.gate.rules.observes
        self.turn: Callable[[], AbstractContextManager[bool]] = lambda: contextlib.nullcontext(True)
        self._watch, self._controller, self._log = watch, controller, log
        self._wake = threading.Event()
        self._first_survey = running_future()
        self._short: list[Ticket] = []
        self._surveyed_at = -math.inf

    def start(self) -> None:
        self._controller.observers.append(self._gate_changed)
        self._watch.threads.repeat("neighbours", self._step, self._wake)

    async def first_survey(self) -> None:
        """It is bounded, as every survey is."""
        await asyncio.wrap_future(self._first_survey)

    def make_room_for(self, tickets: list[Ticket]) -> None:
        self._short = tickets
        self._wake.set()

    def _gate_changed(self) -> None:
        memory = self._controller.limits.memory
        if memory is not None and (memory.promised or self._controller.gate.has_waiters):
            self.neighbours.memory_was_needed()

    def _step(self) -> float:
        short, self._short = self._short, []
        try:
            if time.monotonic() >= self._surveyed_at + (_RECENT if short else _SURVEY_PAUSE):
                self._survey()
            self._evict(short) if short else self.neighbours.restore_due()
        except Exception as error:
            self._log.warn("eviction_failed", "The neighbours could not be handled.", error)
        return max(_RECENT, self._surveyed_at + _SURVEY_PAUSE - time.monotonic())

    def _survey(self) -> None:
        self._surveyed_at = time.monotonic()
        try:
            self.neighbours.refresh()
        finally:
            if not self._first_survey.done():
                self._first_survey.set_result(None)

    def _evict(self, short: list[Ticket]) -> None:
        # If it cannot be made to fit now, then at least once the running requests have ended.
        for ticket, alone in ((ticket, alone) for ticket in short for alone in (False, True)):
            missing = self._missing(ticket, alone)
            if missing and self.neighbours.plan(missing, holder_of(ticket)).evict:
                with self.turn() as is_our_turn:
                    if is_our_turn:
                        still_missing = functools.partial(self._measured, ticket, alone)
                        self.neighbours.evict_for(still_missing, holder_of(ticket))
                return

    def _measured(self, ticket: Ticket, alone: bool) -> int:
        self._watch.sample()
        return self._missing(ticket, alone)

    def _missing(self, ticket: Ticket, alone: bool) -> int:
        memory = self._controller.limits.memory
        with self._controller.lock:
            if memory is None or not (ticket.state is TicketState.WAITING or ticket.could_not_wait):
                return 0
            return memory.missing_alone(ticket) if alone else memory.missing(ticket)


_SHORTEST_PAUSE = 0.02
_RETRY_PAUSE = 0.1


def describe_neighbours(evictor: Evictor | None) -> dict[str, Any]:
    if evictor is None:
        return {"consumers": {}, "not_reclaimable_bytes": None}
    return evictor.neighbours.describe()


class Reclaimer:
    """The thread that calls `on_memory_pressure`, and hands who is still short to the Evictor."""

    def __init__(
        self,
        watch: Watch,
        controller: Controller,
        memory: Memory,
        log: Log,
        hook: OnPressure | None,
        evictor: Evictor | None,
    ) -> None:
        self.fresh_reading = watch.fresh_reading
        self._watch, self._controller, self._memory, self._log = watch, controller, memory, log
        self._hook, self._evictor = hook, evictor
        self._wake = threading.Event()
        self._turned_away: tuple[Ticket, asyncio.AbstractEventLoop] | None = None
        self._is_busy = False
        self._call: concurrent.futures.Future[None] | None = None  # the hook's last
        self._called_for, self._called_at = 0, -math.inf  # up to this number of a ticket
        self._fruitless = self._fruitless_when_idle = 0

    def start(self) -> None:
        if self._hook is not None or self._evictor is not None:
            self._controller.observers.append(self._gate_changed)
            self._watch.threads.repeat("reclaim", self._step, self._wake, _SHORTEST_PAUSE)

    def note_refusal(self, ticket: Ticket, request_id: str | None) -> None:
        if ticket.refusal == "insufficient_memory":
            self._log.emit("warning", self._explanation(ticket, request_id))
        # It will not be a waiter, and if room were made only for those, it would never get in.
        shedding_helps = ticket.refusal == "too_large" and self._memory.fits_an_empty_card(ticket)
        if ticket.could_not_wait or shedding_helps:
            self._turned_away = (ticket, asyncio.get_running_loop())
            self._wake.set()

    def _explanation(self, ticket: Ticket, request_id: str | None) -> dict[str, Any]:
        memory, sample = self._memory, self._watch.latest
        with self._controller.lock:
            reading, missing = memory.reading, self._memory.missing(ticket)
            promised, leased = memory.requests.promised, memory.leases.promised
        why = "No consumers are listed." if reading else "Memory cannot be read."
        if self._evictor is not None and reading:
            why = self._evictor.neighbours.plan(missing, holder_of(ticket)).reason or (
                "It could not wait, so room is being made for its next try."
                if ticket.could_not_wait
                else "Its wait ended before room was made."
            )
        if ticket.lease is not None and reading and reading.reusable:
            cached = format_size(reading.reusable)
            why += f" This server has cached {cached}, which a lease cannot use."
        return {
            "code": "insufficient_memory",
            "message": why,
            "error_type": None,
            "request_id": request_id,
            "lease": ticket.lease,
            "card": sample.cards[0].id if sample else None,
            "needed_bytes": ticket.claim.memory,
            "missing_bytes": reading and missing,
            "free_bytes": reading and reading.free,
            "own_bytes": reading.own if reading and reading.own_is_exact else None,
            "promised_bytes": promised,
            "leased_bytes": leased,
            **describe_neighbours(self._evictor),
        }

    def _gate_changed(self) -> None:
        gate = self._controller.gate
        if gate.has_waiters and not self._is_busy and self._memory.short_of_memory():
            self._wake.set()

    def _step(self) -> float | None:
        try:
            self._reclaim()
        except Exception as error:
            self._log.warn("pressure_hook_failed", "No room could be made.", error)
        return _RETRY_PAUSE if self._is_busy else None

    def _reclaim(self) -> None:
        with self._controller.lock:
            short = [(t, self._controller.loop_of(t)) for t in self._memory.short_of_memory()]
            self._is_busy = bool(short)
        turned_away, self._turned_away = self._turned_away, None
        short += [turned_away] if turned_away else []
        if self._controller.gate.rules.observes:
            return
        if self._hook is not None and short:
            (ticket, loop), newest = short[0], short[-1][0].number
            if not self._is_hook_due(newest):
                self._turned_away = self._turned_away or turned_away
                self._is_busy = True
                short = [each for each in short if each[0].number <= self._called_for]
            elif loop is not None:
                self._call_hook(self._hook, ticket, loop, newest)
        if self._evictor is not None and short:
            self._evictor.make_room_for([ticket for ticket, _ in short])

    def _is_hook_due(self, newest: int) -> bool:
        """Less often while it frees nothing, but a waiter that is new cuts a long pause short."""
        doublings = min(self._fruitless, 11 if newest <= self._called_for else 1)
        pause = min(_FIRST_PAUSE * 2 ** (doublings - 1), _LONGEST_PAUSE) if doublings else 0
        return time.monotonic() >= self._called_at + pause

    def _call_hook(
        self, hook: OnPressure, ticket: Ticket, loop: asyncio.AbstractEventLoop, newest: int
    ) -> None:
        """Blocks until it has had its turn, and memory has been read again."""
        with self._controller.lock:
            missing, was_idle = self._memory.missing(ticket), not self._memory.requests
        if not missing or (self._call is not None and not self._call.done()):
            return
        self._call = in_background("pressure", lambda: _call(hook, missing, loop))
        try:
            self._call.result(HOOK_SECONDS)
        except Exception as error:
            was_idle = False
            self._log.warn("pressure_hook_failed", "on_memory_pressure failed or is slow.", error)
        self._watch.sample()
        self._called_for, self._called_at = max(self._called_for, newest), time.monotonic()
        with self._controller.lock:
            got_in = ticket.state in (TicketState.RUNNING, TicketState.GONE)
            if got_in or self._memory.missing(ticket) < missing:
                self._fruitless = self._fruitless_when_idle = 0
            else:
                self._fruitless += 1
                self._fruitless_when_idle += was_idle
            self._memory.may_shed_more = self._fruitless_when_idle < _CALLS_TO_BE_SURE
            self._controller.step(self._controller.gate.decide)
