"""A plan, for a terminal."""

from collections.abc import Iterator

from rich.console import Console, RenderableType
from rich.text import Text

from ..drawing import draw_table, labelled, open_console
from ..report.sections import lines_read
from . import sections
from .result import Plan

_MAX_WIDTH = 100


def show_plan(plan: Plan) -> None:
    console = open_console()
    console.width = min(console.width, _MAX_WIDTH)
    console.print(Text(sections.headline(plan), "bold"))
    console.print(Text(lines_read(plan.input), "dim"))
    for section in filter(None, _sections(console, plan)):
        console.print()
        console.print(section)


def _sections(console: Console, plan: Plan) -> Iterator[RenderableType | None]:
    if plan.fit:
        yield draw_table(console, sections.reproduction(plan.fit))
    if caveats := sections.caveats(plan):
        yield labelled([("!", each) for each in caveats], "bold yellow", gap=1)
    if plan.runs:
        yield labelled(list(sections.capacity(plan)), "bold")
        yield draw_table(console, sections.comparison(plan))
        yield labelled(list(sections.advice(plan)), "bold")
