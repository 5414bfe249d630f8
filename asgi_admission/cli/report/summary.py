"""Adds entries up, in one pass. The structs' fields are the keys of `--json`."""

import heapq
import math
from collections import Counter
from collections.abc import Iterable
from datetime import datetime

from msgspec import Struct, field

from .counters import Distribution, Frequent, Labels, Load, Spread, Timeline, higher, plus
from .entry import OUTCOMES, Entry, SettingsInForce, utc
from .reader import InputAccount

LONG_OVERRUN_MS = 5000
_LISTED_TENANTS = 10
_LISTED_REQUESTS = 5


class Tokens(Struct):
    prompt: int | None = None
    completion: int | None = None
    reasoning: int | None = None
    cached: int | None = None
    estimated_requests: int = 0
    unknown_requests: int = 0


class Abandoned(Struct):
    before_running: int = 0
    while_running: int = 0
    tokens: Tokens = field(default_factory=Tokens)
    generation_ms: float | None = None
    overrun_ms: float | None = None
    long_overruns: int = 0


class Tenant(Struct):
    tenant: str | None
    requests: int = 0
    rejected: int = 0
    disconnected: int = 0
    completion_tokens: int | None = None
    generation_ms: float | None = None
    max_queue_ms: float | None = None


class SlowRequest(Struct):
    request_id: str | None
    outcome: str | None
    total_ms: float | None
    queue_ms: float | None
    generation_ms: float | None
    completion_tokens: int | None


class Advice(Struct):
    code: str
    text: str


class Report(Struct):
    requests: int
    first_arrival: datetime | None
    last_end: datetime | None
    outcomes: dict[str, int]
    reasons: dict[str, dict[str, int]]
    finish_reasons: dict[str, int]
    error_types: dict[str, int]
    waited_for: dict[str, int]
    queue_ms: Spread
    ttft_ms: Spread
    generation_ms: Spread
    total_ms: Spread
    tokens: Tokens
    abandoned: Abandoned
    load: Load
    tenant_count: int | None
    tenants: list[Tenant]
    slowest: list[SlowRequest]
    events: dict[str, int]
    warnings: dict[str, int]
    evictions: dict[str, int]
    dropped_lines: int
    policy: str | None
    max_concurrent: int | None
    advice: list[Advice]
    input: InputAccount


def summarise(entries: Iterable[Entry], account: InputAccount) -> Report:
    summary = _Summary()
    for entry in entries:
        if entry.event == "request":
            summary.add_request(entry)
        else:
            summary.add_event(entry)
    return summary.report(account)


class _Summary:
    def __init__(self) -> None:
        self._requests = 0
        self._outcomes: Counter[str | None] = Counter()
        self._reasons = {outcome: Labels() for outcome in OUTCOMES}
        self._finish_reasons, self._error_types, self._waited_for = Labels(), Labels(), Labels()
        self._queue, self._ttft = Distribution(), Distribution()
        self._generation, self._total = Distribution(), Distribution()
        self._tokens = Tokens()
        self._abandoned = Abandoned()
        self._timeline = Timeline()
        self._first_arrival, self._last_end = math.inf, -math.inf
        self._tenants = Frequent(lambda name: Tenant(name or None))
        self._slowest: list[tuple[float, str, int, Entry]] = []
        self._events, self._warnings, self._evictions = Labels(), Labels(), Labels()
        self._dropped_lines = 0
        self._settings, self._started_at = SettingsInForce(), 0.0

    def add_request(self, request: Entry) -> None:
        self._requests += 1
        self._outcomes[request.outcome] += 1
        if request.reason and request.outcome:
            self._reasons[request.outcome].add(request.reason)
        self._finish_reasons.add(request.finish_reason)
        self._error_types.add(request.error_type)
        generation_ms = request.generation_ms
        # A refusal takes no time, and would make an overloaded server look quick.
        if request.ran:
            self._waited_for.add(request.waited_for)
            self._queue.add(request.queue_ms)
            self._ttft.add(request.ttft_ms)
            self._generation.add(generation_ms)
            self._total.add(request.total_ms)
            _add_tokens(self._tokens, request)
        if request.outcome == "disconnected":
            self._add_abandoned(request)
        self._add_to_tenant(request, generation_ms)
        self._place_in_time(request)
        self._keep_if_slow(request)

    def add_event(self, entry: Entry) -> None:
        self._events.add(entry.event)
        if entry.event == "warning":
            self._warnings.add(entry.code)
            self._dropped_lines += entry.dropped or 0
        elif entry.event == "evicted":
            self._evictions.add(f"{entry.consumer}: {entry.result or 'unknown'}")
        elif entry.settings and (entry.logged_at or 0) >= self._started_at:
            self._settings, self._started_at = entry.settings, entry.logged_at or 0

    def _add_abandoned(self, request: Entry) -> None:
        abandoned = self._abandoned
        if not request.ran:
            abandoned.before_running += 1
            return
        abandoned.while_running += 1
        _add_tokens(abandoned.tokens, request)
        abandoned.generation_ms = plus(abandoned.generation_ms, request.generation_ms)
        abandoned.overrun_ms = plus(abandoned.overrun_ms, request.overrun_ms)
        abandoned.long_overruns += (request.overrun_ms or 0) > LONG_OVERRUN_MS

    def _add_to_tenant(self, request: Entry, generation_ms: float | None) -> None:
        tenant = self._tenants.see(request.tenant or "")
        tenant.requests += 1
        tenant.rejected += request.outcome == "rejected"
        tenant.disconnected += request.outcome == "disconnected"
        tenant.completion_tokens = plus(tenant.completion_tokens, request.completion_tokens)
        tenant.generation_ms = plus(tenant.generation_ms, generation_ms)
        tenant.max_queue_ms = higher(tenant.max_queue_ms, request.queue_ms)

    def _place_in_time(self, request: Entry) -> None:
        if (logged_at := request.logged_at) is not None:
            arrived_at = logged_at - (request.total_ms or 0) / 1000
            self._timeline.add(request, arrived_at)
            self._first_arrival = min(self._first_arrival, arrived_at)
            self._last_end = max(self._last_end, logged_at)

    def _keep_if_slow(self, request: Entry) -> None:
        if request.total_ms is not None:
            ranked = (request.total_ms, request.request_id or "", self._requests, request)
            is_full = len(self._slowest) == _LISTED_REQUESTS
            (heapq.heappushpop if is_full else heapq.heappush)(self._slowest, ranked)

    def report(self, account: InputAccount) -> Report:
        has_times = self._first_arrival < math.inf
        tenants = heapq.nsmallest(
            _LISTED_TENANTS,
            self._tenants.rows.values(),
            key=lambda tenant: (-tenant.requests, tenant.tenant or ""),
        )
        # Sums of floats end in noise that depends on the order of the lines.
        for tenant in tenants:
            tenant.generation_ms = _rounded(tenant.generation_ms)
        self._abandoned.generation_ms = _rounded(self._abandoned.generation_ms)
        self._abandoned.overrun_ms = _rounded(self._abandoned.overrun_ms)
        return Report(
            requests=self._requests,
            first_arrival=utc(self._first_arrival) if has_times else None,
            last_end=utc(self._last_end) if has_times else None,
            outcomes={outcome: self._outcomes[outcome] for outcome in OUTCOMES},
            reasons={outcome: labels.counts() for outcome, labels in self._reasons.items()},
            finish_reasons=self._finish_reasons.counts(),
            error_types=self._error_types.counts(),
            waited_for=self._waited_for.counts(),
            queue_ms=self._queue.spread(),
            ttft_ms=self._ttft.spread(),
            generation_ms=self._generation.spread(),
            total_ms=self._total.spread(),
            tokens=self._tokens,
            abandoned=self._abandoned,
            load=self._timeline.load(),
            tenant_count=len(self._tenants.rows) if self._tenants.is_complete else None,
            tenants=tenants,
            slowest=[_slow(ranked[-1]) for ranked in sorted(self._slowest, reverse=True)],
            events=self._events.counts(),
            warnings=self._warnings.counts(),
            evictions=self._evictions.counts(),
            dropped_lines=self._dropped_lines,
            policy=self._settings.policy,
            max_concurrent=self._settings.max_concurrent,
            advice=[],
            input=account,
        )


def _add_tokens(tokens: Tokens, request: Entry) -> None:
    if request.prompt_tokens is None and request.completion_tokens is None:
        tokens.unknown_requests += 1
        return
    tokens.estimated_requests += not request.tokens_exact
    tokens.prompt = plus(tokens.prompt, request.prompt_tokens)
    tokens.completion = plus(tokens.completion, request.completion_tokens)
    tokens.reasoning = plus(tokens.reasoning, request.reasoning_tokens)
    tokens.cached = plus(tokens.cached, request.cached_tokens)


def _slow(request: Entry) -> SlowRequest:
    return SlowRequest(
        request_id=request.request_id,
        outcome=request.outcome,
        total_ms=request.total_ms,
        queue_ms=request.queue_ms,
        generation_ms=_rounded(request.generation_ms),
        completion_tokens=request.completion_tokens,
    )


def _rounded(ms: float | None) -> float | None:
    return ms and round(ms, 1)
