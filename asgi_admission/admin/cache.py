"""What the status says of the prefix cache. It has only counts, and nothing of a prompt."""

from collections.abc import Iterable

from msgspec import Struct

from ..control.assembly import Limits
from ..gate.rules import DEFAULT
from ..telemetry.status import CacheStatus, NotHolding


class MirrorStatus(Struct):
    """Of one process."""

    tokens: float
    declared_tokens: float
    tokens_in_use: float
    warm: int
    waiting: int
    recent_prompt_tokens: float
    recent_cached_tokens: float
    not_holding: NotHolding | None


def read_mirror(limits: Limits, api_processes: int, now: float) -> MirrorStatus | None:
    """Under the controller's lock. An engine's API processes each show a share of its cache."""
    conversations = limits.conversations
    if not conversations.is_in_use:
        return None
    return MirrorStatus(
        tokens=conversations.size.tokens / api_processes,
        declared_tokens=conversations.size.told / api_processes,
        tokens_in_use=limits.room.tokens_in_use(now),
        warm=len(limits.room.residents(now)),
        waiting=len(limits.holds.held),
        recent_prompt_tokens=conversations.lately.prompt,
        recent_cached_tokens=conversations.lately.cached,
        not_holding=_why_not_holding(limits),
    )


def _why_not_holding(limits: Limits) -> NotHolding | None:
    rules = limits.gate.rules
    if rules.never_waits:
        return "observe" if rules.observes else "disaggregated"
    if rules.why_cache_holds_nothing:
        return "several_processes"
    classes = map(rules.of_class, (DEFAULT, *rules.classes))
    if all(each.policy == "fifo" or each.cache_wait == 0 for each in classes):
        return "settings"
    if limits.conversations.size.misses_anyway:
        return "misses"
    return None if limits.holds.is_on else "no_conversations"


def sum_of_mirrors(of_workers: Iterable[MirrorStatus | None]) -> CacheStatus | None:
    if not (mirrors := [each for each in of_workers if each]):
        return None
    prompt = sum(each.recent_prompt_tokens for each in mirrors)
    cached = sum(each.recent_cached_tokens for each in mirrors)
    # A worker that has seen no conversation has nothing to say of those that have.
    reasons = (each.not_holding for each in mirrors if each.not_holding != "no_conversations")
    return CacheStatus(
        tokens=round(sum(each.tokens for each in mirrors)),
        declared_tokens=round(sum(each.declared_tokens for each in mirrors)),
        tokens_in_use=round(sum(each.tokens_in_use for each in mirrors)),
        warm=sum(each.warm for each in mirrors),
        waiting=sum(each.waiting for each in mirrors),
        cached_share=round(cached / prompt, 4) if prompt else None,
        not_holding=next(reasons, "no_conversations"),
    )
