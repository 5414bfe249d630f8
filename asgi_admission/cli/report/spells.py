"""Finds the spells in which requests were slow to start, and who held the permits meanwhile.

Totals cannot show this: a tenant that filled the server for five minutes is small in a day's log.
"""

import heapq
import math
import statistics
from collections import Counter
from collections.abc import Iterator
from datetime import datetime

from msgspec import Struct, field

from .entry import Entry, utc

_LISTED_SPELLS = 3
# A slow delay is both of these.
_SLOW_MS = 2000
_TIMES_THE_USUAL = 4
_LULL_MS = 15_000  # a shorter one does not end a spell
_MAX_SLOTS = 2000
_MAX_SLOTS_PER_REQUEST = 64  # which bounds the work for each line
_KEPT_TENANTS = 16  # for each slot


class Spell(Struct):
    start: datetime
    end: datetime
    max_delay_ms: float
    tenant: str | None
    share: float | None


class _Slot(Struct):
    """What went on in a stretch of time. Times are whole milliseconds, so that sums are exact."""

    delay: int = 0
    max_delay: int = 0
    running: int = 0
    by_tenant: Counter[str] = field(default_factory=Counter)

    def add(self, other: "_Slot") -> None:
        self.delay += other.delay
        self.max_delay = max(self.max_delay, other.max_delay)
        self.running += other.running
        self.by_tenant.update(other.by_tenant)

    def trim(self) -> None:
        """Misra and Gries's summary: no tenant is short by over a sixteenth of the slot's total."""
        if len(self.by_tenant) > 2 * _KEPT_TENANTS:
            floor = sorted(self.by_tenant.values())[-_KEPT_TENANTS]
            self.by_tenant = Counter(
                {t: ms - floor for t, ms in self.by_tenant.items() if ms > floor}
            )


class Spells:
    """A delay runs from arrival to the first token, or to the end of the wait if there was none."""

    def __init__(self, since: datetime | None, until: datetime | None) -> None:
        self._since = since.timestamp() * 1000 if since else -math.inf
        self._until = until.timestamp() * 1000 if until else math.inf
        self._length = 1000
        self._slots: dict[int, _Slot] = {}

    def add_delay(self, request: Entry) -> None:
        delay = round((request.queue_ms or 0) + (request.ttft_ms or 0))
        if (arrived_at := request.happened_at) is not None:
            for slot, ms in self._spread(round(arrived_at * 1000), delay):
                slot.delay += ms
                slot.max_delay = max(slot.max_delay, delay)

    def add_running(self, request: Entry) -> None:
        running = round(request.running_ms or 0)
        if (ended_at := request.logged_at) is not None:
            tenant = request.tenant or ""
            for slot, ms in self._spread(round(ended_at * 1000) - running, running):
                slot.running += ms
                slot.by_tenant[tenant] = slot.by_tenant.get(tenant, 0) + ms
                slot.trim()

    def worst(self) -> list[Spell]:
        """Those with the most delay in all, in the order of time."""
        self._make_room(0)
        delays = [slot.max_delay for slot in self._slots.values()]
        least = max(_SLOW_MS, _TIMES_THE_USUAL * statistics.median_low(delays or [0]))
        runs: list[range] = []
        for index in sorted(i for i, slot in self._slots.items() if slot.max_delay >= least):
            goes_on = runs and (index - runs[-1].stop) * self._length <= _LULL_MS
            runs.append(range(runs.pop().start if goes_on else index, index + 1))
        wholes = [(run, self._joined(run)) for run in runs]
        worst = heapq.nlargest(_LISTED_SPELLS, wholes, key=lambda pair: pair[1].delay)
        return sorted((self._spell(*pair) for pair in worst), key=lambda spell: spell.start)

    def _joined(self, run: range) -> _Slot:
        whole = _Slot()
        for index in run:
            whole.add(self._slots.get(index) or _Slot())
        return whole

    def _spell(self, run: range, whole: _Slot) -> Spell:
        tenant, ms = max(sorted(whole.by_tenant.items()), key=lambda pair: pair[1], default=("", 0))
        start, end = (utc(index * self._length / 1000) for index in (run.start, run.stop))
        share = round(ms / whole.running, 3) if ms else None
        return Spell(start, end, whole.max_delay, tenant or None, share)

    def _spread(self, start: int, length: int) -> Iterator[tuple[_Slot, int]]:
        """Each slot that a stretch touches, and how much of the stretch lies in it."""
        start, end = int(max(start, self._since)), int(min(start + length, self._until))
        self._make_room(end - start)
        while start < end:
            index = start // self._length
            if (slot := self._slots.get(index)) is None:
                slot = self._slots[index] = _Slot()
            stop = min(end, (index + 1) * self._length)
            yield slot, stop - start
            start = stop

    def _make_room(self, for_ms: int) -> None:
        while len(self._slots) > _MAX_SLOTS or for_ms > _MAX_SLOTS_PER_REQUEST * self._length:
            finer, self._slots, self._length = self._slots, {}, 2 * self._length
            for index, part in finer.items():
                slot = self._slots.setdefault(index // 2, _Slot())
                slot.add(part)
                slot.trim()
