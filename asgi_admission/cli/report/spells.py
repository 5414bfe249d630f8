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

from msgspec import Struct, msgpack

from ...telemetry.entries import LoggedRequest, utc
from .counters import Tally, temporary_database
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
    # Of the requests whose time for a token is known.
    requests: int = 0
    running_ms: float = 0
    tokens: float = 0

    @property
    def ms_per_token(self) -> float | None:
        return round(self.running_ms / self.tokens, 1) if self.tokens else None

    def merge(self, other: "_Slot") -> None:
        self.delay_ms += other.delay_ms
        self.max_delay_ms = max(self.max_delay_ms, other.max_delay_ms)
        self.requests += other.requests
        self.running_ms += other.running_ms
        self.tokens += other.tokens


class _Share(Struct, gc=False):
    tenant: str
    seconds: float = 0


class _Runs:
    """Who ran when. It is kept on disk, since the spells are known only at the log's end."""

    def __init__(self) -> None:
        self._database = temporary_database()
        self._database.execute("CREATE TABLE batches (first, last, runs)")

    def add(self, requests: list[LoggedRequest]) -> None:
        runs = [
            (r.logged_at - r.running_ms / 1000, r.logged_at, r.tenant)
            for r in requests
            if r.running_ms and r.logged_at
        ]
        if runs:
            span = min([run[0] for run in runs]), max([run[1] for run in runs])
            insert = "INSERT INTO batches VALUES (?, ?, ?)"
            self._database.execute(insert, (*span, msgpack.encode(runs)))

    def heaviest(self, since: float, until: float) -> tuple[str | None, float | None]:
        """The tenant that ran the most in this time, and its share."""
        shares, total = Tally(_Share, key_fields=1), 0.0
        query = "SELECT runs FROM batches WHERE first < ? AND last > ?"
        for (runs,) in self._database.execute(query, (until, since)):
            for start, end, tenant in msgpack.decode(runs):
                if (seconds := min(end, until) - max(start, since)) > 0:
                    shares.rows.setdefault(tenant, _Share(tenant or "")).seconds += seconds
                    total += seconds
            shares.make_room()
        if not shares.finish():
            return None, None
        most = next(shares.select("ORDER BY seconds DESC, tenant LIMIT 1"))
        return most.tenant or None, round(most.seconds / total, 3)


class Spells:
    def __init__(self) -> None:
        self._slots = Slots(_Slot, (2**n for n in range(64)))
        self._runs = _Runs()

    def add(self, selected: list[LoggedRequest], among: list[LoggedRequest]) -> None:
        self._runs.add(among)  # whoever slowed those selected may be another
        for request in selected:
            if (arrived_at := request.arrived_at) is None:
                continue
            delay_ms = (request.queue_ms or 0) + (request.ttft_ms or 0)
            running_ms, token_ms = request.running_ms or 0, request.ms_per_token
            if token_ms is None and request.whole_output >= _ENOUGH_TOKENS:
                token_ms = running_ms / request.whole_output
            for slot, delayed, ran in self._spread(request, arrived_at, delay_ms, running_ms):
                if delayed:
                    slot.delay_ms += delayed
                    if delay_ms > slot.max_delay_ms:
                        slot.max_delay_ms = delay_ms
                if ran and token_ms:
                    slot.requests += 1
                    slot.running_ms += ran
                    slot.tokens += ran / token_ms

    def _spread(
        self, request: LoggedRequest, arrived_at: float, delay_ms: float, running_ms: float
    ) -> list[tuple[_Slot, float, float]]:
        """Each slot of a request's life, with the parts of its delay and its run that lie there."""
        slots, ended_at = self._slots, request.logged_at or arrived_at
        index = math.floor(arrived_at / slots.seconds)
        if ended_at <= (index + 1) * slots.seconds and index in slots.by_index:
            return [(slots.by_index[index], delay_ms, running_ms)]  # as nearly all, in a long log
        slots.make_room(least_seconds=(ended_at - arrived_at) / _MAX_SLOTS_PER_REQUEST)
        length = slots.seconds
        delay_ends_at, started_at = arrived_at + delay_ms / 1000, ended_at - running_ms / 1000
        parts = []
        for index in range(math.floor(arrived_at / length), math.ceil(ended_at / length)):
            start, end = index * length, (index + 1) * length
            delayed = max(0, min(end, delay_ends_at) - max(start, arrived_at))
            ran = max(0, min(end, ended_at) - max(start, started_at))
            parts.append((slots.by_index[index], 1000 * delayed, 1000 * ran))
        return parts

    def worst(self) -> list[Spell]:
        """Those that cost the most time in all, in the order of time."""
        self._slots.make_room()
        slots = self._slots.by_index
        usual_delay = _median(slot.max_delay_ms for slot in slots.values()) or 0
        usual_token = _median(slot.ms_per_token for slot in slots.values())

        def is_slow(slot: _Slot) -> bool:
            if slot.max_delay_ms >= max(_SLOW_DELAY_MS, _TIMES_THE_USUAL_DELAY * usual_delay):
                return True
            if not usual_token or slot.requests < _ENOUGH_REQUESTS:
                return False
            return (slot.ms_per_token or 0) >= _TIMES_THE_USUAL_TOKEN * usual_token

        def ms_lost(indexes: range) -> float:
            whole = self._joined(indexes)
            return whole.delay_ms + max(0, whole.running_ms - whole.tokens * (usual_token or 0))

        spells: list[range] = []
        for index in sorted(index for index, slot in slots.items() if is_slow(slot)):
            goes_on = spells and (index - spells[-1].stop) * self._slots.seconds <= _LULL_SECONDS
            spells.append(range(spells.pop().start if goes_on else index, index + 1))
        worst = sorted(heapq.nlargest(_LISTED_SPELLS, spells, key=ms_lost), key=min)
        return [self._spell(indexes, usual_token) for indexes in worst]

    def _joined(self, indexes: range) -> _Slot:
        whole = _Slot()
        for index in indexes:
            whole.merge(self._slots.by_index[index])
        return whole

    def _spell(self, indexes: range, usual_token_ms: float | None) -> Spell:
        whole = self._joined(indexes)
        start, end = indexes.start * self._slots.seconds, indexes.stop * self._slots.seconds
        figures = round(whole.max_delay_ms, 1), whole.ms_per_token, usual_token_ms
        return Spell(utc(start), utc(end), *figures, *self._runs.heaviest(start, end))


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median_low(known) if known else None
