"""Lets as many conversations run as fit the prefix cache. The others take turns.

A request is *cold* if much of its prompt would have to be read. It stands aside until there is room
for it, or its tenant has less than its share, or its time is up.
"""

import itertools
import math
from collections.abc import Iterator

from ...gate.limit import Answer, Limit, Verdict
from ...gate.lines import Lines
from ...gate.queue import Queue
from ...gate.ranking import Ranking
from ...gate.rules import Rules
from ...gate.ticket import Served, Ticket
from .conversations import Conversations, Outlook
from .patience import Patience
from .room import Room, rank_of

_ON_SUSPICION = 30.0  # seconds, or two runs: the longest hold until a history has really been lost
_SPACING = 1.5  # cold starts, between two that are forced
_LOOK_EVERY, _LOOK_AT = 0.5, 128  # seconds; waiters


class CacheLimit(Limit):
    name, is_in_use = "cache", False

    def __init__(self, conversations: Conversations, room: Room, lines: Lines, queue: Queue):
        self.count, self.seconds = 0, 0.0
        self.held: Ranking[Ticket] = Ranking()  # by rank, and then by due time
        self._conversations, self._room = conversations, room
        self._lines, self._queue = lines, queue
        self._patience = Patience()
        self._by_due: Ranking[Ticket] = Ranking()  # those, and the cold ones that are in line
        self._held_since: dict[Ticket, float] = {}  # until it ends
        self._let_go: set[Ticket] = set()
        self._forced_at, self._has_overflowed = -math.inf, False

    @property
    def is_on(self) -> bool:
        known = self._conversations
        return self.is_in_use and known.are_common and not known.size.misses_anyway

    def resize(self, rules: Rules) -> None:
        may_hold = not (rules.why_cache_holds_nothing or rules.never_waits)
        self.is_in_use = may_hold and rules.cache_tokens is not None
        self._set_all_due(self._forced_at)

    # Events

    def arrived(self, ticket: Ticket, now: float) -> None:
        ticket.is_cold = self._outlook_if_cold(ticket) is not None
        if ticket.pieces and self._patience.note_arrival(ticket, now):
            self._set_all_due(now)

    def waiting(self, ticket: Ticket, now: float) -> None:
        if ticket.is_cold:
            self._set_due(ticket, now)

    def stepped_aside(self, ticket: Ticket, now: float) -> None:
        self.count += ticket not in self._held_since
        self._held_since[ticket] = self.look_at = now
        self._set_due(ticket, now)

    def started(self, ticket: Ticket, now: float) -> None:
        self._unfile(ticket, now)

    def ended(self, ticket: Ticket, served: Served, now: float) -> None:
        if served.ending == "completed" and self._conversations.is_large(ticket):
            self._patience.note_run(ticket, served, ticket in self._held_since, now)
        self._note_end(ticket, served.ending == "abandoned" and not served.output_tokens, now)
        if self._has_overflowed != (has_overflowed := self._conversations.size.has_overflowed):
            self._has_overflowed = has_overflowed
            self._set_all_due(now)
        if self.held:
            self.look_at = now

    def dropped(self, ticket: Ticket, now: float) -> None:
        self._unfile(ticket, now)
        self._note_end(ticket, ticket.was_abandoned, now)

    def _note_end(self, ticket: Ticket, left_with_nothing: bool, now: float) -> None:
        was_held = self._held_since.pop(ticket, None) is not None
        if was_held and left_with_nothing and self._patience.note_leaving(ticket, now):
            self._set_all_due(now)

    # Who stands aside

    def answer(self, ticket: Ticket, now: float) -> Answer:
        if ticket in self._let_go or (outlook := self._outlook_if_cold(ticket)) is None:
            return Answer.GO
        is_next = not self.held or rank_of(ticket) < rank_of(self.held[0])
        may_go = is_next and self._room.admits(ticket, outlook, now)
        return Answer.GO if may_go else Answer.STEP_ASIDE

    def _outlook_if_cold(self, ticket: Ticket) -> Outlook | None:
        """One whose history is partly evicted is cold too, or it would evict the next one's."""
        if not (self._conversations.is_large(ticket) and self._may_hold(ticket)):
            return None
        outlook, small = self._conversations.outlook(ticket.pieces), self._conversations.small
        missing, evicted = ticket.cost.prompt - outlook.cached, outlook.known - outlook.cached
        return outlook if missing > max(small, outlook.cached) or evicted > small else None

    def _may_hold(self, ticket: Ticket) -> bool:
        own, queue = ticket.line.request_class, self._queue
        has_place = 2 * queue.room_for(own) >= queue.size_for(own) > 1  # nobody is refused for it
        return self.is_on and has_place and self._lines.policy_of(ticket).may_reorder

    # Who is let go

    def review(self, now: float) -> Iterator[Verdict]:
        if now < self.look_at:
            return
        while ticket := self._next_to_go(now):
            was_held, ticket.is_cold = ticket in self.held, False
            self._unfile(ticket, now)
            self._let_go.add(ticket)
            if was_held:
                self._room.expect(ticket)
                yield ticket, None
            elif ticket in self._lines:
                self._lines.put(ticket)
        self.look_at = now + _LOOK_EVERY if self._by_due else math.inf

    def _next_to_go(self, now: float) -> Ticket | None:
        if self._by_due and now >= self._next_forced_start():
            self._forced_at = now
            return self._by_due[0]
        if not self.held:
            return None
        outlook = self._outlook_if_cold(first := self.held[0])
        if outlook is None or self._room.admits(first, outlook, now):
            return first
        rank, earliest = rank_of(first), itertools.islice(self.held, _LOOK_AT)
        return self._room.first_within_its_share([t for t in earliest if rank_of(t) == rank], now)

    def _next_forced_start(self) -> float:
        """Prompts that start together are all read late. So each gets the time that a cold start
        takes, or else an even share of the time that there is."""
        waiting, spacing = self._by_due, _SPACING * self._patience.cold_start
        since = max(self._forced_at, waiting[0].arrived)
        places = {*range(min(len(waiting), _LOOK_AT)), len(waiting) - 1}
        dues = ((place, waiting.key_at(place)[0] - _LOOK_EVERY) for place in places)
        return min(
            max(due - place * spacing, since + (due - since) / (place + 1)) for place, due in dues
        )

    # When each is due

    def _set_due(self, ticket: Ticket, now: float) -> None:
        due = self._patience.last_start(ticket, now)
        if not self._has_overflowed:
            due = min(due, ticket.arrived + max(_ON_SUSPICION, 2 * self._patience.usual_run))
        self._by_due.put(ticket, (due, ticket.number))
        if self._queue.aside.get(ticket) is self:
            self.held.put(ticket, (*rank_of(ticket), due, ticket.number))
        self.look_at = min(self.look_at, now + _LOOK_EVERY)

    def _set_all_due(self, now: float) -> None:
        for ticket in list(self._by_due):
            self._set_due(ticket, now)

    def _unfile(self, ticket: Ticket, now: float) -> None:
        if ticket in self.held:
            self.seconds += now - self._held_since[ticket]
        self.held.discard(ticket)
        self._by_due.discard(ticket)
        self._let_go.discard(ticket)
