"""Running totals of the requests that have ended. No key is a client's text."""

import bisect

from msgspec import Struct, field

from .record import Record

BUCKETS = (0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 20.0, 40.0, 80.0, 160.0, 320.0, 640.0)


class Histogram(Struct):
    counts: list[int] = field(default_factory=lambda: [0] * (len(BUCKETS) + 1))
    seconds: float = 0

    def add(self, seconds: float) -> None:
        self.counts[bisect.bisect_left(BUCKETS, seconds)] += 1
        self.seconds += seconds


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
