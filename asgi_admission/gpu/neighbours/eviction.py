"""Chooses whom to evict, evicts them one at a time, and starts stopped units again."""

import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ...config.units import folded
from ...telemetry.log import Log
from ..sample import Sample, format_size
from .calls import CallFailed, Deadline, TimedOut, ask_in_background
from .consumers import Consumer
from .kinds import kind_of
from .processes import Unit
from .survey import Seen, Snapshot, Survey


@dataclass(frozen=True, slots=True)
class EvictionPlan:
    evict: tuple[str, ...] = ()
    reason: str | None = None  # why nobody is evicted although memory is missing


def choose(
    snapshot: Snapshot, missing: int, holder: str, leases: Collection[str], cooling: Collection[str]
) -> EvictionPlan:
    if missing <= 0:
        return EvictionPlan()
    idle: dict[str, int] = {}
    spared: list[str] = []
    for name, seen in sorted(snapshot.consumers.items(), key=lambda item: item[1].idle_since or 0):
        if (held := seen.held) is None:
            spared.append(f"what {name} holds is unknown ({seen.why_unknown})")
        elif held and (why := _why_spared(seen, holder, leases, cooling)):
            spared.append(f"{name} holds {format_size(held)} but {why}")
        elif held:
            idle[name] = held
    if evict := _fewest(idle, missing):
        return EvictionPlan(evict)
    if snapshot.not_reclaimable:
        spared.append(f"processes that are not listed hold {format_size(snapshot.not_reclaimable)}")
    offer = "no consumer can be evicted"
    if idle:
        offer = f"evicting {', '.join(idle)} would free only {format_size(sum(idle.values()))}"
    return EvictionPlan(
        reason="; ".join([f"{format_size(missing)} is missing, and {offer}", *spared]) + "."
    )


def _why_spared(
    seen: Seen, holder: str, leases: Collection[str], cooling: Collection[str]
) -> str | None:
    name = folded(seen.consumer.name)
    if name == folded(holder):
        return "is the one that asks"
    if name in map(folded, leases):
        return "has a lease"
    if folded(holder) in seen.consumer.can_coexist_with:
        return f"may coexist with {holder}"
    if seen.look.busy_failure:
        return f"may be busy ({seen.look.busy_failure})"
    if seen.look.busy:
        return "is busy"
    if seen.look.is_asleep:  # a second call would turn an operator's sleep into an eviction
        return "is asleep already"
    if seen.consumer.name in cooling:
        return "is cooling down after an eviction"
    return None


def _fewest(idle: Mapping[str, int], missing: int) -> tuple[str, ...]:
    """Of the smallest sets that are enough, the one that comes first in the order of `idle`."""
    sizes = list(idle.values())

    def most(count: int, start: int) -> int:
        return sum(sorted(sizes[start:], reverse=True)[:count])

    count = next((n for n in range(1, len(sizes) + 1) if most(n, 0) >= missing), 0)
    chosen: list[str] = []
    for place, (name, size) in enumerate(idle.items()):
        if len(chosen) < count and size + most(count - len(chosen) - 1, place + 1) >= missing:
            chosen.append(name)
            missing -= size
    return tuple(chosen)


_FIRST_POLL_SECONDS = 0.01
_LAST_POLL_SECONDS = 0.25
# An unloaded process keeps its CUDA context, so not all that it held comes back. Once this share
# has, and no more has come for a tenth of the bound, it is done.
_MOST = 0.5


def _gained(name: str, before: Snapshot, after: Snapshot, fits: bool) -> int:
    """Both must show it: a consumer's figure can fall early, and a stranger can free memory."""
    held, holds = before.consumers[name].held or 0, after.consumers[name].held
    # A waiter that has started may have taken the memory already.
    if (fits and holds is not None) or before.free is None or after.free is None:
        return 0 if holds is None else held - holds
    return min(held - (holds or 0), after.free - before.free)


@dataclass(slots=True)
class _Stopped:
    unit: Unit
    restore_after: float
    pids: frozenset[int]
    not_before: float = 0


PROBE_SECONDS = 1.0
EVICTION_SECONDS = 10.0
COOL_DOWN_SECONDS = 60.0


class Neighbours:
    """One thread calls whatever blocks; any may call the rest."""

    def __init__(
        self,
        consumers: Iterable[Consumer],
        sample: Callable[[], Sample | None],
        log: Log | None = None,
        closed: threading.Event | None = None,
    ) -> None:
        """`closed` ends the wait for an eviction. Nothing is evicted or started after it."""
        self.protected: Callable[[], Collection[str]] = tuple  # the names of live leases
        self.is_observing: Callable[[], bool] = lambda: False
        self._kinds = {consumer.name: kind_of(consumer) for consumer in consumers}
        self._log = log
        self._survey = Survey(self._kinds, sample)
        self._stopped: dict[str, _Stopped] = {}
        self._last_need = time.monotonic()
        self._cool_at = dict.fromkeys(self._kinds, 0.0)
        self._closed = closed or threading.Event()

    def refresh(self) -> None:
        """Blocks."""
        if not self._closed.is_set():
            self._survey.refresh(self._kinds, Deadline(PROBE_SECONDS))

    def describe(self) -> dict[str, Any]:
        snapshot, now = self._survey.snapshot, time.monotonic()
        return {
            "consumers": {name: _describe(seen, now) for name, seen in snapshot.consumers.items()},
            "not_reclaimable_bytes": snapshot.not_reclaimable,
        }

    def processes_of(self, name: str) -> Collection[int]:
        seen = self._survey.snapshot.consumers.get(name)
        return seen.look.processes.pids if seen else ()

    def plan(self, missing: int, holder: str = "self", tried: Collection[str] = ()) -> EvictionPlan:
        now = time.monotonic()
        cooling = {name for name, at in self._cool_at.items() if now < at or name in tried}
        return choose(self._survey.snapshot, missing, holder, self.protected(), cooling)

    def evict_for(self, missing: Callable[[], int], holder: str = "self") -> None:
        """Blocks. It plans anew before each eviction, since any consumer may have become busy."""
        tried: list[str] = []
        while self._may_act() and missing() > 0:
            self.memory_was_needed()
            self.refresh()
            lacking = missing()
            chosen = self.plan(lacking, holder, tried).evict
            if not chosen or not self._may_act():
                return
            tried.append(chosen[0])
            self._evict(chosen[0], missing, lacking, holder)

    def memory_was_needed(self) -> None:
        self._last_need = time.monotonic()

    def restore_due(self) -> None:
        """Blocks."""
        for name, stopped in list(self._stopped.items()):
            running = self.processes_of(name)
            due = max(self._last_need + stopped.restore_after, stopped.not_before)
            if running and stopped.pids.isdisjoint(running):
                del self._stopped[name]  # someone else started it, so its next stop is not ours
            elif time.monotonic() >= due and self._may_act():
                self._restore(name, stopped)

    def _may_act(self) -> bool:
        return not (self._closed.is_set() or self.is_observing())

    def _restore(self, name: str, stopped: _Stopped) -> None:
        try:
            # Loading a model can take minutes.
            stopped.unit.systemctl(Deadline(EVICTION_SECONDS), "start", "--no-block")
        except CallFailed as error:
            stopped.not_before = time.monotonic() + COOL_DOWN_SECONDS
            if self._log:
                self._log.warn("restore_failed", f"{name} was not started again: {error}.", error)
        else:
            del self._stopped[name]

    def _evict(self, name: str, missing: Callable[[], int], lacking: int, holder: str) -> None:
        kind, before, started = self._kinds[name], self._survey.snapshot, time.monotonic()
        result, detail = self._unload(name, missing, EVICTION_SECONDS)
        after = self._survey.snapshot
        # After a success too: one that loads again at once would be evicted in a loop.
        self._cool_at[name] = time.monotonic() + COOL_DOWN_SECONDS
        self.memory_was_needed()
        pids, delay = before.consumers[name].look.processes.pids, kind.consumer.restore_after
        # After a timeout too: systemd goes on stopping a unit when our wait has ended.
        if kind.unit and delay is not None and result != "failed":
            self._stopped[name] = _Stopped(kind.unit, delay, pids)
        if self._log:
            fields = {
                "consumer": name,
                "kind": kind.consumer.kind,
                "holder": holder,
                "missing_bytes": lacking,
                "bytes_before": before.consumers[name].held,
                "bytes_after": after.consumers[name].held,
                "free_before": before.free,
                "free_after": after.free,
                "result": result,
                "detail": detail,
                "duration_ms": round((time.monotonic() - started) * 1000, 1),
            }
            self._log.emit("evicted", fields)

    def _unload(
        self, name: str, missing: Callable[[], int], bound: float
    ) -> tuple[str, str | None]:
        """Tells it to, and watches what comes free. Returns the event's `result` and `detail`."""
        before, deadline = self._survey.snapshot, Deadline(bound)
        held = before.consumers[name].held or 0
        # In the background, because the memory may come free long before the call returns.
        call = ask_in_background(lambda: self._kinds[name].unload(deadline))
        pause, most_gained, gained_at = _FIRST_POLL_SECONDS, 0, time.monotonic()
        while True:
            self._closed.wait(min(pause, deadline.left))
            pause = min(pause * 2, _LAST_POLL_SECONDS)
            error = call.exception() if call.done() else TimedOut()
            fits = missing() <= 0  # first, so that the figures logged are no older than the verdict
            after = self._survey.refresh([name], Deadline(PROBE_SECONDS))
            gained = _gained(name, before, after, fits)
            if gained > most_gained:
                most_gained, gained_at = gained, time.monotonic()
            settled = gained >= held * _MOST and time.monotonic() - gained_at >= bound / 10
            is_done = gained > 0 and (fits or gained >= held or settled)
            failed = error is not None and not isinstance(error, TimedOut)
            # One that unloads by exiting may not answer first.
            refused = failed and not after.consumers[name].look.processes.not_running
            if is_done or refused or deadline.passed or self._closed.is_set():
                break
        if gained > 0:
            return "freed", None
        if self._closed.is_set() and not failed:
            return "interrupted", "this server is shutting down"
        if error:
            return "failed" if failed else "timeout", str(error)
        return "unchanged", "it agreed, but no memory came free in time"


def _describe(seen: Seen, now: float) -> dict[str, object]:
    unread = seen.look.busy_failure and f"its busy signal cannot be read: {seen.look.busy_failure}"
    return {
        "kind": seen.consumer.kind,
        "resident_bytes": seen.held,
        "reason": seen.why_unknown or unread,
        "busy": seen.look.busy,
        "idle_ms": None if seen.idle_since is None else round((now - seen.idle_since) * 1000, 1),
    }
