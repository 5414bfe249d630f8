"""Finds the costs under which an engine would have taken as long as the log says.

A request's time is its own steps, each as dear as the crowd around it made it, and the reading of
every prompt that came in between.
"""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize

from ...simulation.batch import PROMPT_BUDGET
from .excerpt import Floats, Visit, busiest
from .model import ROUND_SEATS, Costs, Model, Sizes, TokenArrays

_FIRST_GUESS = (0.1, 0.02, 0.02, 0.1, 0.01, 0.001)  # too quick, since a jam hides the way back
_OUTLIER = 0.1  # a larger error counts for less
_LEAST_DOUBT = 0.01  # no engine's timings are taken to be more exact
_ENOUGH_FOR_SEATS = 1500  # requests
_CLEARLY_BETTER = 0.8  # of the misfit, for a guess at the seats to be believed
_HARDLY_ANY = 0.05  # of the time
_INSTANT = 1e-4  # seconds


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
    given = _solve(_Overlaps(visits, sizes))
    some = busiest([each for each in visits if each.started], _ENOUGH_FOR_SEATS)
    if not (guesses_seats and given.misfit > 2 * _LEAST_DOUBT and any(v.is_timed for v in some)):
        return given
    shown = _Overlaps(some, sizes)
    fewest, most = shown.most_generating, shown.most_running
    counts = {fewest, most, *(each for each in (*range(16), *ROUND_SEATS) if fewest < each < most)}
    guesses = (sizes._replace(seats=each) for each in counts)
    likeliest = min(guesses, key=lambda each: _solve(_Overlaps(some, each)).misfit)
    guessed = _solve(_Overlaps(visits, likeliest))
    return guessed if guessed.misfit < _CLEARLY_BETTER * given.misfit else given


def _solve(overlaps: "_Overlaps") -> Fit:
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


class _Crowd:
    """The sum of some amounts over time. Each counts from its start to its end."""

    def __init__(self, starts: Floats, ends: Floats, amounts: Floats) -> None:
        order = np.argsort(times := np.r_[ends, starts], kind="stable")
        self._times, sums = times[order], np.cumsum(np.r_[-amounts, amounts][order])
        self._area = np.r_[0, np.cumsum(sums[:-1] * np.diff(self._times))]

    def mean(self, starts: Floats, ends: Floats) -> Floats:
        ends = np.maximum(ends, starts + _INSTANT)
        before, after = (np.interp(each, self._times, self._area) for each in (starts, ends))
        mean: Floats = (after - before) / (ends - starts)
        return mean


class _Overlaps:
    """The requests that ran, in the order in which they reached the engine."""

    def __init__(self, visits: Sequence[Visit], sizes: Sizes) -> None:
        ran = sorted((each for each in visits if each.started), key=lambda each: each.started or 0)
        times = np.array([(each.started, each.first_token, each.ended) for each in ran], float)
        started, self._first, ended = (times - times[0, 0]).T
        self._started, self._ended, self._streams = started, ended, ~np.isnan(self._first)
        self.sizes, self.work = sizes, TokenArrays(ran)
        self.most_running = _most_at_once(started, ended)
        self.most_generating = _most_at_once(self._first[self._streams], ended[self._streams])
        self._seated = self._find_seats()
        # A stream that has shown nothing is taken to have cost nothing.
        has_cost = self._streams | [not each.stream or each.is_served for each in ran]
        self._was_read = has_cost & (self._seated < ended)
        # Those at the edges overlapped with requests that are not here.
        timed = np.array([each.is_timed for each in ran])
        inner = timed & (started > np.quantile(ended - started, 0.95)) & (ended < started[-1])
        self._timed = inner if 2 * inner.sum() > timed.sum() else timed
        self.timed_requests = int(self._timed.sum())

    def units(self) -> Floats:
        """For each of the `Costs`, about what would make up all of a request's time."""
        seated, ended, timed = self._seated, self._ended, self._timed
        crowd = np.median(_Crowd(seated, ended, np.ones_like(ended)).mean(seated, ended)[timed])
        alone = self.work.amounts(self.sizes._replace(seats=1))[timed].mean(axis=0)
        amounts = np.maximum(alone * (1, crowd, crowd, crowd, crowd, 0), 1)
        units: Floats = np.median((ended - self._started)[timed]) / amounts
        return units

    def errors(self, costs: Costs) -> Floats:
        """Of each plain reply's time, and of each stream's after and before its first token.
        Each is the logarithm of what it makes of that request's whole time."""
        work, seated, ended, streams = self.work, self._seated, self._ended, self._streams
        reading = (
            costs.prompt_token * work.uncached + costs.prompt_pair * work.pairs
        ) * self._was_read
        burden = (costs.sequence + costs.context_token * work.context) * self._was_read
        chunks = work.uncached / PROMPT_BUDGET * self._was_read
        step = np.full_like(seated, costs.step)
        for _ in range(2):  # a plain reply's first token and the crowd depend on each other
            read = _one_after_another(seated, reading + chunks * step, ended)
            due = read + step * (1.5 - np.minimum(chunks, 1))  # half is the step that it came in
            first = np.where(streams, self._first, np.minimum(due, ended))
            crowd = _Crowd(first, ended, burden)
            step = costs.step + crowd.mean(seated, first)
        late_first = due + costs.latency - first

        step, between = costs.step + crowd.mean(first, ended), self._read_after(first, reading)
        late_after = (work.output - 1) * step + between - (ended - first)
        # An engine whose steps are free, and which always reads, would explain any plain reply.
        # So where hardly any time is left for steps, an error counts for more.
        left_for_steps = np.maximum(
            1 - between / np.maximum(ended - first, _INSTANT),
            step / (step + costs.prompt_token * PROMPT_BUDGET),
        )
        late_plain = late_first + late_after * np.maximum(1, _HARDLY_ANY / left_for_steps)

        late = np.r_[np.where(streams, late_after, late_plain), late_first]
        whole, timed = np.tile(ended - self._started, 2), np.r_[self._timed, self._timed & streams]
        errors: Floats = np.log(np.maximum(1 + late[timed] / whole[timed], 0.01))
        return errors

    def _read_after(self, first: Floats, reading: Floats) -> Floats:
        """For each, the seconds that went on others' prompts from its first token to its end."""
        order = np.argsort(first, kind="stable")
        begun = np.maximum(self._seated[order], np.r_[0, first[order][:-1]])
        sums = np.cumsum(reading[order])
        times, read_by = np.c_[begun, first[order]], np.c_[sums - reading[order], sums]
        earlier, later = np.interp((first, self._ended), times.ravel(), read_by.ravel())
        seconds: Floats = later - earlier
        return seconds

    def _find_seats(self) -> Floats:
        """When each got a seat and its memory, first come, first served."""
        seats, room = self.sizes.seats, float(self.sizes.kv_cache_tokens)
        seated, now = [], 0.0
        leaving: list[tuple[float, float]] = []
        latest = np.fmin(self._first, self._ended)
        columns = np.c_[self._started, latest, self._ended, self.work.memory]
        for started, seen, ended, tokens in columns.tolist():
            now = max(now, started)
            while leaving and (leaving[0][0] <= now or len(leaving) >= seats or tokens > room):
                left, freed = heapq.heappop(leaving)
                now, room = max(now, min(left, seen)), room + freed
            heapq.heappush(leaving, (ended, tokens))
            room -= tokens
            seated.append(min(now, seen))
        return np.array(seated)


def _most_at_once(starts: Floats, ends: Floats) -> int:
    gone = np.searchsorted(np.sort(ends), np.sort(starts) + 0.002)  # the log rounds its times
    return int(np.max(np.arange(1, len(starts) + 1) - gone, initial=1))


def _one_after_another(ready: Floats, seconds: Floats, latest: Floats) -> Floats:
    """When each is done, if none begins before it is ready or before the one ahead is done.
    That one is known to be done by its `latest`, so an error does not pile up."""
    done, ahead = [], 0.0
    for start, length, bound in zip(ready.tolist(), seconds.tolist(), latest.tolist(), strict=True):
        done.append(ahead := (start if start > ahead else ahead) + length)
        if ahead > bound:
            ahead = bound
    return np.array(done)
