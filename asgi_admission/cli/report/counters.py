"""Ways to count whose memory does not grow with the log."""

import itertools
import operator
import sqlite3
from bisect import bisect, bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from math import floor
from typing import Generic, TypeVar

from msgspec import Struct, structs

MAX_KINDS = 100
MAX_ROWS_IN_MEMORY = 1000

_Row = TypeVar("_Row", bound=Struct)
_Number = TypeVar("_Number", int, float)


def plus(total: _Number | None, terms: list[_Number | None]) -> _Number | None:
    """A sum stays unknown until one of its terms is known."""
    if terms.count(None) == len(terms):
        return total
    # Rounded, since a sum of floats ends in noise that depends on the order of the lines.
    return round(sum(filter(None, terms), total or 0), 1)


class Spread(Struct):
    count: int = 0
    p50: float | None = None
    p90: float | None = None
    p99: float | None = None
    max: float | None = None
    sum: float | None = None


class Distribution:
    """Counts values to three significant digits, so a percentile is within 0.5%."""

    _STEPS = tuple(10.0**power for power in range(-1, 10))  # each serves up to 1,000 times itself
    _BOUNDS = tuple(1000 * step for step in _STEPS[:-1])

    def __init__(self) -> None:
        self._counts: defaultdict[int, list[int]] = defaultdict(lambda: [0] * 1001)  # by step
        self._max = self._sum = 0.0

    def add(self, values: Iterable[float | None]) -> None:
        known = [ms for ms in values if ms is not None]
        counts, steps, bounds = self._counts, self._STEPS, self._BOUNDS
        for ms in known:
            scale = bisect(bounds, ms)
            counts[scale][floor(ms / steps[scale] + 0.5)] += 1
        self._sum += sum(known)
        self._max = max(self._max, max(known, default=0))

    def merge(self, other: "Distribution") -> None:
        for scale, counts in other._counts.items():
            self._counts[scale] = list(map(operator.add, self._counts[scale], counts))
        self._sum, self._max = self._sum + other._sum, max(self._max, other._max)

    def spread(self) -> Spread:
        if not self._counts:
            return Spread()
        scales = sorted(self._counts)
        ranks = list(itertools.accumulate(itertools.chain(*(self._counts[s] for s in scales))))

        def percentile(percent: int) -> float:
            place, steps = divmod(bisect_left(ranks, ranks[-1] * percent / 100), 1001)
            return min(steps * self._STEPS[scales[place]], self._max)

        figures = (*map(percentile, (50, 90, 99)), self._max, self._sum)
        return Spread(ranks[-1], *(round(ms, 1) for ms in figures))


class LabelCounts:
    """Counts words of a small vocabulary. A log that has more gets them as `other`."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def add(self, labels: Iterable[str | None]) -> None:
        for label, count in Counter(filter(None, labels)).items():
            has_room = label in self._counts or len(self._counts) < MAX_KINDS
            self._counts[label if has_room else "other"] += count

    def counts(self) -> dict[str, int]:
        return dict(sorted(self._counts.items(), key=lambda item: (-item[1], item[0])))


def temporary_database() -> sqlite3.Connection:
    """What outgrows its small cache goes to a file with no name, which ends with the process."""
    database = sqlite3.connect("")
    database.execute("PRAGMA cache_size = -256")  # KiB
    return database


class Tally(Generic[_Row]):
    """Exact totals for any number of names. Add to the `rows`, and `make_room` now and then.

    A row's first fields are its key. Of the others, one called `max_…` is a maximum, and the rest
    are sums.
    """

    def __init__(self, row_type: type[_Row], key_fields: int) -> None:
        self.rows: dict[object, _Row] = {}
        self._row_type, self._key_fields = row_type, key_fields
        self._fields = row_type.__struct_fields__
        self._database = temporary_database()
        self._database.execute(f"CREATE TABLE parts ({', '.join(self._fields)})")

    def make_room(self) -> None:
        if len(self.rows) > MAX_ROWS_IN_MEMORY:
            self._store()

    def finish(self) -> int:
        """Adds up what was stored in parts. Returns how many rows there are."""
        self._store()
        key, figures = self._fields[: self._key_fields], self._fields[self._key_fields :]
        totals = (f"{'max' if f.startswith('max_') else 'sum'}({f}) AS {f}" for f in figures)
        self._database.execute(
            f"CREATE TABLE totals AS SELECT {', '.join((*key, *totals))} FROM parts "
            f"GROUP BY {', '.join(key)}"
        )
        return int(self._database.execute("SELECT count(*) FROM totals").fetchone()[0])

    def select(self, clauses: str, *parameters: object) -> Iterator[_Row]:
        """The totals, as SQL's WHERE, ORDER BY and LIMIT choose them."""
        rows = self._database.execute(f"SELECT * FROM totals {clauses}", parameters)
        return itertools.starmap(self._row_type, rows)

    def _store(self) -> None:
        insert = f"INSERT INTO parts VALUES ({', '.join('?' * len(self._fields))})"
        self._database.executemany(insert, map(structs.astuple, self.rows.values()))
        self.rows.clear()
