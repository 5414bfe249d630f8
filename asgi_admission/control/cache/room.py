"""Whether a cold request can start without evicting what is likely to be asked for soon."""

import math
from collections import Counter, OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from ...gate.limit import Listener
from ...gate.limits import Permits
from ...gate.lines import Lines
from ...gate.ranking import Key
from ...gate.rules import Rules
from ...gate.ticket import Served, Ticket
from .conversations import Conversations, Outlook

_FULL = 0.85  # of the cache. The rest is for those inside to grow into
_BUSY = 0.25  # of the KV cache, in use by what runs
_PAUSES_AVERAGED = 3
_MOST_RESIDENTS = 256  # more large prompts than a cache holds


class _Resident(NamedTuple):
    tenant: str
    weight: float
    rank: Key
    tokens: float
    ended: float = math.inf


class Room(Listener):
    is_in_use = False

    def __init__(self, conversations: Conversations, permits: Permits, lines: Lines) -> None:
        self._conversations, self._mirror = conversations, conversations.mirror
        self._permits, self._lines = permits, lines
        self._residents: OrderedDict[str, _Resident] = OrderedDict()  # by conversation
        self._expected: set[Ticket] = set()
        self._running_tokens = self._usual_tokens = 0.0
        self._noted_at = -math.inf

    def resize(self, rules: Rules) -> None:
        self.is_in_use = rules.cache_tokens is not None
        self._kv_tokens = rules.kv_cache_tokens or math.inf

    def expect(self, ticket: Ticket) -> None:
        """It has been given room, and will start with its permit."""
        self._expected.add(ticket)

    def started(self, ticket: Ticket, now: float) -> None:
        self._expected.discard(ticket)
        self._note(ticket, math.inf, now)

    def ended(self, ticket: Ticket, served: Served, now: float) -> None:
        self._note(ticket, now, now)

    def dropped(self, ticket: Ticket, now: float) -> None:
        self._expected.discard(ticket)

    def residents(self, now: float) -> list[_Resident]:
        since = self._soon_since(now)
        return [each for each in self._residents.values() if each.ended >= since]

    def tokens_in_use(self, now: float) -> float:
        coming = sum(each.tokens for each in self._coming())
        return self._mirror.tokens_since(self._soon_since(now)) + coming

    def admits(self, ticket: Ticket, outlook: Outlook, now: float) -> bool:
        if self._engine_has_little_to_do(now):
            return True
        since, rank = self._soon_since(now), rank_of(ticket)
        own = sum(match.tokens for match in outlook.matches if match.use.ended >= since)
        of_lower = sum(each.tokens for each in self.residents(now) if each.rank > rank)
        return self.tokens_in_use(now) - own - of_lower + ticket.cost.tokens <= self._size

    def first_within_its_share(self, waiters: Sequence[Ticket], now: float) -> Ticket | None:
        """They are of one rank. Their tenants and those inside share what higher ranks leave."""
        room, rank, taken = self._size, rank_of(waiters[0]), Counter[str]()
        weights = {each.tenant: each.line.weight for each in waiters}
        for each in (*self.residents(now), *self._coming()):
            if each.rank < rank:
                room -= each.tokens
            else:
                taken[each.tenant] += round(each.tokens)
                weights[each.tenant] = each.weight
        share = room / sum(weights.values()) if len(weights) > 1 else 0
        fitting = (t for t in waiters if taken[t.tenant] + t.cost.tokens <= share * t.line.weight)
        return next(fitting, None)

    @property
    def _size(self) -> float:
        return _FULL * self._conversations.size.tokens

    def _coming(self) -> list[_Resident]:
        return [_resident(each) for each in self._expected if each.line.is_open]

    def _engine_has_little_to_do(self, now: float) -> bool:
        """Then reading a prompt again costs nobody much."""
        self._note_load(now)
        coming = self._coming()
        running = self._permits.taken + len(coming)
        tokens = self._running_tokens + sum(each.tokens for each in coming)
        busy = _BUSY * min(self._conversations.size.tokens, self._kv_tokens)
        is_quiet = max(tokens, self._usual_tokens) < busy
        return running < 2 or (is_quiet and 2 * running < self._permits.size)

    def _soon_since(self, now: float) -> float:
        """The history of a request that waits in line is sure to be asked for."""
        in_line = self._lines.open_by_oldest
        return (in_line[0].oldest.arrived if in_line else now) - self._conversations.soon

    def _note(self, ticket: Ticket, ended: float, now: float) -> None:
        self._note_load(now)
        is_large = self._conversations.is_large(ticket)
        if ticket.conversation and (is_large or ticket.conversation in self._residents):
            self._residents[ticket.conversation] = _resident(ticket, ended)
            self._residents.move_to_end(ticket.conversation)
            if len(self._residents) > _MOST_RESIDENTS:
                self._residents.popitem(last=False)

    def _note_load(self, now: float) -> None:
        kept = math.exp((self._noted_at - now) / (_PAUSES_AVERAGED * self._conversations.soon))
        self._usual_tokens += (1 - kept) * (self._running_tokens - self._usual_tokens)
        self._noted_at, self._running_tokens = now, self._mirror.running_tokens


def rank_of(ticket: Ticket) -> Key:
    """Lower is more urgent."""
    rules = ticket.line.request_class.rules
    return rules.priority, ticket.priority if rules.policy == "priority" else 0


def _resident(ticket: Ticket, ended: float = math.inf) -> _Resident:
    return _Resident(ticket.tenant, ticket.line.weight, rank_of(ticket), ticket.cost.tokens, ended)
