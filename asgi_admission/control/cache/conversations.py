"""Tells which conversation a request continues, and how much of its prompt is cached."""

import math
import secrets
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...gate.limit import Listener
from ...gate.rules import Rules
from ...gate.ticket import PIECE_TOKENS, Cost, Served, Ticket
from ..chains import Chains
from .mirror import Match, Mirror, Use
from .size import CacheSize

_SMALL = 0.01  # of the cache
_SHORT_PROMPT = 512
_REMEMBERED = 4  # times the cache's size
_REWRITTEN_TAIL = 1 / 16  # of a prompt, which its next turn may change
_TESTED_AT = 3 / 4  # of a history, whose very end a template may rewrite
_RECENT, _FADING = 256, 0.99
_SOON = 0.9  # this share of the turns come soon after the one before
_FIRST_GUESS = 30.0


class SeenTurn(NamedTuple):
    conversation: str
    shared: int  # the pieces that it has in common with other conversations
    pieces: int
    length: float

    def is_continued_by(self, matched: int, length: float) -> bool:
        nearly_all = self.pieces - 1 - _REWRITTEN_TAIL * self.pieces
        return matched > self.shared and matched >= nearly_all and length >= self.length


class Outlook(NamedTuple):
    """For a prompt that starts now, in tokens."""

    matches: list[Match[SeenTurn]]
    known: float  # the engine has read these before
    cached: float  # and still has these
    whole: float | None = None  # where most of it is known, this is better than any estimate


class _Test(NamedTuple):
    token: float  # one of its history
    own_tokens: float  # before that one
    depth: float


@dataclass
class _Request:
    turn: SeenTurn
    continues: bool
    # From its start.
    use: Use[SeenTurn] | None = None
    known: float = 0
    test: _Test | None = None


class Conversations(Listener):
    is_in_use = False

    def __init__(self, chains: Chains) -> None:
        self.mirror: Mirror[SeenTurn] = Mirror()
        self.size = CacheSize(0)
        self.soon = _FIRST_GUESS  # seconds within which a conversation usually returns
        self.recomputed_tokens = 0
        self.lately = Cost()  # prompt and cached tokens, with the past fading
        self.on_misses: Callable[[], None] = lambda: None  # while `size.misses_anyway`
        self._chains, self._block = chains, 1
        self._requests: dict[Ticket, _Request] = {}
        self._pauses: deque[float] = deque(maxlen=_RECENT)
        self._seconds_a_token: deque[float] = deque(maxlen=_RECENT)  # of new text
        # Of large prompts: True as one comes that continues another, False as one ends.
        self._returns: deque[bool] = deque(maxlen=_RECENT // 2)

    @property
    def small(self) -> float:
        """Tokens that are not worth any care."""
        return max(1.5 * PIECE_TOKENS, _SMALL * self.size.told)

    @property
    def are_common(self) -> bool:
        """Whether a quarter of the large prompts are continued."""
        return 4 * self._returns.count(True) > self._returns.count(False)

    def resize(self, rules: Rules) -> None:
        self.is_in_use, self._block = rules.cache_tokens is not None, rules.cache_block
        if self.size.told != (told := rules.cache_tokens or 0):
            self.size = CacheSize(told)
        if not self.is_in_use:
            self.mirror.empty()

    def is_large(self, ticket: Ticket) -> bool:
        return bool(ticket.pieces) and ticket.cost.prompt > max(_SHORT_PROMPT, self.small)

    def outlook(self, pieces: Sequence[int]) -> Outlook:
        if not (matches := self.mirror.match(pieces)):
            return Outlook(matches, 0, 0)
        piece_tokens = matches[-1].use.piece_tokens
        cached = self.mirror.cached_pieces(matches, self.size.tokens) * piece_tokens
        whole = (len(pieces) + 0.5) * piece_tokens if 2 * matches[-1].end > len(pieces) else None
        return Outlook(matches, matches[-1].end * piece_tokens, cached, whole)

    def cost_of(self, ticket: Ticket, outlook: Outlook) -> Cost:
        prompt = max(ticket.cost.prompt, outlook.known)
        if outlook.whole and ticket.declared_tokens is None and not ticket.continues:
            prompt = outlook.whole
        cached = 0 if self.size.misses_anyway else outlook.cached // self._block * self._block
        return Cost(prompt, ticket.cost.output, cached)

    def arrived(self, ticket: Ticket, now: float) -> None:
        ticket.pieces = self._chains.pieces_of(ticket)[: self._most_pieces]
        if not (ticket.pieces and self.is_in_use):
            return
        outlook = self.outlook(ticket.pieces)
        last = outlook.matches[-1] if outlook.matches else None
        earlier, matched = (last.use, last.end) if last else (None, 0)
        length = ticket.size.text + ticket.size.token_ids + (ticket.context or 0)
        turn = SeenTurn(secrets.token_hex(6), matched, len(ticket.pieces), length)
        if continues := earlier is not None and earlier.turn.is_continued_by(matched, length):
            turn = turn._replace(conversation=earlier.turn.conversation, shared=earlier.turn.shared)
            if outlook.known > self.small and earlier.ended <= now:
                self._note_pause(now - earlier.ended)
        ticket.conversation, ticket.cost = turn.conversation, self.cost_of(ticket, outlook)
        self._requests[ticket] = _Request(turn, continues)
        if continues and self.is_large(ticket):
            self._returns.append(True)

    def started(self, ticket: Ticket, now: float) -> None:
        if (request := self._requests.get(ticket)) is None:
            return
        outlook = self.outlook(ticket.pieces)
        ticket.cost, request.known = self.cost_of(ticket, outlook), outlook.known
        ticket.expected_cached = round(ticket.cost.cached)
        request.test = self._test_of(request.turn, outlook) if request.continues else None
        request.use = self._use(ticket, request.turn, ticket.cost, len(ticket.pieces))
        self.mirror.start(request.use)

    def ended(self, ticket: Ticket, served: Served, now: float) -> None:
        if (request := self._requests.get(ticket)) is None or request.use is None:
            return
        if served.ending != "preempted":
            del self._requests[ticket]
        self.mirror.stop(request.use)
        if request.use.pieces and request.use.start > request.turn.shared:  # others have joined it
            request.turn = request.turn._replace(shared=request.use.start)
        was_read = served.ending == "completed" or bool(served.output_tokens)
        used = ticket.used(served) if was_read else Cost(ticket.cost.prompt)
        pieces = len(ticket.pieces) * (1 if was_read else request.known / max(1, used.prompt))
        left = self._use(ticket, request.turn, used, round(pieces), now)
        self.mirror.keep(left, self._most_pieces)
        if was_read and self.is_large(ticket):
            self._returns.append(False)
        if was_read:
            self._learn(request, used, served, now)

    def dropped(self, ticket: Ticket, now: float) -> None:
        self._requests.pop(ticket, None)

    @property
    def _most_pieces(self) -> int:
        return round(_REMEMBERED * max(self.size.told, self.size.tokens) / PIECE_TOKENS)

    def _use(
        self, ticket: Ticket, turn: SeenTurn, cost: Cost, pieces: int, ended: float = math.inf
    ) -> Use[SeenTurn]:
        piece_tokens = max(1, cost.prompt) / (len(ticket.pieces) + 0.5)  # half a piece is left over
        rest = piece_tokens / 2 + cost.output + -cost.tokens % self._block
        return Use(turn, ticket.pieces[:pieces], piece_tokens, rest, ended=ended)

    def _note_pause(self, seconds: float) -> None:
        self._pauses.append(seconds)
        self.soon = max(1, sorted(self._pauses)[int(_SOON * len(self._pauses))])

    def _test_of(self, turn: SeenTurn, outlook: Outlook) -> _Test | None:
        """Only its own text tells: what it shares may have been kept by others."""
        if not outlook.matches:
            return None
        use, end = outlook.matches[-1].use, outlook.matches[-1].end
        own_from = max(use.start, turn.shared)
        if (end - own_from) * use.piece_tokens < self.small / 2:
            return None
        piece = own_from + _TESTED_AT * (end - own_from)
        depth = self.mirror.depth(use) + (piece - use.start) * use.piece_tokens
        return _Test(piece * use.piece_tokens, (piece - own_from) * use.piece_tokens, depth)

    def _learn(self, request: _Request, used: Cost, served: Served, now: float) -> None:
        prompt, cached = (_FADING * each for each in (self.lately.prompt, self.lately.cached))
        self.lately = Cost(prompt + used.prompt, cached=cached + used.cached)
        if served.first_token_after and (new := used.prompt - request.known) > self.small:
            self._seconds_a_token.append(served.first_token_after / new)
        if request.test is not None:
            self.size.observe(request.test.depth, self._was_hit(request.test, served), now)
            if self.size.misses_anyway:
                self.on_misses()
            if (lost := request.known - used.cached) > self.small:
                self.recomputed_tokens += round(lost)

    def _was_hit(self, test: _Test, served: Served) -> bool:
        """By the engine's word. Else by ours, or by a first token that came too soon for a miss."""
        if served.cached_tokens is not None:
            return served.cached_tokens >= test.token
        quickest_miss = min(self._seconds_a_token, default=0) * test.own_tokens
        was_quick = (served.first_token_after or math.inf) < quickest_miss
        return was_quick or test.depth < self.size.tokens
