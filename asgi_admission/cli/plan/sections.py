"""A plan in words and tables, for the terminal and the page alike."""

from collections.abc import Iterator, Sequence

from ..report.sections import doubts_about
from ..wording import UNKNOWN, Table, counted, duration, number, share
from .planner import PEAK_SECONDS
from .result import Figures, Part, Plan, Recommendation, Reproduction, Run
from .trials import LEAST_WITHIN_TARGET, MOST_LOST


def headline(plan: Plan) -> str:
    if plan.fit is None:
        return f"No plan from {counted(plan.requests, 'request')}"
    part = plan.fit.part
    busiest = f"the busiest {part.requests:,} of " if part.requests < plan.requests else ""
    return f"Plan from {busiest}{plan.requests:,} requests: {_when(part)}"


def caveats(plan: Plan) -> list[str]:
    return [*doubts_about(plan.input), *(each.text for each in plan.doubts)]


def reproduction(fit: Reproduction) -> Table:
    cached = (share(each.all.cached_share, 1) for each in (fit.logged, fit.modelled))
    note = f"Times are p90. The model has a usual request's time right to {fit.error:.1%}."
    if fit.logged.all.cached_share:
        note += " Of prompts, {} were cached, and {} in the model.".format(*cached)
    return _table("The log, replayed", [fit.logged, fit.modelled], note)


def comparison(plan: Plan) -> Table:
    note = "On one replica. Times are p90, of those that were served."
    if plan.fit and plan.replayed and plan.replayed.requests < plan.fit.part.requests:
        note += f" This is the busiest {_when(plan.replayed)}."
    return _table(f"At {plan.load:g}x the load", plan.runs, note)


def _table(title: str, runs: Sequence[Run], note: str) -> Table:
    rows = []
    for run in runs:
        rows.append((run.name, *_cells(run.all)))
        if len(run.classes) > 1:
            rows += [(f"  {each.request_class}", *_cells(each)) for each in run.classes]
    headings = ("", "served", "lost", "in target", "first token", "a token", "reply")
    shown = [place for place in range(len(headings)) if any(row[place] != UNKNOWN for row in rows)]
    cut = [[row[place] for place in shown] for row in (headings, *rows)]
    return Table(title, cut[0][1:], cut[1:], note)


def _cells(figures: Figures) -> Iterator[str]:
    yield number(figures.served)
    yield share(figures.lost, figures.requests)
    yield share(figures.within_target, figures.with_target)
    for spread in (figures.first_token_ms, figures.token_ms, figures.total_ms):
        yield duration(spread.p90 if spread else None)


def capacity(plan: Plan) -> Iterator[tuple[str, str]]:
    if plan.capacity_range is None:
        return
    ends, unit = between(*plan.capacity_range), "prompt and output tokens a second"
    if (known := plan.capacity_tokens_per_second) is None:
        yield "Capacity", f"{ends} {unit}"
    else:
        yield "Capacity", f"{number(known)} {unit} ({ends})"
    asked = f"{number(plan.peak_tokens_per_second)} tokens a second"
    used = "" if plan.peak_share is None else f", {plan.peak_share:.0%} of the engine's time"
    is_long = plan.fit and plan.fit.part.seconds > PEAK_SECONDS
    when = f"The busiest {PEAK_SECONDS // 60} minutes" if is_long else "The log"
    yield "Peak", f"{when} asked for {asked}{used}"


def advice(plan: Plan) -> Iterator[tuple[str, str]]:
    if plan.chosen:
        yield "Settings", _choice(plan.chosen)
    if plan.replicas_range is None:
        return
    fewest, most = plan.replicas_range
    aim = f"at most {MOST_LOST:.0%} lost"
    if plan.runs[0].all.with_target:
        aim += f" and {LEAST_WITHIN_TARGET:.0%} in target"
    if most is None:
        text = f"{fewest} for the work alone, but no number was found with {aim}."
    else:
        doubt = f" ({between(fewest, most)})" if plan.replicas and fewest < most else ""
        text = f"{replicas(plan)}{doubt} for {times(plan.load)}, with {aim}."
    yield "Replicas", text


def _choice(chosen: Recommendation) -> str:
    base = chosen.based_on
    base = f"the {base}" if base in ("defaults", "logged settings") else base
    if chosen.run != chosen.based_on:
        return f"Switch on with {base}, and {chosen.run}."
    limits = ", ".join(map(str, chosen.limits_tried))
    others = f" Nor was MAX_CONCURRENT at {limits}." if limits else ""
    return f"Switch on with {base}. No other run was clearly better.{others}"


def replicas(plan: Plan) -> str:
    if plan.replicas_range is None or plan.replicas_range[1] is None:
        return UNKNOWN
    return number(plan.replicas) if plan.replicas else between(*plan.replicas_range)


def between(least: float, most: float | None) -> str:
    if most is None:
        return f"at least {number(least)}"
    return number(least) if least == most else f"{number(least)} to {number(most)}"


def times(load: float) -> str:
    return "the same load" if load == 1 else f"{load:g} times the load"


def _when(part: Part) -> str:
    return f"{duration(1000 * part.seconds)} from {part.start:%Y-%m-%d %H:%M} UTC"
