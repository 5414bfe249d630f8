"""The report as a page, with charts of the log over time."""

import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from pathlib import Path

from ...telemetry.entries import LoggedRequest, utc
from ..errors import CommandError
from ..page import write_page
from ..page.charts import BLUE, GREEN, GREY, ORANGE, PALETTE, PURPLE, RED, Axis, Chart, Series
from ..wording import UNKNOWN, duration, round_duration, share, short_number
from . import sections
from .cache import History, cached_tokens
from .counters import Distribution, temporary_database
from .summary import Report
from .timeline import round_length

_MAX_PERIODS = 150
_NAMES_IN_A_CHART = 5

# What the charts need of each request. Their periods are known only at the log's end.
_COLUMNS = """
    arrived_at, tenant, class, outcome, in_flight, queued, wait_ms, first_token_ms, token_ms,
    running_ms, prompt, cached, recomputed
"""


class ReportPage:
    def __init__(self, path: Path, logs: Sequence[str]) -> None:
        if os.path.realpath(path) in map(os.path.realpath, logs):
            raise CommandError(f"--html would overwrite the log {path}")
        self._path = path
        self._history = History()
        self._database = temporary_database()
        self._database.execute(f"CREATE TABLE requests ({_COLUMNS})")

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

    def write(self, report: Report) -> None:
        charts = []
        if (first := report.first_arrival) and (last := report.last_end):
            trends = _Trends(self._database, first.timestamp(), last.timestamp())
            charts = list(_charts(report, trends))
        values = {"report": report, "sections": sections, "key_figures": _key_figures(report)}
        write_page(self._path, __package__, "report.html", charts=charts, **values)


class _Percentile90:
    """An aggregate for SQLite."""

    def __init__(self) -> None:
        self._values: list[float | None] = []
        self.step = self._values.append

    def finalize(self) -> float | None:
        distribution = Distribution()
        distribution.add(self._values)
        return distribution.spread().p90


class _Trends:
    """Figures for each period of the log, by arrival."""

    def __init__(self, database: sqlite3.Connection, first: float, last: float) -> None:
        self.seconds = round_length(first, last, _MAX_PERIODS)
        self._periods = range(int(first // self.seconds), int(last // self.seconds) + 1)
        self.middles = [_label(utc((index + 0.5) * self.seconds)) for index in self._periods]
        start, stop = self._periods.start * self.seconds, self._periods.stop * self.seconds
        self.ends = _label(utc(start)), _label(utc(stop))
        self._database = database
        database.create_aggregate("p90", 1, _Percentile90)  # type: ignore[arg-type]

    def of(self, figure: str, where: str = "true", *values: object) -> list[float | None]:
        """`figure` is an aggregate in SQL."""
        query = (
            f"SELECT CAST(arrived_at / {self.seconds} AS INT) AS period, {figure} "
            f"FROM requests WHERE {where} GROUP BY period"
        )
        by_period = dict(self._database.execute(query, values))
        return [by_period.get(index) for index in self._periods]

    def by(self, column: str, names: Iterable[str], figure: str) -> Series:
        return {name: self.of(figure, f"{column} = ?", name) for name in names}


def _charts(report: Report, trends: _Trends) -> Iterator[Chart | None]:
    spells = [(_label(spell.start), _label(spell.end)) for spell in report.slow_spells]
    axis = Axis(trends.middles, spells, trends.ends)
    each = f"in each {round_duration(trends.seconds)}"
    shading = "; slow spells are shaded" if report.slow_spells else ""
    yield axis.stacked_bars(
        "Requests",
        f"that arrived {each}{shading}",
        trends.by("outcome", ("completed", "disconnected", "rejected", "failed"), "count(*)"),
        colours=(BLUE, ORANGE, PURPLE, RED),
    )

    tenants = _tenants_to_draw(report)
    running = f"sum(running_ms) / {trends.seconds * 1000.0}"
    others = f"tenant IS NULL OR tenant NOT IN ({', '.join('?' * len(tenants))})"
    by_tenant = {**trends.by("tenant", tenants, running)}
    by_tenant["(others)" if tenants else "all"] = trends.of(running, others, *tenants)
    colours = (*PALETTE[: len(tenants)], GREY if tenants else BLUE)
    yield axis.stacked_bars("Work by tenant", "in requests running", by_tenant, colours=colours)

    classes = [each.name for each in report.classes[:_NAMES_IN_A_CHART]]
    for title, note, figure, unit in (
        ("Wait", "p90 by class", "p90(wait_ms) / 1000", "s"),
        ("First token", "p90 by class, from arrival", "p90(first_token_ms) / 1000", "s"),
        ("Time per token", "p90 by class", "p90(token_ms)", "ms"),
    ):
        yield axis.lines(title, note, trends.by("class", classes, figure), unit)

    prompts = {
        "cached": trends.of("sum(cached)"),
        "new": trends.of("sum(prompt - cached - ifnull(recomputed, 0))"),
        "recomputed history": trends.of("sum(recomputed)"),
    }
    yield axis.stacked_bars(
        "Prefix cache", f"prompt tokens {each}", prompts, "", (GREEN, GREY, RED)
    )
    load = {"in flight": trends.of("max(in_flight)"), "queued": trends.of("max(queued)")}
    yield axis.lines("Load", f"the peak {each}", load)
    if len(tenants) > 1:
        first_tokens = trends.by("tenant", tenants, "p90(ifnull(first_token_ms, wait_ms)) / 1000")
        yield axis.lines("Delay by tenant", "p90, from arrival to first token", first_tokens, "s")


def _tenants_to_draw(report: Report) -> list[str]:
    """The heaviest, and those behind a slow spell."""
    ranked = sorted(report.tenants, key=lambda tenant: -(tenant.generation_ms or 0))
    names = [t.tenant for t in ranked[:_NAMES_IN_A_CHART]] + [s.tenant for s in report.slow_spells]
    return list(dict.fromkeys(filter(None, names)))[: len(PALETTE)]


def _key_figures(report: Report) -> list[tuple[str, str]]:
    cache, abandoned = report.cache, report.abandoned
    figures = [
        (share(report.outcomes["completed"], report.requests), "completed"),
        (duration(report.queue_ms.p90), "wait, p90"),
        (duration(report.ttft_ms.p90), "first token, p90"),
        (short_number(report.tokens.completion), "output tokens"),
        (share(cache.cached_tokens, cache.prompt_tokens), "of prompts cached"),
        (share(abandoned.generation_ms, report.generation_ms.sum), "of work abandoned"),
    ]
    return [(value, meaning) for value, meaning in figures if value != UNKNOWN]


def _label(time: datetime) -> str:
    """With no zone, so that a browser shows it as it is."""
    return time.replace(tzinfo=None).isoformat()
