"""The whole view: a headline, the gauges, and as many requests as there is room for."""

from collections.abc import Iterator

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.segment import Segment
from rich.text import Text

from ..drawing import foreign
from ..wording import counted, duration, printable
from .gauges import gauges
from .requests import request_table
from .status import Status
from .watch import Watch


class View:
    def __init__(self, watch: Watch, *, fills_screen: bool = False) -> None:
        self._watch = watch
        self._fills_screen = fills_screen

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        watch, unbounded = self._watch, options.reset_height()
        lines = console.render_lines(Group(*self._head(console)), unbounded, pad=False)
        if watch.status is not None:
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
            yield gauges(console, status, watch.paces)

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
        return request_table(status, width, room)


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
