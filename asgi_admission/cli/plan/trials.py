"""Plays the log's traffic at the real gate and the modelled engine, and judges the runs."""

import bisect
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...control.assembly import Limits
from ...gate.rules import DEFAULT
from ...simulation.replay import Replay
from .excerpt import Floats, Visit
from .model import Model, TokenArrays
from .result import Figures, Percentiles, Run
from .server import Setup
from .traffic import Sent, Traffic

_USUAL_RUNS = 9  # besides those of the setups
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
    """Every run is split by the same classes, and held to the same targets: those of the last
    setup that has any. `on_progress` is told the share of the runs that is done."""

    def __init__(
        self, visits: Sequence[Visit], setups: Sequence[Setup], on_progress: Callable[[float], None]
    ) -> None:
        self._on_progress, self._done, self._expected = on_progress, 0, _USUAL_RUNS + len(setups)
        most = _MOST_REPLAYED // self._expected
        self.traffic = functools.cache(functools.partial(Traffic, visits, most=most))
        self.of = functools.cache(self._of)

        judging = {"classes", "ttft_target", "tpot_target"}
        setup = next((each for each in reversed(setups) if judging & set(each.changes)), setups[-1])
        assert setup.rules is not None
        self._class_of = setup.class_of
        rules = {name: setup.rules.of_class(name) for name in (DEFAULT, *setup.rules.classes)}
        self._targets = {
            name: (own.ttft_target or math.inf, own.tpot_target or math.inf)
            for name, own in rules.items()
            if own.ttft_target or own.tpot_target
        }

    def _of(self, setup: Setup, model: Model, load: float) -> Trial:
        traffic = self.traffic(load)
        sent = _play(traffic, model, setup)
        self._done += 1
        self._on_progress(self._done / max(self._expected, self._done + 1))
        served = [each for each in sent if each.was_served]
        good = sum(self._meets_targets(each) is not False for each in served)
        seconds = sum((each.ended_at or 0) - each.at for each in served) / max(1, len(served))
        copes = len(sent) >= _LEAST_SENT * traffic.requests and self._serves_well(sent, model)
        run = self.sum_up(setup.name, setup, traffic, sent)
        return Trial(setup, run, good / traffic.requests, seconds, copes)

    def _serves_well(self, sent: Sequence[Sent], model: Model) -> bool:
        alone = TokenArrays([each.visit for each in sent]).seconds(model.with_seats(1))
        lost = sum(
            not each.was_served and each.refusal != "quota" and each.patience > _IMPATIENT * seconds
            for each, seconds in zip(sent, alone, strict=True)
        )
        verdicts = (self._meets_targets(each) for each in sent if each.was_served)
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

    def _meets_targets(self, request: Sent) -> bool | None:
        """None if it has none. As in the log, only a stream can have one."""
        targets = self._targets.get(self._class_of(request.visit)) if request.stream else None
        return request.is_within(*targets) if targets else None

    def sum_up(self, name: str, setup: Setup, traffic: Traffic, sent: Sequence[Sent]) -> Run:
        by_class = defaultdict(list)
        for request in sent:
            by_class[self._class_of(request.visit)].append(request)
        served = [each for each in sent if each.was_served]
        seconds = max([traffic.seconds, *(each.ended_at or 0 for each in served)])
        return Run(
            name,
            setup.changes if setup.rules else None,
            round(sum(each.prompt + each.output for each in served) / seconds, 1),
            self._figures(None, sent),
            [self._figures(each, by_class[each]) for each in sorted(by_class)],
        )

    def _figures(self, request_class: str | None, sent: Sequence[Sent]) -> Figures:
        served = [each for each in sent if each.was_served]
        verdicts = [self._meets_targets(each) for each in sent]
        facts = [
            (r.at, r.first_token_at if r.stream else None, r.ended_at, r.output) for r in served
        ]
        arrived, first, ended, output = np.array(facts, float).reshape(-1, 4).T
        prompts = sum(each.prompt for each in served)
        return Figures(
            request_class,
            requests=len(sent),
            served=len(served),
            lost=len(sent) - len(served),
            refused=sum(each.status == 503 for each in sent),
            with_target=len(sent) - verdicts.count(None),
            within_target=verdicts.count(True),
            cached_share=round(sum(each.cached for each in served) / max(1, prompts), 3),
            first_token_ms=_spread(first - arrived),
            token_ms=_spread((ended - first)[output > 1] / (output[output > 1] - 1)),
            total_ms=_spread(ended - arrived),
        )


def _play(traffic: Traffic, model: Model, setup: Setup) -> list[Sent]:
    replay = Replay(model.batch(), Limits(setup.rules) if setup.rules else None)
    sent, heeds_timeouts = list[Sent](), setup.settings.deadlines

    def labelled(client: Iterable[Sent]) -> Iterator[Sent]:
        for request in client:
            visit, request_class = request.visit, setup.class_of(request.visit)
            request.declares = (heeds_timeouts and visit.timeout) or math.inf
            request.ticket = {
                "route": f"{visit.path} {request_class} {visit.model}",
                "tenant": setup.tenant_of(visit),
                "request_class": request_class,
                "priority": visit.priority,
            }
            sent.append(request)
            yield request
            request.blocks = ()  # they are large, and it has ended
            if request.first_token_at and request.ended_at:
                request.first_token_at += model.costs.latency
                request.ended_at += model.costs.latency

    for client in traffic.clients(lambda: replay.now):
        replay.add(labelled(client))
    replay.run()
    return sent


def _spread(seconds: Floats) -> Percentiles | None:
    known = seconds[~np.isnan(seconds)]
    return (
        Percentiles(*np.percentile(1000 * known, (50, 90)).round(1).tolist())
        if len(known)
        else None
    )
