"""What one worker says of itself, to the status route and to other workers."""

from msgspec import Struct

from .record import Phase
from .totals import Totals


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
