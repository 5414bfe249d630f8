"""A plan in words, tables and charts, for the terminal and the page alike."""

from collections.abc import Iterator, Sequence

from ..document import Block, Chart, Document, Facts, Points, Table
from ..reading import doubts_about, lines_read
from ..wording import UNKNOWN, counted, duration, number, share
from .planner import PEAK_SECONDS
from .result import Figures, Part, Plan, Recommendation, Reproduction, Run
from .trials import LEAST_WITHIN_TARGET, MOST_LOST


def describe(plan: Plan) -> Document:
    blocks: list[Block] = [_reproduction(plan.fit)] if plan.fit else []
    blocks.append(Points("What the log cannot tell", [each.text for each in plan.doubts]))
    if plan.runs:
        blocks += Facts(list(_capacity(plan))), _comparison(plan), Facts(list(_advice(plan)))
        blocks += _charts(plan)
    caveats = list(doubts_about(plan.input))
    return Document(_headline(plan), lines_read(plan.input), caveats, blocks, _key_figures(plan))


def _key_figures(plan: Plan) -> dict[str, str]:
    capacity = number(plan.capacity_tokens_per_second)
    if capacity == UNKNOWN and plan.capacity_range:
        capacity = _between(*plan.capacity_range)
    return {
        "error in a usual request's time": f"{plan.fit.error:.1%}" if plan.fit else UNKNOWN,
        "tokens a second of capacity": capacity,
        "of that at the peak": share(plan.peak_share, 1),
        f"replicas for {_times(plan.load)}": _replicas(plan),
    }


def _headline(plan: Plan) -> str:
    if plan.fit is None:
        return f"No plan from {counted(plan.requests, 'request')}"
    part = plan.fit.part
    busiest = f"the busiest {part.requests:,} of " if part.requests < plan.requests else ""
    return f"Plan from {busiest}{plan.requests:,} requests: {_when(part)}"


def _reproduction(fit: Reproduction) -> Table:
    cached = (share(each.all.cached_share, 1) for each in (fit.logged, fit.modelled))
    note = f"Times are p90. The model has a usual request's time right to {fit.error:.1%}."
    if fit.logged.all.cached_share:
        note += " Of prompts, {} were cached, and {} in the model.".format(*cached)
    return _table("The log, replayed", [fit.logged, fit.modelled], note)


def _comparison(plan: Plan) -> Table:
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


def _capacity(plan: Plan) -> Iterator[tuple[str, str]]:
    if plan.capacity_range is None:
        return
    ends, unit = _between(*plan.capacity_range), "prompt and output tokens a second"
    if (known := plan.capacity_tokens_per_second) is None:
        yield "Capacity", f"{ends} {unit}"
    else:
        yield "Capacity", f"{number(known)} {unit} ({ends})"
    asked = f"{number(plan.peak_tokens_per_second)} tokens a second"
    used = "" if plan.peak_share is None else f", {plan.peak_share:.0%} of the engine's time"
    is_long = plan.fit and plan.fit.part.seconds > PEAK_SECONDS
    when = f"The busiest {PEAK_SECONDS // 60} minutes" if is_long else "The log"
    yield "Peak", f"{when} asked for {asked}{used}"


def _advice(plan: Plan) -> Iterator[tuple[str, str]]:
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
        doubt = f" ({_between(fewest, most)})" if plan.replicas and fewest < most else ""
        text = f"{_replicas(plan)}{doubt} for {_times(plan.load)}, with {aim}."
    yield "Replicas", text


def _choice(chosen: Recommendation) -> str:
    base = chosen.based_on
    base = f"the {base}" if base in ("defaults", "logged settings") else base
    if chosen.run != chosen.based_on:
        return f"Switch on with {base}, and {chosen.run}."
    limits = ", ".join(map(str, chosen.limits_tried))
    others = f" Nor was MAX_CONCURRENT at {limits}." if limits else ""
    return f"Switch on with {base}. No other run was clearly better.{others}"


def _charts(plan: Plan) -> Iterator[Chart]:
    # Numbered, since two that are cut to the same text would share a bar.
    names = [f"{place}. {run.name}" for place, run in enumerate(plan.runs, 1)]
    totals = [run.all for run in plan.runs]
    outcomes = {
        "served": [each.served for each in totals],
        "client left": [each.lost - each.refused for each in totals],
        "refused": [each.refused for each in totals],
    }
    yield Chart("bars", names, "Requests", f"one replica, {_times(plan.load)}", outcomes)
    spreads = [each.total_ms for each in totals]
    replies = {
        "p50": [each.p50 / 1000 if each else None for each in spreads],
        "up to p90": [(each.p90 - each.p50) / 1000 if each else None for each in spreads],
    }
    yield Chart("bars", names, "Whole reply", "of those served", replies, "s")

    running, note = [each.max_concurrent for each in plan.limits], "by the number that run at once"
    work = {"tokens a second": [each.tokens_per_second for each in plan.limits]}
    yield Chart("lines", running, "What the engine does", note, work)
    pace = {"a token": [each.token_ms for each in plan.limits]}
    yield Chart("lines", running, "What that costs each", note, pace, "ms")


def _replicas(plan: Plan) -> str:
    if plan.replicas_range is None or plan.replicas_range[1] is None:
        return UNKNOWN
    return number(plan.replicas) if plan.replicas else _between(*plan.replicas_range)


def _between(least: float, most: float | None) -> str:
    if most is None:
        return f"at least {number(least)}"
    return number(least) if least == most else f"{number(least)} to {number(most)}"


def _times(load: float) -> str:
    return "the same load" if load == 1 else f"{load:g} times the load"


def _when(part: Part) -> str:
    return f"{duration(1000 * part.seconds)} from {part.start:%Y-%m-%d %H:%M} UTC"
