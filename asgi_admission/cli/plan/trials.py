"""Tries setups and numbers of replicas on the log's traffic, and says which is best."""

import bisect
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from .excerpt import Visit
from .model import Model, TokenArrays
from .result import Run
from .runs import Judge, play
from .server import Setup
from .traffic import Sent, Traffic

USUAL_RUNS = 9  # besides those of the setups
_MOST_REPLAYED = 80_000  # requests, in all of them, which takes about a minute
# With enough replicas.
MOST_LOST, LEAST_WITHIN_TARGET = 0.01, 0.95
_LEAST_SENT = 0.9  # of the turns of conversations, which come later from a slow server
_IMPATIENT = 2  # times what it takes alone. A client that leaves sooner is not the load's fault
_MOST_REPLICAS = 16  # times what the capacity alone asks for
# For other settings to be clearly better.
_MORE_GOOD, _LESS_TIME = 0.02, 0.9


class Trial(NamedTuple):
    setup: Setup
    run: Run
    good: float  # the share of the traffic that was served, within any targets
    seconds: float  # that a reply took on average
    copes: bool

    def beats(self, other: "Trial") -> bool:
        is_quicker = self.seconds < _LESS_TIME * other.seconds and self.good >= other.good
        return is_quicker or self.good > other.good + _MORE_GOOD


def best_of(trials: Iterable[Trial]) -> Trial:
    """An earlier one stands unless a later one is clearly better."""
    return functools.reduce(lambda best, each: each if each.beats(best) else best, trials)


class Trials:
    def __init__(
        self, visits: Sequence[Visit], setups: Sequence[Setup], on_run: Callable[[], None]
    ) -> None:
        self.judge, self._on_run = Judge(setups), on_run
        most = _MOST_REPLAYED // (USUAL_RUNS + len(setups))
        self.traffic = functools.cache(functools.partial(Traffic, visits, most=most))
        self.of = functools.cache(self._of)

    def _of(self, setup: Setup, model: Model, load: float) -> Trial:
        traffic, judge = self.traffic(load), self.judge
        sent = play(traffic, model, setup)
        self._on_run()
        served = [each for each in sent if each.was_served]
        good = sum(judge.meets_targets(each) is not False for each in served)
        seconds = sum((each.ended_at or 0) - each.at for each in served) / max(1, len(served))
        copes = len(sent) >= _LEAST_SENT * traffic.requests and self._serves_well(sent, model)
        run = judge.sum_up(setup.name, setup, traffic, sent)
        return Trial(setup, run, good / traffic.requests, seconds, copes)

    def _serves_well(self, sent: Sequence[Sent], model: Model) -> bool:
        alone = TokenArrays([each.visit for each in sent]).seconds(model.with_seats(1))
        lost = sum(
            not each.was_served and each.refusal != "quota" and each.patience > _IMPATIENT * seconds
            for each, seconds in zip(sent, alone, strict=True)
        )
        verdicts = (self.judge.meets_targets(each) for each in sent if each.was_served)
        within = [verdict for verdict in verdicts if verdict is not None]
        return lost <= MOST_LOST * len(sent) and sum(within) >= LEAST_WITHIN_TARGET * len(within)

    def replicas(self, setup: Setup, model: Model, load: float, fewest: int) -> int | None:
        """The fewest that cope, each with its part of the load. None if more do not help."""

        def cope(count: int) -> bool:
            return self.of(setup, model, load / count).copes

        too_few, enough = fewest - 1, fewest
        while not cope(enough):
            too_few, enough = enough, 2 * enough
            if enough > _MOST_REPLICAS * fewest:
                return None
        return bisect.bisect_left(range(enough), True, too_few + 1, key=cope)
