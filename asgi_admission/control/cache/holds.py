"""Lets as many conversations run as fit the prefix cache. The others take turns.

A request is *cold* if much of its prompt would have to be read. It stands aside until one of these:

- it fits beside what runs and what is likely to be asked for soon;
- the engine has little to do;
- the room is taken by a lower class, or by tenants that have more than their share;
- its time is up.
"""

import itertools
import math
from collections import Counter, OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

from ...gate.limit import Answer, Limit, Verdict
from ...gate.limits import Permits
from ...gate.lines import Lines
from ...gate.queue import Queue
from ...gate.ranking import Key, Ranking
from ...gate.rules import Rules
from ...gate.ticket import Served, Ticket
from .conversations import Conversations, Outlook
from .patience import Patience

_FULL = 0.85  # of the cache. The rest is for those inside to grow into
_BUSY = 0.25  # of the KV cache, in use by what runs
_ON_SUSPICION = 30.0  # the longest hold, until a history has really been lost
_SPACING = 1.5  # cold starts, between two that are forced
_LOOK_EVERY, _LOOK_AT = 0.5, 128


class _Resident(NamedTuple):
    tenant: str
    weight: float
    rank: Key
    tokens: float
    ended: float


class Holds(Limit):
    name, is_in_use = "cache", False

    def __init__(self, conversations: Conversations, permits: Permits, lines: Lines, queue: Queue):
        self.count, self.seconds = 0, 0.0
        self.held: Ranking[Ticket] = Ranking()  # by rank, and then by due time
        self._conversations, self._mirror = conversations, conversations.mirror
        self._permits, self._lines, self._queue = permits, lines, queue
        self._patience = Patience()
        self._by_due: Ranking[Ticket] = Ranking()  # those, and the cold ones that are in line
        self._held_since: dict[Ticket, float] = {}  # until it ends
        self._let_go: dict[Ticket, float] = {}  # to the tokens that it will add, once it starts
        self._forced_at = self._noted_at = -math.inf
        self._tokens = self._usual_tokens = 0.0  # of what runs
        self._residents: OrderedDict[str, _Resident] = OrderedDict()  # by conversation

    @property
    def is_on(self) -> bool:
        known = self._conversations
        return self.is_in_use and known.are_common and not known.size.misses_anyway

    def warm_conversations(self, now: float) -> int:
        return len(self._present(now))

    def resize(self, rules: Rules) -> None:
        may_hold = not (rules.why_cache_holds_nothing or rules.never_waits)
        self.is_in_use = may_hold and rules.cache_tokens is not None
        self._kv_tokens = rules.kv_cache_tokens or math.inf
        self._set_all_due(self._forced_at)

    # Events

    def arrived(self, ticket: Ticket, now: float) -> None:
        self._note_load(now)
        ticket.is_cold = self._may_hold(ticket) and self._is_cold(ticket, self._outlook(ticket))
        if ticket.pieces and self._patience.note_arrival(ticket, now):
            self._set_all_due(now)

    def waiting(self, ticket: Ticket, now: float) -> None:
        if ticket.is_cold:
            self._set_due(ticket, now)

    def stepped_aside(self, ticket: Ticket, now: float) -> None:
        self.count += ticket not in self._held_since
        self._held_since[ticket] = now
        self._set_due(ticket, now)
        self.look_at = now

    def started(self, ticket: Ticket, now: float) -> None:
        self._note_load(now)
        self._unfile(ticket, now)
        self._reside(ticket, math.inf)

    def ended(self, ticket: Ticket, served: Served, now: float) -> None:
        self._note_load(now)
        if self._reside(ticket, now) and served.ending == "completed":
            self._patience.note_run(ticket, served, ticket in self._held_since, now)
        self._note_end(ticket, served.ending == "abandoned" and not served.output_tokens, now)
        if self.held:
            self.look_at = now

    def dropped(self, ticket: Ticket, now: float) -> None:
        self._unfile(ticket, now)
        self._note_end(ticket, ticket.was_abandoned, now)

    def _note_end(self, ticket: Ticket, got_nothing: bool, now: float) -> None:
        was_held = self._held_since.pop(ticket, None) is not None
        if was_held and got_nothing and self._patience.note_leaving(ticket, now):
            self._set_all_due(now)

    # Who stands aside

    def answer(self, ticket: Ticket, now: float) -> Answer:
        if ticket in self._let_go or not self._may_hold(ticket):
            return Answer.GO
        if not self._is_cold(ticket, outlook := self._outlook(ticket)):
            return Answer.GO
        is_next = not self.held or _rank(ticket) < _rank(self.held[0])
        may_go = self._is_idle() or self._shortfall(ticket, outlook, now) <= 0
        return Answer.GO if is_next and may_go else Answer.STEP_ASIDE

    def _may_hold(self, ticket: Ticket) -> bool:
        if not ticket.pieces or ticket.cost.prompt <= self._conversations.small or not self.is_on:
            return False
        own, queue = ticket.line.request_class, self._queue
        has_room = 2 * queue.room_for(own) > queue.size_for(own) + 1  # nobody is refused for this
        return has_room and self._lines.policy_of(ticket).may_reorder

    def _outlook(self, ticket: Ticket) -> Outlook:
        return self._conversations.outlook(ticket.pieces)

    def _is_cold(self, ticket: Ticket, outlook: Outlook) -> bool:
        """One whose history is partly evicted is cold too, or it would evict the next one's."""
        small, missing = self._conversations.small, ticket.cost.prompt - outlook.cached
        return missing > small and (
            missing > outlook.cached or outlook.known - outlook.cached > small
        )

    def _is_idle(self) -> bool:
        tokens = self._mirror.running_tokens + sum(self._let_go.values())
        running = self._permits.taken + len(self._let_go)
        room = min(self._conversations.size.tokens, self._kv_tokens)
        is_quiet = max(tokens, self._usual_tokens) < _BUSY * room
        return running < 2 or (is_quiet and 2 * running < self._permits.size)

    def _note_load(self, now: float) -> None:
        kept = math.exp((self._noted_at - now) / (3 * self._conversations.soon))
        self._usual_tokens = kept * self._usual_tokens + (1 - kept) * self._tokens
        self._noted_at, self._tokens = now, self._mirror.running_tokens

    def _shortfall(self, ticket: Ticket, outlook: Outlook, now: float) -> float:
        """The tokens that it would evict, of those that are likely to be asked for soon."""
        since = self._soon_since(now)
        counted = sum(match.tokens for match in outlook.matches if match.use.ended >= since)
        taken = self._mirror.tokens_since(since) + sum(self._let_go.values())
        return taken + ticket.cost.tokens - counted - _FULL * self._conversations.size.tokens

    def _soon_since(self, now: float) -> float:
        """The history of a request that waits in line is sure to be asked for."""
        in_line = self._lines.open_by_oldest
        return min(now, in_line[0].oldest.arrived if in_line else now) - self._conversations.soon

    # Who is let go

    def review(self, now: float) -> Iterator[Verdict]:
        if now < self.look_at:
            return
        self._note_load(now)
        while ticket := self._next_to_go(now):
            was_held, ticket.is_cold = ticket in self.held, False
            self._unfile(ticket, now)
            self._let_go[ticket] = ticket.cost.tokens
            if was_held:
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
        first = self.held[0]
        outlook = self._outlook(first)
        if not self.is_on or self._is_idle() or not self._is_cold(first, outlook):
            return first
        residents = self._present(now)
        of_lower = sum(each.tokens for each in residents if each.rank > _rank(first))
        if self._shortfall(first, outlook, now) <= of_lower:
            return first
        return self._within_its_share(residents, _rank(first))

    def _next_forced_start(self) -> float:
        """Prompts that start together are all read late. So each gets the time that a cold start
        takes, or an even share of the time that there is."""
        waiting, spacing = self._by_due, _SPACING * self._patience.cold_start
        since = max(self._forced_at, waiting[0].arrived)
        places = {*range(min(len(waiting), _LOOK_AT)), len(waiting) - 1}
        dues = ((place, waiting.key_at(place)[0]) for place in places)
        return min(
            max(due - place * spacing, since + (due - since) / (place + 1)) for place, due in dues
        )

    def _within_its_share(self, residents: list[_Resident], rank: Key) -> Ticket | None:
        rivals = [each for each in itertools.islice(self.held, _LOOK_AT) if _rank(each) == rank]
        room, taken = _FULL * self._conversations.size.tokens, Counter[str]()
        weights = {each.tenant: each.line.weight for each in rivals}
        for each in (*residents, *(_resident(ticket, math.inf) for ticket in self._let_go)):
            if each.rank < rank:
                room -= each.tokens
            else:
                taken[each.tenant] += round(each.tokens)
                weights[each.tenant] = each.weight
        share = room / sum(weights.values())
        if len(weights) > 1:
            for each in rivals:
                if taken[each.tenant] + each.cost.tokens <= share * each.line.weight:
                    return each
        return None

    # Books

    def _set_due(self, ticket: Ticket, now: float) -> None:
        due = self._patience.last_start(ticket, now)
        if not self._conversations.size.has_overflowed:
            due = min(due, ticket.arrived + _ON_SUSPICION)
        self._by_due.put(ticket, (due, ticket.number))
        if self._queue.aside.get(ticket) == self.name:
            self.held.put(ticket, (*_rank(ticket), due, ticket.number))
        self.look_at = min(self.look_at, now + _LOOK_EVERY)

    def _set_all_due(self, now: float) -> None:
        for ticket in list(self._by_due):
            self._set_due(ticket, now)

    def _unfile(self, ticket: Ticket, now: float) -> None:
        if ticket in self.held:
            self.seconds += now - self._held_since[ticket]
        self.held.discard(ticket)
        self._by_due.discard(ticket)
        self._let_go.pop(ticket, None)

    def _reside(self, ticket: Ticket, ended: float) -> bool:
        if ticket.conversation is None or ticket.cost.prompt <= self._conversations.small:
            return False
        self._residents[ticket.conversation] = _resident(ticket, ended)
        self._residents.move_to_end(ticket.conversation)
        if len(self._residents) > 2 * _LOOK_AT:  # more than fit
            self._residents.popitem(last=False)
        return True

    def _present(self, now: float) -> list[_Resident]:
        since = self._soon_since(now)
        return [each for each in self._residents.values() if each.ended >= since]


def _rank(ticket: Ticket) -> Key:
    rules = ticket.line.request_class.rules
    return rules.priority, ticket.priority if rules.policy == "priority" else 0


def _resident(ticket: Ticket, ended: float) -> _Resident:
    return _Resident(ticket.tenant, ticket.line.weight, _rank(ticket), ticket.cost.tokens, ended)
