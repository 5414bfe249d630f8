"""Takes the one snapshot that both eviction and the status page read."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial

from ..device import Sample
from .calls import Deadline, TimedOut, ask_in_background
from .consumers import Consumer
from .kinds import Kind, Look
from .residency import Attribution, Residency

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
