"""While the engine's work is lost to clients that give up, fewer run and the newest go first.

More requests at once make each reply slower, until replies end after their clients have left. So
the limit is the number at which nearly the longest reply still ends within the usual patience. It
never goes so low that the engine is left partly idle, since that would lose more than it saves.
"""

import math
import statistics
from collections import Counter, deque
from collections.abc import Iterable
from typing import NamedTuple

from ..gate.limit import Answer, Limit, Verdict, go_if, has_room
from ..gate.limits import Permits
from ..gate.lines import Lines
from ..gate.rules import Rules
from ..gate.ticket import Served, Standing, Ticket
from .crowding import Crowding

# Shares of the last endings that were losses.
_ENDINGS, _ALARM, _FEWEST_LOSSES = 64, 0.2, 8
_RUNS = 256
_LONG_RUN = 0.97  # the percentile that has to end in time
_CUT_SHORT = 1.25  # a run that was cut off needed more than it got; assume this much
_KNEES = 2.5  # the lowest limit. At this many, the engine does 70% of the most that it can
# Shares of the patience.
_FOR_THE_RUN = 0.85
_FRESH = 0.1
_W = 1
_U = 0.75
_OUTLASTED = 1.1  # of the longest, since clocks and networks differ


class _Run(NamedTuple):
    seconds: float
    running: float
    waited: float


class Overload(Limit):
    name = "pace"

    def __init__(self, permits: Permits, lines: Lines, crowding: Crowding) -> None:
        self.is_on = False
        self.size: int | None = None
        self._permits, self._lines, self._crowding = permits, lines, crowding
        self._endings: deque[tuple[str, bool]] = deque(maxlen=_ENDINGS)  # tenant, and was it lost
        self._patiences: deque[float] = deque(maxlen=_ENDINGS)
        self._runs: deque[_Run] = deque(maxlen=_RUNS)
        self._left_streams_after: deque[float] = deque(maxlen=8)
        self._fresh: dict[Ticket, None] = {}
        self._stale: dict[Ticket, None] = {}
        self._patience = self._longest_patience = 0.0
        self._long_run = 0.0
        self._knee = self._fresh_for = 0.0
        self._flow: deque[bool] = deque(maxlen=_RUNS)  # arrivals as True, replies as False
        self._lost_at = self._left_queue_at = self._empty_at = self._sized_at = -math.inf

    @property
    def waiters_leave(self) -> bool:
        return self._left_queue_at > self._empty_at

    # As a limit

    def resize(self, rules: Rules) -> None:
        self.is_in_use = rules.handles_overload
        if not self.is_in_use:
            self._step_back()

    def answer(self, ticket: Ticket, now: float) -> Answer:
        if self.size is None or ticket.line.request_class.unused_reservation:
            return Answer.GO
        return go_if(has_room(self._permits.taken, ticket.claim.permits, self.size))

    def bound(self, now: float) -> tuple[int, str] | None:
        return None if self.size is None else (self.size, "overload")

    def arrived(self, ticket: Ticket, now: float) -> None:
        if not self._lines.open_by_turn and self._permits.taken < (self.size or self._permits.size):
            self._empty_at = now
        self._flow.append(True)
        if self.is_on:
            self.review(now)

    def waiting(self, ticket: Ticket, now: float) -> None:
        self._fresh[ticket] = None

    def started(self, ticket: Ticket, now: float) -> None:
        self._fresh.pop(ticket, None)
        self._stale.pop(ticket, None)

    def ended(self, ticket: Ticket, served: Served, now: float) -> None:
        if served.ending not in ("completed", "abandoned"):
            return
        if served.ending == "completed":
            self._flow.append(False)
        seconds, age = now - ticket.started, now - served.overrun - ticket.arrived
        gave_up = served.ending == "abandoned" and self._gave_up(ticket, served, age)
        if served.ran_to_its_end(seconds):
            self._runs.append(_Run(seconds, ticket.crowd, ticket.waited))
        elif gave_up and seconds * _CUT_SHORT / (ticket.crowd + self._knee) > self._long_run:
            self._runs.append(_Run(seconds * _CUT_SHORT, ticket.crowd, ticket.waited))
        if gave_up and ticket.waited > age / 2 and math.isinf(ticket.deadline):
            self._left_queue_at = now  # it was started just before it would have
        self._note(ticket, age if gave_up else None, now)

    def dropped(self, ticket: Ticket, now: float) -> None:
        self.started(ticket, now)
        line = ticket.line
        if not (ticket in self._lines and line.is_open):
            return
        if ticket.was_abandoned:
            self._left_queue_at = now
            self._note(ticket, now - ticket.arrived, now)
        elif ticket.refusal == "deadline" and ticket.standing is not Standing.LATE:
            # What is too much for one burst is turned away at once, and costs the others nothing.
            patience = ticket.deadline - ticket.arrived
            if self.is_on or now - line.request_class.oldest.arrived > _FRESH * patience:
                self._note(ticket, patience, now)

    def review(self, now: float) -> Iterable[Verdict]:
        over_at = self._lost_at + 2 * self._patience + 1
        if self.is_on and now >= over_at:
            self._step_back()
        if self.is_on:
            self.look_at = over_at
            if now >= self._sized_at + min(self._patience / 16, 2):
                self._find_size(now)
            is_growing = 2 * sum(self._flow) > len(self._flow)
            self._lines.put_newest_first(self._lost_at > self._empty_at and is_growing)
            self._sort_waiters(now)
        return ()

    # Whether work is being lost

    def _gave_up(self, ticket: Ticket, served: Served, age: float) -> bool:
        """Who leaves a stream that is flowing has pressed stop, unless the queue had used up much
        of the time, or others leave at just the same age, as with a timeout."""
        if not (ticket.streams and served.output_tokens) or ticket.waited > age / 4:
            return True
        alike = sum(abs(other - age) < 0.02 * age for other in self._left_streams_after)
        self._left_streams_after.append(age)
        return alike >= 3

    def _note(self, ticket: Ticket, gave_up_after: float | None, now: float) -> None:
        if gave_up_after is not None and now > self._lost_at + 2 * gave_up_after:
            self._patiences.clear()  # those were strays
        self._endings.append((ticket.tenant, gave_up_after is not None))
        if gave_up_after is None:
            return
        self._patiences.append(gave_up_after)
        self._lost_at = now
        if not self.is_on and self.is_in_use and self._is_losing():
            self.is_on = True
            self._find_size(now)

    def _is_losing(self) -> bool:
        losses = Counter(tenant for tenant, is_lost in self._endings if is_lost)
        lost = min(losses.total(), len(self._patiences))
        if lost < max(_FEWEST_LOSSES, _ALARM * len(self._endings)):
            return False
        # With permits to spare, one tenant that alone gives up is impatient, not overloaded.
        others_are_served = any(tenant not in losses for tenant, _ in self._endings)
        return len(losses) > 1 or not others_are_served or self.waiters_leave

    def _step_back(self) -> None:
        self.is_on, self.size, self.look_at = False, None, math.inf
        self._endings.clear()
        self._lines.put_newest_first(False)
        self._sort_waiters(0)

    # How many run

    def _find_size(self, now: float) -> None:
        self._sized_at, patiences = now, sorted(self._patiences)
        self._patience = statistics.median(patiences)
        self._longest_patience = patiences[(len(patiences) - 1) * 49 // 50]  # but for a stray
        self._knee = knee = self._crowding.knee(self._permits.size)
        if not self._runs or math.isinf(knee):
            self.size = None
            return
        # Each run's length, in seconds for each request that slowed it.
        lengths = sorted(run.seconds / (run.running + knee) for run in self._runs)
        self._long_run = max(lengths[int(len(lengths) * _LONG_RUN)], 1e-9)
        wait = min(statistics.fmean(run.waited for run in self._runs) * _W, self._patience / 4)
        in_time = (_FOR_THE_RUN * self._patience - wait) / self._long_run - knee
        size = max(1, round(in_time), round(_KNEES * knee))
        self.size = size if size < self._permits.size else None
        usual_run = lengths[int(len(lengths) * _U)] * (min(size, self._permits.size) + knee)
        self._fresh_for = max(_FRESH * self._patience, self._patience - usual_run)

    # Who is worth starting

    def _sort_waiters(self, now: float) -> None:
        """An old waiter is about to leave, so it goes behind the fresh: until it has outlasted
        all who left, and so shown that it is patient."""
        if not self.is_on or self._lost_at <= self._empty_at:
            for ticket in self._stale:
                self._stand(ticket, Standing.TIMELY)
            if self._stale:
                self._fresh, self._stale = self._stale | self._fresh, {}
            return
        for ticket in _older(self._fresh, now - self._fresh_for):
            self._stale[ticket] = None
            self._stand(ticket, Standing.STALE)
        for ticket in _older(self._stale, now - _OUTLASTED * self._longest_patience):
            self._stand(ticket, Standing.PATIENT)

    def _stand(self, waiter: Ticket, standing: Standing) -> None:
        if waiter.standing not in (Standing.LATE, Standing.PREEMPTED):
            self._lines.stand(waiter, standing)


def _older(waiters: dict[Ticket, None], arrived_by: float) -> Iterable[Ticket]:
    """Takes them out."""
    while waiters and (oldest := next(iter(waiters))).arrived < arrived_by:
        del waiters[oldest]
        yield oldest
