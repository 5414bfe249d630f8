"""One entry of the log, of any event. A field that is missing or unusable is None."""

from datetime import datetime, timezone
from typing import Annotated, get_args

import msgspec
from msgspec import Meta

from ...telemetry.record import Outcome

MAX_TEXT = 1000
OUTCOMES: tuple[str, ...] = get_args(Outcome)
# A field that each of the other events always has.
_MARKS: dict[str | None, str] = {
    "started": "settings",
    "stalled": "request_id",
    "evicted": "consumer",
    "lease": "outcome",
    "warning": "code",
}

Text = Annotated[str, Meta(max_length=MAX_TEXT)] | None
Count = Annotated[int, Meta(ge=0, le=2**53)] | None
Milliseconds = Annotated[float, Meta(ge=0, le=1e11)] | None


class SettingsInForce(msgspec.Struct):
    policy: Text = None
    max_concurrent: Count = None


class Entry(msgspec.Struct, omit_defaults=True):
    time: Annotated[datetime, Meta(tz=True)] | None = None
    event: Text = None
    request_id: Text = None
    trace_id: Text = None
    method: Text = None
    path: Text = None
    model: Text = None
    stream: bool | None = None
    tenant: Text = None
    priority: int | None = None
    status: Count = None
    outcome: Text = None
    reason: Text = None
    phase: Text = None
    finish_reason: Text = None
    prompt_tokens: Count = None
    completion_tokens: Count = None
    reasoning_tokens: Count = None
    cached_tokens: Count = None
    tokens_exact: bool | None = None
    queue_ms: Milliseconds = None
    ttft_ms: Milliseconds = None
    total_ms: Milliseconds = None
    overrun_ms: Milliseconds = None
    queue_depth: Count = None
    peak_in_flight: Count = None
    waited_for: Text = None
    bytes_sent: Count = None
    error_type: Text = None
    # started
    settings: SettingsInForce | None = None
    # stalled
    silent_ms: Milliseconds = None
    disconnected: bool | None = None
    # evicted
    consumer: Text = None
    result: Text = None
    # warning
    code: Text = None
    message: Text = None
    dropped: Count = None
    # Not of the log: set by the parser.
    has_bad_fields: bool = False

    @property
    def is_ours(self) -> bool:
        """Other programs' JSON logs have an `event` too."""
        if self.event == "request":
            return self.outcome in OUTCOMES
        mark = _MARKS.get(self.event)
        return mark is not None and getattr(self, mark) is not None

    @property
    def ran(self) -> bool:
        """Whether the request got a permit."""
        return self.outcome != "rejected" and self.phase not in ("receiving", "queued")

    @property
    def generation_ms(self) -> float | None:
        """All of its time but the wait, and so with the upload, which the log does not time."""
        if not self.ran or self.total_ms is None or self.queue_ms is None:
            return None
        return max(0.0, self.total_ms - self.queue_ms)

    @property
    def logged_at(self) -> float | None:
        """In seconds since the epoch, if the time is believable."""
        return self.time.timestamp() if self.time and 1980 < self.time.year < 3000 else None


def utc(seconds: float) -> datetime:
    return datetime.fromtimestamp(round(seconds, 3), timezone.utc)
