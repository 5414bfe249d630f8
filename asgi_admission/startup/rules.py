"""The rules in force: the settings, else what the engine says of itself."""

import math
from collections.abc import Collection
from dataclasses import fields, replace

from ..config.settings import Settings
from ..engines.base import Capacity
from ..engines.link import EngineLink
from ..gate.rules import ClassRules, PolicyName, Rules, TenantRules

_DEFAULT_PERMITS = 8
_CLASS_FIELDS = {field.name for field in fields(ClassRules)}


def rules_of(settings: Settings, engine: EngineLink, watches_memory: bool) -> Rules:
    capacity, from_engine, slack = engine.capacity, {}, None
    if capacity and capacity.prefix_cache_tokens and settings.cache_tokens is None:
        from_engine["cache_tokens"] = capacity.prefix_cache_tokens
    own_cache_tokens = None if settings.cache_tokens == "off" else settings.cache_tokens
    cache_tokens = from_engine.get("cache_tokens", own_cache_tokens)
    why_not_hold = _why_one_mirror_is_wrong(capacity) if cache_tokens and capacity else None
    if capacity and capacity.share and settings.max_concurrent is None:
        # An engine that starts its warm waiters first must see them, unless we do that for it.
        to_choose_from = engine.options.cache_window if why_not_hold or not cache_tokens else 0
        slack = max(capacity.slack, math.ceil(capacity.part_of(to_choose_from)))
        from_engine["max_concurrent"] = capacity.share + slack
    if capacity and capacity.cache_share and watches_memory and settings.token_budget is None:
        from_engine["token_budget"] = capacity.cache_share
    queue = capacity if engine.reads_queue else None
    return Rules(
        max_concurrent=from_engine.get(
            "max_concurrent", settings.max_concurrent or _DEFAULT_PERMITS
        ),
        max_queue=settings.max_queue,
        queue_timeout=settings.queue_timeout,
        starvation_timeout=settings.starvation_timeout,
        policy=_policy(settings, engine),
        token_budget=from_engine.get("token_budget", settings.token_budget),
        tenant_max_concurrent=settings.tenant_max_concurrent,
        tenant_weights=settings.tenant_weights or {},
        handles_overload=settings.overload == "auto",
        ttft_target=settings.ttft_target,
        tpot_target=settings.tpot_target,
        classes={
            name: ClassRules(**each.model_dump(include=_CLASS_FIELDS))
            for name, each in settings.classes.items()
        },
        tenants={
            name: TenantRules(each.weight, each.max_concurrent, each.tokens_per_minute)
            for name, each in settings.tenants.items()
        },
        from_engine=frozenset(from_engine),
        slack=slack,
        engine_reserve=max(2, math.ceil(queue.share / 16)) if queue else None,
        engine_tokens=queue.cache_share if queue else None,
        never_waits=engine.must_not_wait or settings.observe,
        observes=settings.observe,
        finds_limit=not (
            "max_concurrent" in from_engine or settings.max_concurrent or settings.shared
        ),
        kv_cache_tokens=capacity.kv_cache_tokens if capacity else None,
        cache_tokens=cache_tokens,
        cache_block=capacity.cache_block if capacity else 1,
        cache_wait=settings.cache_wait,
        cached_weight=settings.cached_weight,
        why_cache_holds_nothing=why_not_hold,
    )


def _why_one_mirror_is_wrong(capacity: Capacity) -> str | None:
    if capacity.data_parallel_size > 1:
        return "Each data-parallel rank has a cache of its own, and the engine picks the rank."
    if capacity.api_processes > 1:
        return "Each API process sees only a part of the prompts."
    return None


def _policy(settings: Settings, engine: EngineLink) -> PolicyName:
    follows_engine = settings.policy == "adaptive" and engine.orders_by_priority
    return "priority" if follows_engine else settings.policy


def with_pauses(rules: Rules, paused: Collection[tuple[str, str]]) -> Rules:
    """Each is `class` or `tenant`, and a name."""
    classes, tenants = dict(rules.classes), dict(rules.tenants)
    for kind, name in paused:
        if kind == "class":
            classes[name] = replace(classes.get(name, ClassRules()), max_concurrent=0)
        else:
            tenants[name] = replace(rules.of_tenant(name), max_concurrent=0)
    return replace(rules, classes=classes, tenants=tenants)
