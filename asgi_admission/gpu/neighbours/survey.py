"""Measures what each consumer holds, in one snapshot for both eviction and the status."""

import os
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial

from ..lineage import lineage
from ..sample import Sample
from .calls import Deadline, TimedOut, ask_in_background
from .consumers import Consumer
from .kinds import Kind, Look


@dataclass(frozen=True, slots=True)
class Residency:
    bytes: int | None
    reason: str | None = None  # why it is unknown


class Attribution:
    def __init__(self, looks: Mapping[str, Look], sample: Sample | None) -> None:
        self._looks = looks
        self._ours = frozenset(lineage(os.getpid()))
        self._held: dict[str, list[int | None]] = {name: [] for name in looks}
        self._counted_for: dict[str, str] = {}
        self._unlisted: list[int | None] = []
        self._no_figures: str | None = None
        if sample is None:
            self._no_figures = "the device cannot be read"
        elif sample.processes is None:
            self._no_figures = sample.why_no_processes or "there are no figures for each process"
        else:
            lineages = {pid: lineage(pid) for pid in sample.processes}
            if lineages and not any(lineages.values()):
                self._no_figures = (
                    "the driver's PIDs cannot be seen from here, as happens in a container"
                )
            for pid, held in sample.processes.items():
                self._assign(lineages[pid], held)

    def of(self, name: str) -> Residency:
        look, held = self._looks[name], self._held[name]
        if look.failure:
            return Residency(None, look.failure)
        if look.reported is None and self._is_this_server(look):
            return Residency(None, "it is this server, or what started it")
        if name in self._counted_for and not held:
            return Residency(None, f"its memory is counted for {self._counted_for[name]}")
        if look.reported is not None:
            return Residency(look.reported)
        if look.processes.not_running:
            return Residency(0)
        if unknown := (None if held else look.processes.doubt) or self._no_figures:
            return Residency(None, unknown)
        if None in held:
            return Residency(None, "the driver gives no figure for its process")
        return Residency(sum(filter(None, held)))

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

    def _is_this_server(self, look: Look) -> bool:
        return not self._ours.isdisjoint(look.processes.pids)

    def _assign(self, family: list[int], held: int | None) -> None:
        is_ours = os.getpid() in family
        if is_ours:  # a consumer that this server started is still a consumer
            family = family[: family.index(os.getpid())]
        claimants = [
            name
            for pid in family
            for name, look in self._looks.items()
            if pid in look.processes.pids and not self._is_this_server(look)
        ]
        # The nearest ancestor wins, but one that reports its own figure has counted this already.
        claimants.sort(key=lambda name: self._looks[name].reported is None)
        if claimants:
            owner = claimants[0]
            self._held[owner].append(held)
            self._counted_for.update({name: owner for name in claimants if name != owner})
        elif not is_ours:
            self._unlisted.append(held)


# A look ends itself at its deadline, and then still has to hand in what it learned.
_HAND_IN_SECONDS = 0.2


@dataclass(frozen=True, slots=True)
class Seen:
    consumer: Consumer
    look: Look
    residency: Residency
    idle_since: float | None = None


@dataclass(frozen=True, slots=True)
class Snapshot:
    consumers: Mapping[str, Seen]
    not_reclaimable: int | None = None
    free: int | None = None


class Survey:
    def __init__(
        self, kinds: Mapping[str, Kind], sample: Callable[[], Sample | None], seconds: float
    ) -> None:
        self._kinds = kinds
        self._sample = sample
        self._seconds = seconds
        self._asked: dict[str, Future[Look]] = {}
        why = "it has not been measured yet"
        # Replaced whole and never changed, so any thread may read it.
        self.snapshot = Snapshot(
            {n: Seen(k.consumer, Look.failed(why), Residency(None, why)) for n, k in kinds.items()}
        )

    def refresh(self, only: str | None = None) -> Snapshot:
        before = self.snapshot.consumers
        looks = {name: seen.look for name, seen in before.items()}
        looks |= self._look_at(list(self._kinds) if only is None else [only])
        sample, now = self._sample(), time.monotonic()
        attribution = Attribution(looks, sample)
        consumers = {
            name: _seen(before[name], look, attribution.of(name), now)
            for name, look in looks.items()
        }
        free = None if sample is None else sample.reading.free
        self.snapshot = Snapshot(consumers, attribution.not_reclaimable(), free)
        return self.snapshot

    def _look_at(self, names: list[str]) -> dict[str, Look]:
        deadline = Deadline(self._seconds)
        # One that is stuck where no deadline reaches, as in a DNS look-up, gets no second thread.
        started = {
            name: ask_in_background(partial(self._kinds[name].look, deadline))
            for name in names
            if name not in self._asked or self._asked[name].done()
        }
        self._asked |= started
        wait(started.values(), deadline.left + _HAND_IN_SECONDS)
        return {name: _outcome(started.get(name)) for name in names}


def _outcome(asked: Future[Look] | None) -> Look:
    if asked is None or not asked.done():
        return Look.failed(str(TimedOut()))
    error = asked.exception()
    return Look.failed(str(error)) if error else asked.result()


def _seen(before: Seen, look: Look, residency: Residency, now: float) -> Seen:
    if look.busy or look.busy_failure or look.failure or look.processes.not_running:
        return Seen(before.consumer, look, residency)
    # Work between two looks, or by one with no busy signal, shows only in what it leaves behind.
    held, held_before = residency.bytes, before.residency.bytes
    grew = held is not None and held_before is not None and held > held_before
    was_used = grew or look.last_use != before.look.last_use
    since = now if was_used or before.idle_since is None else before.idle_since
    return Seen(before.consumer, look, residency, since)
