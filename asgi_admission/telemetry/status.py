"""The status's one definition: the route writes it, and `top` reads it."""

from typing import Literal

from msgspec import Struct, field

from ..gate.rules import DEFAULT
from .record import Phase

LimitSource = Literal["setting", "engine", "found", "default"]
ConfigWarning = Literal["reload_failed", "restart_needed"]
NotHolding = Literal[
    "observe", "disaggregated", "several_processes", "settings", "misses", "no_conversations"
]


class LimitStatus(Struct):
    permits: int
    reason: str


class IdlePermits(Struct):
    """Permits that are free although requests wait."""

    permits: int
    waiting_for: list[str]
    reserved: dict[str, int]  # by the classes that have no use for them now
    slack: int  # kept free for a more urgent class, since they have no seat in the engine


class CacheStatus(Struct):
    tokens: int  # as learned
    declared_tokens: int  # by the engine, or by CACHE_TOKENS
    tokens_in_use: int
    warm: int
    waiting: int
    cached_share: float | None
    not_holding: NotHolding | None


class StoreStatus(Struct):
    store: str
    pool: str
    available: bool


class MemoryStatus(Struct):
    source: str
    total_bytes: int | None
    free_bytes: int | None
    promised_bytes: int
    leased_bytes: int
    headroom_bytes: int


class GroupStatus(Struct):
    running: int
    waiting: int
    paused: bool


class ClassStatus(GroupStatus):
    priority: int
    within_target: float | None


class TenantStatus(GroupStatus):
    tokens_left: int | None


class GateStatus(Struct):
    routes: tuple[str, ...]
    in_flight: int
    queued: int
    max_concurrent: int


class ConsumerStatus(Struct):
    kind: str
    resident_bytes: int | None
    reason: str | None
    busy: bool | None
    idle_ms: float | None


class LeaseRow(Struct):
    id: str
    name: str
    memory_bytes: int
    expires_in_ms: float | None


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
    request_class: str = field(default=DEFAULT, name="class")


class ServerStatus(Struct):
    """What anybody may see."""

    in_flight: int
    queued: int
    max_concurrent: int
    max_queue: int
    tokens_in_flight: int | None
    token_budget: int | None
    policy: str
    draining: bool
    oldest_wait_ms: float | None
    stalled: int
    engine: str
    workers: int
    shared: StoreStatus | None
    outcomes: dict[str, int]
    completion_tokens: int
    memory: MemoryStatus | None
    limit: LimitStatus
    buffered_bytes: int
    classes: dict[str, ClassStatus]
    gates: list[GateStatus]
    max_concurrent_source: LimitSource
    idle: IdlePermits | None
    observe: bool
    config_rejected: ConfigWarning | None
    cache: CacheStatus | None


class DetailedStatus(ServerStatus):
    """For those who have the admin token."""

    requests: list[LiveRow]
    requests_omitted: int
    consumers: dict[str, ConsumerStatus]
    not_reclaimable_bytes: int | None
    leases: list[LeaseRow]
    tenants: dict[str, TenantStatus]
    config_error: str | None
