"""The whole view: a headline, the gauges, and as many requests as there is room for."""

from collections.abc import Iterator

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.segment import Segment
from rich.text import Text

from ...telemetry.status import DetailedStatus, ServerStatus
from ..drawing import foreign
from ..wording import counted, duration, printable
from .client import Poller
from .gauges import gauges
from .tables import class_and_tenant_tables, request_table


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
            for table in class_and_tenant_tables(status, console.width, spare):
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
        headline += foreign(poller.client.address.removesuffix("/admission/status"), "bold")
        if status is not None:
            headline += foreign(f"  {_description(status)}", "dim")
        headline.truncate(console.width, overflow="ellipsis")
        yield headline
        if poller.problem:
            yield Text(printable(poller.problem[0].upper() + poller.problem[1:]), "red")
            stale = f" Below is its status of {duration(poller.status_age_ms)} ago."
            yield Text("Still trying; q quits." + (stale if status else ""), "red")
        if status is not None:
            yield Text()
            yield gauges(console, status, poller.rates)

    def _requests(self, status: ServerStatus, width: int, room: int | None) -> RenderableType:
        if isinstance(status, DetailedStatus) and status.requests:
            return request_table(status, width, room)
        if isinstance(status, DetailedStatus):
            return Text("No live requests.", "dim")
        if self._poller.client.has_token:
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
