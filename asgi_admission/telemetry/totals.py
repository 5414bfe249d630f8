"""The sums of all log lines so far, for the status and the metrics."""

import bisect

from msgspec import Struct, field

from .record import Record

BUCKETS = (
    *(0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 20.0, 40.0, 80.0, 160.0, 320.0, 640.0),
    *(900.0, 1800.0, 3600.0, 7200.0),  # a batch may wait for hours
)


class Histogram(Struct):
    counts: list[int] = field(default_factory=lambda: [0] * (len(BUCKETS) + 1))
    seconds: float = 0

    def add(self, ms: float | None) -> None:
        if ms is not None:
            self.counts[bisect.bisect_left(BUCKETS, ms / 1000)] += 1
            self.seconds += ms / 1000


class ClassTotals(Struct):
    outcomes: dict[str, int] = {}
    within_target: int = 0
    missed_target: int = 0
    preemptions: int = 0
    wait: Histogram = field(default_factory=Histogram)
    first_token: Histogram = field(default_factory=Histogram)
    duration: Histogram = field(default_factory=Histogram)

    def add(self, record: Record) -> None:
        _count(self.outcomes, record.outcome)
        self.within_target += record.within_target is True
        self.missed_target += record.within_target is False
        self.preemptions += record.preemptions
        if record.outcome != "rejected":  # instant refusals would make an overload look quick
            self.wait.add(record.queue_ms)
            self.first_token.add(record.ttft_ms)
            self.duration.add(record.total_ms)


class TenantTotals(Struct):
    outcomes: dict[str, int] = {}
    tokens: int = 0

    def add(self, record: Record) -> None:
        _count(self.outcomes, record.outcome)
        self.tokens += (record.prompt_tokens or 0) + (record.completion_tokens or 0)


class Totals(Struct):
    """Of the requests that have ended. No key is a client's text."""

    requests: dict[str, dict[str, int]] = {}  # by outcome, then by reason
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    abandoned_tokens: int = 0
    abandoned_seconds: float = 0
    stalls: int = 0
    classes: dict[str, ClassTotals] = {}
    tenants: dict[str, TenantTotals] = {}  # only the listed

    def add(self, record: Record, seconds_with_permit: float, listed_tenant: str | None) -> None:
        _count(self.requests.setdefault(record.outcome or "", {}), record.reason)
        if record.request_class not in self.classes:
            self.classes[record.request_class] = ClassTotals()
        self.classes[record.request_class].add(record)
        if listed_tenant is not None:
            self.tenants.setdefault(listed_tenant, TenantTotals()).add(record)
        self.prompt_tokens += record.prompt_tokens or 0
        self.cached_tokens += record.cached_tokens or 0
        self.completion_tokens += record.completion_tokens or 0
        if record.outcome == "disconnected":
            self.abandoned_tokens += record.completion_tokens or 0
            self.abandoned_seconds += seconds_with_permit


def _count(counts: dict[str, int], key: str | None) -> None:
    counts[key or ""] = counts.get(key or "", 0) + 1
