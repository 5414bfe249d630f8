"""Ways to count whose memory does not grow with what is counted."""

import bisect
import heapq
import itertools
import math
from collections import Counter
from collections.abc import Callable
from typing import Generic, TypeVar

from .figures import Spread

KEPT_NAMES = 1000

_Row = TypeVar("_Row")
_Number = TypeVar("_Number", int, float)


def plus(known: _Number | None, more: _Number | None) -> _Number | None:
    """A sum stays unknown until one of its terms is known."""
    return known if more is None else (known or 0) + more


def higher(known: _Number | None, other: _Number | None) -> _Number | None:
    return known if other is None or (known is not None and known >= other) else other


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

    When there are too many, the rarer half is forgotten. A newcomer is credited with as many
    sightings as a forgotten name may have had, so one that is frequent only late still gets in.
    """

    def __init__(self, new_row: Callable[[str], _Row]) -> None:
        self.rows: dict[str, _Row] = {}
        self._new_row = new_row
        self._scores: dict[str, int] = {}
        self._credit = 0

    @property
    def is_complete(self) -> bool:
        return not self._credit

    def see(self, name: str) -> _Row:
        if name not in self.rows:
            if len(self.rows) == 2 * KEPT_NAMES:
                self._forget_the_rarer_half()
            self.rows[name], self._scores[name] = self._new_row(name), self._credit
        self._scores[name] += 1
        return self.rows[name]

    def _forget_the_rarer_half(self) -> None:
        for name in heapq.nsmallest(KEPT_NAMES, self._scores, key=self._scores.__getitem__):
            self._credit = max(self._credit, self._scores.pop(name))
            del self.rows[name]


class Labels:
    """Counts words of a small vocabulary. A log that has more gets them as `other`."""

    _MAX_KINDS = 100

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def add(self, label: str | None) -> None:
        if label is not None:
            has_room = label in self._counts or len(self._counts) < self._MAX_KINDS
            self._counts[label if has_room else "other"] += 1

    def counts(self) -> dict[str, int]:
        return dict(sorted(self._counts.items(), key=lambda item: (-item[1], item[0])))
