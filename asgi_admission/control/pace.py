"""Latency targets: starts are paced so that they hold.

Every start slows all running requests, at once while its prompt is read and a little for as long as
it runs. So the time that streams have lost against the target is kept as a debt, and nothing starts
until that, and what the prompts under way will add, has been made up.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ..gate.limit import Answer, Limit, Verdict
from ..gate.limits import Permits
from ..gate.lines import Lines
from ..gate.rules import Rules
from ..gate.ticket import RequestClass, Served, Standing, Ticket
from .fit import LinearFit
from .progress import Progress

# Shares of a target.
_OWN_PACE = 0.92  # a class that holds itself back loses what it leaves unused
_SPARE_PACE = 0.84  # what less urgent work may take: one slow step must not cost a short reply
_ENGINE_WAIT = 0.25  # of the time to the first token; the rest is for the wait here
_LOOK = 0.2
_LONGEST_SILENCE = 3
# In tokens at the target's pace.
_CREDIT = 1
_HORIZON = 4
_DEEPEST_DEBT = 20
_ABSENT_AFTER = 10.0
_MISSES_TO_BE_SURE = 3


@dataclass
class _Debt:
    steps: float
    seconds: float
    owed: float = 0
    # Sums over the last few steps.
    recent_steps: float = 0
    recent_seconds: float = 0
    recent_running: float = 0  # times seconds

    def update(self, steps: float, seconds: float, pace: float, running: int) -> None:
        more_steps, more_seconds = steps - self.steps, seconds - self.seconds
        self.steps, self.seconds = steps, seconds
        self.owed = min(self.owed + more_seconds - pace * more_steps, _DEEPEST_DEBT * pace)
        kept = math.exp(-more_steps / _HORIZON)
        self.recent_steps = self.recent_steps * kept + more_steps
        self.recent_seconds = self.recent_seconds * kept + more_seconds
        self.recent_running = self.recent_running * kept + more_seconds * running

    def next_step(self, running: int) -> float:
        """At worst, it is slower than the last ones by as much as more is running."""
        if self.recent_steps < 1 or not self.recent_running:
            return 0
        return self.recent_seconds**2 / self.recent_steps * running / self.recent_running


@dataclass(frozen=True)
class _Bounds:
    """The strictest targets among the classes that a class must not slow down."""

    first_token: float = math.inf
    each_token: float = math.inf  # less its margin
    spare: float = math.inf  # the same, for work that gives way to its own class too


class Pace(Limit):
    name, goes_by_class = "pace", True

    def __init__(self, permits: Permits, lines: Lines, progress: Progress) -> None:
        self.out_of_reach: dict[tuple[str, str], int] = {}  # a class's target, to misses when idle
        self._held_back_at = -math.inf
        self._permits, self._lines, self._progress = permits, lines, progress
        # Of the latest runs: their tokens, and their seconds for each request that ran then.
        self._runs: deque[tuple[float, float]] = deque(maxlen=32)
        # Seconds to a first token: for each prompt token up to the end of its own, and for any.
        self._first_token = LinearFit(prior=(0, 0), stiffness=(1e-3, 1e-2))
        self._prompts_seen = self._starts_since_answered = 0
        self._engine_waits: deque[float] = deque(maxlen=32)  # beyond a prompt's own time
        self._prompts_end_at = -math.inf
        self._unanswered: dict[Ticket, float] = {}  # streams, to the prompt tokens then unread
        self._streaming: set[Ticket] = set()
        self._debts: dict[float, _Debt] = {}
        self._seen_at: dict[RequestClass, float] = {}
        self._bounds: dict[RequestClass, _Bounds] = {}
        self._bounds_until = -math.inf

    def resize(self, rules: Rules) -> None:
        classes = [each.rules for each in self._lines.classes.values()]
        self.is_in_use = any(each.ttft_target or each.tpot_target for each in classes)
        self._bounds_until = -math.inf
        self.out_of_reach.clear()

    def arrived(self, ticket: Ticket, now: float) -> None:
        self._note_presence(ticket.line.request_class, now)

    def review(self, now: float) -> Iterable[Verdict]:
        self.look_at = math.inf
        return ()

    def bound(self, now: float) -> tuple[int, str] | None:
        return (max(1, self._permits.taken), "target") if now < self._held_back_at + 2 else None

    def answer(self, ticket: Ticket, now: float) -> Answer:
        if not (self.is_in_use and self._permits):
            return Answer.GO
        request_class = ticket.line.request_class
        if request_class.unused_reservation or (ticket.is_starved and not request_class.running):
            return Answer.GO
        bounds = self._bounds_of(request_class, now)
        self._give_up_on_silent_streams(bounds.first_token, now)
        # One that is late already must leave room for those who are not.
        pace = bounds.spare if ticket.standing is Standing.LATE else bounds.each_token
        if self._keeps_pace(pace, now) and self._is_prompt(bounds.first_token, now):
            return Answer.GO
        self._held_back_at = now
        self.look_at = now + _LOOK * min(pace, bounds.first_token / 10)
        return Answer.WAIT

    def freed_by_preemption(self, waiter: Ticket) -> None:
        return None

    def started(self, ticket: Ticket, now: float) -> None:
        self._starts_since_answered = self._starts_since_answered + 1 if self._unanswered else 1
        if ticket.streams:
            self._unanswered[ticket] = self._unread_tokens(now) + ticket.cost.uncached
        reading = self._seconds_to_read(ticket.cost.uncached)
        self._prompts_end_at = max(now, self._prompts_end_at) + reading

    def ended(self, ticket: Ticket, served: Served, now: float) -> None:
        if served.output_tokens:
            seconds_for_each = max(now - ticket.started, 1e-6) / ticket.crowd
            self._runs.append((served.output_tokens / ticket.size.choices, seconds_for_each))
        self._unanswered.pop(ticket, None)
        self._note_presence(ticket.line.request_class, now)
        if ticket in self._streaming:
            self._streaming.remove(ticket)
            self._progress.count_streams(-ticket.size.choices, now)
            if served.output_tokens and served.chunks:
                self._progress.calibrate(max(1, served.output_tokens - 1), served.chunks)
        if served.ending == "completed":
            self._see_if_within_reach(ticket, served, now)

    def first_token(self, ticket: Ticket, now: float) -> None:
        self._progress.read(now)
        if ticket.started > self._progress.moved_at + _LONGEST_SILENCE:
            # The engine works, so the silent ones hang, or their clients have stopped reading.
            self._streaming, self._debts, self._progress.streams = set(), {}, 0
        self._streaming.add(ticket)
        self._progress.count_streams(ticket.size.choices, now)
        if (tokens := self._unanswered.pop(ticket, None)) is not None:
            took = max(now - ticket.started, 1e-4)
            self._first_token.observe((tokens, 1), took)
            self._engine_waits.append(took - self._first_token.predict((ticket.cost.uncached, 1)))
            self._prompts_seen += 1
            if self._prompts_seen < 16 or self._prompts_seen % 8 == 0:
                self._first_token.solve()

    def last_start(self, ticket: Ticket) -> float:
        """For its first token to come in time."""
        if math.isinf(target := self._target(ticket.line.request_class, "ttft_target")):
            return target
        own = self._first_token.predict((ticket.cost.uncached, 1))
        needed = own + max([own, *self._engine_waits])
        return ticket.arrived + max(target * 0.1, 0.9 * target - needed)

    # Whether one more may start

    def _keeps_pace(self, pace: float, now: float) -> bool:
        if math.isinf(pace):
            return True
        unread = max(0, self._prompts_end_at - now)
        steps, seconds = self._progress.read(now)
        silence = max(_LONGEST_SILENCE, _DEEPEST_DEBT * pace)
        if not self._progress.streams or now > self._progress.moved_at + silence:
            return unread < pace and self._permits.taken < self._most_running_unwatched(pace)
        debt = self._debts.setdefault(pace, _Debt(steps, seconds))
        debt.update(steps, seconds, pace, self._permits.taken)
        # Without a look ahead, starts would swing between too many and none.
        next_step = debt.next_step(self._permits.taken) or pace
        coming = unread + _HORIZON * (next_step - pace)
        # Time that was saved long ago is of no use to the streams of today.
        debt.owed = max(debt.owed, -_CREDIT * pace - max(coming, unread))
        return debt.owed + coming <= 0

    def _most_running_unwatched(self, pace: float) -> float:
        """With no stream to show the pace, it is known only from requests that have ended."""
        if self._runs:
            tokens, seconds_for_each = map(sum, zip(*self._runs, strict=True))
            return float(pace * tokens / seconds_for_each)
        # A stream will soon show it. One more may start meanwhile, in case that one hangs.
        return 0 if self._unanswered and self._starts_since_answered >= 2 else math.inf

    def _is_prompt(self, target: float, now: float) -> bool:
        if math.isinf(target):
            return True
        if len(self._unanswered) >= 2:
            silent_for = now - next(iter(self._unanswered)).started
            if not self._prompts_seen or silent_for > target:
                return False
        return self._seconds_to_read(self._unread_tokens(now)) <= _ENGINE_WAIT * target

    def _give_up_on_silent_streams(self, target: float, now: float) -> None:
        """One that hangs must not stop the service."""
        longest = _LONGEST_SILENCE * (1 if math.isinf(target) else target)
        while self._unanswered and now - (oldest := next(iter(self._unanswered))).started > longest:
            del self._unanswered[oldest]

    def _seconds_to_read(self, prompt_tokens: float) -> float:
        return self._first_token.predict((prompt_tokens, 0))

    def _unread_tokens(self, now: float) -> float:
        """A stream shows when its prompt has been read. For a plain request it is a forecast."""
        each = self._seconds_to_read(1)
        forecast = max(0, self._prompts_end_at - now) / each if each else 0
        return max(forecast, sum(ticket.cost.uncached for ticket in self._unanswered))

    # Whose targets count

    def _note_presence(self, request_class: RequestClass, now: float) -> None:
        if now > self._seen_at.get(request_class, -math.inf) + _ABSENT_AFTER:
            self._bounds_until = -math.inf
        self._seen_at[request_class] = now

    def _bounds_of(self, request_class: RequestClass, now: float) -> _Bounds:
        if now >= self._bounds_until:
            self._bounds, self._bounds_until = {}, now + 0.5
            in_use = {p for each in self._all_bounds(now) for p in (each.each_token, each.spare)}
            self._debts = {pace: debt for pace, debt in self._debts.items() if pace in in_use}
        return self._bounds[request_class]

    def _all_bounds(self, now: float) -> Iterator[_Bounds]:
        by_priority: dict[int, list[RequestClass]] = {}
        for each in sorted(self._lines.classes.values(), key=lambda each: each.rules.priority):
            by_priority.setdefault(each.rules.priority, []).append(each)
        above, running_below = _Bounds(), self._permits.taken
        for equals in by_priority.values():
            present = [each for each in equals if self._is_present(each, now)]
            first, each_token = (
                min((self._target(each, name) for each in present), default=math.inf)
                for name in ("ttft_target", "tpot_target")
            )
            running = sum(each.running for each in equals)
            running_below -= running
            # While less urgent work is what slows a class, to hold that class back would not help.
            own = math.inf if running_below > running else each_token * _OWN_PACE
            spare = min(above.spare, each_token * _SPARE_PACE)
            late = min(above.spare, own * _SPARE_PACE / _OWN_PACE)
            bounds = _Bounds(min(above.first_token, first), min(above.spare, own), late)
            self._bounds |= dict.fromkeys(equals, bounds)
            yield bounds
            above = _Bounds(bounds.first_token, spare, spare)

    def _is_present(self, each: RequestClass, now: float) -> bool:
        seen_at = self._seen_at.get(each, -math.inf)
        return bool(each.running or each.waiting) or now <= seen_at + _ABSENT_AFTER

    def _target(self, request_class: RequestClass, name: str) -> float:
        if self.out_of_reach.get((request_class.name, name), 0) >= _MISSES_TO_BE_SURE:
            return math.inf
        return getattr(request_class.rules, name) or math.inf

    def missed_when_idle(self) -> list[tuple[str, str]]:
        """Classes and their targets that are left aside, until a request meets them after all."""
        return [key for key, misses in self.out_of_reach.items() if misses >= _MISSES_TO_BE_SURE]

    def _see_if_within_reach(self, ticket: Ticket, served: Served, now: float) -> None:
        request_class, each_token = ticket.line.request_class, served.seconds_a_token
        if not ticket.streams and served.output_tokens:
            each_token = (now - ticket.started) * ticket.size.choices / served.output_tokens
        took = {"ttft_target": served.first_token_after, "tpot_target": each_token}
        for name, seconds in took.items():
            if seconds is None or (target := getattr(request_class.rules, name)) is None:
                continue
            key = request_class.name, name
            if seconds <= target:
                self.out_of_reach.pop(key, None)
            elif (ticket.peak or 0) <= ticket.claim.permits + 2:
                self.out_of_reach[key] = self.out_of_reach.get(key, 0) + 1
