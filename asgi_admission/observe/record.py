"""The fields of a `request` line, in the order in which they are written."""

from typing import Literal

import msgspec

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


def milliseconds(start: float | None, end: float | None) -> float | None:
    """To a tenth. `round` with digits goes through a string, which is slow."""
    return None if start is None or end is None else max(0, round((end - start) * 10_000)) / 10
