"""A plan as a page, with charts of the runs and of the engine."""

from collections.abc import Iterator
from pathlib import Path

from ..page import write_page
from ..page.charts import BLUE, GREY, ORANGE, PURPLE, Axis, Chart
from ..report.sections import lines_read
from ..wording import UNKNOWN, number, share
from . import sections
from .result import Plan


def write_plan(path: Path, plan: Plan) -> None:
    values = {"key_figures": _key_figures(plan), "charts": list(_charts(plan))}
    read = lines_read(plan.input)
    write_page(path, __package__, "plan.html", plan=plan, sections=sections, read=read, **values)


def _key_figures(plan: Plan) -> list[tuple[str, str]]:
    capacity = number(plan.capacity_tokens_per_second)
    if capacity == UNKNOWN and plan.capacity_range:
        capacity = sections.between(*plan.capacity_range)
    figures = [
        (f"{plan.fit.error:.1%}" if plan.fit else UNKNOWN, "error in a usual request's time"),
        (capacity, "tokens a second of capacity"),
        (share(plan.peak_share, 1), "of that at the peak"),
        (sections.replicas(plan), f"replicas for {sections.times(plan.load)}"),
    ]
    return [(value, meaning) for value, meaning in figures if value != UNKNOWN]


def _charts(plan: Plan) -> Iterator[Chart | None]:
    runs, totals = Axis.of_names(run.name for run in plan.runs), [run.all for run in plan.runs]
    outcomes = {
        "served": [each.served for each in totals],
        "client left": [each.lost - each.refused for each in totals],
        "refused": [each.refused for each in totals],
    }
    at_load = f"one replica, {sections.times(plan.load)}"
    yield runs.stacked_bars("Requests", at_load, outcomes, colours=(BLUE, ORANGE, PURPLE))
    spreads = [each.total_ms for each in totals]
    replies = {
        "p50": [each.p50 / 1000 if each else None for each in spreads],
        "up to p90": [(each.p90 - each.p50) / 1000 if each else None for each in spreads],
    }
    yield runs.stacked_bars("Whole reply", "of those served", replies, "s", (BLUE, GREY))

    running = Axis([each.max_concurrent for each in plan.limits])
    work = {"tokens a second": [each.tokens_per_second for each in plan.limits]}
    yield running.lines("What the engine does", "by the number that run at once", work)
    pace = {"a token": [each.token_ms for each in plan.limits]}
    yield running.lines("What that costs each", "by the number that run at once", pace, "ms")
