"""Makes room for a waiter that does not fit: first the app's own cache, then idle neighbours."""

import asyncio
import threading
from typing import Any

from ..controller import Controller
from ..process.concurrency import in_background
from ..scheduler.memory import Memory
from ..scheduler.ticket import Ticket
from ..telemetry.log import Log
from .evictor import Evictor, holder_of
from .pressure import OnPressure, Pressure
from .watch import Watch

_SHORTEST_PAUSE = 0.02
_RETRY_PAUSE = 0.1


def describe_neighbours(evictor: Evictor | None) -> dict[str, Any]:
    if evictor is None:
        return {"consumers": {}, "not_reclaimable_bytes": None}
    return evictor.neighbours.describe()


class Relief:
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
        self._pressure = Pressure(hook, watch, controller, memory, log) if hook else None
        self._evictor = evictor
        self._wake, self._stopped = threading.Event(), threading.Event()
        self._turned_away: tuple[Ticket, asyncio.AbstractEventLoop] | None = None
        self._is_busy = False

    def start(self) -> None:
        if self._pressure is not None or self._evictor is not None:
            self._controller.observers.append(self._gate_changed)
            in_background("relief", self._run)

    def stop(self) -> None:
        self._stopped.set()
        self._wake.set()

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
        if gate.has_waiters and not self._is_busy and gate.queue.short_of_memory():
            self._wake.set()

    def _run(self) -> None:
        while not self._stopped.wait(_SHORTEST_PAUSE):
            self._wake.clear()
            try:
                self._relieve()
            except Exception as error:
                self._log.warn("pressure_hook_failed", "No room could be made.", error)
            self._wake.wait(_RETRY_PAUSE if self._is_busy else None)

    def _relieve(self) -> None:
        with self._controller.lock:
            short = [
                (t, self._controller.loop_of(t))
                for t in self._controller.gate.queue.short_of_memory()
            ]
            self._is_busy = bool(short)
        turned_away, self._turned_away = self._turned_away, None
        short += [turned_away] if turned_away else []
        if self._pressure is not None and short:
            ticket, loop = short[0]
            if not self._pressure.is_due(short[-1][0]):
                self._turned_away = self._turned_away or turned_away
                self._is_busy = True
                short = [each for each in short if self._pressure.has_seen(each[0])]
            elif loop is not None:
                self._pressure.apply(ticket, loop, newest=short[-1][0])
        if self._evictor is not None and short:
            self._evictor.make_room_for([ticket for ticket, _ in short])
