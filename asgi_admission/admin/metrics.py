"""The Prometheus metrics, made from the totals at each scrape."""

import itertools
from collections.abc import Callable, Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from ..gate.rules import DEFAULT
from ..gate.ticket import GateRefusal
from ..telemetry.record import BUCKETS, GroupTotals, Histogram, Report
from .status import Pool, Status

# Each is there from the start, so that the first of its kind shows as an increase.
_REASONS = {
    "completed": ("",),
    "disconnected": ("", "slow_client"),
    "failed": ("http_error", "stream_error", "exception", "truncated", "cancelled", "run_timeout"),
    "rejected": (*get_args(GateRefusal), "body_too_large", "body_timeout"),
}
_COUNTERS: dict[str, tuple[str, Callable[[Report], float]]] = {
    "prompt_tokens": ("Prompt tokens of ended requests.", lambda r: r.totals.prompt_tokens),
    "completion_tokens": ("Output tokens of ended requests.", lambda r: r.totals.completion_tokens),
    "abandoned_tokens": (
        "Output tokens for clients that left.",
        lambda r: r.totals.abandoned_tokens,
    ),
    "abandoned_seconds": ("Work for clients that left.", lambda r: r.totals.abandoned_seconds),
    "stalls": ("Requests that got a stalled event.", lambda r: r.totals.stalls),
    "dropped_log_lines": ("Log lines that were lost.", lambda r: r.dropped_lines),
}
_HISTOGRAMS: dict[str, tuple[str, Callable[[Report], Histogram]]] = {
    "wait_seconds": ("Time in the queue.", lambda r: r.totals.wait),
    "first_token_seconds": ("From admission to the first token.", lambda r: r.totals.first_token),
    "duration_seconds": ("From arrival to the end.", lambda r: r.totals.duration),
}


def _by_outcome(totals: GroupTotals) -> dict[str, int]:
    return dict.fromkeys(_REASONS, 0) | totals.outcomes


# Each with its name, its meaning, its own label, and its counts by that label's values.
_GROUP_COUNTERS: dict[str, list[tuple[str, str, str, Callable[[GroupTotals], dict[str, int]]]]] = {
    "class": [
        ("class_requests", "Ended requests, by class.", "outcome", _by_outcome),
        ("within_target", "Requests that met their targets.", "", lambda t: {"": t.within_target}),
        ("missed_target", "Requests that missed a target.", "", lambda t: {"": t.missed_target}),
        ("preemptions", "Of ended requests.", "", lambda t: {"": t.preemptions}),
    ],
    "tenant": [
        ("tenant_requests", "Ended requests of listed tenants.", "outcome", _by_outcome),
        ("tenant_tokens", "Their prompt and output tokens.", "", lambda t: {"": t.tokens}),
    ],
}


class Deferred(Collector):
    """For a registry of the app's, which may be made before the middleware has started."""

    def __init__(self, find: Callable[[], Status | None]) -> None:
        self._find = find

    def collect(self) -> Iterator[Metric]:
        if status := self._find():
            yield from Scrape(status, status.own_pool()).collect()


class Scrape(Collector):
    def __init__(self, status: Status, pool: Pool) -> None:
        self._status, self._reports = status.totals(pool), status.siblings(pool)
        self._tenants = [name for name in status.services.settings.tenants if name != DEFAULT]
        # One sum would fall when a worker ends, and a counter must never fall.
        self._labels = ["worker"] * bool(status.link or status.inner())

    def text(self) -> bytes:
        registry = CollectorRegistry()
        registry.register(self)
        return generate_latest(registry)

    def collect(self) -> Iterator[Metric]:
        for name, meaning, value in self._gauges():
            if value is not None:
                yield GaugeMetricFamily(f"admission_{name}", meaning, value)
        yield self._requests()
        for name, (meaning, count_of) in _COUNTERS.items():
            counter = CounterMetricFamily(f"admission_{name}", meaning, labels=self._labels)
            for report in self._reports:
                counter.add_metric(self._values(report), count_of(report))
            yield counter
        for name, (meaning, histogram_of) in _HISTOGRAMS.items():
            family = HistogramMetricFamily(f"admission_{name}", meaning, labels=self._labels)
            for report in self._reports:
                histogram, bounds = histogram_of(report), (*map(str, BUCKETS), "+Inf")
                buckets = list(zip(bounds, itertools.accumulate(histogram.counts), strict=False))
                family.add_metric(self._values(report), buckets, histogram.seconds)
            yield family
        yield from self._groups()

    def _groups(self) -> Iterator[Metric]:
        limit = GaugeMetricFamily("admission_limit", "How many may run now.", labels=["reason"])
        limit.add_metric([self._status["limit"]["reason"]], self._status["limit"]["permits"])
        yield limit
        classes, tenants = list(self._status["classes"]), self._tenants
        for kind, names, of in (("class", classes, "classes"), ("tenant", tenants, "tenants")):
            for place, (name, meaning) in enumerate(
                (("in_flight", "Permits out"), ("queued", "Waiters"))
            ):
                gauge = GaugeMetricFamily(
                    f"admission_{kind}_{name}", f"{meaning}, by {kind}.", labels=[kind]
                )
                for group in names:
                    counts = (getattr(each, of).get(group, (0, 0)) for each in self._reports)
                    gauge.add_metric([group], sum(each[place] for each in counts))
                yield gauge
            for name, meaning, label, counts_of in _GROUP_COUNTERS[kind]:
                labels = [*self._labels, kind, *filter(None, [label])]
                counter = CounterMetricFamily(f"admission_{name}", meaning, labels=labels)
                for report, group in itertools.product(self._reports, names):
                    totals = getattr(report.totals, of).get(group)
                    # Thousands of tenants may be listed, of which few have been seen.
                    if totals is not None or kind == "class":
                        for value, count in counts_of(totals or GroupTotals()).items():
                            counter.add_metric(
                                [*self._values(report), group, value][: len(labels)], count
                            )
                yield counter

    def _values(self, report: Report) -> list[str]:
        return [report.worker] * len(self._labels)

    def _requests(self) -> Metric:
        labels = [*self._labels, "outcome", "reason"]
        counter = CounterMetricFamily("admission_requests", "Ended requests.", labels=labels)
        for report in self._reports:
            for outcome, reasons in _REASONS.items():
                counts = dict.fromkeys(reasons, 0) | report.totals.requests.get(outcome, {})
                for reason, count in counts.items():
                    counter.add_metric([*self._values(report), outcome, reason], count)
        return counter

    def _gauges(self) -> Iterator[tuple[str, str, float | None]]:
        status, reports = self._status, self._reports
        yield "in_flight", "Permits out.", sum(r.in_flight for r in reports)
        yield "queued", "Waiters.", sum(r.queued for r in reports)
        yield "stalled", "Requests silent past STALL_WARNING.", sum(r.stalled for r in reports)
        oldest = max(r.oldest_wait_ms or 0 for r in reports) / 1000
        yield "oldest_wait_seconds", "The longest wait under way.", oldest
        tokens = status["token_budget"] and sum(r.tokens_in_flight for r in reports)
        yield "tokens_in_flight", "Tokens that count against the budget.", tokens
        yield "max_concurrent", "The limit on permits.", status["max_concurrent"]
        yield "max_queue", "The limit on each worker's waiters.", status["max_queue"]
        yield "token_budget", "The limit on tokens.", status["token_budget"]
        yield "draining", "1 while newcomers are refused.", status["draining"]
        yield "buffered_bytes", "Bodies that are held.", sum(r.buffered_bytes for r in reports)
        if store := status["shared"]:
            yield "shared_available", "1 while the store decides.", store["available"]
            yield "pool_in_flight", "Permits out in the whole pool.", status["in_flight"]
            yield "pool_queued", "Waiters in the whole pool.", status["queued"]
        for kind in ("total", "free", "promised", "leased") if status["memory"] else ():
            yield (
                f"memory_{kind}_bytes",
                f"Device memory, {kind}.",
                status["memory"][f"{kind}_bytes"],
            )
