"""Load over time, in periods that grow longer as the log's span does."""

import itertools

from .entry import Entry, utc
from .figures import Load, Period
from .tallies import higher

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


class Timeline:
    def __init__(self) -> None:
        self._length = 1
        self._periods: dict[int, Period] = {}

    def add(self, request: Entry, arrived_at: float) -> None:
        index = int(arrived_at // self._length)
        if (period := self._periods.get(index)) is None:
            period = self._periods[index] = Period(utc(index * self._length))
        period.requests += 1
        period.failed += request.outcome == "failed"
        period.disconnected += request.outcome == "disconnected"
        period.rejected += request.outcome == "rejected"
        period.peak_in_flight = higher(period.peak_in_flight, request.peak_in_flight)
        period.peak_queue_depth = higher(period.peak_queue_depth, request.queue_depth)
        period.max_queue_ms = higher(period.max_queue_ms, request.queue_ms)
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
        merged = {}
        for index, held in itertools.groupby(
            sorted(self._periods), key=lambda held: held * self._length // length
        ):
            whole = merged[index] = Period(utc(index * length))
            for part in map(self._periods.__getitem__, held):
                whole.requests += part.requests
                whole.failed += part.failed
                whole.disconnected += part.disconnected
                whole.rejected += part.rejected
                whole.peak_in_flight = higher(whole.peak_in_flight, part.peak_in_flight)
                whole.peak_queue_depth = higher(whole.peak_queue_depth, part.peak_queue_depth)
                whole.max_queue_ms = higher(whole.max_queue_ms, part.max_queue_ms)
        return merged
