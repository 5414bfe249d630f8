"""How much slower each token gets when more requests run.

A step of an engine has a fixed cost and a cost for each request in it, so the time for a token is
in proportion to `running + knee`. Far below the knee, more requests are nearly free; far above it,
they only share what there is.
"""

import math
import statistics
from collections import deque
from collections.abc import Collection
from typing import NamedTuple

from ..gate.ticket import Served, Ticket

_RUNS_AT_A_LEVEL = 64
_ENOUGH_RUNS = 8
_LIKELY_KNEE = 1 / 12  # of the most that have run: an engine's seats reach well past its knee


class _Run(NamedTuple):
    seconds: float
    running: float
    tokens: float  # 0 for one that was cut off, whose time was for nothing


class Crowding:
    def __init__(self) -> None:
        # By the power of two of the number running, so that a long rush forgets no quiet time.
        self._levels: dict[int, deque[_Run]] = {}
        self._latest: deque[_Run] = deque(maxlen=_RUNS_AT_A_LEVEL // 2)  # that made tokens
        self._counts_tokens = False

    def observe(self, ticket: Ticket, served: Served, now: float) -> None:
        if served.output_tokens and not self._counts_tokens:
            self._counts_tokens, self._levels = True, {}
            self._latest.clear()
        seconds, tokens = max(now - ticket.started, 1e-6), served.output_tokens or 0
        if not tokens and served.ran_to_its_end(seconds):
            if self._counts_tokens:
                return
            tokens = 1  # where none are counted, a reply stands for one
        run = _Run(seconds, ticket.crowd, tokens / ticket.size.choices)
        if (level := int(ticket.crowd).bit_length()) not in self._levels:
            self._levels[level] = deque(maxlen=_RUNS_AT_A_LEVEL)
        self._levels[level].append(run)
        if tokens:
            self._latest.append(run)

    def knee(self, permits: int) -> float:
        """Each of the two estimates errs on the low side, in different traffic."""
        if not self._latest:
            return 0
        return max(self._knee_by_levels(), self._knee_by_quickest(_LIKELY_KNEE * permits))

    def most_running_for(self, seconds_a_token: float) -> float | None:
        """By the last few runs, as if time were in proportion to the number running."""
        if not self._counts_tokens:
            return None
        running, pace = _running_and_pace(self._latest)
        return running * seconds_a_token / pace

    def _knee_by_levels(self) -> float:
        """From a line through the mean pace at each level."""
        levels = (runs for runs in self._levels.values() if _finished(runs) >= _ENOUGH_RUNS)
        points = sorted(map(_running_and_pace, levels))
        if not points or points[-1][0] < 1.25 * points[0][0]:
            return 0
        slope, fixed = statistics.linear_regression(*zip(*points, strict=True))
        return fixed / slope if slope > 0 else math.inf

    def _knee_by_quickest(self, likely_knee: float) -> float:
        """From how far the present pace is above that of an idle engine."""
        levels = (runs for _, runs in sorted(self._levels.items()) if _finished(runs))
        quietest = next(levels, self._latest)
        quickest = max(quietest, key=lambda run: run.tokens / run.seconds)
        idle = quickest.seconds / quickest.tokens * likely_knee / (likely_knee + quickest.running)
        running, pace = _running_and_pace(self._latest)
        return running * idle / max(pace - idle, idle / 10)


def _finished(runs: Collection[_Run]) -> int:
    return sum(run.tokens > 0 for run in runs)


def _running_and_pace(runs: Collection[_Run]) -> tuple[float, float]:
    seconds = sum(run.seconds for run in runs)
    running = sum(run.running * run.seconds for run in runs) / seconds
    return running, seconds / sum(run.tokens for run in runs)
