"""Adds a log up, in one pass. The structs' fields are the keys of `--json`.

Requests come in batches, so that most of the work is done by Python's built-in loops.
"""

import functools
import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from datetime import datetime
from operator import attrgetter
from typing import Any, TypeVar, get_args

from msgspec import Struct, field

from ...telemetry.entries import LoggedRequest, Notice
from ...telemetry.reader import InputAccount
from ...telemetry.record import Outcome
from .cache import Cache, CacheUse
from .counters import MAX_KINDS, Distribution, LabelCounts, Spread, plus
from .selection import Selection
from .spells import Spell, Spells
from .tenants import TenantRow, Tenants
from .timeline import Load, Timeline

OUTCOMES: tuple[str, ...] = get_args(Outcome)
LONG_OVERRUN_MS = 5000
_MAX_NAMED_TENANTS = 500
_NO_TENANTS = ("default", "(omitted)")  # in the settings, these stand for all the others
_LISTED_REQUESTS = 5

_T = TypeVar("_T")


class Tokens(Struct):
    prompt: int | None = None
    completion: int | None = None
    reasoning: int | None = None
    cached: int | None = None
    estimated_requests: int = 0
    unknown_requests: int = 0

    def add(self, requests: list[LoggedRequest]) -> None:
        known = [r for r in requests if r.prompt_tokens or r.has_tokens]
        self.unknown_requests += len(requests) - len(known)
        self.estimated_requests += [r.tokens_exact for r in known].count(False)
        self.prompt = plus(self.prompt, [r.prompt_tokens for r in known])
        self.completion = plus(self.completion, [r.completion_tokens for r in known])
        self.reasoning = plus(self.reasoning, [r.reasoning_tokens for r in known])
        self.cached = plus(self.cached, [r.cached_tokens for r in known])


class Abandoned(Struct):
    before_running: int = 0
    while_running: int = 0
    tokens: Tokens = field(default_factory=Tokens)
    generation_ms: float | None = None
    overrun_ms: float | None = None
    long_overruns: int = 0

    def add(self, requests: list[LoggedRequest]) -> None:
        ran = [r for r in requests if r.ran]
        self.before_running += len(requests) - len(ran)
        self.while_running += len(ran)
        self.tokens.add(ran)
        self.generation_ms = plus(self.generation_ms, [r.running_ms for r in ran])
        self.overrun_ms = plus(self.overrun_ms, [r.overrun_ms for r in ran])
        self.long_overruns += sum((r.overrun_ms or 0) > LONG_OVERRUN_MS for r in ran)


class ClassRow(Struct):
    name: str = field(name="class")
    requests: int = 0
    rejected: int = 0
    queue_ms: Spread = field(default_factory=Spread)
    with_target: int = 0
    within_target: int = 0
    preemptions: int = 0

    def add(self, requests: list[LoggedRequest]) -> None:
        verdicts = [r.within_target for r in requests if r.within_target is not None]
        self.requests += len(requests)
        self.rejected += [r.outcome for r in requests].count("rejected")
        self.with_target += len(verdicts)
        self.within_target += sum(verdicts)
        self.preemptions += sum([r.preemptions for r in requests])


class TimePerToken(Struct):
    min_in_flight: int
    max_in_flight: int
    tpot_ms: Spread


class SlowRequest(Struct):
    request_id: str
    outcome: str | None
    total_ms: float | None
    queue_ms: float | None
    generation_ms: float | None
    completion_tokens: int | None


class Advice(Struct):
    code: str
    text: str


class Report(Struct, kw_only=True):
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
    cache: Cache
    load: Load
    slow_spells: list[Spell]
    time_per_token: list[TimePerToken]
    classes: list[ClassRow]
    slowest: list[SlowRequest]
    events: dict[str, int]
    warnings: dict[str, int]
    evictions: dict[str, int]
    dropped_lines: int
    policy: str | None
    max_concurrent: int | None
    overload: str | None
    on_disconnect: str | None
    observe: bool
    advice: list[Advice] = []
    selection: Selection
    input: InputAccount
    tenant_count: int
    tenants: list[TenantRow]  # the notable ones; `--json` puts every one here


class Summary:
    def __init__(self, selection: Selection) -> None:
        self.tenants = Tenants()
        self._selection = selection
        self._outcomes: Counter[str | None] = Counter()
        self._reasons: defaultdict[str | None, LabelCounts] = defaultdict(LabelCounts)
        self._finish_reasons, self._error_types = LabelCounts(), LabelCounts()
        self._waited_for = LabelCounts()
        self._ttft, self._generating = Distribution(), Distribution()
        self._running, self._total = Distribution(), Distribution()
        self._per_token: defaultdict[tuple[int, int], Distribution] = defaultdict(Distribution)
        self._classes: dict[str, tuple[ClassRow, Distribution]] = {}
        self._tokens, self._abandoned, self._cache = Tokens(), Abandoned(), CacheUse()
        self._timeline, self._spells = Timeline(), Spells()
        self._slowest: list[LoggedRequest] = []
        self._events, self._warnings, self._evictions = LabelCounts(), LabelCounts(), LabelCounts()
        self._dropped_lines = 0
        self._settings: dict[str, Any] = {}  # of the last start, with what it found of the engine
        self._started_at = self._observe_changed_at = 0.0
        self._named_tenants = set(selection.tenants)

    def add_requests(self, batch: list[LoggedRequest]) -> list[LoggedRequest]:
        """Returns those that were selected."""
        requests = self._selection.among(batch)
        self._spells.add(requests, among=batch)
        self._timeline.add(requests)
        self._cache.add(requests)
        self.tenants.add(requests)
        self._add_endings(requests)
        self._add_to_classes(requests)
        # A refusal takes no time, and would make an overloaded server look quick.
        self._add_runs([r for r in requests if r.ran])
        self._keep_slowest(requests)
        return requests

    def add_notice(self, notice: Notice) -> None:
        until, at = self._selection.until, notice.logged_at or 0
        if until is None or at < until.timestamp():  # one before `--since` may still be in force
            self._note_settings(notice, at)
        if not self._selection.takes(notice):
            return
        self._events.add([notice.event])
        if notice.event == "warning":
            self._warnings.add([notice.code])
            self._dropped_lines += notice.dropped or 0
        elif notice.event == "evicted":
            self._evictions.add([f"{notice.consumer}: {notice.result or 'unknown'}"])

    def _note_settings(self, notice: Notice, at: float) -> None:
        if "observe" in (notice.changed or ()):
            self._observe_changed_at = max(self._observe_changed_at, at)
        if notice.settings is None:
            return
        if at >= self._started_at:
            self._settings, self._started_at = (notice.engine or {}) | notice.settings, at
        if (
            isinstance(named := notice.settings.get("tenants"), dict)
            and not self._selection.tenants
        ):
            room = max(0, _MAX_NAMED_TENANTS - len(self._named_tenants))
            self._named_tenants.update([name for name in named if name not in _NO_TENANTS][:room])

    def _add_endings(self, requests: list[LoggedRequest]) -> None:
        for outcome, alike in _grouped(requests, attrgetter("outcome")).items():
            self._outcomes[outcome] += len(alike)
            self._reasons[outcome].add([r.reason for r in alike])
            if outcome == "disconnected":
                self._abandoned.add(alike)
        self._finish_reasons.add([r.finish_reason for r in requests])
        self._error_types.add([r.error_type for r in requests])

    def _add_runs(self, ran: list[LoggedRequest]) -> None:
        self._waited_for.add([r.waited_for for r in ran])
        self._ttft.add([r.ttft_ms for r in ran])
        self._generating.add([r.generating_ms for r in ran])
        self._running.add([r.running_ms for r in ran])
        self._total.add([r.total_ms for r in ran])
        self._tokens.add(ran)
        by_band = defaultdict(list)
        for request in ran:
            if request.peak_in_flight and request.ms_per_token is not None:
                by_band[_band(request.peak_in_flight)].append(request.ms_per_token)
        for band, token_times in by_band.items():
            self._per_token[band].add(token_times)

    def _add_to_classes(self, requests: list[LoggedRequest]) -> None:
        for name, alike in _grouped(requests, attrgetter("request_class")).items():
            if name not in self._classes and len(self._classes) >= MAX_KINDS:
                name = "other"
            figures, waits = self._classes.setdefault(name, (ClassRow(name), Distribution()))
            figures.add(alike)
            waits.add([r.queue_ms for r in alike if r.ran])

    def _keep_slowest(self, requests: list[LoggedRequest]) -> None:
        """A long WebSocket session is not a slow request."""
        is_full = len(self._slowest) == _LISTED_REQUESTS
        least = (self._slowest[-1].total_ms or 0) if is_full else 0
        slow = [r for r in requests if r.total_ms and r.total_ms >= least and r.method != "WS"]
        rank = attrgetter("total_ms", "request_id")
        self._slowest = heapq.nlargest(_LISTED_REQUESTS, self._slowest + slow, key=rank)

    def _setting(self, name: str, kind: type[_T]) -> _T | None:
        value = self._settings.get(name)
        if kind is int and isinstance(value, float) and value.is_integer():
            value = int(value)  # a log service makes every number a float
        return value if type(value) is kind else None

    def report(self, account: InputAccount) -> Report:
        first_arrival, last_end = self._timeline.span()
        spells = self._spells.worst()
        all_waits = Distribution()
        for figures, waits in self._classes.values():
            figures.queue_ms = waits.spread()
            all_waits.merge(waits)
        classes = [figures for figures, _ in self._classes.values()]
        tenant_count = self.tenants.finish(self._named_tenants)
        of_interest = self._named_tenants | {spell.tenant for spell in spells if spell.tenant}
        of_engine = self._setting("prefix_cache_tokens", int)
        is_observe_as_started = self._observe_changed_at <= self._started_at
        return Report(
            requests=self._outcomes.total(),
            first_arrival=first_arrival,
            last_end=last_end,
            outcomes={outcome: self._outcomes[outcome] for outcome in OUTCOMES},
            reasons={outcome: self._reasons[outcome].counts() for outcome in OUTCOMES},
            finish_reasons=self._finish_reasons.counts(),
            error_types=self._error_types.counts(),
            waited_for=self._waited_for.counts(),
            queue_ms=all_waits.spread(),
            ttft_ms=self._ttft.spread(),
            after_first_token_ms=self._generating.spread(),
            generation_ms=self._running.spread(),
            total_ms=self._total.spread(),
            tokens=self._tokens,
            abandoned=self._abandoned,
            cache=self._cache.figures(
                size_tokens=self._setting("cache_tokens", int) or of_engine,
                is_offloaded=(of_engine or 0) > (self._setting("kv_cache_tokens", int) or math.inf),
            ),
            load=self._timeline.load(),
            slow_spells=spells,
            time_per_token=[
                TimePerToken(*band, self._per_token[band].spread())
                for band in sorted(self._per_token)
            ],
            classes=sorted(classes, key=lambda figures: (-figures.requests, figures.name)),
            slowest=[_slow(request) for request in self._slowest],
            events=self._events.counts(),
            warnings=self._warnings.counts(),
            evictions=self._evictions.counts(),
            dropped_lines=self._dropped_lines,
            policy=self._setting("policy", str),
            max_concurrent=self._setting("max_concurrent", int),
            overload=self._setting("overload", str),
            on_disconnect=self._setting("on_disconnect", str),
            observe=is_observe_as_started and bool(self._setting("observe", bool)),
            selection=self._selection,
            input=account,
            tenant_count=tenant_count,
            tenants=self.tenants.notable(also=of_interest),
        )


def _grouped(
    requests: Iterable[LoggedRequest], key: Callable[[LoggedRequest], _T]
) -> dict[_T, list[LoggedRequest]]:
    groups: defaultdict[_T, list[LoggedRequest]] = defaultdict(list)
    for name, alike in itertools.groupby(requests, key):  # quick where neighbours are alike
        groups[name] += alike
    return groups


@functools.lru_cache(maxsize=1024)
def _band(in_flight: int) -> tuple[int, int]:
    """1, 2, 3, 4, 5 to 6, 7 to 8, 9 to 12, and so on: two bands to each doubling."""
    width = 1 << max(0, (in_flight - 1).bit_length() - 2)
    first = (in_flight - 1) // width * width + 1
    return first, first + width - 1


def _slow(request: LoggedRequest) -> SlowRequest:
    return SlowRequest(
        request_id=request.request_id,
        outcome=request.outcome,
        total_ms=request.total_ms,
        queue_ms=request.queue_ms,
        generation_ms=request.running_ms and round(request.running_ms, 1),
        completion_tokens=request.completion_tokens,
    )
