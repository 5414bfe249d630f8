"""Finds the spells in which the server was slow, and who held the permits meanwhile.

Totals cannot show this: a tenant that filled the server for five minutes is small in a day's log.
A stretch is slow if a request was slow to start, or if tokens came slowly. Behind a limit a crowd
shows as the first, and with no limit as the second.
"""

import heapq
import itertools
from collections.abc import Iterable, Iterator
from datetime import datetime
from math import ceil, floor
from typing import NamedTuple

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
_QUICKEST_TOKEN_MS = 0.01  # a reply that is quicker came in one piece
_LULL_SECONDS = 15  # a shorter one does not end a spell


class Spell(Struct):
    start: datetime
    end: datetime
    max_delay_ms: float
    tpot_ms: float | None
    usual_tpot_ms: float | None
    tenant: str | None  # whose requests ran the most in it
    share: float | None


class _Slot(Struct, gc=False):
    """A request is noted only where it begins and ends, so a long one costs no more."""

    # Of those that arrived in it. A delay ends with the first token, else with the wait.
    delay_ms: float = 0.0
    max_delay_ms: float = 0.0
    max_delay_end: float = 0.0
    # Of those that began or ceased to generate in it. A speed is in tokens a millisecond.
    began: int = 0
    speed_began: float = 0
    ceased: int = 0
    speed_ceased: float = 0


class _Stretch(NamedTuple):
    """Slots in which the same requests generated."""

    slots: range
    requests: int
    token_ms: float


class Spells:
    def __init__(self) -> None:
        self._slots = Slots(_Slot, (2**n for n in range(64)))
        self._runs = _Runs()

    def add(self, selected: list[LoggedRequest], among: list[LoggedRequest]) -> None:
        self._runs.add(among)  # whoever slowed those selected may be another
        slots, length = self._slots.by_index, float(self._slots.seconds)
        for request in selected:
            arrived_at, ended_at = request.arrived_at, request.logged_at
            if arrived_at is None or ended_at is None:
                continue
            slot = slots[floor(arrived_at / length)]
            delay_ms = (request.queue_ms or 0.0) + (request.ttft_ms or 0.0)
            slot.delay_ms += delay_ms
            if delay_ms > slot.max_delay_ms:
                slot.max_delay_ms = delay_ms
            if (delay_ends_at := arrived_at + delay_ms / 1000.0) > slot.max_delay_end:
                slot.max_delay_end = delay_ends_at
            token_ms = request.ms_per_token
            if token_ms is None and request.whole_output >= _ENOUGH_TOKENS:
                token_ms = (request.running_ms or 0) / request.whole_output
            if token_ms and token_ms >= _QUICKEST_TOKEN_MS and delay_ends_at < ended_at:
                slot, speed = slots[floor(delay_ends_at / length)], 1.0 / token_ms
                slot.began += 1
                slot.speed_began += speed
                slot = slots[ceil(ended_at / length) - 1]
                slot.ceased += 1
                slot.speed_ceased += speed
        self._slots.make_room()

    def worst(self) -> list[Spell]:
        """Those that cost the most time in all, in the order of time."""
        stretches = list(self._stretches())
        # Where tokens were slow for half of the log, the median is slow too.
        for share in (0.5, 0.25):
            usual_ms = _quantile((each.token_ms for each in stretches), share)
            slow = [
                each.slots
                for each in stretches
                if each.requests >= _ENOUGH_REQUESTS
                and each.token_ms >= _TIMES_THE_USUAL_TOKEN * usual_ms
            ]
            if slow:
                break

        def seconds_lost(spell: range) -> float:
            slowed = sum(
                each.requests * len(each.slots) * max(0, 1 - usual_ms / each.token_ms)
                for each in _within(spell, stretches)
            )
            delayed_ms = sum(slot.delay_ms for slot in self._slots_in(spell))
            return slowed * self._slots.seconds + delayed_ms / 1000

        spells = self._joined([*slow, *self._slow_delays()])
        worst = heapq.nlargest(_LISTED_SPELLS, spells, key=seconds_lost)
        worst.sort(key=lambda spell: spell.start)
        return [self._spell(spell, _within(spell, stretches), usual_ms) for spell in worst]

    def _stretches(self) -> Iterator[_Stretch]:
        slots, requests, speed = self._slots.by_index, 0, 0.0
        edges = sorted({index + step for index in slots for step in (0, 1)})
        for start, stop in itertools.pairwise(edges):
            slot = slots.get(start, _Slot())
            requests, speed = requests + slot.began, speed + slot.speed_began
            if requests and speed > 0:
                yield _Stretch(range(start, stop), requests, requests / speed)
            requests, speed = requests - slot.ceased, speed - slot.speed_ceased

    def _slow_delays(self) -> Iterator[range]:
        arrivals = {i: slot for i, slot in self._slots.by_index.items() if slot.max_delay_end}
        usual_ms = _quantile((slot.max_delay_ms for slot in arrivals.values()), 0.5)
        for index, slot in arrivals.items():
            if slot.max_delay_ms >= max(_SLOW_DELAY_MS, _TIMES_THE_USUAL_DELAY * usual_ms):
                yield range(index, ceil(slot.max_delay_end / self._slots.seconds))

    def _joined(self, slow: list[range]) -> list[range]:
        spells: list[range] = []
        for each in sorted(slow, key=lambda each: each.start):
            if spells and (each.start - spells[-1].stop) * self._slots.seconds <= _LULL_SECONDS:
                spells[-1] = range(spells[-1].start, max(spells[-1].stop, each.stop))
            else:
                spells.append(each)
        return spells

    def _slots_in(self, spell: range) -> list[_Slot]:
        return [slot for index, slot in self._slots.by_index.items() if index in spell]

    def _spell(self, spell: range, stretches: list[_Stretch], usual_ms: float) -> Spell:
        start, end = spell.start * self._slots.seconds, spell.stop * self._slots.seconds
        running = sum(each.requests * len(each.slots) for each in stretches)
        tokens = sum(each.requests * len(each.slots) / each.token_ms for each in stretches)
        return Spell(
            utc(start),
            utc(end),
            round(max((slot.max_delay_ms for slot in self._slots_in(spell)), default=0), 1),
            round(running / tokens, 1) if tokens else None,
            round(usual_ms, 1) or None,
            *self._runs.heaviest(start, end),
        )


def _within(spell: range, stretches: list[_Stretch]) -> list[_Stretch]:
    return [each for each in stretches if each.slots.start in spell]


def _quantile(values: Iterable[float], share: float) -> float:
    ordered = sorted(values)
    return ordered[ceil(len(ordered) * share) - 1] if ordered else 0


class _Share(Struct, gc=False):
    tenant: str
    seconds: float = 0


class _Runs:
    """Who ran when. It is kept on disk, since the spells are known only at the log's end."""

    def __init__(self) -> None:
        self._database = temporary_database()
        self._database.execute("CREATE TABLE batches (first, last, runs)")

    def add(self, requests: list[LoggedRequest]) -> None:
        if ran := [r for r in requests if r.running_ms and r.logged_at]:
            ends, lengths = [r.logged_at or 0 for r in ran], [r.running_ms or 0 for r in ran]
            runs = msgpack.encode((ends, lengths, [r.tenant for r in ran]))
            span = min(ends) - max(lengths) / 1000, max(ends)
            self._database.execute("INSERT INTO batches VALUES (?, ?, ?)", (*span, runs))

    def heaviest(self, since: float, until: float) -> tuple[str | None, float | None]:
        """The tenant that ran the most in this time, and its share."""
        shares, total = Tally(_Share, key_fields=1), 0.0
        query = "SELECT runs FROM batches WHERE first < ? AND last > ?"
        for (runs,) in self._database.execute(query, (until, since)):
            for end, ms, tenant in zip(*msgpack.decode(runs), strict=True):
                start = end - ms / 1000
                seconds = (end if end < until else until) - (start if start > since else since)
                if seconds > 0:
                    shares.rows.setdefault(tenant, _Share(tenant or "")).seconds += seconds
                    total += seconds
            shares.make_room()
        if not shares.finish():
            return None, None
        most = next(shares.select("ORDER BY seconds DESC, tenant LIMIT 1"))
        return most.tenant or None, round(most.seconds / total, 3)
