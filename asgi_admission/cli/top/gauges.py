"""The server's totals: permits, queue, tokens, memory and its neighbours."""

from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..drawing import OUTCOME_STYLES, bars, foreign
from ..wording import duration, number, size
from .status import Consumer, Memory, Status
from .watch import Pace

_LISTED_NEIGHBOURS = 4

_Row = tuple[str, Text]


def gauges(console: Console, status: Status, paces: Sequence[Pace]) -> Table:
    table = Table.grid(padding=(0, 2, 0, 0))
    table.add_column(style="bold", no_wrap=True, min_width=7)
    table.add_column(no_wrap=True, overflow="ellipsis", max_width=max(1, console.width - 9))
    for row in (*_load(console, status, paces), *_gpu(console, status)):
        table.add_row(*row)
    return table


def _load(console: Console, status: Status, paces: Sequence[Pace]) -> Iterator[_Row]:
    permits = f"{status.in_flight:,} of {status.max_concurrent:,}"
    yield "Permits", _gauge(console, status.in_flight, status.max_concurrent, "green") + permits
    queue = f"{status.queued:,} of {number(status.max_queue)}"
    if status.oldest_wait_ms is not None:
        queue += f", the oldest for {duration(status.oldest_wait_ms)}"
    yield "Queue", _gauge(console, status.queued, status.max_queue, "yellow") + queue
    if status.token_budget:
        tokens = f"{number(status.tokens_in_flight)} of {status.token_budget:,} tokens"
        yield (
            "Budget",
            _gauge(console, status.tokens_in_flight, status.token_budget, "blue") + tokens,
        )
    if paces:
        yield "Pace", _pace(console, paces)
    if status.outcomes:
        counts = (
            foreign(f"{count:,} {outcome}", OUTCOME_STYLES.get(outcome, "") if count else "dim")
            for outcome, count in status.outcomes.items()
        )
        yield "Ended", Text("  ").join(counts)
    if (shared := status.shared) is not None:
        pool = foreign(f"pool {shared.pool}, through {shared.store}")
        yield "Shared", pool if shared.available else Text.assemble(("unavailable: ", "red"), pool)


def _gauge_width(console: Console) -> int:
    return max(8, min(40, console.width // 3))


def _gauge(console: Console, used: int | None, limit: int | None, style: str) -> Text:
    width = _gauge_width(console)
    filled = 0
    if used and limit and used > 0:  # it looks empty or full only when it is
        filled = width if used >= limit else max(1, used * width // limit)
    full, empty = "#." if console.options.ascii_only else "■·"
    return Text.assemble((full * filled, style), (empty * (width - filled), "dim"), "  ")


def _pace(console: Console, paces: Sequence[Pace]) -> Text:
    width, now = _gauge_width(console), paces[-1]
    recent = list(paces)[-width:]
    history = [pace.tokens_per_second for pace in recent]
    text = f"{now.requests_per_second:,.1f} requests/s"
    if any(history):
        text = f"{number(now.tokens_per_second)} tokens/s, {text}"
    else:  # an app whose replies have no tokens
        history = [pace.requests_per_second for pace in recent]
    return Text.assemble((bars(console, history)[0].rjust(width), "cyan"), "  ", text)


def _gpu(console: Console, status: Status) -> Iterator[_Row]:
    if status.memory is not None:
        yield from _memory(console, status.memory, status.not_reclaimable_bytes)
    consumers = [_consumer(name, consumer) for name, consumer in status.consumers.items()]
    leases = [
        f"{lease.name or 'unnamed'}: {size(lease.memory_bytes)}, "
        f"expires in {duration(lease.expires_in_ms)}"
        for lease in status.leases
    ]
    for label, lines in (("Beside", consumers), ("Leases", leases)):
        if (hidden := len(lines) - _LISTED_NEIGHBOURS) > 1:
            lines[_LISTED_NEIGHBOURS:] = [f"and {hidden} more"]
        for index, line in enumerate(lines):
            yield "" if index else label, foreign(line)


def _memory(console: Console, memory: Memory, not_reclaimable: int | None) -> Iterator[_Row]:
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
        yield "", Text("\n".join(_packed(known, console.width - 9)), "dim")


def _packed(items: list[str], width: int) -> list[str]:
    whole = ", ".join(items)
    return [whole] if len(whole) <= width else [", ".join(items[:-1]), items[-1]]


def _consumer(name: str, consumer: Consumer) -> str:
    held = "size unknown" if consumer.resident_bytes is None else size(consumer.resident_bytes)
    idle = consumer.idle_ms is not None and f"idle for {duration(consumer.idle_ms)}"
    facts = (held, "busy" if consumer.busy else idle, consumer.reason)
    kind = f" ({consumer.kind})" if consumer.kind not in (None, name) else ""
    return f"{name}{kind}: " + ", ".join(fact for fact in facts if fact)
