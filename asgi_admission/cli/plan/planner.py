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
from .trials import Trial, Trials, best_of

PEAK_SECONDS = 300
_WIDEST_RANGE = 2.5  # from the least capacity to the most, for a figure to be given
_ENDLESS_RANGE = 30
_LIMITS_TRIED = (0.99, 0.9, 0.75)  # by the share of the capacity that each keeps


def make_plan(
    excerpt: Excerpt,
    account: InputAccount,
    configs: dict[str, Settings],
    load: float,
    on_run: Callable[[], None],
) -> Plan:
    plan, visits = Plan(requests=excerpt.of_requests, load=load, input=account), excerpt.visits
    if reason := doubts.reason_for_no_fit(visits):
        plan.doubts = [reason]
        return plan
    fill_gaps(visits)
    server, work = Server(excerpt.started), TokenArrays(visits)
    found = fit(visits, server.sizes, guesses_seats=not server.knows_seats)
    setups = server.setups(configs)
    trials = Trials(visits, setups, on_run)

    plan.fit = _reproduce(visits, found, server.as_it_ran(visits), trials)
    plan.doubts = [*doubts.about_the_fit(plan.fit), *doubts.about_the_log(excerpt, server, found)]
    if found.error > doubts.MOST_ERROR:
        return plan

    slowest, quickest = found.slowest, found.quickest
    is_sure = work.capacity(quickest) <= _WIDEST_RANGE * work.capacity(slowest)
    if server.assumes(found.model.sizes):
        slowest = slowest.with_seats(min(found.most_running, slowest.sizes.seats))
    least, most = work.capacity(slowest), work.capacity(quickest)
    plan.capacity_range = round(least), round(most) if most < _ENDLESS_RANGE * least else None
    plan.peak_tokens_per_second = round(_peak(visits, work.tokens))
    model = found.model if is_sure else slowest

    def needed(model: Model) -> int:
        return max(1, math.ceil(load * _peak(visits, work.seconds(model))))

    tried = [trials.of(each, model, load) for each in (server.bare, *setups)]
    best = best_of(reversed(tried[1:]))
    if is_sure:
        plan.capacity_tokens_per_second = round(work.capacity(model))
        plan.peak_share = round(_peak(visits, work.seconds(model)), 3)
        plan.limits = _limits(work, model)
    else:
        plan.doubts.insert(0, doubts.WIDE_RANGE)
    if is_sure and doubts.POOR_REPLAY not in plan.doubts:
        best, plan.chosen = _choose(best, plan.limits, lambda each: trials.of(each, model, load))
    plan.replayed = _part(trials.traffic(load).visits)
    plan.runs = [each.run for each in tried] + [best.run] * (best not in tried)
    plan.doubts += doubts.about_the_setups(setups, visits)

    replicas = trials.replicas(best.setup, model, load, needed(model))
    plan.replicas = replicas if is_sure else None
    fewest = replicas if is_sure and replicas and replicas > needed(model) else needed(quickest)
    plan.replicas_range = fewest, replicas and max(replicas, needed(slowest))
    return plan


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
        logged=trials.judge.sum_up("logged", setup, traffic, traffic.as_logged()),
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


def _choose(
    base: Trial, limits: list[CurvePoint], attempt: Callable[[Setup], Trial]
) -> tuple[Trial, Recommendation]:
    """The same settings, or those with another `MAX_CONCURRENT`."""
    most = limits[-1].tokens_per_second
    counts = {
        min(each.max_concurrent for each in limits if each.tokens_per_second >= share * most)
        for share in _LIMITS_TRIED
    }
    others = sorted(counts - {base.setup.settings.max_concurrent}, reverse=True)
    best = best_of([base, *(attempt(base.setup.with_limit(count)) for count in others)])
    return best, Recommendation(best.setup.name, base.setup.name, best.setup.changes, others)
