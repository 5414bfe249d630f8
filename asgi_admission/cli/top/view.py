"""The whole view: a headline, the gauges, and as many requests as there is room for."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from ..drawing import OUTCOME_STYLES, bars, foreign
from ..wording import counted, duration, number, printable, share, size
from .client import Consumer, Limit, Memory, Rate, Request, RequestClass, Status, Tenant, Watch


class View:
    def __init__(self, watch: Watch, *, fills_screen: bool = False) -> None:
        self._watch = watch
        self._fills_screen = fills_screen

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        watch, unbounded = self._watch, options.reset_height()
        lines = console.render_lines(Group(*self._head(console)), unbounded, pad=False)
        if watch.status is not None:
            # The requests keep a third of what the gauges leave.
            spare = (console.height - len(lines)) * 2 // 3 if self._fills_screen else None
            for table in _class_and_tenant_tables(watch.status, console.width, spare):
                lines += [[], *console.render_lines(table, unbounded, pad=False)]
            room = console.height - len(lines) - 1 if self._fills_screen else None
            requests = self._requests(watch.status, console.width, room)
            lines += [[], *console.render_lines(requests, unbounded, pad=False)]
        for line in lines:
            yield from line
            yield Segment.line()

    def _head(self, console: Console) -> Iterator[RenderableType]:
        watch, status = self._watch, self._watch.status
        word, colour = ("NO ANSWER", "red") if watch.problem else _state(status)
        headline = Text.assemble((f" {word} ", f"bold reverse {colour}"), " ")
        headline += foreign(watch.client.address.removesuffix("/admission/status"), "bold")
        if status is not None:
            headline += foreign(f"  {_description(status)}", "dim")
        headline.truncate(console.width, overflow="ellipsis")
        yield headline
        if watch.problem:
            yield Text(printable(watch.problem[0].upper() + watch.problem[1:]), "red")
            stale = f" Below is its status of {duration(watch.status_age_ms)} ago."
            yield Text("Still trying; q quits." + (stale if status else ""), "red")
        if status is not None:
            yield Text()
            yield _gauges(console, status, watch.rates)

    def _requests(self, status: Status, width: int, room: int | None) -> RenderableType:
        if status.requests is None and self._watch.client.has_token:
            return Text(
                "Totals only: the token is not the server's ADMISSION_ADMIN_TOKEN.", "yellow"
            )
        if status.requests is None:
            return Text(
                "To see each request, set ADMISSION_ADMIN_TOKEN here and on the server.", "dim"
            )
        if not status.requests:
            return Text("No live requests.", "dim")
        return _request_table(status, width, room)


def _state(status: Status | None) -> tuple[str, str]:
    if status is None:
        return "CONNECTING", "white"
    if status.stalled:
        return f"{status.stalled:,} STALLED{', DRAINING' if status.draining else ''}", "red"
    if status.draining:
        return "DRAINING", "magenta"
    if status.queued:
        return "QUEUEING", "yellow"
    return ("SERVING", "green") if status.in_flight else ("IDLE", "white")


def _description(status: Status) -> str:
    parts = (
        status.engine != "generic" and status.engine,
        status.policy and f"policy {status.policy}",
        status.workers > 1 and counted(status.workers, "worker"),
    )
    return ", ".join(part for part in parts if part)


_LISTED_NEIGHBOURS = 4
_LIMIT_REASONS = {
    "overload": "so that replies end before clients give up",
    "target": "to keep a latency target",
}

_Row = tuple[str, Text]


def _gauges(console: Console, status: Status, rates: Sequence[Rate]) -> Table:
    table = Table.grid(padding=(0, 2, 0, 0))
    table.add_column(style="bold", no_wrap=True, min_width=7)
    table.add_column(no_wrap=True, overflow="ellipsis", max_width=max(1, console.width - 9))
    for row in (*_load(console, status, rates), *_gpu(console, status)):
        table.add_row(*row)
    return table


def _load(console: Console, status: Status, rates: Sequence[Rate]) -> Iterator[_Row]:
    allowed = status.limit.permits if status.limit else status.max_concurrent
    permits = f"{status.in_flight:,} of {allowed:,}"
    yield "Permits", _gauge(console, status.in_flight, allowed, "green") + permits
    if status.limit is not None:
        yield "Limit", _limit(status.limit, status.max_concurrent)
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
    if rates:
        yield "Rate", _rate(console, rates)
    if status.outcomes:
        counts = (
            foreign(f"{count:,} {outcome}", OUTCOME_STYLES.get(outcome, "") if count else "dim")
            for outcome, count in status.outcomes.items()
        )
        yield "Ended", Text("  ").join(counts)
    if (shared := status.shared) is not None:
        pool = foreign(f"pool {shared.pool}, through {shared.store}")
        yield "Shared", pool if shared.available else Text.assemble(("unavailable: ", "red"), pool)


def _limit(limit: Limit, ceiling: int) -> Text:
    if limit.reason == "max_concurrent":
        return Text(f"{limit.permits:,}, which is MAX_CONCURRENT", "dim")
    why = _LIMIT_REASONS.get(limit.reason, f"because of {limit.reason}")
    return foreign(f"{limit.permits:,} of at most {ceiling:,}, {why}", "yellow")


def _gauge_width(console: Console) -> int:
    return max(8, min(40, console.width // 3))


def _gauge(console: Console, used: int | None, limit: int | None, style: str) -> Text:
    width = _gauge_width(console)
    filled = 0
    if used and limit and used > 0:  # it looks empty or full only when it is
        filled = width if used >= limit else max(1, used * width // limit)
    full, empty = "#." if console.options.ascii_only else "■·"
    return Text.assemble((full * filled, style), (empty * (width - filled), "dim"), "  ")


def _rate(console: Console, rates: Sequence[Rate]) -> Text:
    width, now = _gauge_width(console), rates[-1]
    recent = list(rates)[-width:]
    history = [rate.tokens_per_second for rate in recent]
    text = f"{now.requests_per_second:,.1f} requests/s"
    if any(history):
        text = f"{number(now.tokens_per_second)} tokens/s, {text}"
    else:  # an app whose replies have no tokens
        history = [rate.requests_per_second for rate in recent]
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


def _class_and_tenant_tables(status: Status, width: int, height: int | None) -> Iterator[Group]:
    classes = sorted(status.classes.items(), key=lambda item: (item[1].priority, item[0]))
    if all(n == "default" and c.within_target is None and not c.paused for n, c in classes):
        classes = []
    class_rows = [(name, c, [number(c.priority), share(c.within_target, 1)]) for name, c in classes]
    tenant_rows = [(name, t, [number(t.tokens_left)]) for name, t in sorted(status.tenants.items())]
    class_room = tenant_room = None
    if height is not None:  # each takes a blank line and its headings too
        rows = height - 2 * (bool(class_rows) + bool(tenant_rows))
        class_room = max(2, rows - min(len(tenant_rows), rows // 2))
        tenant_room = max(2, rows - min(len(class_rows), class_room))
    if class_rows:
        yield _shares_table("CLASS", ("PRIORITY", "ON TARGET"), class_rows, width, class_room)
    if tenant_rows:
        yield _shares_table("TENANT", ("TOKENS LEFT",), tenant_rows, width, tenant_room)


def _shares_table(
    kind: str,
    headings: Sequence[str],
    rows: Sequence[tuple[str, RequestClass | Tenant, list[str]]],
    width: int,
    room: int | None,
) -> Group:
    """Where not all fit, it keeps the paused and the busiest."""
    shown = rows
    if room is not None and len(rows) > room:
        ranked = sorted(rows, key=lambda row: (not row[1].paused, -row[1].running - row[1].waiting))
        kept = {name for name, *_ in ranked[: room - 1]}
        shown = [row for row in rows if row[0] in kept]
    table = Table(box=None, padding=(0, _GAP, 0, 0), pad_edge=False, header_style="bold dim")
    table.add_column(kind, no_wrap=True, min_width=min(16, width // 8))
    for heading in ("RUNNING", "WAITING", *headings):
        table.add_column(heading, justify="right", no_wrap=True)
    for name, load, cells in shown:
        label = foreign(name, width=max(6, width - 50))
        if load.paused:
            label.append(" paused", "magenta")
        table.add_row(label, number(load.running), number(load.waiting), *cells)
    hidden = len(rows) - len(shown)
    more = Text(f"and {hidden:,} more; --once lists them all", "dim", no_wrap=True)
    return Group(table, more) if hidden else Group(table)


_GAP = 2
_PHASE_STYLES = {"receiving": "dim", "queued": "yellow", "running": "cyan", "streaming": "green"}
_WAITING_PHASES = ("queued", "receiving")


class _Column(NamedTuple):
    heading: str
    cell: Callable[[Request], Text]
    justify: Literal["left", "right"] = "left"
    least_width: int = 20  # what is longer may be cut to this


def _request_state(request: Request) -> Text:
    if request.stalled:
        return Text("stalled, left" if request.disconnected else "stalled", "bold red")
    if request.disconnected:
        return Text("client left", "red")
    waiting_for = f": {request.waiting_for}" if request.waiting_for else ""
    return foreign(request.phase + waiting_for, _PHASE_STYLES.get(request.phase, ""))


# A narrow terminal loses them from the end.
_COLUMNS = (
    _Column("REQUEST", lambda request: foreign(request.request_id), least_width=9),
    _Column("STATE", _request_state),
    _Column("AGE", lambda request: Text(duration(request.age_ms)), "right"),
    _Column("WAITED", lambda request: Text(duration(request.queue_ms)), "right"),
    _Column("TOKENS", lambda request: Text(number(request.completion_tokens)), "right"),
    _Column("SILENT", lambda request: Text(duration(request.silent_ms)), "right"),
    _Column("TENANT", lambda request: foreign(request.tenant), least_width=10),
)
_CLASS = _Column("CLASS", lambda request: foreign(request.request_class), least_width=7)
_PRIORITY = _Column("PRIORITY", lambda request: Text(number(request.priority)), "right")
_MODEL = _Column("MODEL", lambda request: foreign(request.model), least_width=16)
_PATH = _Column("PATH", lambda request: foreign(request.path))
_WORKER = _Column("WORKER", lambda request: foreign(request.worker), least_width=16)


def _request_table(status: Status, width: int, height: int | None) -> Group:
    requests = sorted(status.requests or (), key=_urgency)
    shown = requests
    if height is not None and len(requests) + bool(status.requests_omitted) >= height:
        shown = _choose(requests, max(0, height - 2))
    columns = [
        *_COLUMNS,
        *([_CLASS] if {r.request_class for r in requests} - {None, "default"} else []),
        *([_PRIORITY] if any(request.priority for request in requests) else []),
        *([_MODEL] if any(request.model for request in requests) else []),
        _PATH,
        *([_WORKER] if status.workers > 1 else []),
    ]
    cells = [[column.cell(request) for request in shown] for column in columns]
    table = Table(box=None, padding=(0, _GAP, 0, 0), pad_edge=False, header_style="bold dim")
    widths = _widths(columns, cells, width)
    for column, fitted in zip(columns, widths, strict=False):
        table.add_column(column.heading, justify=column.justify, max_width=fitted, no_wrap=True)
    for row in zip(*cells[: len(widths)], strict=True):
        table.add_row(*row)
    hidden = Counter(r.phase for r in requests) - Counter(r.phase for r in shown)
    hidden += Counter({"not listed by the server": status.requests_omitted})
    rest = ", ".join(f"{count:,} {phase}" for phase, count in hidden.items())
    return Group(table, foreign(f"Also {rest}", "dim")) if hidden else Group(table)


def _urgency(request: Request) -> tuple[bool, bool, bool, float]:
    is_waiting = request.phase in _WAITING_PHASES
    return not request.stalled, not request.disconnected, is_waiting, -(request.age_ms or 0)


def _choose(requests: list[Request], rows: int) -> list[Request]:
    """A large batch leaves a third of the rows to the queue, unless it is in trouble."""
    waiters = [request for request in requests if request.phase in _WAITING_PHASES]
    running = [request for request in requests if request.phase not in _WAITING_PHASES]
    troubled = sum(request.stalled or request.disconnected for request in running)
    running = running[: max(troubled, rows - min(len(waiters), rows // 3))]
    return (running + waiters)[:rows]


def _widths(columns: list[_Column], cells: list[list[Text]], width: int) -> list[int]:
    """For the columns that fit at their least. What is left over goes to those that were cut."""
    wanted = [
        max([len(column.heading), *(cell.cell_len for cell in column_cells)])
        for column, column_cells in zip(columns, cells, strict=True)
    ]
    widths: list[int] = []
    spare = width + _GAP
    for column, whole in zip(columns, wanted, strict=True):
        least = min(whole, column.least_width)
        if widths and least + _GAP > spare:
            break
        widths.append(least)
        spare -= least + _GAP
    for index in sorted(range(len(widths)), key=lambda index: wanted[index] - widths[index]):
        more = max(0, min(spare, wanted[index] - widths[index]))
        widths[index] += more
        spare -= more
    return widths
