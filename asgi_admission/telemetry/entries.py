"""The log's entries as they are read back, from any release."""

from datetime import datetime, timezone
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, to_builtins

from .record import Count, Milliseconds, Record, Text

Time = Annotated[datetime, Meta(tz=True)]
_EARLIEST, _LATEST = 3e8, 3e10  # about 1980 and 2920: any other time is a broken clock's


def utc(seconds: float) -> datetime:
    return datetime.fromtimestamp(round(seconds, 3), timezone.utc)


def _seconds(time: datetime | None) -> float | None:
    return seconds if time and _EARLIEST < (seconds := time.timestamp()) < _LATEST else None


class LoggedRequest(Record, kw_only=True):
    """A `request` line, and what follows from it."""

    event: Literal["request"]
    time: Time | None = None

    # The rest is in no line. It is worked out once, since every reader needs it.
    logged_at: float | None = None  # in seconds since the epoch
    arrived_at: float | None = None
    ran: bool = False  # it got a permit
    running_ms: float | None = None  # all but the wait here, so with the engine's own queue
    generating_ms: float | None = None  # after its first token
    ms_per_token: float | None = None  # as logged, else worked out for a whole stream

    def __post_init__(self) -> None:
        outcome, total_ms, ttft_ms = self.outcome, self.total_ms, self.ttft_ms
        if outcome is None:
            raise ValueError("a request of another program's log")
        self.logged_at = logged_at = _seconds(self.time)
        self.arrived_at = logged_at and logged_at - (total_ms or 0.0) / 1000.0
        self.ran = ran = outcome == "completed" or (
            outcome != "rejected" and self.phase in ("running", "streaming")
        )
        running_ms = generating_ms = None
        token_ms = self.tpot_ms
        if ran and total_ms is not None and self.queue_ms is not None:
            running_ms = total_ms - self.queue_ms if total_ms > self.queue_ms else 0.0
            if ttft_ms is not None:
                generating_ms = running_ms - ttft_ms if running_ms > ttft_ms else 0.0
                if token_ms is None and generating_ms and (tokens := self.whole_output) > 1:
                    token_ms = generating_ms / (tokens - 1)
        self.running_ms, self.generating_ms, self.ms_per_token = running_ms, generating_ms, token_ms

    @property
    def has_tokens(self) -> bool:
        return self.prompt_tokens is not None or self.completion_tokens is not None

    @property
    def whole_output(self) -> int:
        """Its output tokens if they were one reply that was completed, else 0."""
        is_one = (self.sequences or 1) == 1 and self.method != "WS"
        return (self.completion_tokens or 0) if is_one and self.outcome == "completed" else 0


# A field that each event always has. Other programs' JSON logs have an `event` too.
_MARKS = {
    "started": "settings",
    "reloaded": "changed",
    "stalled": "request_id",
    "evicted": "consumer",
    "lease": "outcome",
    "warning": "code",
}


class Notice(Struct, kw_only=True):
    """A line of any other event."""

    event: str
    time: Time | None = None
    request_id: Text | None = None
    tenant: Text | None = None
    # started, reloaded
    settings: dict[str, Any] | None = None
    sources: dict[str, Any] | None = None
    engine: dict[str, Any] | None = None
    changed: list[str] | None = None
    # stalled
    silent_ms: Milliseconds | None = None
    disconnected: bool | None = None
    # evicted, lease
    consumer: Text | None = None
    result: Text | None = None
    outcome: Text | None = None
    # warning
    code: Text | None = None
    message: Text | None = None
    error_type: Text | None = None
    dropped: Count | None = None

    def __post_init__(self) -> None:
        if self.event not in _MARKS or getattr(self, _MARKS[self.event]) is None:
            raise ValueError("an event of another program's log")

    @property
    def logged_at(self) -> float | None:
        return _seconds(self.time)


LogEntry = LoggedRequest | Notice
_WORKED_OUT = set(LoggedRequest.__struct_fields__) - {*Record.__struct_fields__, "event", "time"}


def as_logged(entry: LogEntry) -> dict[str, Any]:
    """The fields of its line, without the nulls."""
    fields = {"time": None, "event": None} | to_builtins(entry)
    return {
        name: value
        for name, value in fields.items()
        if value is not None and name not in _WORKED_OUT
    }
