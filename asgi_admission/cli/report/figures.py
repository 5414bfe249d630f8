"""The report's figures. These names are the keys of `--json`."""

from datetime import datetime

from msgspec import Struct, field


class InputAccount(Struct):
    lines: int = 0
    skipped_lines: int = 0
    lines_with_bad_fields: int = 0
    damaged_files: list[str] = field(default_factory=list)


class Spread(Struct):
    count: int
    p50: float | None
    p90: float | None
    p99: float | None
    max: float | None
    sum: float | None


class Tokens(Struct):
    prompt: int | None = None
    completion: int | None = None
    reasoning: int | None = None
    cached: int | None = None
    estimated_requests: int = 0
    unknown_requests: int = 0


class Abandoned(Struct):
    before_running: int = 0
    while_running: int = 0
    tokens: Tokens = field(default_factory=Tokens)
    generation_ms: float | None = None
    overrun_ms: float | None = None
    long_overruns: int = 0


class Period(Struct):
    start: datetime
    requests: int = 0
    failed: int = 0
    disconnected: int = 0
    rejected: int = 0
    peak_in_flight: int | None = None
    peak_queue_depth: int | None = None
    max_queue_ms: float | None = None


class Load(Struct):
    period_seconds: int
    periods: list[Period]


class Tenant(Struct):
    tenant: str | None
    requests: int = 0
    rejected: int = 0
    disconnected: int = 0
    completion_tokens: int | None = None
    generation_ms: float | None = None
    max_queue_ms: float | None = None


class SlowRequest(Struct):
    request_id: str | None
    outcome: str | None
    total_ms: float | None
    queue_ms: float | None
    generation_ms: float | None
    completion_tokens: int | None


class Advice(Struct):
    code: str
    text: str


class Report(Struct):
    requests: int
    first_arrival: datetime | None
    last_end: datetime | None
    outcomes: dict[str, int]
    reasons: dict[str, dict[str, int]]
    finish_reasons: dict[str, int]
    error_types: dict[str, int]
    waited_for: dict[str, int]
    queue_ms: Spread
    ttft_ms: Spread
    generation_ms: Spread
    total_ms: Spread
    tokens: Tokens
    abandoned: Abandoned
    load: Load
    tenant_count: int | None
    tenants: list[Tenant]
    slowest: list[SlowRequest]
    events: dict[str, int]
    warnings: dict[str, int]
    evictions: dict[str, int]
    dropped_lines: int
    policy: str | None
    max_concurrent: int | None
    advice: list[Advice]
    input: InputAccount
