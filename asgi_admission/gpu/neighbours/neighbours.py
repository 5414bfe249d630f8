"""The package's face. One thread calls whatever blocks; any may call the rest."""

import threading
import time
from collections.abc import Callable, Collection, Iterable
from typing import Any

from ...telemetry.log import Log
from ..device import Sample
from .consumers import Consumer
from .eviction import evict
from .kinds import kind_of
from .planning import Plan, choose
from .restoring import Restorer
from .survey import Seen, Survey

PROBE_SECONDS = 1.0
EVICTION_SECONDS = 10.0
COOL_DOWN_SECONDS = 60.0


class Neighbours:
    def __init__(
        self,
        consumers: Iterable[Consumer],
        sample: Callable[[], Sample | None],
        log: Log | None = None,
    ) -> None:
        self.protected: Callable[[], Collection[str]] = tuple  # the names of live leases
        self._kinds = {consumer.name: kind_of(consumer) for consumer in consumers}
        self._log = log
        self._survey = Survey(self._kinds, sample, PROBE_SECONDS)
        self._restorer = Restorer(EVICTION_SECONDS, COOL_DOWN_SECONDS, log)
        self._cool_at = dict.fromkeys(self._kinds, 0.0)
        self._closed = threading.Event()

    def refresh(self) -> None:
        """Blocks."""
        if not self._closed.is_set():
            self._survey.refresh()

    def describe(self) -> dict[str, Any]:
        snapshot, now = self._survey.snapshot, time.monotonic()
        return {
            "consumers": {name: _describe(seen, now) for name, seen in snapshot.consumers.items()},
            "not_reclaimable_bytes": snapshot.not_reclaimable,
        }

    def processes_of(self, name: str) -> Collection[int]:
        seen = self._survey.snapshot.consumers.get(name)
        return seen.look.processes.pids if seen else ()

    def plan(self, missing: int, holder: str = "self") -> Plan:
        return self._plan(missing, holder, tried=())

    def evict_for(self, missing: Callable[[], int], holder: str = "self") -> None:
        """Blocks. It plans anew before each eviction, since any consumer may have become busy."""
        tried: list[str] = []
        while not self._closed.is_set() and missing() > 0:
            self.memory_was_needed()
            self.refresh()
            lacking = missing()
            chosen = self._plan(lacking, holder, tried).evict
            if not chosen or self._closed.is_set():
                return
            tried.append(chosen[0])
            self._evict(chosen[0], missing, lacking, holder)

    def memory_was_needed(self) -> None:
        self._restorer.last_need = time.monotonic()

    def restore_due(self) -> None:
        """Blocks."""
        if not self._closed.is_set():
            self._restorer.restore_due(self._survey.snapshot)

    def close(self) -> None:
        """Ends the wait for an eviction. Nothing is evicted or started after it."""
        self._closed.set()

    def _plan(self, missing: int, holder: str, tried: Collection[str]) -> Plan:
        now = time.monotonic()
        cooling = {name for name, at in self._cool_at.items() if now < at or name in tried}
        return choose(self._survey.snapshot, missing, holder, self.protected(), cooling)

    def _evict(self, name: str, missing: Callable[[], int], lacking: int, holder: str) -> None:
        kind, before, started = self._kinds[name], self._survey.snapshot, time.monotonic()
        outcome = evict(kind, self._survey, missing, EVICTION_SECONDS, self._closed)
        # After a success too: one that loads again at once would be evicted in a loop.
        self._cool_at[name] = time.monotonic() + COOL_DOWN_SECONDS
        self.memory_was_needed()
        if outcome.result != "failed":  # systemd goes on stopping a unit after our wait has ended
            self._restorer.note_eviction(kind, before.consumers[name].look.processes.pids)
        if self._log:
            fields = {
                "consumer": name,
                "kind": kind.consumer.kind,
                "holder": holder,
                "missing_bytes": lacking,
                "bytes_before": before.consumers[name].residency.bytes,
                "bytes_after": outcome.after.consumers[name].residency.bytes,
                "free_before": before.free,
                "free_after": outcome.after.free,
                "result": outcome.result,
                "detail": outcome.detail,
                "duration_ms": round((time.monotonic() - started) * 1000, 1),
            }
            self._log.emit("evicted", fields)


def _describe(seen: Seen, now: float) -> dict[str, object]:
    unread = seen.look.busy_failure and f"its busy signal cannot be read: {seen.look.busy_failure}"
    return {
        "kind": seen.consumer.kind,
        "resident_bytes": seen.residency.bytes,
        "reason": seen.residency.reason or unread,
        "busy": seen.look.busy,
        "idle_ms": None if seen.idle_since is None else round((now - seen.idle_since) * 1000, 1),
    }
