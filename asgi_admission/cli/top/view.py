"""The screen: a headline, the gauges, and tables that are cut to the room that is left."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from ...telemetry.status import DetailedStatus, GroupStatus, LiveRow, ServerStatus
from ..drawing import foreign
from ..wording import counted, duration, number, printable, share
from .client import Poller
from .gauges import gauges

_GAP = 2
_PHASE_STYLES = {"receiving": "dim", "queued": "yellow", "running": "cyan", "streaming": "green"}
_WAITING_PHASES = ("queued", "receiving")


class View:
    def __init__(self, poller: Poller, *, fills_screen: bool = False) -> None:
        self._poller = poller
        self._fills_screen = fills_screen

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        status, unbounded = self._poller.status, options.reset_height()
        lines = console.render_lines(Group(*self._head(console)), unbounded, pad=False)
        if status is not None:
            # The requests keep a third of what the gauges leave.
            spare = (console.height - len(lines)) * 2 // 3 if self._fills_screen else None
            for table in _class_and_tenant_tables(status, console.width, spare):
                lines += [[], *console.render_lines(table, unbounded, pad=False)]
            room = console.height - len(lines) - 1 if self._fills_screen else None
            requests = self._requests(status, console.width, room)
            lines += [[], *console.render_lines(requests, unbounded, pad=False)]
        for line in lines:
            yield from line
            yield Segment.line()

    def _head(self, console: Console) -> Iterator[RenderableType]:
        poller, status = self._poller, self._poller.status
        word, colour = ("NO ANSWER", "red") if poller.problem else _headline(status)
        headline = Text.assemble((f" {word} ", f"bold reverse {colour}"), " ")
        headline += foreign(poller.address.removesuffix("/admission/status"), "bold")
        if status is not None:
            headline += foreign(f"  {_description(status)}", "dim")
        headline.truncate(console.width, overflow="ellipsis")
        yield headline
        if poller.problem:
            yield Text(printable(poller.problem[0].upper() + poller.problem[1:]), "red")
            age = duration(1000 * (time.monotonic() - poller.answered_at))
            stale = f" Below is its status of {age} ago."
            yield Text("Still trying; q quits." + (stale if status else ""), "red")
        if status is not None:
            yield Text()
            yield gauges(console, status, poller.rates)

    def _requests(self, status: ServerStatus, width: int, room: int | None) -> RenderableType:
        if isinstance(status, DetailedStatus) and status.requests:
            return _request_table(status, width, room)
        if isinstance(status, DetailedStatus):
            return Text("No live requests.", "dim")
        if self._poller.has_token:
            hint = "Totals only: the token is not the server's ADMISSION_ADMIN_TOKEN."
            return Text(hint, "yellow")
        return Text("To see each request, set ADMISSION_ADMIN_TOKEN here and on the server.", "dim")


def _headline(status: ServerStatus | None) -> tuple[str, str]:
    if status is None:
        return "CONNECTING", "white"
    if status.stalled:
        return f"{status.stalled:,} STALLED{', DRAINING' if status.draining else ''}", "red"
    if status.observe:
        return "OBSERVING", "cyan"
    if status.draining:
        return "DRAINING", "magenta"
    if status.queued:
        return "QUEUEING", "yellow"
    return ("SERVING", "green") if status.in_flight else ("IDLE", "white")


def _description(status: ServerStatus) -> str:
    parts = (
        status.engine != "generic" and status.engine,
        f"policy {status.policy}",
        status.workers > 1 and counted(status.workers, "worker"),
    )
    return ", ".join(part for part in parts if part)


def _class_and_tenant_tables(
    status: ServerStatus, width: int, height: int | None
) -> Iterator[Group]:
    classes = sorted(status.classes.items(), key=lambda item: (item[1].priority, item[0]))
    if all(n == "default" and c.within_target is None and not c.paused for n, c in classes):
        classes = []
    class_rows = [(name, c, [number(c.priority), share(c.within_target, 1)]) for name, c in classes]
    tenants = sorted(status.tenants.items()) if isinstance(status, DetailedStatus) else []
    tenant_rows = [(name, t, [number(t.tokens_left)]) for name, t in tenants]
    class_room = tenant_room = None
    if height is not None:  # each takes a blank line and its headings too
        rows = height - 2 * (bool(class_rows) + bool(tenant_rows))
        class_room = max(2, rows - min(len(tenant_rows), rows // 2))
        tenant_room = max(2, rows - min(len(class_rows), class_room))
    if class_rows:
        yield _group_table("CLASS", ("PRIORITY", "ON TARGET"), class_rows, width, class_room)
    if tenant_rows:
        yield _group_table("TENANT", ("TOKENS LEFT",), tenant_rows, width, tenant_room)


def _group_table(
    kind: str,
    headings: Sequence[str],
    rows: Sequence[tuple[str, GroupStatus, list[str]]],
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


class _Column(NamedTuple):
    heading: str
    cell: Callable[[LiveRow], Text]
    justify: Literal["left", "right"] = "left"
    least_width: int = 20  # what is longer may be cut to this


def _request_state(request: LiveRow) -> Text:
    if request.stalled:
        return Text("stalled, left" if request.disconnected else "stalled", "bold red")
    if request.disconnected:
        return Text("client left", "red")
    waiting_for = f": {request.waiting_for}" if request.waiting_for else ""
    return foreign(request.phase + waiting_for, _PHASE_STYLES[request.phase])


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


def _request_table(status: DetailedStatus, width: int, height: int | None) -> Group:
    requests = sorted(status.requests, key=_urgency)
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
    hidden = Counter[str](r.phase for r in requests) - Counter(r.phase for r in shown)
    hidden += Counter({"not listed by the server": status.requests_omitted})
    rest = ", ".join(f"{count:,} {phase}" for phase, count in hidden.items())
    return Group(table, foreign(f"Also {rest}", "dim")) if hidden else Group(table)


def _urgency(request: LiveRow) -> tuple[bool, bool, bool, float]:
    is_waiting = request.phase in _WAITING_PHASES
    return not request.stalled, not request.disconnected, is_waiting, -(request.age_ms or 0)


def _choose(requests: list[LiveRow], rows: int) -> list[LiveRow]:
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
