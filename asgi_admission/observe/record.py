"""The fields of a `request` line, in the order in which they are written."""

from typing import Literal

import msgspec

Outcome = Literal["completed", "failed", "disconnected", "rejected"]
Phase = Literal["receiving", "queued", "running", "streaming"]


class Record(msgspec.Struct, kw_only=True):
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


def clipped(text: str) -> str:
    """A client's text, at a length that keeps a line readable."""
    return text[:200]


def milliseconds(start: float | None, end: float | None) -> float | None:
    return None if start is None or end is None else round(max(0.0, end - start) * 1000, 1)
