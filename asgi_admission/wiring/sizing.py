"""The limits in force: the settings, else what the engine says of itself."""

import math
from typing import NamedTuple

from ..engines.link import EngineLink
from ..gate.memory import Memory
from ..gate.rules import Rules
from ..gate.scheduler import Gate
from ..gate.sharing import Sharing
from .configuration import Configuration

_DEFAULT_PERMITS = 8


class Limits(NamedTuple):
    permits: int
    token_budget: int | None
    from_engine: frozenset[str]  # by their settings' names. Each is for this process alone


def limits_of(configuration: Configuration, engine: EngineLink) -> Limits:
    settings, capacity = configuration.settings, engine.capacity
    found = {}
    if capacity is not None and settings.max_concurrent is None:
        found["max_concurrent"] = capacity.permits
    watches_memory = configuration.device is not None
    if capacity and capacity.cache_share and watches_memory and settings.token_budget is None:
        found["token_budget"] = capacity.cache_share
    return Limits(
        found.get("max_concurrent", settings.max_concurrent or _DEFAULT_PERMITS),
        found.get("token_budget", settings.token_budget),
        frozenset(found),
    )


def build_gate(
    configuration: Configuration, engine: EngineLink, limits: Limits, sharing: Sharing | None
) -> Gate:
    settings = configuration.settings
    rules = Rules(
        max_queue=settings.max_queue,
        queue_timeout=settings.queue_timeout,
        starvation_timeout=settings.starvation_timeout,
        policy=settings.policy,
        token_budget=limits.token_budget,
        tenant_max_concurrent=settings.tenant_max_concurrent,
        tenant_weights=settings.tenant_weights or {},
    )
    gate = Gate(rules, limits.permits, _memory(configuration, engine), sharing)
    if engine.capacity is not None and engine.reads_queue:
        gate.counts_only_permits = False
        gate.permits.reserve = max(2, math.ceil(engine.capacity.share / 16))
        gate.permits.cache_tokens = engine.capacity.cache_share
    return gate


def _memory(configuration: Configuration, engine: EngineLink) -> Memory | None:
    if configuration.device is None or configuration.need is None:
        return None
    # An engine takes its memory at the start, so what is free says nothing about a request.
    need_of = configuration.need.of if engine.is_generic else lambda ticket: None
    can_shed = configuration.hooks.on_memory_pressure is not None
    return Memory(configuration.settings.headroom, need_of, can_shed)
