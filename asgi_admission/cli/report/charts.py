"""The page's charts of the log over time."""

import functools
from collections.abc import Iterable, Iterator
from datetime import datetime

from ...telemetry.entries import LoggedRequest, utc
from ..document import Chart, Series
from ..wording import round_duration
from .cache import History, cached_tokens
from .counters import Spread, temporary_database
from .summary import Report
from .timeline import round_length

_MAX_PERIODS = 150
_NAMES_IN_A_CHART = 5
_COLOURS = 7

# What the charts need of each request. Their periods are known only at the log's end.
_COLUMNS = """
    arrived_at, tenant, class, outcome, in_flight, queued, wait_ms, first_token_ms, token_ms,
    running_ms, prompt, cached, recomputed
"""


class _Percentile90(list[float | None]):
    """An aggregate for SQLite."""

    step = list.append

    def finalize(self) -> float | None:
        return Spread(self).percentile(90)


class Trends:
    """Figures for each period of the log, by arrival."""

    def __init__(self) -> None:
        self._history, self._database = History(), temporary_database()
        self._database.execute(f"CREATE TABLE requests ({_COLUMNS})")
        self._database.create_aggregate("p90", 1, _Percentile90)  # type: ignore[arg-type]

    def add(self, requests: list[LoggedRequest]) -> None:
        rows = [self._row(request) for request in requests if request.arrived_at]
        places = ", ".join("?" for _ in _COLUMNS.split(","))
        self._database.executemany(f"INSERT INTO requests VALUES ({places})", rows)

    def _row(self, request: LoggedRequest) -> tuple[object, ...]:
        cached = cached_tokens(request) if request.ran else None
        return (
            *(request.arrived_at, request.tenant, request.request_class, request.outcome),
            *(request.peak_in_flight, request.queue_depth),
            request.queue_ms if request.ran else None,
            request.ttft_ms and request.ttft_ms + (request.queue_ms or 0),
            *(request.ms_per_token, request.running_ms, request.prompt_tokens, cached),
            self._history.recomputed(request, cached) if request.ran else None,
        )

    def charts(self, report: Report) -> Iterator[Chart]:
        if report.first_arrival is None or report.last_end is None:
            return
        first, last = report.first_arrival.timestamp(), report.last_end.timestamp()
        seconds = round_length(first, last, _MAX_PERIODS)
        periods = range(int(first // seconds), int(last // seconds) + 1)

        def of(figure: str, where: str = "true", *values: object) -> list[float | None]:
            """`figure` is an aggregate in SQL."""
            query = (
                f"SELECT CAST(arrived_at / {seconds} AS INT) AS period, {figure} "
                f"FROM requests WHERE {where} GROUP BY period"
            )
            by_period = dict(self._database.execute(query, values))
            return [by_period.get(index) for index in periods]

        def by(column: str, names: Iterable[str], figure: str) -> Series:
            return {name: of(figure, f"{column} = ?", name) for name in names}

        middles = [_naive(utc((index + 0.5) * seconds)) for index in periods]
        ends = _naive(utc(periods.start * seconds)), _naive(utc(periods.stop * seconds))
        spells = [(_naive(spell.start), _naive(spell.end)) for spell in report.slow_spells]
        bars = functools.partial(Chart, "bars", middles, shaded=spells, ends=ends)
        lines = functools.partial(Chart, "lines", middles, shaded=spells, ends=ends)
        each = f"in each {round_duration(seconds)}"

        outcomes = by("outcome", ("completed", "disconnected", "rejected", "failed"), "count(*)")
        shading = "; slow spells are shaded" if spells else ""
        yield bars("Requests", f"that arrived {each}{shading}", outcomes)

        tenants, running = _tenants_to_draw(report), f"sum(running_ms) / {seconds * 1000.0}"
        others = f"tenant IS NULL OR tenant NOT IN ({', '.join('?' * len(tenants))})"
        rest = {"(others)" if tenants else "all": of(running, others, *tenants)}
        work = {**by("tenant", tenants, running), **rest}
        yield bars("Work by tenant", "in requests running", work)

        classes = [each.name for each in report.classes[:_NAMES_IN_A_CHART]]
        for title, note, figure, unit in (
            ("Wait", "p90 by class", "p90(wait_ms) / 1000", "s"),
            ("First token", "p90 by class, from arrival", "p90(first_token_ms) / 1000", "s"),
            ("Time per token", "p90 by class", "p90(token_ms)", "ms"),
        ):
            yield lines(title, note, by("class", classes, figure), unit)

        prompts = {
            "cached": of("sum(cached)"),
            "new": of("sum(prompt - cached - ifnull(recomputed, 0))"),
            "recomputed history": of("sum(recomputed)"),
        }
        yield bars("Prefix cache", f"prompt tokens {each}", prompts)
        load = {"in flight": of("max(in_flight)"), "queued": of("max(queued)")}
        yield lines("Load", f"the peak {each}", load)
        if len(tenants) > 1:
            delays = by("tenant", tenants, "p90(ifnull(first_token_ms, wait_ms)) / 1000")
            yield lines("Delay by tenant", "p90, from arrival to first token", delays, "s")


def _tenants_to_draw(report: Report) -> list[str]:
    """The heaviest, and those behind a slow spell."""
    ranked = sorted(report.tenants, key=lambda tenant: -(tenant.generation_ms or 0))
    names = [t.tenant for t in ranked[:_NAMES_IN_A_CHART]] + [s.tenant for s in report.slow_spells]
    return list(dict.fromkeys(filter(None, names)))[:_COLOURS]


def _naive(time: datetime) -> datetime:
    """With no zone, so that a browser shows it as it is."""
    return time.replace(tzinfo=None)
