"""How much slower each token gets when more requests run.

A step of an engine has a fixed cost and a cost for each request in it, so a token takes
`scale * (running + knee)`. Far below the knee, more requests are nearly free; far above it, they
only share what there is. The knee is a property of the engine and the work, and is learnt slowly.
The scale follows the last few requests, so that it shows a change of speed at once.
"""

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from .ticket import Served, Ticket

_KNEES = tuple(2.0**power for power in range(-1, 13))
# Until the number running has varied. A low guess corrects itself, since it makes that vary.
_LIKELY_KNEE, _LIKELY_SHARE_OF_PEAK = 16, 1 / 6
_NEW_SPEED = 0.25  # an error that the number running cannot explain
_DOUBT = 0.02  # the share of the error that it takes to move the knee by a factor of e
_DOUBT_AMONG_OTHERS = 0.3
_STEADY = 0.15
_SCALE_MEMORY = 24  # requests
_KNEE_MEMORY = 0.999
_OUTLIER = 1.0  # no error counts for more than this


class Run(NamedTuple):
    seconds: float
    running: float  # the mean number of permits out meanwhile
    tokens: float | None = None  # of each sequence, if it ended and they were counted


class Slowdown:
    def __init__(self, processes: Callable[[], int]) -> None:
        self._processes = processes
        self.running = self._peak = 0
        self._area = self._area_at = 0.0  # permits times seconds
        self._starts: dict[Ticket, tuple[float, int]] = {}  # to the area and the number then
        # Only noted, since most servers never ask.
        self._unlearnt: deque[Run] = deque(maxlen=512)
        self._scales = [0.0] * len(_KNEES)  # for each knee, as logarithms
        self._errors = [0.0] * len(_KNEES)
        self._best = _KNEES.index(_LIKELY_KNEE)
        self._weight = self._usual_tokens = self._usual_running = 0.0
        self.counts_tokens = False

    def started(self, ticket: Ticket, now: float) -> None:
        self._count(ticket.claim.permits, now)
        self._starts[ticket] = self._area, self.running
        self._peak = max(self._peak, self.running)

    def ended(self, ticket: Ticket, served: Served, now: float) -> Run:
        (area_then, at_start), at_end = self._starts.pop(ticket), self.running
        self._count(-ticket.claim.permits, now)
        seconds, area = max(now - ticket.started, 1e-6), self._area - area_then
        tokens = served.output_tokens and served.output_tokens / ticket.size.choices
        run = Run(seconds, max(1, area / seconds), tokens or None)
        # While the number falls no prompts are read, and while it rises many are. Both mislead.
        is_steady = abs(at_end - at_start) <= max(2, _STEADY * run.running)
        if is_steady and (
            served.ran_to_its_end(seconds) or (served.ending == "abandoned" and tokens)
        ):
            self._unlearnt.append(run)
        return run

    def under_way(self, now: float) -> list[tuple[Ticket, Run]]:
        self._count(0, now)
        return [
            (ticket, Run(seconds, max(1, (self._area - area) / seconds)))
            for ticket, (area, _) in self._starts.items()
            if (seconds := now - ticket.started) > 0
        ]

    def seconds_a_token(self, running: float) -> float:
        """Where no tokens are counted, the unit is a usual reply."""
        return math.exp(self._scales[self._best]) * (running + _KNEES[self._best])

    def most_running_for(self, seconds_a_token: float) -> float:
        return seconds_a_token / math.exp(self._scales[self._best]) - _KNEES[self._best]

    @property
    def usual_running(self) -> float:
        """While the last few requests ran."""
        return self._usual_running

    def learn(self) -> None:
        while self._unlearnt:
            run = self._unlearnt.popleft()
            if run.tokens and not self.counts_tokens:
                self.counts_tokens, self._weight, self._usual_tokens = True, 0, run.tokens
            if run.tokens or not self.counts_tokens:
                self._learn_from(run)
        processes = self._processes()
        # Where others feed the same engine, they take up what we give up, and hide its effect.
        doubt = _DOUBT if processes == 1 else _DOUBT_AMONG_OTHERS
        likely = min(_LIKELY_KNEE / processes, max(1, self._peak * _LIKELY_SHARE_OF_PEAK))
        self._best = min(
            range(len(_KNEES)),
            key=lambda i: (
                math.log(self._errors[i] + 0.01) + doubt * math.log(_KNEES[i] / likely) ** 2
            ),
        )

    def _learn_from(self, run: Run) -> None:
        """Each knee predicts it, and the one that has predicted best is believed."""
        # A short reply's time is mostly its prompt's, and an uncounted one may be of any length.
        trust = min(1, run.tokens / self._usual_tokens) if run.tokens else 0.1
        self._usual_tokens += ((run.tokens or 0) - self._usual_tokens) / 64
        is_first = not self._weight
        seconds = run.seconds / (run.tokens or 1)
        is_unexplained = abs(math.log(seconds / self.seconds_a_token(run.running))) > _NEW_SPEED
        if (
            run.tokens
            and is_unexplained
            and abs(run.running / (self._usual_running or 1) - 1) < _STEADY
        ):
            self._weight *= 1 - trust / 2  # or the lag would later be blamed on the knee
        self._weight = min(self._weight + trust, _SCALE_MEMORY)
        step = trust / self._weight
        self._usual_running += (run.running - self._usual_running) * step
        for i, knee in enumerate(_KNEES):
            scale = math.log(seconds / (run.running + knee))
            error = scale - self._scales[i]
            self._scales[i] += error * step
            if not is_first:
                self._errors[i] = self._errors[i] * _KNEE_MEMORY + trust * min(error**2, _OUTLIER)

    def _count(self, permits: int, now: float) -> None:
        self._area += self.running * (now - self._area_at)
        self._area_at, self.running = now, self.running + permits
