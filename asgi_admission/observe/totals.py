"""Running totals of the requests that have ended. No key is a client's text."""

import bisect

from msgspec import Struct, field

from .record import Record

BUCKETS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)  # seconds


class Histogram(Struct):
    counts: list[int] = field(default_factory=lambda: [0] * (len(BUCKETS) + 1))
    seconds: float = 0

    def add(self, milliseconds: float | None) -> None:
        if milliseconds is not None:
            self.counts[bisect.bisect_left(BUCKETS, milliseconds / 1000)] += 1
            self.seconds += milliseconds / 1000


class Totals(Struct):
    requests: dict[str, dict[str, int]] = {}  # by outcome, then by reason
    wait: Histogram = field(default_factory=Histogram)
    first_token: Histogram = field(default_factory=Histogram)
    duration: Histogram = field(default_factory=Histogram)
    prompt_tokens: int = 0
    completion_tokens: int = 0
    abandoned_tokens: int = 0
    abandoned_seconds: float = 0
    stalls: int = 0

    def add(self, record: Record, seconds_with_permit: float) -> None:
        reasons, reason = self.requests.setdefault(record.outcome or "", {}), record.reason or ""
        reasons[reason] = reasons.get(reason, 0) + 1
        if record.outcome == "rejected":  # instant refusals would make an overload look quick
            return
        self.wait.add(record.queue_ms)
        self.first_token.add(record.ttft_ms)
        self.duration.add(record.total_ms)
        self.prompt_tokens += record.prompt_tokens or 0
        self.completion_tokens += record.completion_tokens or 0
        if record.outcome == "disconnected":
            self.abandoned_tokens += record.completion_tokens or 0
            self.abandoned_seconds += seconds_with_permit
