"""Plays traffic at the real gate and the modelled engine, and sums up what the clients saw."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ...control.assembly import Limits
from ...gate.rules import DEFAULT
from ...simulation.replay import Replay
from .excerpt import Floats
from .model import Model
from .result import Figures, Percentiles, Run
from .server import Setup
from .traffic import Sent, Traffic


def play(traffic: Traffic, model: Model, setup: Setup) -> list[Sent]:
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


class Judge:
    """Splits every run by the same classes, and holds it to the same targets: those of the last
    setup that has any."""

    def __init__(self, setups: Sequence[Setup]) -> None:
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

    def meets_targets(self, request: Sent) -> bool | None:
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
        verdicts = [self.meets_targets(each) for each in sent]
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


def _spread(seconds: Floats) -> Percentiles | None:
    known = seconds[~np.isnan(seconds)]
    return (
        Percentiles(*np.percentile(1000 * known, (50, 90)).round(1).tolist())
        if len(known)
        else None
    )
