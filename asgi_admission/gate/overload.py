"""While work is lost to clients that give up: how much should run, and who is worth starting.

More requests at once make more tokens a second, but make each reply slower, until replies end after
their clients have left. The limit is the number that delivers the most, by three things that any
app shows: how long replies are, how long clients wait, and the `Slowdown`.
"""

import bisect
import math
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .limits import Limit, Permits, has_room
from .queue import Lines, Ranking, RequestClass
from .rules import Rules
from .slowdown import Run, Slowdown
from .ticket import Served, Standing, Ticket

# Of the share of recent endings that were losses.
_STEP = 1 / 16
_ALARM = 0.1  # two clients in close succession reach it; one stray cancel does not
_CALM = 0.002
_WINDOW = 512
_OUTLASTED = 1.1  # times the longest patience seen, since clocks and networks differ
_WITHOUT_STRAYS = 0.98  # of those who left, for the longest patience
_STALE = 0.1  # of the usual patience
_MARGIN = 0.92  # of a client's patience, for what the forecast does not know
_BEYOND_THE_LONGEST = (1.3, 1.6, 2.0, 3.0)  # how long replies may be that were never seen to end
_CANDIDATES = 1.08  # each limit that is tried is this much above the last
_FASTEST_GROWTH = 1.5


class _Ending(NamedTuple):
    run: Run
    is_whole: bool
    waited: float
    declared: float  # seconds from its arrival to the end, or infinity


class Overload(Limit):
    name = "pace"

    def __init__(self, permits: Permits, lines: Lines, slowdown: Slowdown) -> None:
        self.is_losing = False
        self.size: int | None = None
        self._permits, self._lines, self._slowdown = permits, lines, slowdown
        self._losses, self._lost_at, self._empty_at = 0.0, -math.inf, -math.inf
        self._left_queue_at = -math.inf
        self._gave_up_after: deque[float] = deque(maxlen=_WINDOW // 2)
        self._usual_patience = self._longest_patience = 0.0
        self._left_streams_after: deque[float] = deque(maxlen=8)
        self._endings: deque[_Ending] = deque(maxlen=_WINDOW)
        # For how long each client was seen to wait for a reply's end, and whether it then left.
        self._stays: deque[tuple[float, bool]] = deque(maxlen=2 * _WINDOW)
        self._stale: Ranking[Ticket] = Ranking()
        self._review_at = self._arrived_at = 0.0

    @property
    def is_on(self) -> bool:
        """Whether waiters are reordered. A queue that has emptied starts in order again."""
        return self.is_losing and self._is_allowed and self._lost_at > self._empty_at

    @property
    def waiters_leave(self) -> bool:
        """Then the queue's length says little about a wait."""
        return self.is_losing and self._left_queue_at > self._empty_at

    @property
    def look_at(self) -> float:
        """When the limit is lifted, unless more is lost."""
        has_waiters = self.size is not None and self._lines.open_by_turn
        return self._over_at if has_waiters else math.inf

    @property
    def _over_at(self) -> float:
        return self._lost_at + 2 * self._longest_patience + 1

    @property
    def is_full(self) -> bool:
        return self._permits.taken >= min(self.size or math.inf, self._permits.size)

    # As a limit

    def resize(self, rules: Rules) -> None:
        self._is_allowed = rules.handles_overload
        self.size = self.size if self._is_allowed else None

    def refusal(self, ticket: Ticket, now: float) -> None:
        self._arrived_at = now

    def fits(self, ticket: Ticket, now: float) -> bool:
        if self.size is None or not ticket.claim.permits:
            return True
        has_reservation = ticket.line.request_class.unused_reservation
        return bool(has_reservation) or has_room(
            self._permits.taken, ticket.claim.permits, self.size
        )

    def take(self, ticket: Ticket, now: float) -> None:
        if ticket.claim.permits:
            self._stale.discard(ticket)
            self._slowdown.started(ticket, now)

    def give_back(self, ticket: Ticket, served: Served, now: float) -> None:
        if not ticket.claim.permits:
            return
        run = self._slowdown.ended(ticket, served, now)
        age = now - served.overrun - ticket.arrived
        if served.ending not in ("completed", "abandoned"):
            return
        gave_up = served.ending == "abandoned" and self._gave_up(ticket, served, age)
        is_whole = served.ran_to_its_end(run.seconds) or not gave_up
        self._endings.append(
            _Ending(run, is_whole, ticket.waited, ticket.finish_by - ticket.arrived)
        )
        self._stays.append((age, gave_up))
        if gave_up and ticket.waited > age / 2 and math.isinf(ticket.deadline):
            self._left_queue_at = now  # it was started just before it would have
        self._note(age if gave_up else None, now)

    def forget(self, ticket: Ticket, now: float) -> None:
        if ticket.lease is not None:
            return
        self._stale.discard(ticket)
        if ticket.refusal == "deadline" and ticket.standing is not Standing.LATE:
            # What is too much for one burst is turned away at once, and costs the others nothing.
            patience, waiters = ticket.deadline - ticket.arrived, ticket.line.request_class.waiters
            has_stood = waiters and now - waiters.by_arrival[0].arrived > _STALE * patience
            if (has_stood or self.is_losing) and now - self._arrived_at < _STALE * patience:
                self._note(patience, now)
        elif (
            ticket.was_abandoned
            and ticket.line.request_class.is_open
            and ticket.line.tenant.is_open
        ):
            self._note(now - ticket.arrived, now)
            self._left_queue_at = now
            if not ticket.streams:  # a stream's client may wait for any time once it has begun
                self._stays.append((now - ticket.arrived, True))

    # Who is worth starting

    def review(self, now: float) -> None:
        """Before each arrival and each pass."""
        if not self.is_losing:
            return
        if not self._lines.open_by_turn and not self.is_full:
            self._empty_at = now
        # Successes alone are no all-clear: they are what the limit is for, and bursts come back.
        if now >= self._over_at:
            self.is_losing, self._losses, self.size = False, 0, None
            self._gave_up_after.clear()
            self._stays.clear()
        elif now >= self._review_at:
            patiences = sorted(self._gave_up_after)
            self._usual_patience, self._longest_patience = (
                patiences[len(patiences) // 2],
                patiences[int((len(patiences) - 1) * _WITHOUT_STRAYS)],
            )
            self._review_at = now + min(max(self._usual_patience / 16, 0.25), 2)
            if self._is_allowed:
                self.size = self._next_size(now)
        self._lines.rotate_classes(self.is_on)
        while self._stale and (not self.is_on or self._has_outlasted(self._stale[0], now)):
            self._stand(self._stale[0], Standing.TIMELY)

    def next_of(self, request_class: RequestClass, now: float) -> Ticket:
        """The policy's choice. Under overload it is made among the fresh, since an old waiter is
        about to leave: unless it has outlasted all who left, and so shown that it is patient."""
        policy = request_class.policy
        while True:
            first = request_class.open_by_turn[0].waiters.by_rank[0]
            if not (self.is_on and policy.may_reorder) or first.standing is Standing.PREEMPTED:
                return first
            if self._has_outlasted(first, now):
                return first
            is_stale = now - first.arrived > _STALE * self._usual_patience
            if first.standing is not Standing.TIMELY or not is_stale:
                return policy.newest_beside(first)
            self._stand(first, Standing.STALE)

    def _has_outlasted(self, ticket: Ticket, now: float) -> bool:
        return now - ticket.arrived > _OUTLASTED * self._longest_patience

    def _stand(self, ticket: Ticket, standing: Standing) -> None:
        if standing is Standing.STALE:
            self._stale.put(ticket, (ticket.number,))
        else:
            self._stale.discard(ticket)
        if ticket.standing is not Standing.LATE:
            ticket.standing = standing
            if ticket in self._lines:
                self._lines.put(ticket)

    # Whether work is being lost

    def _gave_up(self, ticket: Ticket, served: Served, age: float) -> bool:
        """Who leaves a stream that is flowing has pressed stop, unless the queue had used up much
        of the time, or others leave at just the same age, as with a timeout."""
        if not (ticket.streams and served.output_tokens) or ticket.waited > age / 4:
            return True
        alike = sum(abs(other - age) < 0.02 * age for other in self._left_streams_after)
        self._left_streams_after.append(age)
        return alike >= 3

    def _note(self, gave_up_after: float | None, now: float) -> None:
        is_calm = self._losses < _CALM or now >= self._over_at
        if gave_up_after is not None and is_calm and not self.is_losing:
            self._gave_up_after.clear()  # those were strays
            self._longest_patience = 0
        self._losses += ((gave_up_after is not None) - self._losses) * _STEP
        if gave_up_after is not None:
            self._gave_up_after.append(gave_up_after)
            self._longest_patience = max(self._longest_patience, gave_up_after)
            self._lost_at = now
            self.is_losing |= self._losses > _ALARM

    # How much should run

    def _next_size(self, now: float) -> int | None:
        slowdown, ceiling = self._slowdown, self._permits.size
        slowdown.learn()
        if not (self._endings and slowdown.usual_running):
            return None
        best = self._best_size(now, ceiling)
        if self.size is not None:  # what a higher limit does shows only when its requests end
            best = min(best, max(self.size, _FASTEST_GROWTH * slowdown.usual_running + 1))
            best = (best + self.size) / 2 + math.copysign(0.01, best - self.size)
            # While the number is still coming down no prompts are read, and all seems quick.
            if self._permits.taken > self.size:
                best = min(best, self.size)
        return None if round(best) >= ceiling else max(1, round(best))

    def _best_size(self, now: float, ceiling: int) -> float:
        slowdown, stays = self._slowdown, _Survival(self._stays)
        replies = list(self._replies(now))
        waits = sorted(ending.waited for ending in list(self._endings)[-32:])
        # A longer wait is the queue's doing, and no smaller limit would make up for it.
        wait = min(waits[len(waits) // 2], self._usual_patience / 4)

        def delivered(running: float) -> float:
            pace = slowdown.seconds_a_token(running) / _MARGIN
            in_time = sum(
                tokens * stays.beyond(age)
                for length, tokens, declared in replies
                if (age := wait + length * pace) <= declared
            )
            return running / pace * in_time

        steps = range(int(math.log(ceiling, _CANDIDATES)) + 1)
        best, most, all_tokens = ceiling, 0.0, sum(tokens for _, tokens, _ in replies)
        for size in dict.fromkeys(round(ceiling / _CANDIDATES**step) for step in steps):
            if size / slowdown.seconds_a_token(size) * all_tokens < most:
                break  # fewer would deliver less even if all were in time
            if (tokens := delivered(size)) > most:
                best, most = size, tokens
        return best

    def _replies(self, now: float) -> Iterator[tuple[float, float, float]]:
        """The lengths of replies, each with its part of all tokens and its declared timeout."""
        slowdown = self._slowdown

        def length(run: Run) -> float:
            return run.tokens or run.seconds / slowdown.seconds_a_token(run.running)

        seen = [(length(each.run), each.is_whole, each.declared) for each in self._endings]
        seen += [
            (length(run), False, t.finish_by - t.arrived) for t, run in slowdown.under_way(now)
        ]
        seen.sort()
        # Kaplan-Meier: one that was cut off, or still runs, hands its share to the longer ones.
        left, part = 1.0, 0.0
        for place, (tokens, is_whole, declared) in enumerate(seen):
            if is_whole:
                share = left / (len(seen) - place)
                left, part = left - share, part + share
                if part >= left / 16:  # finely only among the longest, which decide
                    yield tokens, part * tokens, declared
                    part = 0
        longest, _, declared = seen[-1]
        for times in _BEYOND_THE_LONGEST:
            yield longest * times, left / len(_BEYOND_THE_LONGEST) * longest * times, declared


class _Survival:
    """The share of clients that wait beyond an age, by the Kaplan-Meier estimate."""

    def __init__(self, stays: Iterable[tuple[float, bool]]) -> None:
        ordered = sorted(stays)
        self._ages, self._shares = [0.0], [1.0]
        for place, (age, left) in enumerate(ordered):
            if left:  # one imagined client stays, so that a lone leaver does not speak for all
                self._ages.append(age)
                self._shares.append(self._shares[-1] * (1 - 1 / (len(ordered) - place + 1)))

    def beyond(self, age: float) -> float:
        return self._shares[bisect.bisect_right(self._ages, age) - 1]
