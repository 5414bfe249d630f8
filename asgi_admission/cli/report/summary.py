"""Adds entries up, in one pass. The structs' fields are the keys of `--json`."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import datetime
from operator import attrgetter

from msgspec import Struct, field

from .counters import (
    MAX_KINDS,
    Distribution,
    Frequent,
    Labels,
    Load,
    Spread,
    Timeline,
    higher,
    plus,
)
from .entry import OUTCOMES, Entry, SettingsInForce, utc
from .reader import InputAccount
from .selection import Selection
from .spells import Spell, Spells

LONG_OVERRUN_MS = 5000
_BUSIEST_TENANTS = 10
_HEAVIEST_TENANTS = 3  # by each measure
_MAX_NAMED_TENANTS = 20_000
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
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    generation_ms: float | None = None
    max_queue_ms: float | None = None


class RequestClass(Struct):
    name: str = field(name="class")
    requests: int = 0
    rejected: int = 0
    queue_ms: Spread = field(default_factory=lambda: Distribution().spread())
    with_target: int = 0
    within_target: int = 0
    preemptions: int = 0


class TimePerToken(Struct):
    min_in_flight: int
    max_in_flight: int
    tpot_ms: Spread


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
    after_first_token_ms: Spread
    generation_ms: Spread
    total_ms: Spread
    tokens: Tokens
    abandoned: Abandoned
    load: Load
    slow_spells: list[Spell]
    time_per_token: list[TimePerToken]
    classes: list[RequestClass]
    tenant_count: int | None
    tenants: list[Tenant]
    slowest: list[SlowRequest]
    events: dict[str, int]
    warnings: dict[str, int]
    evictions: dict[str, int]
    dropped_lines: int
    policy: str | None
    max_concurrent: int | None
    overload: str | None
    advice: list[Advice]
    selection: Selection
    input: InputAccount


def summarise(entries: Iterable[Entry], selection: Selection, account: InputAccount) -> Report:
    summary = _Summary(selection)
    for entry in entries:
        if entry.event == "request":
            summary.add_request(entry)
        else:
            summary.add_event(entry)
    return summary.report(account)


class _Summary:
    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self._requests = 0
        self._outcomes: Counter[str | None] = Counter()
        self._reasons = {outcome: Labels() for outcome in OUTCOMES}
        self._finish_reasons, self._error_types, self._waited_for = Labels(), Labels(), Labels()
        self._queue, self._ttft = Distribution(), Distribution()
        self._running, self._total = Distribution(), Distribution()
        self._after_first_token = Distribution()
        self._per_token: defaultdict[tuple[int, int], Distribution] = defaultdict(Distribution)
        self._classes: dict[str, tuple[RequestClass, Distribution]] = {}
        self._spells = Spells(selection.since, selection.until)
        self._tokens = Tokens()
        self._abandoned = Abandoned()
        self._timeline = Timeline()
        self._first_arrival, self._last_end = math.inf, -math.inf
        self._tenants = _Tenants(selection)
        self._slowest: list[tuple[float, str, int, Entry]] = []
        self._events, self._warnings, self._evictions = Labels(), Labels(), Labels()
        self._dropped_lines = 0
        self._settings, self._started_at = SettingsInForce(), 0.0

    def add_request(self, request: Entry) -> None:
        self._spells.add_running(request)  # whoever slowed those selected may be another
        if not self._selection.takes(request):
            self._selection.requests_left_out += 1
            return
        self._spells.add_delay(request)
        self._requests += 1
        self._outcomes[request.outcome] += 1
        if request.reason and request.outcome:
            self._reasons[request.outcome].add(request.reason)
        self._finish_reasons.add(request.finish_reason)
        self._error_types.add(request.error_type)
        # A refusal takes no time, and would make an overloaded server look quick.
        if request.ran:
            self._waited_for.add(request.waited_for)
            self._queue.add(request.queue_ms)
            self._ttft.add(request.ttft_ms)
            self._after_first_token.add(request.after_first_token_ms)
            self._running.add(request.running_ms)
            if request.peak_in_flight and (ms := request.ms_per_token) is not None:
                self._per_token[_band(request.peak_in_flight)].add(ms)
            self._total.add(request.total_ms)
            _add_tokens(self._tokens, request)
        if request.outcome == "disconnected":
            self._add_abandoned(request)
        self._tenants.add(request)
        self._add_to_class(request)
        self._place_in_time(request)
        self._keep_if_slow(request)

    def add_event(self, entry: Entry) -> None:
        if entry.settings:
            self._add_start(entry.settings, entry.logged_at or 0)
        if not self._selection.takes(entry):
            return
        self._events.add(entry.event)
        if entry.event == "warning":
            self._warnings.add(entry.code)
            self._dropped_lines += entry.dropped or 0
        elif entry.event == "evicted":
            self._evictions.add(f"{entry.consumer}: {entry.result or 'unknown'}")

    def _add_start(self, settings: SettingsInForce, at: float) -> None:
        """A start before `--since` still says what was in force."""
        if (until := self._selection.until) is None or at < until.timestamp():
            self._tenants.name(settings.tenants or ())
            if at >= self._started_at:
                self._settings, self._started_at = settings, at

    def _add_abandoned(self, request: Entry) -> None:
        abandoned = self._abandoned
        if not request.ran:
            abandoned.before_running += 1
            return
        abandoned.while_running += 1
        _add_tokens(abandoned.tokens, request)
        abandoned.generation_ms = plus(abandoned.generation_ms, request.running_ms)
        abandoned.overrun_ms = plus(abandoned.overrun_ms, request.overrun_ms)
        abandoned.long_overruns += (request.overrun_ms or 0) > LONG_OVERRUN_MS

    def _add_to_class(self, request: Entry) -> None:
        name = request.class_name
        if name not in self._classes and len(self._classes) >= MAX_KINDS:
            name = "other"
        if name not in self._classes:
            self._classes[name] = RequestClass(name), Distribution()
        figures, waits = self._classes[name]
        figures.requests += 1
        figures.rejected += request.outcome == "rejected"
        figures.with_target += request.within_target is not None
        figures.within_target += bool(request.within_target)
        figures.preemptions += request.preemptions or 0
        if request.ran:
            waits.add(request.queue_ms)

    def _place_in_time(self, request: Entry) -> None:
        if (arrived_at := request.happened_at) is not None:
            self._timeline.add(request, arrived_at)
            self._first_arrival = min(self._first_arrival, arrived_at)
            self._last_end = max(self._last_end, request.logged_at or 0)

    def _keep_if_slow(self, request: Entry) -> None:
        if request.total_ms is not None and request.method != "WS":  # a long session is not slow
            ranked = (request.total_ms, request.request_id or "", self._requests, request)
            is_full = len(self._slowest) == _LISTED_REQUESTS
            (heapq.heappushpop if is_full else heapq.heappush)(self._slowest, ranked)

    def report(self, account: InputAccount) -> Report:
        has_times = self._first_arrival < math.inf
        spells = self._spells.worst()
        for figures, waits in self._classes.values():
            figures.queue_ms = waits.spread()
        classes = [figures for figures, _ in self._classes.values()]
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
            after_first_token_ms=self._after_first_token.spread(),
            generation_ms=self._running.spread(),
            total_ms=self._total.spread(),
            tokens=self._tokens,
            abandoned=self._abandoned,
            load=self._timeline.load(),
            slow_spells=spells,
            time_per_token=[
                TimePerToken(*band, self._per_token[band].spread())
                for band in sorted(self._per_token)
            ],
            classes=sorted(classes, key=lambda figures: (-figures.requests, figures.name)),
            tenant_count=self._tenants.count,
            tenants=self._tenants.listed(spell.tenant for spell in spells),
            slowest=[_slow(ranked[-1]) for ranked in sorted(self._slowest, reverse=True)],
            events=self._events.counts(),
            warnings=self._warnings.counts(),
            evictions=self._evictions.counts(),
            dropped_lines=self._dropped_lines,
            policy=self._settings.policy,
            max_concurrent=self._settings.max_concurrent,
            overload=self._settings.overload,
            advice=[],
            selection=self._selection,
            input=account,
        )


class _Tenants:
    """Lists the busiest, the heaviest, and those that the settings or the command line name."""

    def __init__(self, selection: Selection) -> None:
        self._selected = selection.tenants
        self._named = set(selection.tenants)
        self._seen: Frequent[Tenant] = Frequent(lambda name: Tenant(name or None), self._notable)

    @property
    def count(self) -> int | None:
        return len(self._seen.rows) if self._seen.is_complete else None

    def name(self, names: Iterable[str]) -> None:
        if not self._selected and len(self._named) < _MAX_NAMED_TENANTS:
            self._named.update(set(names) - {"default"})  # that one stands for all the others

    def add(self, request: Entry) -> None:
        tenant = self._seen.see(request.tenant or "")
        tenant.requests += 1
        tenant.rejected += request.outcome == "rejected"
        tenant.disconnected += request.outcome == "disconnected"
        tenant.prompt_tokens = plus(tenant.prompt_tokens, request.prompt_tokens)
        tenant.completion_tokens = plus(tenant.completion_tokens, request.completion_tokens)
        tenant.generation_ms = plus(tenant.generation_ms, request.running_ms)
        tenant.max_queue_ms = higher(tenant.max_queue_ms, request.queue_ms)

    def listed(self, also: Iterable[str | None]) -> list[Tenant]:
        rows = self._seen.rows
        names = self._notable() | {name for name in also if name and name in rows}
        tenants = [rows.get(name) or Tenant(name) for name in names]
        for tenant in tenants:
            tenant.generation_ms = _rounded(tenant.generation_ms)
        return sorted(tenants, key=_busiest_first)

    def _notable(self) -> set[str]:
        rows = sorted(self._seen.rows.values(), key=_busiest_first)
        chosen = rows[:_BUSIEST_TENANTS]
        for measure in ("generation_ms", "prompt_tokens", "completion_tokens", "rejected"):
            measured = [tenant for tenant in rows if getattr(tenant, measure)]
            chosen += heapq.nlargest(_HEAVIEST_TENANTS, measured, key=attrgetter(measure))
        return self._named | {tenant.tenant or "" for tenant in chosen}


def _busiest_first(tenant: Tenant) -> tuple[int, str]:
    return -tenant.requests, tenant.tenant or ""


def _band(in_flight: int) -> tuple[int, int]:
    """1, 2, 3, 4, 5 to 6, 7 to 8, 9 to 12, and so on: two bands to each doubling."""
    width = 1 << max(0, (in_flight - 1).bit_length() - 2)
    first = (in_flight - 1) // width * width + 1
    return first, first + width - 1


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
        generation_ms=_rounded(request.running_ms),
        completion_tokens=request.completion_tokens,
    )


def _rounded(ms: float | None) -> float | None:
    """Sums of floats end in noise that depends on the order of the lines."""
    return ms and round(ms, 1)
