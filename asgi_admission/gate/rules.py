"""What the gate is told to keep to. This is the one place where a limit's size lives."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

# `adaptive` is the default order: by arrival, but in favour of those who can still be served.
PolicyName = Literal["fifo", "shortest_first", "priority", "fair", "adaptive"]
DEFAULT = "default"  # the class of a request that matches no other; the table for unlisted tenants
STANDSTILL = 600.0  # seconds without progress, after which a waiter with no timeout is refused


@dataclass(frozen=True)
class ClassRules:
    priority: int = 0
    reserved: int = 0
    max_concurrent: int | None = None
    max_queue: int | None = None  # None: it shares `Rules.max_queue` with others that have none
    preemptible: bool = False
    # None: as in `Rules`.
    queue_timeout: float | None = None
    policy: PolicyName | None = None
    ttft_target: float | None = None
    tpot_target: float | None = None
    cache_wait: float | None = None


@dataclass(frozen=True)
class TenantRules:
    weight: float | None = None
    max_concurrent: int | None = None
    tokens_per_minute: int | None = None


@dataclass(frozen=True)
class Rules:
    max_concurrent: int
    max_queue: int
    queue_timeout: float | None  # None: a waiter keeps its place while the queue moves
    starvation_timeout: float
    policy: PolicyName = "adaptive"
    token_budget: int | None = None
    tenant_max_concurrent: int | None = None
    tenant_weights: Mapping[str, float] = field(default_factory=dict)  # by lower-case name
    handles_overload: bool = True
    ttft_target: float | None = None
    tpot_target: float | None = None
    classes: Mapping[str, ClassRules] = field(default_factory=dict)
    tenants: Mapping[str, TenantRules] = field(default_factory=dict)  # by lower-case name
    from_engine: frozenset[str] = frozenset()  # by name. Such a limit is for this process alone
    # Where the limit comes from an engine: how many of the permits have no seat in its batch.
    slack: int | None = None
    # With an engine whose queue is read: see `EngineBacklog`.
    engine_reserve: int | None = None
    engine_tokens: int | None = None
    kv_cache_tokens: int | None = None  # what the engine has for running requests
    never_waits: bool = False  # every request starts at once, whatever the limits say
    observes: bool = False  # and none is refused
    finds_limit: bool = False  # `max_concurrent` is only where the search for it starts
    cache_tokens: int | None = None  # of the prefix cache that is mirrored
    cache_block: int = 1
    cache_wait: float | None = None
    cached_weight: float = 0.1
    why_cache_holds_nothing: str | None = None

    def of_class(self, name: str) -> ClassRules:
        """With all that it omits filled in."""
        own = self.classes.get(name, _PLAIN_CLASS)
        inherits_targets = own.priority <= self.classes.get(DEFAULT, _PLAIN_CLASS).priority
        return replace(
            own,
            queue_timeout=self.queue_timeout if own.queue_timeout is None else own.queue_timeout,
            cache_wait=self.cache_wait if own.cache_wait is None else own.cache_wait,
            policy=own.policy or self.policy,
            ttft_target=own.ttft_target or (self.ttft_target if inherits_targets else None),
            tpot_target=own.tpot_target or (self.tpot_target if inherits_targets else None),
        )

    def of_tenant(self, name: str) -> TenantRules:
        """The same. `default` stands for each tenant that is not listed."""
        name = name.lower()
        own = self.tenants.get(name) or self.tenants.get(DEFAULT, _PLAIN_TENANT)
        listed_weight = own.weight if name in self.tenants else None
        cap = own.max_concurrent
        return TenantRules(
            weight=listed_weight or self.tenant_weights.get(name) or own.weight or 1,
            max_concurrent=self.tenant_max_concurrent if cap is None else cap,
            tokens_per_minute=own.tokens_per_minute,
        )


_PLAIN_CLASS, _PLAIN_TENANT = ClassRules(), TenantRules()
