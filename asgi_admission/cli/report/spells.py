"""Finds the spells in which the server was slow, and who held the permits meanwhile.

Totals cannot show this: a tenant that filled the server for five minutes is small in a day's log.
A stretch is slow if a request was slow to start, or if tokens came slowly. Behind a limit a crowd
shows as the first, and with no limit as the second.
"""

import heapq
import math
import statistics
from collections.abc import Iterable
from datetime import datetime

from msgspec import Struct

from ...telemetry.entries import LoggedRequest, utc
from .selection import Selection
from .timeline import Slots

_LISTED_SPELLS = 3
# A slow delay is both of these.
_SLOW_DELAY_MS = 2000
_TIMES_THE_USUAL_DELAY = 4
# Slow tokens take this much longer than usual, for more than a request or two.
_TIMES_THE_USUAL_TOKEN = 1.75
_ENOUGH_REQUESTS = 3
_ENOUGH_TOKENS = 20  # for a plain reply's running time to tell how long one took
_LULL_SECONDS = 15  # a shorter one does not end a spell
_MAX_SLOTS_PER_REQUEST = 64  # which bounds the work for each line
_KEPT_TENANTS = 8  # for each slot


class Spell(Struct):
    start: datetime
    end: datetime
    max_delay_ms: float
    tpot_ms: float | None
    usual_tpot_ms: float | None
    tenant: str | None
    share: float | None


class _Slot(Struct, gc=False):
    delay_ms: float = 0  # from arrival to the first token, or to the end of the wait if none came
    max_delay_ms: float = 0
    running_ms: float = 0
    running_ms_by_tenant: dict[str | None, float] = {}
    # Of the requests whose time for a token is known.
    timed_requests: int = 0
    timed_ms: float = 0
    tokens: float = 0

    @property
    def ms_per_token(self) -> float | None:
        return round(self.timed_ms / self.tokens, 1) if self.tokens else None

    def merge(self, other: "_Slot") -> None:
        self.delay_ms += other.delay_ms
        self.max_delay_ms = max(self.max_delay_ms, other.max_delay_ms)
        self.running_ms += other.running_ms
        self.timed_requests += other.timed_requests
        self.timed_ms += other.timed_ms
        self.tokens += other.tokens
        for tenant, ms in other.running_ms_by_tenant.items():
            self.running_ms_by_tenant[tenant] = self.running_ms_by_tenant.get(tenant, 0) + ms
        self.forget_small_tenants()

    def forget_small_tenants(self) -> None:
        """Misra and Gries's summary: no tenant is short by over an eighth of the slot's total."""
        if len(by_tenant := self.running_ms_by_tenant) > 2 * _KEPT_TENANTS:
            floor = sorted(by_tenant.values())[-_KEPT_TENANTS]
            self.running_ms_by_tenant = {t: ms - floor for t, ms in by_tenant.items() if ms > floor}


class Spells:
    def __init__(self, selection: Selection) -> None:
        self._since = selection.since.timestamp() if selection.since else -math.inf
        self._until = selection.until.timestamp() if selection.until else math.inf
        self._slots = Slots(_Slot, (2**n for n in range(64)))

    def add_delays(self, requests: list[LoggedRequest]) -> None:
        for request in requests:
            delay_ms = (request.queue_ms or 0) + (request.ttft_ms or 0)
            # A shorter one is neither slow, nor raises what counts as slow.
            if delay_ms * _TIMES_THE_USUAL_DELAY > _SLOW_DELAY_MS and request.arrived_at:
                for slot, ms in self._spread(request.arrived_at, delay_ms):
                    slot.delay_ms += ms
                    if delay_ms > slot.max_delay_ms:
                        slot.max_delay_ms = delay_ms

    def add_running(self, requests: list[LoggedRequest]) -> None:
        for request in requests:
            if not (running_ms := request.running_ms) or request.logged_at is None:
                continue
            tenant, token_ms = request.tenant, request.ms_per_token
            if token_ms is None and request.whole_output >= _ENOUGH_TOKENS:
                token_ms = running_ms / request.whole_output
            for slot, ms in self._spread(request.logged_at - running_ms / 1000, running_ms):
                slot.running_ms += ms
                if tenant in slot.running_ms_by_tenant:
                    slot.running_ms_by_tenant[tenant] += ms
                else:
                    slot.running_ms_by_tenant[tenant] = ms
                    slot.forget_small_tenants()
                if token_ms:
                    slot.timed_requests += 1
                    slot.timed_ms += ms
                    slot.tokens += ms / token_ms

    def worst(self) -> list[Spell]:
        """Those that cost the most time in all, in the order of time."""
        self._slots.make_room()
        slots = self._slots.by_index
        usual_delay = _median(slot.max_delay_ms for slot in slots.values()) or 0
        usual_token = _median(slot.ms_per_token for slot in slots.values())

        def is_slow(slot: _Slot) -> bool:
            if slot.max_delay_ms >= max(_SLOW_DELAY_MS, _TIMES_THE_USUAL_DELAY * usual_delay):
                return True
            if not usual_token or slot.timed_requests < _ENOUGH_REQUESTS:
                return False
            return (slot.ms_per_token or 0) >= _TIMES_THE_USUAL_TOKEN * usual_token

        def ms_lost(run: range) -> float:
            whole = self._joined(run)
            return whole.delay_ms + max(0, whole.timed_ms - whole.tokens * (usual_token or 0))

        runs: list[range] = []
        for index in sorted(index for index, slot in slots.items() if is_slow(slot)):
            goes_on = runs and (index - runs[-1].stop) * self._slots.seconds <= _LULL_SECONDS
            runs.append(range(runs.pop().start if goes_on else index, index + 1))
        worst = sorted(heapq.nlargest(_LISTED_SPELLS, runs, key=ms_lost), key=min)
        return [self._spell(run, usual_token) for run in worst]

    def _joined(self, run: range) -> _Slot:
        whole = _Slot()
        for index in run:
            whole.merge(self._slots.by_index[index])
        return whole

    def _spell(self, run: range, usual_token_ms: float | None) -> Spell:
        whole = self._joined(run)
        by_tenant = whole.running_ms_by_tenant
        tenant = min(by_tenant, key=lambda name: (-by_tenant[name], name or ""), default=None)
        return Spell(
            start=utc(run.start * self._slots.seconds),
            end=utc(run.stop * self._slots.seconds),
            max_delay_ms=round(whole.max_delay_ms, 1),
            tpot_ms=whole.ms_per_token,
            usual_tpot_ms=usual_token_ms,
            tenant=tenant,
            share=round(by_tenant[tenant] / whole.running_ms, 3) if by_tenant else None,
        )

    def _spread(self, start: float, ms: float) -> list[tuple[_Slot, float]]:
        """Each slot that a stretch touches, and how many of its milliseconds lie there."""
        slots, end = self._slots, start + ms / 1000
        index = math.floor(start / slots.seconds)
        is_selected = self._since <= start and end <= self._until
        if is_selected and end <= (index + 1) * slots.seconds and index in slots.by_index:
            return [(slots.by_index[index], ms)]  # as nearly all do, in a long log
        start, end = max(start, self._since), min(end, self._until)
        if start >= end:
            return []
        slots.make_room(least_seconds=(end - start) / _MAX_SLOTS_PER_REQUEST)
        length = slots.seconds
        return [
            (slots.by_index[i], 1000 * (min(end, (i + 1) * length) - max(start, i * length)))
            for i in range(math.floor(start / length), math.ceil(end / length))
        ]


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median_low(known) if known else None
