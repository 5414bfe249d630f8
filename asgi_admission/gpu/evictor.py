"""The thread that surveys the neighbours, and evicts them for the waiters that it is given."""

import asyncio
import contextlib
import math
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from ..controller import Controller
from ..process.concurrency import in_background, running_future
from ..scheduler.ticket import State, Ticket
from ..telemetry.log import Log

if TYPE_CHECKING:
    from .neighbours import Neighbours

_SURVEY_PAUSE = 2.0
_RECENT = 0.5  # a snapshot this new is enough to see that nobody can be evicted


def holder_of(ticket: Ticket) -> str:
    return ticket.lease or "self"


class Evictor:
    def __init__(
        self,
        neighbours: "Neighbours",
        measure: Callable[[], object],
        controller: Controller,
        log: Log,
    ) -> None:
        self.neighbours = neighbours
        self.turn: Callable[[], AbstractContextManager[bool]] = lambda: contextlib.nullcontext(True)
        self._measure, self._controller, self._log = measure, controller, log
        self._wake, self._stopped = threading.Event(), threading.Event()
        self._first_survey = running_future()
        self._short: list[Ticket] = []
        self._surveyed_at = -math.inf

    def start(self) -> None:
        self._controller.observers.append(self._gate_changed)
        in_background("neighbours", self._run)

    def stop(self) -> None:
        self._stopped.set()
        self._wake.set()
        self.neighbours.close()

    async def first_survey(self) -> None:
        """It is bounded, as every survey is."""
        await asyncio.wrap_future(self._first_survey)

    def make_room_for(self, tickets: list[Ticket]) -> None:
        self._short = tickets
        self._wake.set()

    def _gate_changed(self) -> None:
        gate = self._controller.gate
        if gate.memory is not None and (gate.memory.promised or gate.has_waiters):
            self.neighbours.memory_was_needed()

    def _run(self) -> None:
        while not self._stopped.is_set():
            self._wake.clear()
            short, self._short = self._short, []
            try:
                if time.monotonic() >= self._surveyed_at + (_RECENT if short else _SURVEY_PAUSE):
                    self._survey()
                self._evict(short) if short else self.neighbours.restore_due()
            except Exception as error:
                self._log.warn("eviction_failed", "The neighbours could not be handled.", error)
            self._wake.wait(max(_RECENT, self._surveyed_at + _SURVEY_PAUSE - time.monotonic()))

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
                        self.neighbours.evict_for(self._gauge(ticket, alone), holder_of(ticket))
                return

    def _gauge(self, ticket: Ticket, alone: bool) -> Callable[[], int]:
        def still_missing() -> int:
            self._measure()
            return self._missing(ticket, alone)

        return still_missing

    def _missing(self, ticket: Ticket, alone: bool) -> int:
        gate = self._controller.gate
        with self._controller.lock:
            if gate.memory is None or not (ticket.state is State.WAITING or ticket.could_not_wait):
                return 0
            return gate.memory.missing_alone(ticket) if alone else gate.memory.missing(ticket)
