"""How many can run while those that are started still end in time.

More requests at once make each reply slower, until replies end after their clients have left. So
the limit is the number at which nearly the longest reply ends within the time that it has. Where
clients are too impatient for that, it rests on a floor, which is kept only while it pays.
"""

import math
import statistics
from collections import deque
from typing import NamedTuple

_RUNS = 256
_LONG_RUN = 0.99  # the percentile that has to end in time
_USUAL_RUN = 0.75
_CUT_SHORT = 1.1  # a run that was cut off needed this much more, and more still if many were
_FOR_THE_RUN, _FOR_THE_WAIT = 0.88, 0.4  # of the patience, at most
_TRIAL, _NEXT_TRIAL = 2, 20  # patiences


class _Trial(NamedTuple):
    floor_before: float
    least_output: float


class Crowding:
    def __init__(self) -> None:
        self.is_on_the_floor = False
        self._runs: deque[float] = deque(maxlen=_RUNS)  # seconds, for each that ran beside it
        self._waits: deque[float] = deque(maxlen=_RUNS)
        self._endings: deque[tuple[float, float]] = deque(maxlen=8 * _RUNS)  # when, and its tokens
        self._long_run = self._usual_run = self._floor = self._look_at = 0.0
        self._share_cut_off = 0.0
        self._trial: _Trial | None = None

    def note_run(self, seconds: float, running: float, waited: float, is_whole: bool) -> None:
        """One that was cut off early says nothing about long runs."""
        length = seconds / running * (1 if is_whole else _CUT_SHORT + self._share_cut_off)
        self._share_cut_off += ((not is_whole) - self._share_cut_off) / 32
        if is_whole or length > self._long_run:
            self._runs.append(length)
            self._waits.append(waited)

    def note_delivery(self, tokens: float, now: float) -> None:
        """No tokens for a run whose client had left."""
        self._endings.append((now, tokens))

    def usual_run(self, running: int) -> float:
        return self._usual_run * running

    def most_for(self, seconds: float) -> float:
        """How many may run, for a usual run to take no longer."""
        return max(1, self._floor, seconds / max(self._usual_run, 1e-9))

    def begin(self, permits: int, patience: float, now: float) -> None:
        """Output is at its highest just before a collapse, so some of it may go."""
        self._floor = permits
        self._try_floor(permits / 5, 0.7, patience, now)

    def limit(self, patience: float, is_in_the_way: bool, now: float) -> float:
        if not self._runs:
            return math.inf
        lengths = sorted(self._runs)
        self._long_run = max(lengths[int(len(lengths) * _LONG_RUN)], 1e-9)
        self._usual_run = lengths[int(len(lengths) * _USUAL_RUN)]
        wait = min(statistics.median(self._waits), _FOR_THE_WAIT * patience)
        in_time = (_FOR_THE_RUN * patience - wait) / self._long_run
        self.is_on_the_floor = in_time < self._floor
        if not (self.is_on_the_floor and is_in_the_way):
            self._look_at = max(self._look_at, now + patience)
        elif now >= self._look_at:
            self._check_the_floor(patience, now)
        return max(in_time, self._floor)

    def _check_the_floor(self, patience: float, now: float) -> None:
        output, share_lost = self._lately(patience, now)
        trial, self._trial = self._trial, None
        if trial is None or (output >= trial.least_output and self._floor < trial.floor_before):
            if share_lost > 0.5 and self._floor > 1:
                self._try_floor(self._floor / 2, 1, patience, now)
        elif self._floor < trial.floor_before:  # the higher one has to prove itself too
            self._try_floor(trial.floor_before, 1, patience, now)
        else:
            self._floor = self._floor if output >= trial.least_output else trial.floor_before
            self._look_at = now + _NEXT_TRIAL * patience

    def _try_floor(self, floor: float, least_share: float, patience: float, now: float) -> None:
        self._trial = _Trial(self._floor, least_share * self._lately(patience, now)[0])
        self._floor, self._look_at = floor, now + _TRIAL * patience

    def _lately(self, seconds: float, now: float) -> tuple[float, float]:
        """The output a second, in which tokens and replies count alike; and the share lost."""
        if len(self._endings) == self._endings.maxlen:
            seconds = max(1e-3, min(seconds, now - self._endings[0][0]))
        tokens = [each for at, each in self._endings if at >= now - seconds]
        lost = tokens.count(0)
        output = math.sqrt(sum(tokens) * (len(tokens) - lost)) / max(1e-3, seconds)
        return output, lost / max(1, len(tokens))
