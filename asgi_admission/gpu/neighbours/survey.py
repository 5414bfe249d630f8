"""Measures what each consumer holds, in one snapshot for both eviction and the status."""

import os
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial

from ..lineage import lineage
from ..sample import Sample
from .calls import Deadline, TimedOut, ask_in_background
from .consumers import Consumer
from .kinds import Kind, Look

# A look ends itself at its deadline, and then still has to hand in what it learned.
_HAND_IN_SECONDS = 0.2


@dataclass(frozen=True, slots=True)
class Seen:
    consumer: Consumer
    look: Look
    held: int | None = None  # in bytes
    why_unknown: str | None = None
    idle_since: float | None = None


@dataclass(frozen=True, slots=True)
class Snapshot:
    consumers: Mapping[str, Seen]
    not_reclaimable: int | None = None
    free: int | None = None


class Survey:
    def __init__(self, kinds: Mapping[str, Kind], sample: Callable[[], Sample | None]) -> None:
        self._kinds, self._sample = kinds, sample
        self._asked: dict[str, Future[Look]] = {}
        look = Look.failed("it has not been measured yet")
        # Replaced whole and never changed, so any thread may read it.
        self.snapshot = Snapshot(
            {name: Seen(kind.consumer, look, None, look.failure) for name, kind in kinds.items()}
        )

    def refresh(self, names: Collection[str], deadline: Deadline) -> Snapshot:
        """Of the other consumers, only what they hold is measured again."""
        # One that is stuck where no deadline reaches, as in a DNS look-up, gets no second thread.
        started = {
            name: ask_in_background(partial(self._kinds[name].look, deadline))
            for name in names
            if name not in self._asked or self._asked[name].done()
        }
        self._asked |= started
        wait(started.values(), deadline.left + _HAND_IN_SECONDS)
        before = self.snapshot.consumers
        looks = {n: _outcome(started.get(n)) if n in names else before[n].look for n in before}
        sample, now = self._sample(), time.monotonic()
        shares = _Shares(looks, sample)
        consumers = {n: _seen(before[n], look, shares.of(n), now) for n, look in looks.items()}
        free = None if sample is None else sample.reading.free
        self.snapshot = Snapshot(consumers, shares.not_reclaimable(), free)
        return self.snapshot


def _outcome(asked: Future[Look] | None) -> Look:
    error = asked.exception() if asked and asked.done() else TimedOut()
    return asked.result() if asked and not error else Look.failed(str(error))


def _seen(before: Seen, look: Look, share: int | str, now: float) -> Seen:
    held, why_unknown = (None, share) if isinstance(share, str) else (share, None)
    # Work between two looks, or by one with no busy signal, shows only in what it leaves behind.
    grew = held is not None and before.held is not None and held > before.held
    was_used = grew or look.last_use != before.look.last_use
    since = now if was_used or before.idle_since is None else before.idle_since
    is_idle = not (look.busy or look.busy_failure or look.failure or look.processes.not_running)
    return Seen(before.consumer, look, held, why_unknown, since if is_idle else None)


class _Shares:
    """Gives each of the driver's processes to one consumer, to this server or to nobody."""

    def __init__(self, looks: Mapping[str, Look], sample: Sample | None) -> None:
        self._looks, ours = looks, set(lineage(os.getpid()))
        self._this_server = {name for name, look in looks.items() if ours & look.processes.pids}
        self._held: dict[str, list[int | None]] = {name: [] for name in looks}
        self._counted_for: dict[str, str] = {}
        self._unlisted: list[int | None] = []
        self._no_figures = sample.why_no_processes if sample else "the device cannot be read"
        listed = (sample.processes or {}) if sample else {}
        lineages = {pid: lineage(pid) for pid in listed}
        if lineages and not any(lineages.values()):
            self._no_figures = "the driver's PIDs cannot be seen here, as happens in a container"
        for pid, held in listed.items():
            self._assign(lineages[pid], held)

    def of(self, name: str) -> int | str:
        """Its bytes, or why they are unknown."""
        look, held = self._looks[name], self._held[name]
        if look.failure:
            return look.failure
        if look.reported is None and name in self._this_server:
            return "it is this server, or what started it"
        if name in self._counted_for and not held:
            return f"its memory is counted for {self._counted_for[name]}"
        if look.reported is not None or look.processes.not_running:
            return look.reported or 0
        if unknown := (None if held else look.processes.doubt) or self._no_figures:
            return unknown
        if None in held:
            return "the driver gives no figure for its process"
        return sum(filter(None, held))

    def not_reclaimable(self) -> int | None:
        if self._no_figures or None in self._unlisted:
            return None
        unlisted = sum(filter(None, self._unlisted))
        for name, look in self._looks.items():
            if unlisted and look.processes.doubt and not self._held[name]:
                # Its processes were not found, so they may be among these.
                if look.reported is None:
                    return None
                unlisted = max(unlisted - look.reported, 0)
        return unlisted

    def _assign(self, family: list[int], held: int | None) -> None:
        is_ours = os.getpid() in family
        if is_ours:  # a consumer that this server started is still a consumer
            family = family[: family.index(os.getpid())]
        claimants = [
            name
            for pid in family
            for name, look in self._looks.items()
            if pid in look.processes.pids and name not in self._this_server
        ]
        # The nearest ancestor wins, but one that reports its own figure has counted this already.
        claimants.sort(key=lambda name: self._looks[name].reported is None)
        if claimants:
            owner = claimants[0]
            self._held[owner].append(held)
            self._counted_for.update({name: owner for name in claimants if name != owner})
        elif not is_ours:
            self._unlisted.append(held)
