"""The Prometheus metrics, made from the totals at each scrape.

Every series that can be known ahead is there from the start, at 0. Prometheus would not count the
first value of one that appears later as an increase.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, get_args

from prometheus_client import generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from ..gate.rules import DEFAULT, ClassRules
from ..gate.ticket import GateRefusal
from ..telemetry.status import ConfigWarning, NotHolding
from ..telemetry.totals import BUCKETS, ClassTotals, Histogram, TenantTotals
from .cache import sum_of_mirrors
from .status import Pool, StatusReader
from .worker import WorkerStatus, running_and_waiting

Labels = dict[str, str]
_Sample = tuple[Labels, float | None]  # None: it is left out

_REASONS = {
    "completed": ("",),
    "disconnected": ("", "slow_client"),
    "failed": (
        *("http_error", "stream_error", "exception", "truncated"),
        *("cancelled", "run_timeout", "quota"),
    ),
    "rejected": (*get_args(GateRefusal), "body_too_large", "body_timeout"),
}
_COUNTERS: dict[str, tuple[str, Callable[[WorkerStatus], float]]] = {
    "prompt_tokens": ("Prompt tokens of ended requests.", lambda w: w.totals.prompt_tokens),
    "cached_tokens": ("Those of them that were cached.", lambda w: w.totals.cached_tokens),
    "recomputed_tokens": ("History that was read again.", lambda w: w.recomputed_tokens),
    "cache_holds": ("Requests that were held for the cache.", lambda w: w.cache_holds),
    "cache_held_seconds": ("Time that they were held.", lambda w: w.cache_held_seconds),
    "completion_tokens": ("Output tokens of ended requests.", lambda w: w.totals.completion_tokens),
    "abandoned_tokens": ("Output for clients that left.", lambda w: w.totals.abandoned_tokens),
    "abandoned_seconds": ("Work for clients that left.", lambda w: w.totals.abandoned_seconds),
    "stalls": ("Requests that got a stalled event.", lambda w: w.totals.stalls),
    "dropped_log_lines": ("Log lines that were lost.", lambda w: w.dropped_lines),
}
_CLASS_COUNTERS: dict[str, tuple[str, Callable[[ClassTotals], int]]] = {
    "within_target": ("Requests that met their targets.", lambda t: t.within_target),
    "missed_target": ("Requests that missed a target.", lambda t: t.missed_target),
    "preemptions": ("Of ended requests.", lambda t: t.preemptions),
}
_HISTOGRAMS: dict[str, tuple[str, Callable[[ClassTotals], Histogram]]] = {
    "wait_seconds": ("Time in the queue.", lambda t: t.wait),
    "first_token_seconds": ("From admission to the first token.", lambda t: t.first_token),
    "duration_seconds": ("From arrival to the end.", lambda t: t.duration),
}


class Deferred(Collector):
    """For a registry of the app's, which may be made before the middleware has started."""

    def __init__(self, find: Callable[[], StatusReader | None]) -> None:
        self._find = find

    def collect(self) -> Iterator[Metric]:
        if reader := self._find():
            yield from Scrape(reader, reader.own_pool()).collect()


class Scrape(Collector):
    def __init__(self, reader: StatusReader, pool: Pool) -> None:
        self._status, self._workers = reader.summary(pool), pool.siblings
        self._rules, self._settings = reader.rules, reader.services.settings
        self._shown = reader.services.classifier.shown
        # One sum would fall when a worker ends, and a counter must never fall.
        is_one_of_many = bool(reader.link or reader.inner())
        self._by_worker = [
            ({"worker": each.worker} if is_one_of_many else {}, each) for each in self._workers
        ]

    def text(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        for name, meaning, value in self._gauges():
            if value is not None:
                yield _metric("gauge", name, meaning, [({}, value)])
        yield _metric("counter", "requests", "Ended requests.", self._requests())
        for name, (meaning, count_of) in _COUNTERS.items():
            counts = ((labels, count_of(worker)) for labels, worker in self._by_worker)
            yield _metric("counter", name, meaning, counts)
        limit = [({"reason": self._status.limit.reason}, self._status.limit.permits)]
        yield _metric("gauge", "limit", "How many may run now.", limit)
        codes = [each.rejected_change.code for each in self._workers if each.rejected_change]
        rejected = (({"reason": code}, code in codes) for code in get_args(ConfigWarning))
        yield _metric("gauge", "config_rejected", "1 while the file is not in force.", rejected)
        yield from self._cache()
        yield from self._classes()
        yield from self._class_rules()
        yield from self._tenants()

    def _gauges(self) -> Iterator[tuple[str, str, float | None]]:
        status, workers = self._status, self._workers
        yield "in_flight", "Permits out.", sum(w.in_flight for w in workers)
        yield "queued", "Waiters.", sum(w.queued for w in workers)
        yield "stalled", "Requests silent past STALL_WARNING.", sum(w.stalled for w in workers)
        oldest = max(w.oldest_wait_ms or 0 for w in workers) / 1000
        yield "oldest_wait_seconds", "The longest wait under way.", oldest
        tokens = status.token_budget and sum(w.tokens_in_flight for w in workers)
        yield "tokens_in_flight", "Tokens that count against the budget.", tokens
        yield "max_concurrent", "The limit on permits.", status.max_concurrent
        yield "max_queue", "The limit on each worker's waiters.", status.max_queue
        yield "token_budget", "The limit on tokens.", status.token_budget
        yield "draining", "1 while newcomers are refused.", status.draining
        yield "observe", "1 while it only observes, and no limit is in force.", status.observe
        yield "buffered_bytes", "Bodies that are held.", sum(w.buffered_bytes for w in workers)
        if store := status.shared:
            yield "shared_available", "1 while the store decides.", store.available
            yield "pool_in_flight", "Permits out in the whole pool.", status.in_flight
            yield "pool_queued", "Waiters in the whole pool.", status.queued
        if memory := status.memory:
            yield "memory_total_bytes", "Device memory.", memory.total_bytes
            yield "memory_free_bytes", "Device memory that is free.", memory.free_bytes
            yield "memory_promised_bytes", "Promised to requests.", memory.promised_bytes
            yield "memory_leased_bytes", "Leased to other programs.", memory.leased_bytes

    def _requests(self) -> Iterator[_Sample]:
        for labels, worker in self._by_worker:
            for outcome, reasons in _REASONS.items():
                counts = dict.fromkeys(reasons, 0) | worker.totals.requests.get(outcome, {})
                for reason, count in counts.items():
                    yield {**labels, "outcome": outcome, "reason": reason}, count

    def _cache(self) -> Iterator[Metric]:
        if (cache := sum_of_mirrors(each.mirror for each in self._workers)) is None:
            return
        for name, meaning, value in (
            ("tokens", "The prefix cache's size, as learned.", cache.tokens),
            ("tokens_in_use", "Tokens that are likely to be asked for soon.", cache.tokens_in_use),
            ("warm", "Conversations that run, or are expected back soon.", cache.warm),
            ("waiting", "Requests that are held for the cache.", cache.waiting),
            ("cached_share", "Of recent prompt tokens.", cache.cached_share),
        ):
            yield _metric("gauge", f"cache_{name}", meaning, [({}, value)])
        reasons = (({"reason": why}, why == cache.not_holding) for why in get_args(NotHolding))
        yield _metric("gauge", "cache_not_holding", "1 while nothing is held for it.", reasons)

    def _classes(self) -> Iterator[Metric]:
        names = list(self._status.classes)
        counts = [each.classes for each in self._workers]
        yield from _loads("class", {name: running_and_waiting(name, counts) for name in names})
        ended = [
            ({**labels, "class": name}, worker.totals.classes.get(name) or ClassTotals())
            for (labels, worker), name in itertools.product(self._by_worker, names)
        ]
        yield _metric("counter", "class_requests", "Ended requests, by class.", _outcomes(ended))
        for name, (meaning, count_of) in _CLASS_COUNTERS.items():
            yield _metric("counter", name, meaning, ((at, count_of(each)) for at, each in ended))
        for name, (meaning, histogram_of) in _HISTOGRAMS.items():
            yield _histogram(name, meaning, ((at, histogram_of(each)) for at, each in ended))

    def _class_rules(self) -> Iterator[Metric]:
        """So that an alert can judge each class by its own bounds."""
        gauges: dict[str, Callable[[str], float | None]] = {
            "priority": lambda name: self._rules.of_class(name).priority,
            "ttft_target_seconds": lambda name: self._rules.of_class(name).ttft_target,
            "tpot_target_seconds": lambda name: self._rules.of_class(name).tpot_target,
            "queue_timeout_seconds": self._queue_timeout,
        }
        for gauge, value_of in gauges.items():
            samples = (({"class": name}, value_of(name)) for name in self._status.classes)
            yield _metric("gauge", f"class_{gauge}", "As set for the class.", samples)

    def _queue_timeout(self, request_class: str) -> float | None:
        own = self._rules.classes.get(request_class, ClassRules()).queue_timeout
        return self._settings.queue_timeout if own is None else own

    def _tenants(self) -> Iterator[Metric]:
        names = [name for name in self._settings.tenants if name != DEFAULT]
        counts = [each.tenants for each in self._workers]
        shown = self._shown
        yield from _loads("tenant", {shown(n): running_and_waiting(n, counts) for n in names})
        ended = [
            ({**labels, "tenant": shown(name)}, worker.totals.tenants.get(name) or TenantTotals())
            for (labels, worker), name in itertools.product(self._by_worker, names)
        ]
        yield _metric("counter", "tenant_requests", "Of listed tenants.", _outcomes(ended))
        tokens = ((labels, totals.tokens) for labels, totals in ended)
        yield _metric("counter", "tenant_tokens", "Their prompt and output tokens.", tokens)


def _loads(label: str, loads: dict[str, tuple[int, int]]) -> Iterator[Metric]:
    running = (({label: name}, count) for name, (count, _) in loads.items())
    yield _metric("gauge", f"{label}_in_flight", f"Permits out, by {label}.", running)
    waiting = (({label: name}, count) for name, (_, count) in loads.items())
    yield _metric("gauge", f"{label}_queued", f"Waiters, by {label}.", waiting)


def _outcomes(groups: Iterable[tuple[Labels, ClassTotals | TenantTotals]]) -> Iterator[_Sample]:
    for (labels, totals), outcome in itertools.product(groups, _REASONS):
        yield {**labels, "outcome": outcome}, totals.outcomes.get(outcome, 0)


def _metric(
    kind: Literal["gauge", "counter"], name: str, meaning: str, samples: Iterable[_Sample]
) -> Metric:
    metric = Metric(f"admission_{name}", meaning, kind)
    for labels, value in samples:
        if value is not None:
            metric.add_sample(metric.name + ("_total" if kind == "counter" else ""), labels, value)
    return metric


def _histogram(name: str, meaning: str, samples: Iterable[tuple[Labels, Histogram]]) -> Metric:
    metric, bounds = Metric(f"admission_{name}", meaning, "histogram"), (*BUCKETS, "+Inf")
    for labels, histogram in samples:
        for bound, count in zip(bounds, itertools.accumulate(histogram.counts), strict=False):
            metric.add_sample(f"{metric.name}_bucket", {**labels, "le": str(bound)}, count)
        metric.add_sample(f"{metric.name}_count", labels, sum(histogram.counts))
        metric.add_sample(f"{metric.name}_sum", labels, histogram.seconds)
    return metric
