"""Finds the costs under which an engine would have taken as long as the log says.

A request's time is its own steps, each as dear as the crowd around it made it, and the reading of
every prompt that came in between. The log shows who overlapped with whom.
"""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize

from ...simulation.batch import PROMPT_BUDGET
from .excerpt import Floats, Visit, busiest
from .model import ROUND_SEATS, Costs, Model, Sizes, TokenArrays

_OUTLIER = 0.1  # a larger error counts for less
_LEAST_DOUBT = 0.01  # no engine's timings are taken to be more exact
_HARDLY_ANY = 0.05  # of the time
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
    given = _Timeline(visits, sizes).solve()
    some = busiest([each for each in visits if each.started], _ENOUGH_FOR_SEATS)
    if not (guesses_seats and given.misfit > 2 * _LEAST_DOUBT and any(v.is_timed for v in some)):
        return given
    guesses = (sizes._replace(seats=each) for each in _Timeline(some, sizes).possible_seats())
    likeliest = min(guesses, key=lambda each: _Timeline(some, each).solve().misfit)
    guessed = _Timeline(visits, likeliest).solve()
    return guessed if guessed.misfit < _CLEARLY_BETTER * given.misfit else given


class _Crowd:
    """The sum of some amounts over time. Each counts from its start to its end."""

    def __init__(self, starts: Floats, ends: Floats, amounts: Floats | float) -> None:
        times, changes = np.r_[ends, starts], np.broadcast_to(amounts, len(starts))
        order = np.argsort(times, kind="stable")
        self._times, sums = times[order], np.cumsum(np.r_[-changes, changes][order])
        self._area = np.r_[0, np.cumsum(sums[:-1] * np.diff(self._times))]

    def mean(self, starts: Floats, ends: Floats) -> Floats:
        ends = np.maximum(ends, starts + 1e-4)
        before, after = (np.interp(each, self._times, self._area) for each in (starts, ends))
        mean: Floats = (after - before) / (ends - starts)
        return mean


class _Timeline:
    """The requests that ran, in the order in which they reached the engine."""

    def __init__(self, visits: Sequence[Visit], sizes: Sizes) -> None:
        ran = sorted((each for each in visits if each.started), key=lambda each: each.started or 0)
        times = np.array([(v.started, v.first_token, v.ended) for v in ran], float)
        self._started, self._first, self._ended = (times - times[0, 0]).T
        self._sizes, self._work = sizes, TokenArrays(ran)
        self._streams = ~np.isnan(self._first)
        self._seated = self._find_seats()
        self.most_running = _most_at_once(self._started, self._ended)
        # A stream that has shown nothing is taken to have cost nothing.
        self._was_read = self._streams | [not each.stream or each.is_served for each in ran]
        self._was_read &= self._seated < self._ended
        self._is_timed = np.array([each.is_timed for each in ran])
        # Those at the edges overlapped with requests that are not here.
        warm = np.quantile(self._ended - self._started, 0.95)
        inner = self._is_timed & (self._started > warm) & (self._ended < self._started[-1])
        if 2 * inner.sum() > self._is_timed.sum():
            self._is_timed = inner

    def possible_seats(self) -> set[int]:
        """From the most that were seen to generate at once, to the most that ran."""
        fewest = _most_at_once(self._first[self._streams], self._ended[self._streams])
        usual = (each for each in (*range(16), *ROUND_SEATS) if fewest < each < self.most_running)
        return {fewest, *usual, self.most_running}

    def solve(self) -> Fit:
        # Each cost is solved for in a unit that would make up all of a usual request's time.
        work, timed = self._work, self._is_timed
        seconds = np.median((self._ended - self._started)[timed])
        alone = work.amounts(self._sizes._replace(seats=1))[timed].mean(axis=0)
        crowd = _Crowd(self._seated, self._ended, 1)
        others = np.median(crowd.mean(self._seated, self._ended)[timed])
        units = seconds / np.maximum(alone * (1, others, others, others, others, 0), 1)
        found = optimize.least_squares(
            lambda shares: self._errors(Costs(*shares * units)),
            x0=(0.3, 0.1, 0.1, 0.2, 0.02, 0.001),
            bounds=(0, np.inf),
            loss="cauchy",
            f_scale=_OUTLIER,
            diff_step=1e-3,
            ftol=1e-4,
            max_nfev=40,
        )
        error = float(np.median(abs(found.fun)))
        busy = work.amounts(self._sizes).sum(axis=0) * units
        # A part of the error may be the model's own bias. The rest is chance, which averages out.
        doubt = max(_LEAST_DOUBT, error * (1 / 4 + 3 / np.sqrt(timed.sum())))
        extremes = (
            _furthest(found.x, found.jac, way * busy / busy.max(), doubt) for way in (1, -1)
        )
        best, slowest, quickest = (
            Model(Costs(*(shares * units).tolist()), self._sizes) for shares in (found.x, *extremes)
        )
        return Fit(
            best,
            slowest,
            quickest,
            error,
            np.sqrt(2 * found.cost / len(found.fun)),
            self.most_running,
        )

    def _find_seats(self) -> Floats:
        """When each got a seat and its memory, first come, first served."""
        seats, room = self._sizes.seats, float(self._sizes.kv_cache_tokens)
        seated, now = [], 0.0
        leaving: list[tuple[float, float]] = []
        latest = np.fmin(self._first, self._ended)
        columns = np.c_[self._started, latest, self._ended, self._work.memory]
        for started, seen, ended, tokens in columns.tolist():
            now = max(now, started)
            while leaving and (leaving[0][0] <= now or len(leaving) >= seats or tokens > room):
                left, freed = heapq.heappop(leaving)
                now, room = max(now, min(left, seen)), room + freed
            heapq.heappush(leaving, (ended, tokens))
            room -= tokens
            seated.append(min(now, seen))
        return np.array(seated)

    def _errors(self, costs: Costs) -> Floats:
        """Of each plain reply's time, and of each stream's before and after its first token.
        Each is the logarithm of what it makes of that request's whole time."""
        work, seated, ended, streams = self._work, self._seated, self._ended, self._streams
        reading = costs.prompt_token * work.uncached + costs.prompt_pair * work.pairs
        reading *= self._was_read
        burden = (costs.sequence + costs.context_token * work.context) * self._was_read
        chunks = work.uncached / PROMPT_BUDGET * self._was_read
        step = np.full_like(seated, costs.step)
        for _ in range(2):  # a plain reply's first token and the crowd depend on each other
            read = _one_after_another(seated, reading + chunks * step)
            due = read + step * (1.5 - np.minimum(chunks, 1))
            first = np.where(streams, self._first, np.minimum(due, ended))
            crowd = _Crowd(first, ended, burden)
            step = costs.step + crowd.mean(seated, first)

        order = np.argsort(first, kind="stable")
        begun = np.maximum(seated[order], np.r_[0, first[order][:-1]])
        sums = np.cumsum(reading[order])
        knots, read_by = np.c_[begun, first[order]], np.c_[sums - reading[order], sums]
        earlier, later = np.interp((first, ended), knots.ravel(), read_by.ravel())
        between, step = later - earlier, costs.step + crowd.mean(first, ended)
        late_first = due + costs.latency - first
        late_after = (work.output - 1) * step + between - (ended - first)
        # An engine whose steps are free, and which always reads, would explain any plain reply.
        # So where hardly any time is left for steps, an error counts for more.
        for_steps = np.maximum(
            1 - between / np.maximum(ended - first, 1e-4),
            step / (step + costs.prompt_token * PROMPT_BUDGET),
        )
        weight = np.maximum(1, _HARDLY_ANY / for_steps)
        late = np.where(streams, late_after, late_first + late_after * weight)

        whole, late = ended - self._started, np.r_[late, late_first]
        timed = np.r_[self._is_timed, self._is_timed & streams]
        errors: Floats = np.log(np.maximum(1 + late[timed] / np.r_[whole, whole][timed], 0.01))
        return errors


def _most_at_once(starts: Floats, ends: Floats) -> int:
    gone = np.searchsorted(np.sort(ends), np.sort(starts) + 0.002)  # the log rounds its times
    return int(np.max(np.arange(1, len(starts) + 1) - gone, initial=1))


def _one_after_another(ready: Floats, seconds: Floats) -> Floats:
    """When each is done, if none begins before it is ready or before the one ahead is done."""
    sums = np.cumsum(seconds)
    done: Floats = sums + np.maximum.accumulate(ready - (sums - seconds))
    return done


def _furthest(best: Floats, slopes: Floats, direction: Floats, doubt: float) -> Floats:
    """The furthest that costs can go that way, and change the timings by no more than `doubt`."""
    _, strengths, axes = np.linalg.svd(slopes / np.sqrt(len(slopes)), full_matrices=False)
    effects = strengths[:, None] * axes
    within = optimize.LinearConstraint(effects, effects @ best - doubt, effects @ best + doubt)
    furthest: Floats = optimize.milp(-direction, constraints=within, bounds=(0, 1e3)).x
    return furthest
