"""What is told of requests: the log line of one, the totals of all, and a worker's report."""

import bisect
from typing import Literal

import msgspec
from msgspec import Struct, field

from ..gate.rules import DEFAULT

Outcome = Literal["completed", "failed", "disconnected", "rejected"]
Phase = Literal["receiving", "queued", "running", "streaming"]
MAX_TEXT = 200  # characters of a client's text, so that a line stays readable


class Record(msgspec.Struct, kw_only=True, gc=False):
    request_id: str
    trace_id: str | None
    method: str
    path: str
    model: str | None = None
    stream: bool | None = None
    tenant: str | None
    priority: int
    status: int | None = None
    outcome: Outcome | None = None
    reason: str | None = None
    phase: Phase = "receiving"
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    reasoning_tokens: int | None = None
    cached_tokens: int | None = None
    tokens_exact: bool = False
    queue_ms: float | None = None
    ttft_ms: float | None = None
    total_ms: float | None = None
    overrun_ms: float | None = None
    queue_depth: int | None = None
    peak_in_flight: int | None = None
    waited_for: str | None = None
    bytes_sent: int = 0
    error_type: str | None = None
    tpot_ms: float | None = None
    within_target: bool | None = None
    request_class: str = msgspec.field(default=DEFAULT, name="class")
    preemptions: int = 0
    response_id: str | None = None
    max_tokens: int | None = None
    sequences: int | None = None
    conversation: str | None = None
    expected_cached_tokens: int | None = None
    timeout_ms: float | None = None
    client: str | None = None


def milliseconds(start: float | None, end: float | None) -> float | None:
    """To a tenth. `round` with digits goes through a string, which is slow."""
    return None if start is None or end is None else max(0, round((end - start) * 10_000)) / 10


BUCKETS = (0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 20.0, 40.0, 80.0, 160.0, 320.0, 640.0)


class Histogram(Struct):
    counts: list[int] = field(default_factory=lambda: [0] * (len(BUCKETS) + 1))
    seconds: float = 0

    def add(self, seconds: float) -> None:
        self.counts[bisect.bisect_left(BUCKETS, seconds)] += 1
        self.seconds += seconds


class GroupTotals(Struct):
    """Of a class, or of a listed tenant."""

    outcomes: dict[str, int] = {}
    within_target: int = 0
    missed_target: int = 0
    preemptions: int = 0
    tokens: int = 0

    def add(self, record: Record) -> None:
        self.outcomes[record.outcome or ""] = self.outcomes.get(record.outcome or "", 0) + 1
        self.within_target += record.within_target is True
        self.missed_target += record.within_target is False
        self.preemptions += record.preemptions
        self.tokens += (record.prompt_tokens or 0) + (record.completion_tokens or 0)


class Totals(Struct):
    """Of the requests that have ended. No key is a client's text."""

    requests: dict[str, dict[str, int]] = {}  # by outcome, then by reason
    wait: Histogram = field(default_factory=Histogram)
    first_token: Histogram = field(default_factory=Histogram)
    duration: Histogram = field(default_factory=Histogram)
    prompt_tokens: int = 0
    completion_tokens: int = 0
    abandoned_tokens: int = 0
    abandoned_seconds: float = 0
    stalls: int = 0
    classes: dict[str, GroupTotals] = {}
    tenants: dict[str, GroupTotals] = {}

    def add(self, record: Record, seconds_with_permit: float, listed_tenant: str | None) -> None:
        for groups, name in ((self.classes, record.request_class), (self.tenants, listed_tenant)):
            if name is not None:
                (groups.get(name) or groups.setdefault(name, GroupTotals())).add(record)
        reasons, reason = self.requests.setdefault(record.outcome or "", {}), record.reason or ""
        reasons[reason] = reasons.get(reason, 0) + 1
        if record.outcome == "rejected":  # instant refusals would make an overload look quick
            return
        if record.queue_ms is not None:
            self.wait.add(record.queue_ms / 1000)
        if record.ttft_ms is not None:
            self.first_token.add(record.ttft_ms / 1000)
        self.duration.add((record.total_ms or 0) / 1000)
        self.prompt_tokens += record.prompt_tokens or 0
        self.completion_tokens += record.completion_tokens or 0
        if record.outcome == "disconnected":
            self.abandoned_tokens += record.completion_tokens or 0
            self.abandoned_seconds += seconds_with_permit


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


class LeaseRow(Struct, kw_only=True):
    id: str
    name: str
    memory_bytes: int
    expires_in_ms: float | None


class Report(Struct, kw_only=True):
    worker: str
    server: str  # workers of one server answer on one port
    in_flight: int
    queued: int
    tokens_in_flight: int
    oldest_wait_ms: float | None
    stalled: int
    promised_bytes: int
    leased_bytes: int
    dropped_lines: int
    totals: Totals
    live: int
    requests: list[LiveRow] = []
    leases: list[LeaseRow] = []
    buffered_bytes: int = 0
    # Running and waiting, of those that have any.
    classes: dict[str, tuple[int, int]] = {}
    tenants: dict[str, tuple[int, int]] = {}
    limit: tuple[int, str] | None = None
    tokens_left: dict[str, int] = {}  # of the quotas that are not full, as this worker knows them
