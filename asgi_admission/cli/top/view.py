"""The screen: a headline, the gauges, and tables that are cut to the room that is left."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import rich.table
from rich.console import Console, ConsoleOptions, Group, JustifyMethod, RenderableType, RenderResult
from rich.segment import Segment
from rich.text import Text

from ...telemetry.status import DetailedStatus, GroupStatus, LiveRow, ServerStatus
from ..document import Table
from ..drawing import draw_table, foreign
from ..wording import counted, duration, number, printable, share
from .client import Poller
from .gauges import gauges

_GAP = 2
_PHASE_STYLES = {"receiving": "dim", "queued": "yellow", "running": "cyan", "streaming": "green"}
_WAITING_PHASES = ("queued", "receiving")
_LEAST_WIDTHS = {"REQUEST": 9, "TENANT": 10, "CLASS": 7, "MODEL": 16, "PATH": 20, "WORKER": 16}
_FIGURES = ("AGE", "WAITED", "TOKENS", "SILENT", "PRIORITY")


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
            for table in _group_tables(status, spare):
                lines += [
                    [],
                    *console.render_lines(draw_table(console, table), unbounded, pad=False),
                ]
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


def _group_tables(status: ServerStatus, height: int | None) -> Iterator[Table]:
    classes = sorted(status.classes.items(), key=lambda item: (item[1].priority, item[0]))
    if all(n == "default" and c.within_target is None and not c.paused for n, c in classes):
        classes = []
    tenants = sorted(status.tenants.items()) if isinstance(status, DetailedStatus) else []
    class_room, tenant_room = len(classes), len(tenants)
    if height is not None:  # each takes a blank line and its headings too
        rows = height - 2 * (bool(classes) + bool(tenants))
        class_room = max(2, rows - min(len(tenants), rows // 2))
        tenant_room = max(2, rows - min(len(classes), class_room))
    if classes:
        cells = {name: (number(c.priority), share(c.within_target, 1)) for name, c in classes}
        yield _group_table("CLASS", dict(classes), ("PRIORITY", "ON TARGET"), cells, class_room)
    if tenants:
        quotas = {name: [number(tenant.tokens_left)] for name, tenant in tenants}
        yield _group_table("TENANT", dict(tenants), ["TOKENS LEFT"], quotas, tenant_room)


def _group_table(
    kind: str,
    groups: Mapping[str, GroupStatus],
    headings: Sequence[str],
    cells: Mapping[str, Sequence[str]],
    room: int,
) -> Table:
    """Where not all fit, it keeps the paused and the busiest."""
    ranked = sorted(groups.items(), key=lambda g: (not g[1].paused, -g[1].running - g[1].waiting))
    kept = dict(ranked if len(ranked) <= room else ranked[: room - 1])
    rows = [
        (name, "paused" * group.paused, number(group.running), number(group.waiting), *cells[name])
        for name, group in groups.items()
        if name in kept
    ]
    hidden = len(groups) - len(rows)
    note = f"and {hidden:,} more; --once lists them all" if hidden else ""
    return Table(kind, ("", "RUNNING", "WAITING", *headings), rows, note)


def _request_table(status: DetailedStatus, width: int, height: int | None) -> Group:
    shown = requests = sorted(status.requests, key=_urgency)
    if height is not None and len(requests) + bool(status.requests_omitted) >= height:
        shown = _choose(requests, max(0, height - 2))
    is_of_use = {
        "CLASS": any(request.request_class != "default" for request in requests),
        "PRIORITY": any(request.priority for request in requests),
        "MODEL": any(request.model for request in requests),
        "WORKER": status.workers > 1,
    }
    table = rich.table.Table(
        box=None, padding=(0, _GAP, 0, 0), pad_edge=False, header_style="bold dim"
    )
    rows, headings, spare = list(map(_cells, shown)), list[str](), width + _GAP
    for heading in filter(lambda each: is_of_use.get(each, True), _cells(requests[0])):
        whole = max([len(heading), *(row[heading].cell_len for row in rows)])
        spare -= min(whole, _LEAST_WIDTHS.get(heading, whole)) + _GAP
        if headings and spare < 0:
            break
        headings.append(heading)
        # Of the columns that may wrap, Rich cuts the widest until all fit.
        justify: JustifyMethod = "right" if heading in _FIGURES else "left"
        table.add_column(heading, justify=justify, no_wrap=heading not in _LEAST_WIDTHS)
    for row in rows:
        table.add_row(*map(row.get, headings))
    hidden = Counter[str](r.phase for r in requests) - Counter(r.phase for r in shown)
    hidden += Counter({"not listed by the server": status.requests_omitted})
    rest = ", ".join(f"{count:,} {phase}" for phase, count in hidden.items())
    return Group(table, foreign(f"Also {rest}", "dim")) if hidden else Group(table)


def _cells(request: LiveRow) -> dict[str, Text]:
    """A narrow terminal loses them from the end."""
    return {
        "REQUEST": foreign(request.request_id),
        "STATE": _request_state(request),
        "AGE": Text(duration(request.age_ms)),
        "WAITED": Text(duration(request.queue_ms)),
        "TOKENS": Text(number(request.completion_tokens)),
        "SILENT": Text(duration(request.silent_ms)),
        "TENANT": foreign(request.tenant),
        "CLASS": foreign(request.request_class),
        "PRIORITY": Text(number(request.priority)),
        "MODEL": foreign(request.model),
        "PATH": foreign(request.path),
        "WORKER": foreign(request.worker),
    }


def _request_state(request: LiveRow) -> Text:
    if request.stalled:
        return Text("stalled, left" if request.disconnected else "stalled", "bold red")
    if request.disconnected:
        return Text("client left", "red")
    waiting_for = f": {request.waiting_for}" if request.waiting_for else ""
    return foreign(request.phase + waiting_for, _PHASE_STYLES[request.phase])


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
