"""While work is lost to clients that give up, fewer run, and the newest waiters go first.

It begins when a fifth of the last endings were losses and requests wait, or half of them in any
case. It ends when no waiter has been lost for a while, and few runs.
"""

import math
import statistics
from collections import Counter, deque
from collections.abc import Iterable

from ..gate.limit import Answer, Limit, Verdict, go_if, has_room
from ..gate.limits import Permits
from ..gate.lines import Lines
from ..gate.rules import Rules
from ..gate.ticket import Served, Standing, Ticket
from .crowding import Crowding

_ENDINGS, _FEWEST_LOSSES = 64, 8
_ALARM_WITH_WAITERS, _ALARM = 0.2, 0.5
_FRESH = 0.1  # of the patience, at least
_OUTLASTED = 1.1  # times the longest patience, since clocks and networks differ


class Overload(Limit):
    name = "pace"

    def __init__(self, permits: Permits, lines: Lines) -> None:
        self.is_on = False
        self.size: int | None = None
        self._permits, self._lines, self._crowding = permits, lines, Crowding()
        self._endings: deque[bool] = deque(maxlen=_ENDINGS)  # was it lost
        self._by_tenant: deque[tuple[str, bool]] = deque(maxlen=8 * _ENDINGS)
        self._patiences: deque[float] = deque(maxlen=_ENDINGS)
        self._left_streams_after: deque[float] = deque(maxlen=8)
        self._flow: deque[bool] = deque(maxlen=4 * _ENDINGS)  # arrivals as True, replies as False
        self._arrivals: deque[float] = deque([-math.inf], maxlen=2 * _ENDINGS)
        self._highest_rate = 0.0
        self._fresh: dict[Ticket, None] = {}
        self._stale: dict[Ticket, None] = {}
        self._patience = self._longest_patience = self._fresh_for = 0.0
        self._lost_at = self._left_queue_at = self._empty_at = self._sized_at = -math.inf
        self._rests_until = self._refused_at = -math.inf

    @property
    def waiters_leave(self) -> bool:
        return self._left_queue_at > self._empty_at

    # As a limit

    def resize(self, rules: Rules) -> None:
        self.is_in_use = rules.handles_overload
        if not self.is_in_use:
            self._step_back()

    def answer(self, ticket: Ticket, now: float) -> Answer:
        if not self.is_on or ticket.line.request_class.unused_reservation:
            return Answer.GO
        size = self.size or math.inf
        if ticket.standing is Standing.STALE:  # it has less time, so it needs a quicker engine
            time_left = min(ticket.deadline, ticket.arrived + self._patience) - now
            size = min(size, self._crowding.most_for(time_left))
        return go_if(has_room(self._permits.taken, ticket.claim.permits, size))

    def bound(self, now: float) -> tuple[int, str] | None:
        return None if self.size is None else (self.size, "overload")

    def arrived(self, ticket: Ticket, now: float) -> None:
        if not self._lines.has_next and self._permits.taken < (self.size or self._permits.size):
            self._empty_at = now
        self._flow.append(True)
        self._arrivals.append(now)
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
        seconds, age = now - ticket.started, now - served.overrun - ticket.arrived
        gave_up = served.ending == "abandoned" and self._gave_up(ticket, served, age)
        if (is_whole := served.ran_to_its_end(seconds)) or gave_up:
            self._crowding.note_run(seconds, ticket.crowd, ticket.waited, is_whole)
        self._crowding.note_delivery(0 if gave_up else served.output_tokens or 1, now)
        if not gave_up:
            self._flow.append(False)
        elif ticket.waited > age / 2 and math.isinf(ticket.deadline):
            self._left_queue_at = now  # it was started just before it would have
        self._note(ticket, age if gave_up else None, now)

    def dropped(self, ticket: Ticket, now: float) -> None:
        self.started(ticket, now)
        if not (ticket in self._lines and ticket.line.is_open):
            return
        if ticket.was_abandoned:
            self._left_queue_at = now
            self._note(ticket, now - ticket.arrived, now)
        elif ticket.refusal == "deadline" and ticket.standing is not Standing.LATE:
            # What is too much for one burst is turned away at once, and costs the others nothing.
            patience = ticket.deadline - ticket.arrived
            if self.is_on or now - ticket.line.request_class.oldest.arrived > _FRESH * patience:
                self._refused_at = now
                self._note(ticket, patience, now)

    def review(self, now: float) -> Iterable[Verdict]:
        over_at = self._lost_at + 2 * self._patience + 1
        if self.is_on and (now >= over_at or self._has_calmed(now)):
            self._step_back()
        elif self.is_on and self._rush_has_passed(now) and self._crowding.is_on_the_floor:
            self._rests_until = now + 2 * self._patience  # to see how it goes without a limit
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
        self._endings.append(gave_up_after is not None)
        self._by_tenant.append((ticket.tenant, gave_up_after is not None))
        if gave_up_after is None:
            return
        self._patiences.append(gave_up_after)
        self._lost_at = now
        if not self.is_on and self.is_in_use and now >= self._rests_until and self._is_losing():
            self.is_on = True
            self._crowding.begin(self._permits.size, statistics.median(self._patiences), now)
            self._find_size(now)

    def _is_losing(self) -> bool:
        alarm = _ALARM_WITH_WAITERS if self._lines.has_next else _ALARM
        lost = min(sum(self._endings), len(self._patiences))
        if lost < max(_FEWEST_LOSSES, alarm * len(self._endings)):
            return False
        return self.waiters_leave or not self._one_tenant_is_impatient()

    def _one_tenant_is_impatient(self) -> bool:
        """Nearly all the others' requests are served."""
        ((loser, _),) = Counter(name for name, is_lost in self._by_tenant if is_lost).most_common(1)
        others = [is_lost for name, is_lost in self._by_tenant if name != loser]
        return sum(others) < _ALARM_WITH_WAITERS * len(others)

    def _has_calmed(self, now: float) -> bool:
        lost_a_waiter_at = max(self._left_queue_at, self._refused_at)
        has_room_to_spare = self._empty_at == now > lost_a_waiter_at + self._patience
        return has_room_to_spare and sum(self._endings) < _FEWEST_LOSSES

    def _rush_has_passed(self, now: float) -> bool:
        rate = len(self._arrivals) / max(now - self._arrivals[0], 1e-3)
        self._highest_rate = max(self._highest_rate, rate)
        return rate < self._highest_rate / 2

    def _step_back(self) -> None:
        self.is_on, self.size, self.look_at = False, None, math.inf
        self._endings.clear()
        self._highest_rate = 0
        self._lines.put_newest_first(False)
        self._sort_waiters(0)

    # How many run, and who is worth starting

    def _find_size(self, now: float) -> None:
        self._sized_at, patiences = now, sorted(self._patiences)
        self._patience = patience = statistics.median(patiences)
        self._longest_patience = patiences[(len(patiences) - 1) * 49 // 50]  # but for a stray
        limit = self._crowding.limit(patience, self._lines.has_next, now)
        self.size = max(1, round(limit)) if limit < self._permits.size else None
        usual_run = self._crowding.usual_run(self.size or self._permits.size)
        self._fresh_for = max(_FRESH * patience, patience - usual_run)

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
