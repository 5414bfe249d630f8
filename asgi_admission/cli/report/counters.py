"""Ways to count whose memory does not grow with the log."""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Callable, Set
from datetime import datetime
from typing import Generic, TypeVar

from msgspec import Struct

from .entry import Entry, utc

KEPT_NAMES = 1000
MAX_KINDS = 100

_Row = TypeVar("_Row")
_Number = TypeVar("_Number", int, float)


def plus(known: _Number | None, more: _Number | None) -> _Number | None:
    """A sum stays unknown until one of its terms is known."""
    return known if more is None else (known or 0) + more


def higher(known: _Number | None, other: _Number | None) -> _Number | None:
    return known if other is None or (known is not None and known >= other) else other


class Spread(Struct):
    count: int
    p50: float | None
    p90: float | None
    p99: float | None
    max: float | None
    sum: float | None


class Distribution:
    """Counts values to three significant digits, so a percentile is within 0.5%."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._max = self._sum = 0.0

    def add(self, ms: float | None) -> None:
        if ms is not None:
            self._counts[f"{ms:.3g}" if ms >= 0.05 else "0"] += 1
            self._sum += ms
            if ms > self._max:
                self._max = ms

    def spread(self) -> Spread:
        if not self._counts:
            return Spread(0, None, None, None, None, None)
        values = sorted(self._counts, key=float)
        ranks = list(itertools.accumulate(self._counts[value] for value in values))
        p50, p90, p99 = (
            min(float(values[bisect.bisect_left(ranks, math.ceil(ranks[-1] * p / 100))]), self._max)
            for p in (50, 90, 99)
        )
        p50, p90, p99, highest = (round(ms, 1) for ms in (p50, p90, p99, self._max))
        return Spread(ranks[-1], p50, p90, p99, highest, round(self._sum, 1))


class Frequent(Generic[_Row]):
    """A row for each of the most frequent names, by the Space-Saving algorithm.

    When there are too many, the rarer half is forgotten, but for those that `notable` names. A
    newcomer is credited with as many sightings as a forgotten name may have had, so one that is
    frequent only late still gets in.
    """

    def __init__(self, new_row: Callable[[str], _Row], notable: Callable[[], Set[str]]) -> None:
        self.rows: dict[str, _Row] = {}
        self._new_row, self._notable = new_row, notable
        self._scores: dict[str, int] = {}
        self._credit = 0
        self._room = 2 * KEPT_NAMES

    @property
    def is_complete(self) -> bool:
        return not self._credit

    def see(self, name: str) -> _Row:
        if name not in self.rows:
            if len(self.rows) >= self._room:
                self._forget_the_rarer_half()
            self.rows[name], self._scores[name] = self._new_row(name), self._credit
        self._scores[name] += 1
        return self.rows[name]

    def _forget_the_rarer_half(self) -> None:
        notable = self._notable()
        others = [name for name in self._scores if name not in notable]
        for name in sorted(others, key=self._scores.__getitem__)[:-KEPT_NAMES]:
            self._credit = max(self._credit, self._scores.pop(name))
            del self.rows[name]
        self._room = len(self.rows) + KEPT_NAMES


class Labels:
    """Counts words of a small vocabulary. A log that has more gets them as `other`."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def add(self, label: str | None) -> None:
        if label is not None:
            has_room = label in self._counts or len(self._counts) < MAX_KINDS
            self._counts[label if has_room else "other"] += 1

    def counts(self) -> dict[str, int]:
        return dict(sorted(self._counts.items(), key=lambda item: (-item[1], item[0])))


MAX_PERIODS = 54  # beside its labels, the chart then fits 80 columns
_MAX_HELD = 2000
_MINUTE, _HOUR, _DAY = 60, 3600, 86400
_SHOWN_LENGTHS = (
    *(1, 2, 3, 5, 10, 15, 20, 30),
    *(_MINUTE * n for n in (1, 2, 3, 5, 10, 15, 20, 30)),
    *(_HOUR * n for n in (1, 2, 3, 4, 6, 12)),
    *(_DAY * 2**n for n in range(16)),
)
# Each divides the next, and every length that its span could be shown at. So periods merge
# exactly, whatever the order of the lines.
_HELD_LENGTHS = (1, 30, 5 * _MINUTE, _HOUR, *(_DAY * 2**n for n in range(16)))


class Period(Struct):
    start: datetime
    requests: int = 0
    failed: int = 0
    disconnected: int = 0
    rejected: int = 0
    peak_in_flight: int | None = None
    peak_queue_depth: int | None = None
    max_queue_ms: float | None = None

    def add(self, other: "Period") -> None:
        self.requests += other.requests
        self.failed += other.failed
        self.disconnected += other.disconnected
        self.rejected += other.rejected
        self.peak_in_flight = higher(self.peak_in_flight, other.peak_in_flight)
        self.peak_queue_depth = higher(self.peak_queue_depth, other.peak_queue_depth)
        self.max_queue_ms = higher(self.max_queue_ms, other.max_queue_ms)


class Load(Struct):
    period_seconds: int
    periods: list[Period]


class Timeline:
    """Load over time, in periods that grow longer as the log's span does."""

    def __init__(self) -> None:
        self._length = 1
        self._periods: dict[int, Period] = {}

    def add(self, request: Entry, arrived_at: float) -> None:
        index = int(arrived_at // self._length)
        if (period := self._periods.get(index)) is None:
            period = self._periods[index] = Period(utc(index * self._length))
        outcome = request.outcome
        endings = (outcome == "failed", outcome == "disconnected", outcome == "rejected")
        peaks = (request.peak_in_flight, request.queue_depth, request.queue_ms)
        period.add(Period(period.start, 1, *endings, *peaks))
        if len(self._periods) > _MAX_HELD:
            longer = next(length for length in _HELD_LENGTHS if length > self._length)
            self._periods, self._length = self._merged(longer), longer

    def load(self) -> Load:
        if not self._periods:
            return Load(self._length, [])
        first, last = min(self._periods) * self._length, max(self._periods) * self._length
        length = next(
            length
            for length in _SHOWN_LENGTHS
            if length % self._length == 0 and last // length - first // length < MAX_PERIODS
        )
        periods = self._merged(length)
        indexes = range(first // length, last // length + 1)
        return Load(length, [periods.get(i) or Period(utc(i * length)) for i in indexes])

    def _merged(self, length: int) -> dict[int, Period]:
        merged: dict[int, Period] = {}
        for held, period in self._periods.items():
            index = held * self._length // length
            merged.setdefault(index, Period(utc(index * length))).add(period)
        return merged
