"""The labelled rows under the headline: how full the server is, and why."""

from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ...telemetry.status import (
    CacheStatus,
    ConsumerStatus,
    DetailedStatus,
    IdlePermits,
    MemoryStatus,
    ServerStatus,
)
from ..drawing import OUTCOME_STYLES, bars, foreign
from ..wording import counted, duration, number, printable, share, short_number, size
from .client import Rate

_LISTED_NEIGHBOURS = 4
_LIMIT_SOURCES = {
    "setting": "set by MAX_CONCURRENT",
    "engine": "from the engine",
    "found": "found by trying",
    "default": "the default under SHARED",
}
_LOWERED_BECAUSE = {
    "overload": "so that replies end before clients give up",
    "target": "to keep a latency target",
}
_IDLE_BECAUSE = {
    "permit": "the next waiter needs more than are free",
    "pace": "starts are paced, for overload or a target",
    "class": "a class is at its cap, or paused",
    "tenant": "a tenant is at its cap, or paused",
    "tokens": "the token budget is full",
    "memory": "GPU memory is short",
    "cache": "conversations take turns in the prefix cache",
    "engine": "the engine has a queue of its own, or is asleep",
}
_NOT_HOLDING_BECAUSE = {
    "observe": "it only observes",
    "disaggregated": "prefill and decode are on separate nodes",
    "several_processes": "the engine has several ranks or API processes",
    "settings": "POLICY is fifo, or CACHE_WAIT is 0",
    "misses": "prompts miss anyway; does the template or the client rewrite them?",
    "no_conversations": "few large prompts continue an earlier one",
}
_CONFIG_HINTS = {
    "reload_failed": "The file has an error, so nothing has changed. The log names it.",
    "restart_needed": "A change to the file needs a restart. The log names it.",
}

_Row = tuple[str, Text]


def gauges(console: Console, status: ServerStatus, rates: Sequence[Rate]) -> Table:
    table = Table.grid(padding=(0, 2, 0, 0))
    table.add_column(style="bold", no_wrap=True, min_width=7)
    table.add_column(overflow="ellipsis", max_width=max(1, console.width - 9))
    for row in (*_notices(status), *_load(console, status, rates), *_gpu(console, status)):
        table.add_row(*row)
    return table


def _notices(status: ServerStatus) -> Iterator[_Row]:
    if status.observe:
        yield "Observe", Text("It only observes: nothing waits, or is refused or stopped.", "cyan")
    if status.config_rejected:
        error = status.config_error if isinstance(status, DetailedStatus) else None
        why = printable(error or _CONFIG_HINTS[status.config_rejected])
        yield "Config", Text(f"Change rejected. {why}", "red")


def _load(console: Console, status: ServerStatus, rates: Sequence[Rate]) -> Iterator[_Row]:
    if status.observe:
        yield "Permits", Text(f"{status.in_flight:,} in use, with no limit")
    else:
        permits = f"{status.in_flight:,} of {status.limit.permits:,}"
        yield "Permits", _gauge(console, status.in_flight, status.limit.permits, "green") + permits
    yield "Limit", _limit(status)
    if status.idle is not None:
        yield "Idle", _idle(status.idle)
    queue = f"{status.queued:,} of {status.max_queue:,}"
    if status.oldest_wait_ms is not None:
        queue += f", the oldest for {duration(status.oldest_wait_ms)}"
    yield "Queue", _gauge(console, status.queued, status.max_queue, "yellow") + queue
    if budget := status.token_budget:
        used = status.tokens_in_flight or 0
        yield "Budget", _gauge(console, used, budget, "blue") + f"{used:,} of {budget:,} tokens"
    if status.cache is not None:
        yield from _cache(console, status.cache)
    if rates:
        yield "Rate", _rate(console, rates)
    counts = (
        foreign(f"{count:,} {outcome}", OUTCOME_STYLES.get(outcome, "") if count else "dim")
        for outcome, count in status.outcomes.items()
    )
    yield "Ended", Text("  ", no_wrap=True).join(counts)
    if (shared := status.shared) is not None:
        pool = foreign(f"pool {shared.pool}, through {shared.store}")
        yield "Shared", pool if shared.available else Text.assemble(("unavailable: ", "red"), pool)


def _limit(status: ServerStatus) -> Text:
    limit, source = status.limit, _LIMIT_SOURCES[status.max_concurrent_source]
    if status.observe:  # nothing waits, so no limit is being found
        known = "" if status.max_concurrent_source == "found" else f"{status.max_concurrent:,}, "
        return Text(f"not in force; it would be {known}{source}", "dim")
    if why := _LOWERED_BECAUSE.get(limit.reason):
        ceiling = f"at most {status.max_concurrent:,}, {source}"
        return Text(f"{limit.permits:,}, {why}; {ceiling}", "yellow")
    return Text(f"{limit.permits:,}, {source}", "dim")


def _idle(idle: IdlePermits) -> Text:
    causes = [f"{count:,} reserved for {name}" for name, count in idle.reserved.items()]
    if idle.slack:
        causes.append(f"{idle.slack:,} with no seat in the engine")
    if idle.permits > sum(idle.reserved.values()) + idle.slack:
        causes += [_IDLE_BECAUSE.get(blocker, blocker) for blocker in idle.waiting_for]
    return Text(printable(f"{idle.permits:,} of the permits: {'; '.join(causes)}"), "yellow")


def _cache(console: Console, cache: CacheStatus) -> Iterator[_Row]:
    used = f"{short_number(cache.tokens_in_use)} of {short_number(cache.tokens)} tokens"
    if (declared := short_number(cache.declared_tokens)) != short_number(cache.tokens):
        used += f" ({declared} declared)"
    yield "Cache", _gauge(console, cache.tokens_in_use, cache.tokens, "blue") + used
    # Where nothing is held, they may well be evicting each other.
    facts = [f"{counted(cache.warm, 'conversation')} {'active' if cache.not_holding else 'warm'}"]
    if cache.waiting or not cache.not_holding:
        facts.append(f"{cache.waiting:,} waiting")
    if cache.cached_share is not None:
        facts.append(f"{share(cache.cached_share, 1)} of prompt tokens cached")
    yield "", Text(", ".join(facts))
    if why := cache.not_holding:
        style = "yellow" if why == "misses" else "dim"
        yield "", Text(f"nothing is held: {_NOT_HOLDING_BECAUSE[why]}", style)


def _gauge_width(console: Console) -> int:
    return max(8, min(40, console.width // 3))


def _gauge(console: Console, used: int, limit: int, style: str) -> Text:
    width = _gauge_width(console)
    filled = 0
    if used > 0 and limit:  # it looks empty or full only when it is
        filled = width if used >= limit else max(1, used * width // limit)
    full, empty = "#." if console.options.ascii_only else "■·"
    parts = (full * filled, style), (empty * (width - filled), "dim"), "  "
    return Text.assemble(*parts, no_wrap=True)


def _rate(console: Console, rates: Sequence[Rate]) -> Text:
    width, now = _gauge_width(console), rates[-1]
    recent = list(rates)[-width:]
    history = [rate.tokens_per_second for rate in recent]
    text = f"{now.requests_per_second:,.1f} requests/s"
    if any(history):
        text = f"{number(now.tokens_per_second)} tokens/s, {text}"
    else:  # an app whose replies have no tokens
        history = [rate.requests_per_second for rate in recent]
    return Text.assemble((bars(console, history)[0].rjust(width), "cyan"), "  ", text, no_wrap=True)


def _gpu(console: Console, status: ServerStatus) -> Iterator[_Row]:
    details = status if isinstance(status, DetailedStatus) else None
    if status.memory is not None:
        yield from _memory(console, status.memory, details.not_reclaimable_bytes if details else 0)
    if details is not None:
        yield from _listed("Beside", [_consumer(*each) for each in details.consumers.items()])
        leases = [
            f"{lease.name}: {size(lease.memory_bytes)}, expires in {duration(lease.expires_in_ms)}"
            for lease in details.leases
        ]
        yield from _listed("Leases", leases)


def _listed(label: str, lines: list[str]) -> Iterator[_Row]:
    if (hidden := len(lines) - _LISTED_NEIGHBOURS) > 1:
        lines = [*lines[:_LISTED_NEIGHBOURS], f"and {hidden} more"]
    for index, line in enumerate(lines):
        yield "" if index else label, foreign(line)


def _memory(console: Console, memory: MemoryStatus, not_reclaimable: int | None) -> Iterator[_Row]:
    total, free = memory.total_bytes, memory.free_bytes
    if total is None or free is None:
        yield "Memory", foreign(f"no reading from {memory.source}", "yellow")
    else:
        gauge = _gauge(console, total - free, total, "magenta")
        yield "Memory", gauge + f"{size(total - free)} of {size(total)}, {size(free)} free"
    claims = {
        "promised": memory.promised_bytes,
        "leased": memory.leased_bytes,
        "headroom": memory.headroom_bytes,
        "not reclaimable": not_reclaimable,
    }
    if known := [f"{size(claim)} {name}" for name, claim in claims.items() if claim]:
        yield "", Text(", ".join(known), "dim")


def _consumer(name: str, consumer: ConsumerStatus) -> str:
    held = "size unknown" if consumer.resident_bytes is None else size(consumer.resident_bytes)
    idle = consumer.idle_ms is not None and f"idle for {duration(consumer.idle_ms)}"
    facts = (held, "busy" if consumer.busy else idle, consumer.reason)
    kind = "" if consumer.kind == name else f" ({consumer.kind})"
    return f"{name}{kind}: " + ", ".join(fact for fact in facts if fact)
