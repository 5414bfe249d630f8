"""Finds the limit of an app that tells us nothing: try more, and keep what raises the output.

While requests wait, the number of permits is doubled for a trial. It is kept once the output is
clearly above that of the step before. It is given up if that does not come, or if errors rise.
"""

import math
import statistics
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from ..gate.limit import Limit, Verdict
from ..gate.limits import Permits
from ..gate.lines import Lines
from ..gate.rules import Rules
from ..gate.ticket import Served, Ticket
from .progress import Progress

_MOST = 16384
# A round is as many runs as there are permits, up to this.
_LONGEST_ROUND = 64
_ROUNDS_IN_A_TRIAL = 4
_LONGEST_PAUSE = 64  # rounds between trials, doubling from one
_GAIN = 0.3  # after one round. The first runs mislead most, so it is divided by the rounds
_STREAMS_GAIN = 0.4
_SURE = 3  # standard errors
_CHUNKS_EACH, _SHORTEST_WINDOW = 8, 0.5
_SILENCES = (5.0, 60.0, 240.0, 960.0)  # they grow faster than more requests slow a reply
_LOOK_EVERY = 0.1


@dataclass
class _Step:
    size: int
    began: float
    # Each run's speed times the number running, as a logarithm; by whether it counted tokens.
    outputs: dict[bool, deque[float]] = field(default_factory=dict)
    chunks_a_second: float = 0  # at best
    silence: float = 0  # if it was left because nothing happened for that long
    failures: deque[bool] = field(default_factory=lambda: deque(maxlen=_LONGEST_ROUND))
    runs: int = 0
    longest_run: float = 0

    def gain_over(self, lower: "_Step") -> float:
        """The least factor that the runs support."""
        for counts_tokens, own in self.outputs.items():
            if len(own) >= 4 and len(others := lower.outputs.get(counts_tokens, ())) >= 4:
                doubt = math.sqrt(sum(statistics.variance(x) / len(x) for x in (own, others)))
                return math.exp(statistics.fmean(own) - statistics.fmean(others) - _SURE * doubt)
        return 0

    def fails_more_than(self, lower: "_Step") -> bool:
        usual = statistics.fmean(lower.failures or [0])
        return sum(self.failures) >= 2 + (0.02 + 2 * usual) * len(self.failures)


class Search(Limit):
    def __init__(self, permits: Permits, lines: Lines, progress: Progress) -> None:
        self._permits, self._lines, self._progress = permits, lines, progress
        self._steps: list[_Step] = []  # the last is in force
        self._is_on_trial = False
        self._pause = 1
        self._window: tuple[float, int] | None = None  # since when chunks are counted, from what
        self._chunks, self._moved_at, self._longest_run = 0, 0.0, 0.0

    def resize(self, rules: Rules) -> None:
        self.is_in_use = rules.finds_limit
        if not self.is_in_use:
            self._steps, self._is_on_trial, self.look_at = [], False, math.inf
            return
        self._steps = self._steps or [_Step(rules.max_concurrent, -math.inf)]
        self._permits.size = self._steps[-1].size

    @property
    def _is_in_the_way(self) -> bool:
        if not (self.is_in_use and self._lines.has_next):
            return False
        reserved = sum(each.unused_reservation for each in self._lines.classes.values())
        wanted = self._lines.next_of(self._lines.open_by_turn[0]).claim.permits
        return self._permits.taken + reserved + wanted > self._permits.size

    def started(self, ticket: Ticket, now: float) -> None:
        self._moved_at = now

    def waiting(self, ticket: Ticket, now: float) -> None:
        if self.is_in_use:
            self.look_at = min(self.look_at, now + _LOOK_EVERY)

    def ended(self, ticket: Ticket, served: Served, now: float) -> None:
        seconds = max(now - ticket.started, 1e-6)
        if served.ending == "completed":
            self._longest_run = max(seconds, 0.99 * self._longest_run)
        if (
            not self._steps
            or ticket.started < (step := self._steps[-1]).began
            or served.was_invalid
        ):
            return
        if len(self._steps) == 1 or (ticket.peak or 0) > self._steps[-2].size:
            step.failures.append(served.ending == "failed")
        if served.ending == "failed":
            if len(self._steps) > 1 and step.fails_more_than(self._steps[-2]):
                self._go_back(now)
        elif self._lines.has_next and served.ran_to_its_end(seconds):
            step.longest_run = max(step.longest_run, seconds)
            if (ticket.peak or 0) > step.size / 2:
                output = ticket.crowd * (served.output_tokens or 1) / seconds
                outputs = step.outputs.setdefault(bool(served.output_tokens), deque(maxlen=256))
                outputs.append(math.log(output))
                step.runs += 1
                self._judge_runs(step, now)

    def review(self, now: float) -> Iterable[Verdict]:
        if now < self.look_at:
            return ()
        self.look_at = math.inf
        if not self._is_in_the_way:
            self._window = None
            if self.is_in_use and self._lines.has_next:
                self.look_at = now + 10 * _LOOK_EVERY
            return ()
        self.look_at = now + _LOOK_EVERY
        if self._chunks != self._progress.chunks:
            self._chunks, self._moved_at = self._progress.chunks, now
            self._judge_streams(self._steps[-1], now)
        else:
            self._judge_silence(self._steps[-1], now)
        return ()

    # Three kinds of evidence

    def _judge_runs(self, step: _Step, now: float) -> None:
        rounds, rest = divmod(step.runs, min(step.size, _LONGEST_ROUND))
        if rest:
            return
        if not self._is_on_trial:
            if rounds >= self._pause:
                self._try_more(2, now)
            return
        lower = self._steps[-2]
        gain = step.gain_over(lower)
        if lower.silence > 2 * step.longest_run:
            self._keep(0, now)
        elif gain > 1 + _GAIN / rounds:
            self._keep(gain, now)
        elif rounds >= _ROUNDS_IN_A_TRIAL or not lower.outputs:
            self._go_back(now)

    def _judge_streams(self, step: _Step, now: float) -> None:
        """They show the output long before they end."""
        since, chunks = self._window = self._window or (now, self._chunks)
        if now < since + _SHORTEST_WINDOW or self._chunks < chunks + _CHUNKS_EACH * step.size:
            return
        self._window = now, self._chunks
        step.chunks_a_second = max(step.chunks_a_second, (self._chunks - chunks) / (now - since))
        if not self._is_on_trial:
            if self._pause == 1:
                self._try_more(2, now)
            return
        gain = step.chunks_a_second / (self._steps[-2].chunks_a_second or math.inf)
        if gain > 1 + _STREAMS_GAIN:
            self._keep(gain, now)

    def _judge_silence(self, step: _Step, now: float) -> None:
        """Handlers that wait on each other make nothing at all until more of them run."""
        guesses = max(len(self._steps) > 1, sum(each.silence > 0 for each in self._steps))
        shortest = _SILENCES[min(guesses, len(_SILENCES) - 1)]
        silence = now - max(self._moved_at, self._permits.completed_at)
        if silence > max(shortest, 3 * self._longest_run):
            step.silence = silence
            self._try_more(2, now)

    # Moves

    def _keep(self, gain: float, now: float) -> None:
        """Where twice as many made nearly twice as much, the next step is longer."""
        growth = self._steps[-1].size / self._steps[-2].size
        self._pause = 1
        for step in self._steps:
            step.silence = 0
        self._try_more(4 if gain > 0.9 * growth else 2, now)

    def _try_more(self, times: int, now: float) -> None:
        self._is_on_trial = (size := self._steps[-1].size * times) <= _MOST
        if self._is_on_trial:
            self._steps.append(_Step(size, now))
            self._enter(now)

    def _go_back(self, now: float) -> None:
        self._steps.pop()
        while len(self._steps) > 1 and self._steps[-2].silence:  # that was a guess too
            self._steps.pop()
        self._is_on_trial = False
        if self._steps[-1].outputs:
            self._pause = min(4 * self._pause, _LONGEST_PAUSE)
        self._enter(now)

    def _enter(self, now: float) -> None:
        step = self._steps[-1]
        step.began, step.runs, step.silence = now, 0, 0
        self._permits.size, self._window, self._moved_at = step.size, None, now
