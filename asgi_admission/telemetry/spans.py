"""Tells the app's OpenTelemetry span, if it has one, how the request went."""

import sys
from typing import Any

from .log import Log
from .record import Record

_ATTRIBUTES = {
    "admission.request_id": "request_id",
    "admission.queue_ms": "queue_ms",
    "admission.waited_for": "waited_for",
    "admission.outcome": "outcome",
    "admission.reason": "reason",
    "gen_ai.usage.input_tokens": "prompt_tokens",
    "gen_ai.usage.output_tokens": "completion_tokens",
    "gen_ai.usage.reasoning.output_tokens": "reasoning_tokens",
    "gen_ai.usage.cache_read.input_tokens": "cached_tokens",
}


def recording_span(log: Log) -> Any:
    """None without one. OpenTelemetry is never imported for this."""
    trace = sys.modules.get("opentelemetry.trace")
    try:
        return span if trace and (span := trace.get_current_span()).is_recording() else None
    except Exception as error:
        log.warn("span_failed", "The current span could not be read.", error)
        return None


def annotate(span: Any, record: Record, log: Log) -> None:
    values = ((name, getattr(record, field)) for name, field in _ATTRIBUTES.items())
    try:
        if span.is_recording():
            span.set_attributes({name: value for name, value in values if value is not None})
    except Exception as error:
        log.warn("span_failed", "A span could not be annotated.", error)
