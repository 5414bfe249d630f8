"""Takes the busiest part out of a log of any length."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from ...telemetry.entries import LogEntry, LoggedRequest, Notice
from ..report.cache import cached_tokens
from ..report.counters import temporary_database

Floats = NDArray[np.float64]

_MOST_REQUESTS = 20_000
_FEWEST_REQUESTS = 200  # even if they took longer than this:
_MOST_SECONDS = 3600
_OUTPUT_WEIGHT = 5  # in prompt tokens. It only ranks the parts of a log
_MOST_TOKENS = 2_000_000  # more is a fault in the log, and would take hours to replay


class Visit(msgspec.Struct, array_like=True, gc=False):
    """What a plan needs of a logged request. Times are in seconds since the epoch."""

    arrived: float
    started: float | None
    first_token: float | None
    left: float | None  # if its client did
    ended: float
    is_served: bool
    is_timed: bool  # its times are those of one whole reply
    # In tokens. The first two are 0 where the log does not say.
    prompt: int
    output: int
    cached: int
    max_tokens: int | None
    stream: bool
    timeout: float | None
    path: str
    model: str | None
    tenant: str
    request_class: str
    priority: int
    conversation: str | None
    peak_in_flight: int
    # In no line.
    shared: int = 0  # the tokens at its prompt's start that other conversations have too
    silence: float = math.inf  # how long its client would wait for the first token
    patience: float = math.inf  # and for the last


class Excerpt(NamedTuple):
    visits: list[Visit]  # by arrival
    of_requests: int  # in the whole log
    started: Notice | None  # of the server that they came to
    was_reloaded: bool  # since then


def read_excerpt(entries: Iterable[LogEntry]) -> Excerpt:
    notices: list[Notice] = []
    with contextlib.closing(temporary_database()) as database:
        database.execute("CREATE TABLE log (arrived, weight, conversation, cached, visit)")
        database.executemany("INSERT INTO log VALUES (?, ?, ?, ?, ?)", _rows(entries, notices))
        rows = database.execute("SELECT arrived, weight FROM log ORDER BY arrived")
        arrivals, weights = np.fromiter(rows, np.dtype((float, 2))).T
        if not len(arrivals):
            return Excerpt([], 0, None, False)
        part = arrivals[_busiest(arrivals, weights, _MOST_REQUESTS)]
        first, last = part[0], part[-1]
        rows = database.execute(
            "SELECT visit FROM log WHERE arrived >= ? ORDER BY arrived LIMIT ?", (first, len(part))
        )
        visits = [msgspec.msgpack.decode(encoded, type=Visit) for (encoded,) in rows]
        rows = database.execute(
            "SELECT conversation, cached, min(arrived) FROM log WHERE conversation IN "
            "(SELECT conversation FROM log WHERE arrived BETWEEN ? AND ?) GROUP BY conversation",
            (first, last),
        )
        cached_at_first = {conversation: cached for conversation, cached, _ in rows}
    for each in visits:
        each.shared = cached_at_first.get(each.conversation, each.cached)
    earlier = [each for each in notices if (each.logged_at or 0) <= last] or notices[:1]
    earlier.sort(key=lambda each: each.logged_at or 0)
    started = next((each for each in reversed(earlier) if each.event == "started"), None)
    was_reloaded = bool(earlier) and earlier[-1].event == "reloaded"
    return Excerpt(visits, len(arrivals), started, was_reloaded)


def busiest(visits: Sequence[Visit], most: int) -> Sequence[Visit]:
    arrivals, weights = np.array([(each.arrived, _weight(each)) for each in visits]).T
    return visits[_busiest(arrivals, weights, most)]


def grouped(visits: Iterable[Visit], key: Callable[[Visit], object]) -> Iterable[list[Visit]]:
    groups = defaultdict(list)
    for visit in visits:
        groups[key(visit)].append(visit)
    return groups.values()


def _busiest(arrivals: Floats, weights: Floats, most: int) -> slice:
    """The stretch with the most work, of such a length that none has over `most` requests."""

    def quickest(count: int) -> float:
        return float(np.min(arrivals[count:] - arrivals[:-count], initial=np.inf))

    seconds = min(quickest(most), max(_MOST_SECONDS, quickest(_FEWEST_REQUESTS)))
    starts = np.arange(len(arrivals))
    stops = np.minimum(np.searchsorted(arrivals, arrivals + seconds, "right"), starts + most)
    # One that never ran has no size, but was asked for all the same.
    usual = weights.sum() / max(1, np.count_nonzero(weights))
    work = np.cumsum(np.r_[0, np.where(weights > 0, weights, usual)])
    start = int(np.argmax(work[stops] - work[starts]))
    return slice(start, stops[start])


def _weight(visit: Visit) -> int:
    return visit.prompt - visit.cached + _OUTPUT_WEIGHT * visit.output


def _rows(entries: Iterable[LogEntry], notices: list[Notice]) -> Iterator[tuple[object, ...]]:
    encode = msgspec.msgpack.Encoder().encode
    for entry in entries:
        if isinstance(entry, Notice):
            if entry.event in ("started", "reloaded"):
                notices.append(entry)
        elif visit := _visit_of(entry):
            yield visit.arrived, _weight(visit), visit.conversation, visit.cached, encode(visit)


def _visit_of(line: LoggedRequest) -> Visit | None:
    """None if it asked nothing of the engine, as with a 400, or cannot be placed in time."""
    arrived, ended, outcome = line.arrived_at, line.logged_at, line.outcome
    prompt, output = line.prompt_tokens or 0, line.completion_tokens or 0
    if arrived is None or ended is None or line.total_ms is None or line.method == "WS":
        return None
    if (line.phase == "receiving" and not line.ran) or (outcome == "failed" and not output):
        return None
    if prompt + output > _MOST_TOKENS:
        prompt = output = 0
    started = arrived + (line.queue_ms or 0) / 1000 if line.ran else None
    is_whole = outcome == "completed" and (line.sequences or 1) == 1 and not line.preemptions
    return Visit(
        arrived=arrived,
        started=started,
        first_token=started + line.ttft_ms / 1000 if started and line.ttft_ms else None,
        left=ended - (line.overrun_ms or 0) / 1000 if outcome == "disconnected" else None,
        ended=ended,
        is_served=outcome in ("completed", "failed"),
        is_timed=is_whole and prompt + output > 0 and (line.running_ms or 0) >= 1,
        prompt=prompt,
        output=output,
        cached=min(cached_tokens(line) or 0, prompt),
        max_tokens=line.max_tokens if 0 < (line.max_tokens or 0) < _MOST_TOKENS else None,
        stream=bool(line.stream or line.ttft_ms),
        timeout=line.timeout_ms / 1000 if line.timeout_ms else None,
        path=line.path,
        model=line.model,
        tenant=line.tenant or "",
        request_class=line.request_class,
        priority=max(-(2**53), min(line.priority, 2**53)),
        conversation=line.conversation,
        peak_in_flight=line.peak_in_flight or 0,
    )
