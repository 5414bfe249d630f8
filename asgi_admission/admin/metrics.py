"""The Prometheus metrics, made from the totals at each scrape.

Every series that can be known ahead is there from the start, at 0. Prometheus would not count the
first value of one that appears later as an increase.
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import get_args

from prometheus_client import generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from ..gate.rules import DEFAULT, ClassRules
from ..gate.ticket import GateRefusal
from ..telemetry.status import CacheStatus, ClassStatus, ConfigWarning, NotHolding, ServerStatus
from ..telemetry.totals import BUCKETS, ClassTotals, Histogram, TenantTotals
from .status import Pool, StatusReader
from .worker import WorkerStatus, running_and_waiting

_REASONS = {
    "completed": ("",),
    "disconnected": ("", "slow_client"),
    "failed": (
        *("http_error", "stream_error", "exception", "truncated"),
        *("cancelled", "run_timeout", "quota"),
    ),
    "rejected": (*get_args(GateRefusal), "body_too_large", "body_timeout"),
}
_NONE_ENDED = dict.fromkeys(_REASONS, 0)


class Deferred(Collector):
    """For a registry of the app's, which may be made before the middleware has started."""

    def __init__(self, find: Callable[[], StatusReader | None]) -> None:
        self._find = find

    def collect(self) -> Iterable[Metric]:
        reader = self._find()
        return Scrape(reader, reader.own_pool()).collect() if reader else ()


class Scrape(Collector):
    """Of the workers of this server. Only what is said to be the pool's is of other hosts too."""

    def __init__(self, reader: StatusReader, pool: Pool) -> None:
        self._reader, self._workers = reader, pool.siblings
        self._metrics: dict[str, Metric] = {}
        server = reader.summary(Pool.of(self._workers))
        self._add_server(server, reader.summary(pool))
        if server.cache is not None:
            self._add_cache(server.cache)
        # One sum would fall when a worker ends, and a counter must never fall.
        is_one_of_many = reader.link or reader.inner()
        self._labelled = [
            ({"worker": w.worker} if is_one_of_many else {}, w) for w in self._workers
        ]
        for labels, worker in self._labelled:
            self._add_counters(worker, labels)
        for name, status in server.classes.items():
            self._add_class(name, status)
        self._add_tenants()

    def collect(self) -> Iterable[Metric]:
        return self._metrics.values()

    def text(self) -> bytes:
        return generate_latest(self)

    def _add_server(self, server: ServerStatus, pool: ServerStatus) -> None:
        gauge, oldest_wait = self._gauge, (server.oldest_wait_ms or 0) / 1000
        gauge("in_flight", "Permits out.", server.in_flight)
        gauge("queued", "Waiters.", server.queued)
        gauge("stalled", "Requests silent past STALL_WARNING.", server.stalled)
        gauge("oldest_wait_seconds", "The longest wait under way.", oldest_wait)
        gauge("tokens_in_flight", "Tokens that count against the budget.", server.tokens_in_flight)
        gauge("max_concurrent", "The limit on permits.", server.max_concurrent)
        gauge("max_queue", "The limit on each worker's waiters.", server.max_queue)
        gauge("token_budget", "The limit on tokens.", server.token_budget)
        gauge("draining", "1 while newcomers are refused.", server.draining)
        gauge("observe", "1 while it only observes, and no limit is in force.", server.observe)
        gauge("buffered_bytes", "Bodies that are held.", server.buffered_bytes)
        gauge("limit", "How many may run now.", pool.limit.permits, reason=pool.limit.reason)
        codes = [each.rejected_change.code for each in self._workers if each.rejected_change]
        for code in get_args(ConfigWarning):
            gauge(
                "config_rejected", "1 while the file is not in force.", code in codes, reason=code
            )
        if store := server.shared:
            gauge("shared_available", "1 while the store decides.", store.available)
            gauge("pool_in_flight", "Permits out in the whole pool.", pool.in_flight)
            gauge("pool_queued", "Waiters in the whole pool.", pool.queued)
        if memory := server.memory:
            gauge("memory_total_bytes", "Device memory.", memory.total_bytes)
            gauge("memory_free_bytes", "Device memory that is free.", memory.free_bytes)
            gauge("memory_promised_bytes", "Promised to requests.", memory.promised_bytes)
            gauge("memory_leased_bytes", "Leased to other programs.", memory.leased_bytes)

    def _add_cache(self, cache: CacheStatus) -> None:
        gauge, why = self._gauge, cache.not_holding
        gauge("cache_tokens", "The prefix cache's size, as learned.", cache.tokens)
        gauge("cache_tokens_in_use", "Tokens likely to be asked for soon.", cache.tokens_in_use)
        gauge("cache_warm", "Conversations that run, or are expected back soon.", cache.warm)
        gauge("cache_waiting", "Requests that are held for the cache.", cache.waiting)
        gauge("cache_cached_share", "Of recent prompt tokens.", cache.cached_share)
        for each in get_args(NotHolding):
            gauge("cache_not_holding", "1 while nothing is held for it.", each == why, reason=each)

    def _add_counters(self, worker: WorkerStatus, labels: dict[str, str]) -> None:
        counter, totals = functools.partial(self._counter, **labels), worker.totals
        for outcome, reasons in _REASONS.items():
            counts = dict.fromkeys(reasons, 0) | totals.requests.get(outcome, {})
            for reason, count in counts.items():
                counter("requests", "Ended requests.", count, outcome=outcome, reason=reason)
        counter("prompt_tokens", "Prompt tokens of ended requests.", totals.prompt_tokens)
        counter("cached_tokens", "Those of them that were cached.", totals.cached_tokens)
        counter("recomputed_tokens", "History that was read again.", worker.recomputed_tokens)
        counter("cache_holds", "Requests that were held for the cache.", worker.cache_holds)
        counter("cache_held_seconds", "Time that they were held.", worker.cache_held_seconds)
        counter("completion_tokens", "Output tokens of ended requests.", totals.completion_tokens)
        counter("abandoned_tokens", "Output for clients that left.", totals.abandoned_tokens)
        counter("abandoned_seconds", "Work for clients that left.", totals.abandoned_seconds)
        counter("stalls", "Requests that got a stalled event.", totals.stalls)
        counter("dropped_log_lines", "Log lines that were lost.", worker.dropped_lines)

    def _add_class(self, name: str, status: ClassStatus) -> None:
        rules, gauge = self._reader.rules, functools.partial(self._gauge, **{"class": name})
        gauge("class_in_flight", "Permits out, by class.", status.running)
        gauge("class_queued", "Waiters, by class.", status.waiting)
        # So that an alert can judge each class by its own bounds.
        own, timeout = rules.of_class(name), rules.classes.get(name, ClassRules()).queue_timeout
        timeout = self._reader.services.settings.queue_timeout if timeout is None else timeout
        gauge("class_priority", "As set for the class.", own.priority)
        gauge("class_ttft_target_seconds", "As set for the class.", own.ttft_target)
        gauge("class_tpot_target_seconds", "As set for the class.", own.tpot_target)
        gauge("class_queue_timeout_seconds", "As set for the class.", timeout)
        for labels, worker in self._labelled:
            ended, at = worker.totals.classes.get(name) or ClassTotals(), {**labels, "class": name}
            counter = functools.partial(self._counter, **at)
            histogram = functools.partial(self._histogram, **at)
            for outcome, count in (_NONE_ENDED | ended.outcomes).items():
                counter("class_requests", "Ended requests, by class.", count, outcome=outcome)
            counter("within_target", "Requests that met their targets.", ended.within_target)
            counter("missed_target", "Requests that missed a target.", ended.missed_target)
            counter("preemptions", "Of ended requests.", ended.preemptions)
            histogram("wait_seconds", "Time in the queue.", ended.wait)
            histogram(
                "first_token_seconds", "From admission to the first token.", ended.first_token
            )
            histogram("duration_seconds", "From arrival to the end.", ended.duration)

    def _add_tenants(self) -> None:
        in_flight = self._family("tenant_in_flight", "Permits out, by tenant.", "gauge")
        queued = self._family("tenant_queued", "Waiters, by tenant.", "gauge")
        requests = self._family("tenant_requests", "Of listed tenants.", "counter")
        tokens = self._family("tenant_tokens", "Their prompt and output tokens.", "counter")
        services = self._reader.services
        for name in (each for each in services.settings.tenants if each != DEFAULT):
            tenant = services.classifier.shown(name)
            running, waiting = running_and_waiting(name, (each.tenants for each in self._workers))
            _add(in_flight, running, tenant=tenant)
            _add(queued, waiting, tenant=tenant)
            for labels, worker in self._labelled:
                ended = worker.totals.tenants.get(name) or TenantTotals()
                _add(tokens, ended.tokens, **labels, tenant=tenant)
                for outcome, count in (_NONE_ENDED | ended.outcomes).items():
                    _add(requests, count, **labels, tenant=tenant, outcome=outcome)

    def _gauge(self, name: str, meaning: str, value: float | None, /, **labels: str) -> None:
        _add(self._family(name, meaning, "gauge"), value, **labels)

    def _counter(self, name: str, meaning: str, value: float, /, **labels: str) -> None:
        _add(self._family(name, meaning, "counter"), value, **labels)

    def _histogram(self, name: str, meaning: str, of: Histogram, /, **labels: str) -> None:
        metric = self._family(name, meaning, "histogram")
        for bound, count in zip((*BUCKETS, "+Inf"), itertools.accumulate(of.counts), strict=False):
            metric.add_sample(f"{metric.name}_bucket", {**labels, "le": str(bound)}, count)
        metric.add_sample(f"{metric.name}_count", labels, sum(of.counts))
        metric.add_sample(f"{metric.name}_sum", labels, of.seconds)

    def _family(self, name: str, meaning: str, kind: str) -> Metric:
        return self._metrics.setdefault(name, Metric(f"admission_{name}", meaning, kind))


def _add(metric: Metric, value: float | None, /, **labels: str) -> None:
    if value is not None:
        metric.add_sample(metric.name + "_total" * (metric.type == "counter"), labels, value)
