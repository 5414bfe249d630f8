"""Starts again the units that were stopped for memory that is no longer needed."""

import time
from dataclasses import dataclass

from ...telemetry.log import Log
from .calls import CallFailed, Deadline
from .kinds import Kind, Systemd
from .survey import Snapshot
from .units import Unit


@dataclass(slots=True)
class _Stopped:
    unit: Unit
    restore_after: float
    pids: frozenset[int]
    not_before: float = 0


class Restorer:
    def __init__(self, bound: float, retry_after: float, log: Log | None) -> None:
        self._bound = bound
        self._retry_after = retry_after
        self._log = log
        self._stopped: dict[str, _Stopped] = {}
        self.last_need = time.monotonic()

    def note_eviction(self, kind: Kind, pids: frozenset[int]) -> None:
        if isinstance(kind, Systemd) and kind.consumer.restore_after is not None:
            stopped = _Stopped(kind.unit, kind.consumer.restore_after, pids)
            self._stopped[kind.consumer.name] = stopped

    def restore_due(self, snapshot: Snapshot) -> None:
        for name, stopped in list(self._stopped.items()):
            running = snapshot.consumers[name].look.processes.pids
            due = max(self.last_need + stopped.restore_after, stopped.not_before)
            if running and running.isdisjoint(stopped.pids):
                del self._stopped[name]  # someone else started it, so its next stop is not ours
            elif time.monotonic() >= due:
                self._start(name, stopped)

    def _start(self, name: str, stopped: _Stopped) -> None:
        try:
            stopped.unit.start(Deadline(self._bound))
        except CallFailed as error:
            stopped.not_before = time.monotonic() + self._retry_after
            if self._log:
                self._log.warn("restore_failed", f"{name} was not started again: {error}.", error)
        else:
            del self._stopped[name]
