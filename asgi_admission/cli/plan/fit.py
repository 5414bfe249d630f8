"""Finds the costs under which an engine would have taken as long as the log says."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize

from .excerpt import Floats, Visit, busiest
from .model import ROUND_SEATS, Costs, Model, Sizes
from .overlaps import Overlaps

_FIRST_GUESS = (0.1, 0.02, 0.02, 0.1, 0.01, 0.001)  # too quick, since a jam hides the way back
_OUTLIER = 0.1  # a larger error counts for less
_LEAST_DOUBT = 0.01  # no engine's timings are taken to be more exact
_ENOUGH_FOR_SEATS = 1500  # requests
_CLEARLY_BETTER = 0.8  # of the misfit, for a guess at the seats to be believed


class Fit(NamedTuple):
    model: Model
    # Of all the costs that explain the log about as well, those with the least and most capacity.
    slowest: Model
    quickest: Model
    error: float  # the median, as a share of a request's time
    misfit: float  # the same as a root mean square, so that a few slow requests show
    most_running: int


def fit(visits: Sequence[Visit], sizes: Sizes, guesses_seats: bool) -> Fit:
    """If it `guesses_seats`, it takes another number than `sizes` has where the log shows one."""
    given = _solve(Overlaps(visits, sizes))
    some = busiest([each for each in visits if each.started], _ENOUGH_FOR_SEATS)
    if not (guesses_seats and given.misfit > 2 * _LEAST_DOUBT and any(v.is_timed for v in some)):
        return given
    shown = Overlaps(some, sizes)
    fewest, most = shown.most_generating, shown.most_running
    counts = {fewest, most, *(each for each in (*range(16), *ROUND_SEATS) if fewest < each < most)}
    guesses = (sizes._replace(seats=each) for each in counts)
    likeliest = min(guesses, key=lambda each: _solve(Overlaps(some, each)).misfit)
    guessed = _solve(Overlaps(visits, likeliest))
    return guessed if guessed.misfit < _CLEARLY_BETTER * given.misfit else given


def _solve(overlaps: Overlaps) -> Fit:
    units, sizes = overlaps.units(), overlaps.sizes
    found = optimize.least_squares(
        lambda costs: overlaps.errors(Costs(*costs * units)),
        _FIRST_GUESS,
        bounds=(0, np.inf),
        loss="cauchy",
        f_scale=_OUTLIER,
        diff_step=1e-3,
        ftol=1e-4,
        max_nfev=40,
    )
    error, misfit = float(np.median(abs(found.fun))), np.sqrt(2 * found.cost / len(found.fun))
    # A part of the error may be the model's own bias. The rest is chance, which averages out.
    doubt = max(_LEAST_DOUBT, error * (1 / 4 + 3 / np.sqrt(overlaps.timed_requests)))
    slower = overlaps.work.amounts(sizes).sum(axis=0) * units
    ends = (_furthest(found.x, found.jac, way * slower / slower.max(), doubt) for way in (1, -1))
    best, slowest, quickest = (
        Model(Costs(*(each * units).tolist()), sizes) for each in (found.x, *ends)
    )
    return Fit(best, slowest, quickest, error, misfit, overlaps.most_running)


def _furthest(best: Floats, slopes: Floats, direction: Floats, doubt: float) -> Floats:
    """The furthest that costs can go that way, and change the timings by no more than `doubt`."""
    _, strengths, axes = np.linalg.svd(slopes / np.sqrt(len(slopes)), full_matrices=False)
    effects = strengths[:, None] * axes
    within = optimize.LinearConstraint(effects, effects @ best - doubt, effects @ best + doubt)
    furthest: Floats = optimize.milp(-direction, constraints=within, bounds=(0, 1e3)).x
    return furthest
