"""The schema of a request's log line, for its writer and its readers."""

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
