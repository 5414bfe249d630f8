"""What the status route answers. Only its first fields are required, so versions can differ."""

from typing import Annotated

from msgspec import Meta, Struct, field

Count = Annotated[int, Meta(ge=-(2**62), le=2**62)]


class Request(Struct):
    request_id: str
    phase: str
    method: str | None = None
    path: str | None = None
    model: str | None = None
    tenant: str | None = None
    priority: Count | None = None
    age_ms: float | None = None
    queue_ms: float | None = None
    completion_tokens: Count | None = None
    silent_ms: float | None = None
    waiting_for: str | None = None
    disconnected: bool = False
    stalled: bool = False
    worker: str | None = None


class Store(Struct):
    store: str
    pool: str
    available: bool


class Memory(Struct):
    source: str
    total_bytes: Count | None = None
    free_bytes: Count | None = None
    promised_bytes: Count | None = None
    leased_bytes: Count | None = None
    headroom_bytes: Count | None = None


class Consumer(Struct):
    kind: str | None = None
    resident_bytes: Count | None = None
    reason: str | None = None
    busy: bool | None = None
    idle_ms: float | None = None


class Lease(Struct):
    name: str | None = None
    memory_bytes: Count | None = None
    expires_in_ms: float | None = None


class Status(Struct):
    in_flight: Count
    queued: Count
    max_concurrent: Count
    max_queue: Count | None = None
    tokens_in_flight: Count | None = None
    token_budget: Count | None = None
    policy: str | None = None
    draining: bool = False
    oldest_wait_ms: float | None = None
    stalled: Count = 0
    engine: str | None = None
    workers: Count = 1
    shared: Store | None = None
    outcomes: dict[str, Count] = field(default_factory=dict)
    completion_tokens: Count | None = None
    memory: Memory | None = None
    # With the token only.
    requests: list[Request] | None = None
    requests_omitted: Count = 0
    consumers: dict[str, Consumer] = field(default_factory=dict)
    not_reclaimable_bytes: Count | None = None
    leases: list[Lease] = field(default_factory=list)
