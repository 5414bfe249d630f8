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


class Spread:
    """Counts milliseconds to three significant digits, so a percentile is within 0.5%."""

    _STEPS = tuple(10.0**power for power in range(-1, 10))  # each serves up to 1,000 times itself
    _BOUNDS = tuple(1000 * step for step in _STEPS[:-1])

    def __init__(self, values: Iterable[float | None] = ()) -> None:
        self._counts: defaultdict[int, list[int]] = defaultdict(lambda: [0] * 1001)  # by step
        self.count, self.max, self.sum = 0, 0.0, 0.0
        self.add(values)

    def add(self, values: Iterable[float | None]) -> None:
        known = sorted([ms for ms in values if ms is not None])
        self.count += len(known)
        self.sum += sum(known)
        self.max = max(self.max, round(known[-1], 1) if known else 0)
        while known:  # from the largest scale down, since one loop for each is the quickest
            scale = bisect(self._BOUNDS, known[-1])
            start = bisect_left(known, self._BOUNDS[scale - 1]) if scale else 0
            counts, step = self._counts[scale], self._STEPS[scale]
            for ms in known[start:]:
                counts[floor(ms / step + 0.5)] += 1
            del known[start:]

    def merge(self, other: "Spread") -> None:
        for scale, counts in other._counts.items():
            self._counts[scale] = list(map(operator.add, self._counts[scale], counts))
        self.count, self.sum = self.count + other.count, self.sum + other.sum
        self.max = max(self.max, other.max)

    def percentile(self, percent: int) -> float | None:
        rank = self.count * percent / 100
        for scale, counts in sorted(self._counts.items()):
            if rank <= (count := sum(counts)):
                steps = bisect_left(list(itertools.accumulate(counts)), rank)
                return round(min(steps * self._STEPS[scale], self.max), 1)
            rank -= count
        return None

    def figures(self) -> dict[str, float | None]:
        """As `--json` has them."""
        return {
            "count": self.count,
            **{f"p{percent}": self.percentile(percent) for percent in (50, 90, 99)},
            "max": self.max if self.count else None,
            "sum": round(self.sum, 1) if self.count else None,
        }


class Labels(dict[str, int]):
    """Counts words of a small vocabulary, the commonest first. Any more count as `other`."""

    def add(self, labels: Iterable[str | None]) -> None:
        for label, count in Counter(filter(None, labels)).items():
            name = label if label in self or len(self) < MAX_KINDS else "other"
            self[name] = self.get(name, 0) + count
        for name in sorted(self, key=lambda name: (-self[name], name)):
            self[name] = self.pop(name)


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
