"""Adds a log up, in one pass. The structs' fields are the totals, and the keys of `--json`.

Requests come in batches, so that most of the work is done by Python's built-in loops.
"""

import functools
import itertools
import math
from collections import defaultdict
from datetime import datetime
from operator import attrgetter
from typing import Any, TypeVar, get_args

from msgspec import Struct, field

from ...telemetry.entries import LogEntry, LoggedRequest, Notice
from ...telemetry.reader import InputAccount
from ...telemetry.record import Outcome
from .cache import Cache
from .counters import MAX_KINDS, Labels, Spread, plus
from .selection import Selection, requests_in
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
        self.queue_ms.add([r.queue_ms for r in requests if r.ran])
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
    total_ms: float
    queue_ms: float | None
    generation_ms: float | None
    completion_tokens: int | None


class Advice(Struct):
    code: str
    text: str


class Report(Struct, kw_only=True):
    requests: int = 0
    first_arrival: datetime | None = None
    last_end: datetime | None = None
    outcomes: dict[str, int]
    reasons: dict[str, Labels]
    finish_reasons: Labels = field(default_factory=Labels)
    error_types: Labels = field(default_factory=Labels)
    waited_for: Labels = field(default_factory=Labels)
    queue_ms: Spread = field(default_factory=Spread)
    ttft_ms: Spread = field(default_factory=Spread)
    after_first_token_ms: Spread = field(default_factory=Spread)
    generation_ms: Spread = field(default_factory=Spread)
    total_ms: Spread = field(default_factory=Spread)
    tokens: Tokens = field(default_factory=Tokens)
    abandoned: Abandoned = field(default_factory=Abandoned)
    cache: Cache = field(default_factory=Cache)
    load: Load = field(default_factory=Load)
    slow_spells: list[Spell] = []
    time_per_token: list[TimePerToken] = []
    classes: list[ClassRow] = []
    slowest: list[SlowRequest] = []
    events: Labels = field(default_factory=Labels)
    warnings: Labels = field(default_factory=Labels)
    evictions: Labels = field(default_factory=Labels)
    dropped_lines: int = 0
    policy: str | None = None
    max_concurrent: int | None = None
    overload: str | None = None
    on_disconnect: str | None = None
    observe: bool = False
    advice: list[Advice] = []
    selection: Selection
    input: InputAccount
    tenant_count: int = 0
    tenants: list[TenantRow] = []  # the notable ones; `--json` puts every one here


class Summary:
    """Fills a report in."""

    def __init__(self, selection: Selection, account: InputAccount) -> None:
        outcomes, reasons = dict.fromkeys(OUTCOMES, 0), {each: Labels() for each in OUTCOMES}
        self._report = Report(
            outcomes=outcomes, reasons=reasons, selection=selection, input=account
        )
        self._selection, self._named_tenants = selection, set(selection.tenants)
        self.tenants, self._timeline, self._spells = Tenants(), Timeline(), Spells()
        self._per_token: defaultdict[tuple[int, int], Spread] = defaultdict(Spread)
        self._classes: dict[str, ClassRow] = {}
        self._settings: dict[str, Any] = {}  # of the last start, with what it found of the engine
        self._started_at = self._observe_changed_at = 0.0

    def add(self, batch: list[LogEntry]) -> list[LoggedRequest]:
        """Returns the requests that were selected."""
        for notice in [each for each in batch if type(each) is Notice]:
            self._add_notice(notice)
        requests = self._selection.among(everyone := requests_in(batch))
        self._spells.add(requests, among=everyone)
        for part in (self._timeline, self.tenants, self._report.cache):
            part.add(requests)
        self._add_endings(requests)
        self._add_to_classes(requests)
        # A refusal takes no time, and would make an overloaded server look quick.
        self._add_runs([r for r in requests if r.ran])
        self._keep_slowest(requests)
        return requests

    def _add_notice(self, notice: Notice) -> None:
        report, until, at = self._report, self._selection.until, notice.logged_at or 0
        if until is None or at < until.timestamp():  # one before `--since` may still be in force
            self._note_settings(notice, at)
        if not self._selection.takes(notice):
            return
        report.events.add([notice.event])
        if notice.event == "warning":
            report.warnings.add([notice.code])
            report.dropped_lines += notice.dropped or 0
        elif notice.event == "evicted":
            report.evictions.add([f"{notice.consumer}: {notice.result or 'unknown'}"])

    def _note_settings(self, notice: Notice, at: float) -> None:
        if "observe" in (notice.changed or ()):
            self._observe_changed_at = max(self._observe_changed_at, at)
        if notice.settings is None:
            return
        if at >= self._started_at:
            self._settings, self._started_at = (notice.engine or {}) | notice.settings, at
        named = notice.settings.get("tenants")
        if isinstance(named, dict) and not self._selection.tenants:
            room = max(0, _MAX_NAMED_TENANTS - len(self._named_tenants))
            self._named_tenants.update([name for name in named if name not in _NO_TENANTS][:room])

    def _add_endings(self, requests: list[LoggedRequest]) -> None:
        report = self._report
        report.requests += len(requests)
        for outcome, alike in _grouped(requests, "outcome").items():
            report.outcomes[outcome] += len(alike)
            report.reasons[outcome].add([r.reason for r in alike])
            if outcome == "disconnected":
                report.abandoned.add(alike)
        report.finish_reasons.add([r.finish_reason for r in requests])
        report.error_types.add([r.error_type for r in requests])

    def _add_runs(self, ran: list[LoggedRequest]) -> None:
        report = self._report
        report.waited_for.add([r.waited_for for r in ran])
        report.ttft_ms.add([r.ttft_ms for r in ran])
        report.after_first_token_ms.add([r.generating_ms for r in ran])
        report.generation_ms.add([r.running_ms for r in ran])
        report.total_ms.add([r.total_ms for r in ran])
        report.tokens.add(ran)
        by_band = defaultdict(list)
        for request in ran:
            if request.peak_in_flight and request.ms_per_token is not None:
                by_band[_band(request.peak_in_flight)].append(request.ms_per_token)
        for band, token_times in by_band.items():
            self._per_token[band].add(token_times)

    def _add_to_classes(self, requests: list[LoggedRequest]) -> None:
        for name, alike in _grouped(requests, "request_class").items():
            if name not in self._classes and len(self._classes) >= MAX_KINDS:
                name = "other"
            self._classes.setdefault(name, ClassRow(name)).add(alike)

    def _keep_slowest(self, requests: list[LoggedRequest]) -> None:
        """A long WebSocket session is not a slow request."""
        slowest = self._report.slowest
        least = slowest[-1].total_ms if len(slowest) == _LISTED_REQUESTS else 0
        for r in requests:
            if r.total_ms and r.total_ms >= least and r.method != "WS":
                running_ms = r.running_ms and round(r.running_ms, 1)
                figures = r.total_ms, r.queue_ms, running_ms, r.completion_tokens
                slowest.append(SlowRequest(r.request_id, r.outcome, *figures))
        slowest.sort(key=attrgetter("total_ms", "request_id"), reverse=True)
        del slowest[_LISTED_REQUESTS:]

    def _setting(self, name: str, kind: type[_T]) -> _T | None:
        value = self._settings.get(name)
        if kind is int and isinstance(value, float) and value.is_integer():
            value = int(value)  # a log service makes every number a float
        return value if type(value) is kind else None

    def finish(self) -> Report:
        report, setting = self._report, self._setting
        report.first_arrival, report.last_end, report.load = self._timeline.finish()
        report.slow_spells = self._spells.worst()
        bands = sorted(self._per_token.items())
        report.time_per_token = [TimePerToken(*band, spread) for band, spread in bands]
        report.classes = sorted(self._classes.values(), key=lambda c: (-c.requests, c.name))
        for each in report.classes:
            report.queue_ms.merge(each.queue_ms)

        report.tenant_count = self.tenants.finish(self._named_tenants)
        culprits = {spell.tenant for spell in report.slow_spells if spell.tenant}
        report.tenants = self.tenants.notable(also=self._named_tenants | culprits)

        of_engine = setting("prefix_cache_tokens", int)
        is_offloaded = (of_engine or 0) > (setting("kv_cache_tokens", int) or math.inf)
        report.cache.finish(setting("cache_tokens", int) or of_engine, is_offloaded)
        report.policy, report.overload = setting("policy", str), setting("overload", str)
        report.max_concurrent = setting("max_concurrent", int)
        report.on_disconnect = setting("on_disconnect", str)
        if self._observe_changed_at <= self._started_at:
            report.observe = bool(setting("observe", bool))
        return report


def _grouped(requests: list[LoggedRequest], by: str) -> dict[str, list[LoggedRequest]]:
    groups, key = defaultdict[str, list[LoggedRequest]](list), attrgetter(by)
    for name, alike in itertools.groupby(requests, key):  # quick where neighbours are alike
        groups[name] += alike
    return groups


@functools.lru_cache(maxsize=1024)
def _band(in_flight: int) -> tuple[int, int]:
    """1, 2, 3, 4, 5 to 6, 7 to 8, 9 to 12, and so on: two bands to each doubling."""
    width = 1 << max(0, (in_flight - 1).bit_length() - 2)
    first = (in_flight - 1) // width * width + 1
    return first, first + width - 1
