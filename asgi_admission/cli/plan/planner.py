"""From a log's busiest part to a plan: the fit, the capacity, the runs, a choice and replicas."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ...config.settings import Settings
from ...telemetry.entries import utc
from ...telemetry.reader import InputAccount
from . import doubts
from .excerpt import Excerpt, Floats, Visit
from .fit import Fit, fit
from .gaps import fill_gaps
from .model import ROUND_SEATS, Model, TokenArrays
from .result import CurvePoint, Part, Plan, Recommendation, Reproduction
from .server import Server, Setup
from .trials import Trials, best_of

PEAK_SECONDS = 300
_WIDEST_RANGE = 2.5  # from the least capacity to the most, for a figure to be given
_ENDLESS_RANGE = 30
_LIMITS_TRIED = (0.99, 0.9, 0.75)  # by the share of the capacity that each keeps


def make_plan(
    excerpt: Excerpt,
    account: InputAccount,
    configs: dict[str, Settings],
    load: float,
    on_progress: Callable[[float], None],
) -> Plan:
    plan, visits = Plan(requests=excerpt.of_requests, load=load, input=account), excerpt.visits
    if reason := doubts.reason_for_no_fit(visits):
        plan.doubts = [reason]
        return plan
    fill_gaps(visits)
    server, work = Server(excerpt.started), TokenArrays(visits)
    found = fit(visits, server.sizes, guesses_seats=not server.knows_seats)
    setups = server.setups(configs)
    trials = Trials(visits, setups, on_progress)

    plan.fit = _reproduce(visits, found, server.as_it_ran(visits), trials)
    plan.doubts = [*doubts.about_the_fit(plan.fit), *doubts.about_the_log(excerpt, server, found)]
    if found.error > doubts.MOST_ERROR:
        return plan

    is_sure = work.capacity(found.quickest) <= _WIDEST_RANGE * work.capacity(found.slowest)
    if server.assumes(found.model.sizes):
        seats = min(found.most_running, found.model.sizes.seats)
        found = found._replace(slowest=found.slowest.with_seats(seats))
    if not is_sure:
        found = found._replace(model=found.slowest)
        plan.doubts.insert(0, doubts.WIDE_RANGE)
    plan.doubts += doubts.about_the_setups(setups, visits)
    _add_capacity(plan, visits, work, found, is_sure)
    best = _add_runs(plan, [server.bare, *setups], found.model, trials)

    # For the capacity alone, from the quickest engine to the slowest.
    fewest, likely, most = (
        max(1, math.ceil(load * _peak(visits, work.seconds(each))))
        for each in (found.quickest, found.model, found.slowest)
    )
    enough = trials.replicas(best, found.model, load, likely)
    plan.replicas = enough if is_sure and doubts.POOR_REPLAY not in plan.doubts else None
    if plan.replicas and plan.replicas > likely:
        fewest = plan.replicas
    plan.replicas_range = fewest, enough and max(enough, most)
    return plan


def _add_capacity(
    plan: Plan, visits: Sequence[Visit], work: TokenArrays, found: Fit, is_sure: bool
) -> None:
    least, most = work.capacity(found.slowest), work.capacity(found.quickest)
    plan.capacity_range = round(least), round(most) if most < _ENDLESS_RANGE * least else None
    plan.peak_tokens_per_second = round(_peak(visits, work.tokens))
    if is_sure:
        plan.capacity_tokens_per_second = round(work.capacity(found.model))
        plan.peak_share = round(_peak(visits, work.seconds(found.model)), 3)
        plan.limits = _limits(work, found.model)


def _add_runs(plan: Plan, setups: Sequence[Setup], model: Model, trials: Trials) -> Setup:
    """Returns the best: one of those with a gate, or that with another `MAX_CONCURRENT`."""
    tried = [trials.of(each, model, plan.load) for each in setups]
    best = base = best_of(each for each in reversed(tried) if each.setup.rules)
    if plan.limits and doubts.POOR_REPLAY not in plan.doubts:
        counts = _worth_trying(plan.limits, but=base.setup.settings.max_concurrent)
        others = (trials.of(base.setup.with_limit(each), model, plan.load) for each in counts)
        best = best_of([base, *others])
        plan.chosen = Recommendation(best.setup.name, base.setup.name, best.setup.changes, counts)
    plan.replayed = _part(trials.traffic(plan.load).visits)
    plan.runs = [each.run for each in tried] + [best.run] * (best is not base)
    return best.setup


def _part(visits: Sequence[Visit]) -> Part:
    first, last = visits[0].arrived, visits[-1].arrived
    return Part(utc(round(first)), round(last - first, 1), len(visits))


def _reproduce(visits: Sequence[Visit], found: Fit, setup: Setup, trials: Trials) -> Reproduction:
    traffic, (costs, sizes) = trials.traffic(1), found.model
    return Reproduction(
        _part(visits),
        round(found.error, 4),
        {name: float(f"{1000 * cost:.3g}") for name, cost in costs._asdict().items()},
        sizes.seats,
        logged=trials.sum_up("logged", setup, traffic, traffic.as_logged()),
        modelled=trials.of(setup, found.model, 1).run,
    )


def _peak(visits: Sequence[Visit], amounts: Floats) -> float:
    """The most that arrived in a second, on average over `PEAK_SECONDS`."""
    arrivals, sums = np.array([each.arrived for each in visits]), np.cumsum(np.r_[0, amounts])
    seconds = min(PEAK_SECONDS, max(each.ended for each in visits) - arrivals[0])
    return float(np.max(sums[np.searchsorted(arrivals, arrivals + seconds)] - sums[:-1]) / seconds)


def _limits(work: TokenArrays, model: Model) -> list[CurvePoint]:
    fullest, limits = math.ceil(work.fullest_batch(model.sizes)), []
    for count in (*(each for each in ROUND_SEATS if each < fullest), fullest):
        limited = model.with_seats(count)
        token_ms = 1000 * count * work.seconds(limited).sum() / work.output.sum()
        limits.append(CurvePoint(count, round(work.capacity(limited)), round(float(token_ms), 1)))
    return limits


def _worth_trying(limits: list[CurvePoint], but: int | None) -> list[int]:
    most = limits[-1].tokens_per_second
    counts = {
        min(each.max_concurrent for each in limits if each.tokens_per_second >= share * most)
        for share in _LIMITS_TRIED
    }
    return sorted(counts - {but}, reverse=True)
