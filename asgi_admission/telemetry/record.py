"""What is told of requests: the log line of one, and the totals of all."""

import bisect
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from ..gate.rules import DEFAULT

Outcome = Literal["completed", "failed", "disconnected", "rejected"]
Phase = Literal["receiving", "queued", "running", "streaming"]
MAX_TEXT = 200  # characters of a client's text, so that a line stays readable

# The bounds hold when a line is read, so that one absurd value spoils no sum.
Text = Annotated[str, Meta(max_length=1000)]
Count = Annotated[int, Meta(ge=0, le=10**12)]
Milliseconds = Annotated[float, Meta(ge=0, le=1e11)]


class Record(Struct, kw_only=True, gc=False):
    """The log's `request` line. Each field has a default, since a text line omits nulls."""

    request_id: Text = ""
    trace_id: Text | None = None
    method: Text = ""
    path: Text = ""
    model: Text | None = None
    stream: bool | None = None
    tenant: Text | None = None
    priority: int = 0
    status: Count | None = None
    outcome: Outcome | None = None
    reason: Text | None = None
    phase: Phase = "receiving"
    finish_reason: Text | None = None
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    reasoning_tokens: Count | None = None
    cached_tokens: Count | None = None
    tokens_exact: bool = False
    queue_ms: Milliseconds | None = None
    ttft_ms: Milliseconds | None = None
    total_ms: Milliseconds | None = None
    overrun_ms: Milliseconds | None = None
    queue_depth: Count | None = None
    peak_in_flight: Count | None = None
    waited_for: Text | None = None
    bytes_sent: Count = 0
    error_type: Text | None = None
    tpot_ms: Milliseconds | None = None
    within_target: bool | None = None
    request_class: Text = field(default=DEFAULT, name="class")
    preemptions: Count = 0
    response_id: Text | None = None
    max_tokens: int | None = None
    sequences: Count | None = None
    conversation: Text | None = None
    expected_cached_tokens: Count | None = None
    timeout_ms: Milliseconds | None = None
    client: Text | None = None


def milliseconds(start: float | None, end: float | None) -> float | None:
    """To a tenth. `round` with digits goes through a string, which is slow."""
    return None if start is None or end is None else max(0, round((end - start) * 10_000)) / 10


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


class LiveRow(Struct, kw_only=True):
    request_id: str
    method: str
    path: str
    model: str | None
    tenant: str | None
    priority: int
    phase: Phase
    age_ms: float | None
    queue_ms: float | None
    completion_tokens: int | None
    silent_ms: float | None
    waiting_for: str | None
    disconnected: bool
    stalled: bool
    worker: str = ""
    request_class: str = field(default=DEFAULT, name="class")
