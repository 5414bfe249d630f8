"""Load over time, in periods that grow longer as the log's span does."""

import math
from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime
from typing import Generic, TypeVar

from msgspec import Struct

from ...telemetry.entries import LoggedRequest, utc

MAX_PERIODS = 54  # beside its labels, the chart then fits 80 columns
MAX_SLOTS = 2000
_MINUTE, _HOUR, _DAY = 60, 3600, 86400
_ROUND_LENGTHS = (
    *(1, 2, 3, 5, 10, 15, 20, 30),
    *(_MINUTE * n for n in (1, 2, 3, 5, 10, 15, 20, 30)),
    *(_HOUR * n for n in (1, 2, 3, 4, 6, 12)),
    *(_DAY * 2**n for n in range(16)),
)
# Each divides every round length that its span could be shown at.
_SLOT_LENGTHS = (1, 30, 5 * _MINUTE, _HOUR, *(_DAY * 2**n for n in range(16)))

_Slot = TypeVar("_Slot", bound=Struct)


class Slots(Generic[_Slot]):
    """Equal stretches of time. Each length divides the next, so slots merge exactly.

    A field called `max_…` or `peak_…` is a maximum, and the rest are sums.
    """

    def __init__(self, new_slot: type[_Slot], lengths: Iterable[int]) -> None:
        self._new_slot, self._lengths = new_slot, iter(lengths)
        self.seconds = next(self._lengths)
        self.by_index: defaultdict[int, _Slot] = defaultdict(new_slot)

    def make_room(self) -> None:
        while len(self.by_index) > MAX_SLOTS:
            self.lengthen(next(self._lengths))

    def lengthen(self, seconds: int) -> None:
        merged: defaultdict[int, _Slot] = defaultdict(self._new_slot)
        fields = self._new_slot.__struct_fields__
        peaks = {name for name in fields if name.startswith(("max_", "peak_"))}
        for index, slot in self.by_index.items():
            longer = merged.setdefault(index * self.seconds // seconds, slot)
            for name in fields if longer is not slot else ():
                if (value := getattr(slot, name)) is not None:
                    other = getattr(longer, name) or 0
                    setattr(longer, name, max(value, other) if name in peaks else value + other)
        self.by_index, self.seconds = merged, seconds


def round_length(first: float, last: float, most_periods: int, multiple_of: int = 1) -> int:
    """The shortest period, in seconds, that shows this span in so many."""
    return next(
        length
        for length in _ROUND_LENGTHS
        if length % multiple_of == 0 and last // length - first // length < most_periods
    )


class Period(Struct, gc=False):
    start: datetime | None = None  # set when it is shown
    requests: int = 0
    failed: int = 0
    disconnected: int = 0
    rejected: int = 0
    peak_in_flight: int | None = None
    peak_queue_depth: int | None = None
    max_queue_ms: float | None = None


class Load(Struct):
    period_seconds: int = 1
    periods: list[Period] = []


class Timeline:
    def __init__(self) -> None:
        self._slots = Slots(Period, _SLOT_LENGTHS)
        self._first_arrival, self._last_end = math.inf, -math.inf

    def add(self, requests: list[LoggedRequest]) -> None:
        periods, seconds = self._slots.by_index, float(self._slots.seconds)
        for request in requests:
            if (arrived_at := request.arrived_at) is None or request.logged_at is None:
                continue
            if arrived_at < self._first_arrival:
                self._first_arrival = arrived_at
            if request.logged_at > self._last_end:
                self._last_end = request.logged_at
            period = periods[math.floor(arrived_at / seconds)]
            period.requests += 1
            if request.outcome != "completed":
                period.failed += request.outcome == "failed"
                period.disconnected += request.outcome == "disconnected"
                period.rejected += request.outcome == "rejected"
            in_flight, depth, wait = request.peak_in_flight, request.queue_depth, request.queue_ms
            if in_flight is not None and in_flight >= (period.peak_in_flight or 0):
                period.peak_in_flight = in_flight
            if depth is not None and depth >= (period.peak_queue_depth or 0):
                period.peak_queue_depth = depth
            if wait is not None and wait >= (period.max_queue_ms or 0):
                period.max_queue_ms = wait
        self._slots.make_room()

    def finish(self) -> tuple[datetime | None, datetime | None, Load]:
        """The first arrival, the last end, and the load between them."""
        slots = self._slots
        if not slots.by_index:
            return None, None, Load()
        first, last = min(slots.by_index) * slots.seconds, max(slots.by_index) * slots.seconds
        seconds = round_length(first, last, MAX_PERIODS, multiple_of=slots.seconds)
        slots.lengthen(seconds)
        periods = slots.by_index
        indexes = range(first // seconds, last // seconds + 1)
        for index in indexes:
            periods[index].start = utc(index * seconds)
        load = Load(seconds, [periods[index] for index in indexes])
        return utc(self._first_arrival), utc(self._last_end), load
