"""Tells which conversation a request continues, and how much of its prompt is cached."""

import secrets
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...gate.limit import Listener
from ...gate.rules import Rules
from ...gate.ticket import PIECE_TOKENS, Cost, Served, Ticket
from .chains import Chains
from .mirror import Match, Mirror, Use
from .size import CacheSize

_SMALL_SHARE, _SMALL_TOKENS = 0.01, 512  # of the cache; and at least
_REMEMBERED = 4  # times the cache's size
_REWRITTEN_TAIL = 1 / 16  # of a prompt, which its next turn may change
_TESTED_AT = 3 / 4  # of a history: past a shared beginning, before a rewritten end
_RECENT = 256
_SOON = 0.8  # this share of the turns come soon after the one before
_FIRST_GUESS = 30.0


class Turn(NamedTuple):
    conversation: str
    shared: int  # the pieces that its first turn had in common with other conversations
    pieces: int
    length: float

    def is_continued_by(self, matched: int, length: float) -> bool:
        nearly_all = self.pieces - 1 - _REWRITTEN_TAIL * self.pieces
        return matched > self.shared and matched >= nearly_all and length >= self.length


class Outlook(NamedTuple):
    """For a prompt that starts now, in tokens."""

    matches: list[Match[Turn]]
    known: float  # the engine has read these before
    cached: float  # and still has these


@dataclass
class _Request:
    turn: Turn
    continues: bool
    # From its start.
    use: Use[Turn] | None = None
    known: float = 0
    test: tuple[float, float] | None = None  # a token of its history, and how deep that lay


class Conversations(Listener):
    is_in_use = False

    def __init__(self, chains: Chains) -> None:
        self.mirror: Mirror[Turn] = Mirror()
        self.size = CacheSize(0)
        self.soon = _FIRST_GUESS  # seconds within which a conversation usually returns
        self.recomputed_tokens = 0
        self.lately = Cost()  # prompt and cached tokens, with the past fading
        self._chains, self._block = chains, 1
        self._requests: dict[Ticket, _Request] = {}
        self._pauses: deque[float] = deque(maxlen=_RECENT)
        self._large_continue: deque[bool] = deque(maxlen=_RECENT // 4)

    @property
    def small(self) -> float:
        """Tokens that are not worth any care."""
        return max(_SMALL_TOKENS, _SMALL_SHARE * self.size.told)

    @property
    def are_common(self) -> bool:
        return 4 * sum(self._large_continue) >= len(self._large_continue) > 0

    def resize(self, rules: Rules) -> None:
        self.is_in_use, self._block = rules.cache_tokens is not None, rules.cache_block
        if self.size.told != (told := rules.cache_tokens or 0):
            self.size = CacheSize(told)
        if not self.is_in_use:
            self.mirror.empty()

    def outlook(self, pieces: Sequence[int]) -> Outlook:
        if not (matches := self.mirror.match(pieces)):
            return Outlook(matches, 0, 0)
        piece_tokens = matches[-1].use.piece_tokens
        cached = self.mirror.cached_pieces(matches, self.size.tokens) * piece_tokens
        return Outlook(matches, matches[-1].end * piece_tokens, cached)

    def cost_of(self, ticket: Ticket, outlook: Outlook) -> Cost:
        prompt = max(ticket.cost.prompt, outlook.known)
        cached = 0 if self.size.misses_anyway else outlook.cached // self._block * self._block
        return Cost(prompt, ticket.cost.output, cached)

    def arrived(self, ticket: Ticket, now: float) -> None:
        ticket.pieces = self._chains.pieces_of(ticket)[: self._most_pieces]
        if not ticket.pieces:
            return
        outlook = self.outlook(ticket.pieces)
        earlier, matched = outlook.matches[-1] if outlook.matches else (None, 0)
        length = ticket.size.text + ticket.size.token_ids + (ticket.context or 0)
        turn = Turn(secrets.token_hex(6), matched, len(ticket.pieces), length)
        if continues := earlier is not None and earlier.turn.is_continued_by(matched, length):
            turn = turn._replace(conversation=earlier.turn.conversation, shared=earlier.turn.shared)
            if outlook.known > self.small and earlier.ended <= now:
                self._note_pause(now - earlier.ended)
        ticket.conversation, ticket.cost = turn.conversation, self.cost_of(ticket, outlook)
        self._requests[ticket] = _Request(turn, continues)
        if ticket.cost.prompt > self.small:
            self._large_continue.append(continues)

    def started(self, ticket: Ticket, now: float) -> None:
        if (request := self._requests.get(ticket)) is None:
            return
        outlook = self.outlook(ticket.pieces)
        ticket.cost, request.known = self.cost_of(ticket, outlook), outlook.known
        ticket.expected_cached = round(ticket.cost.cached)
        request.test = self._test_of(outlook) if request.continues else None
        request.use = _use(ticket, request.turn, ticket.cost, len(ticket.pieces))
        self.mirror.start(request.use)

    def ended(self, ticket: Ticket, served: Served, now: float) -> None:
        if (request := self._requests.get(ticket)) is None or request.use is None:
            return
        if served.ending != "preempted":
            del self._requests[ticket]
        self.mirror.stop(request.use)
        was_read = served.ending == "completed" or bool(served.output_tokens)
        used = ticket.used(served) if was_read else Cost(ticket.cost.prompt)
        pieces = len(ticket.pieces) * (1 if was_read else request.known / used.prompt)
        left = _use(ticket, request.turn, used, round(pieces), now)
        self.mirror.keep(left, self._most_pieces)
        if was_read:
            self._learn(request, used, served, now)

    def dropped(self, ticket: Ticket, now: float) -> None:
        self._requests.pop(ticket, None)

    @property
    def _most_pieces(self) -> int:
        return round(_REMEMBERED * max(self.size.told, self.size.tokens) / PIECE_TOKENS)

    def _note_pause(self, seconds: float) -> None:
        self._pauses.append(seconds)
        self.soon = max(1, sorted(self._pauses)[int(_SOON * len(self._pauses))])

    def _test_of(self, outlook: Outlook) -> tuple[float, float] | None:
        if outlook.known <= self.small:
            return None
        last = outlook.matches[-1]
        piece = _TESTED_AT * last.end
        use = next(match.use for match in outlook.matches if match.end > piece)
        depth = self.mirror.depth(use) + (piece - use.start) * use.piece_tokens
        return piece * last.use.piece_tokens, depth

    def _learn(self, request: _Request, used: Cost, served: Served, now: float) -> None:
        lately = self.lately
        self.lately = Cost(
            0.99 * lately.prompt + used.prompt, 0, 0.99 * lately.cached + used.cached
        )
        if request.test is not None:
            token, depth = request.test
            is_reported = served.cached_tokens is not None
            was_hit = used.cached >= token if is_reported else depth < self.size.tokens
            self.size.observe(depth, was_hit, now)
            if (lost := request.known - used.cached) > self.small:
                self.recomputed_tokens += round(lost)


def _use(
    ticket: Ticket, turn: Turn, cost: Cost, pieces: int, ended: float = float("inf")
) -> Use[Turn]:
    piece_tokens = max(1, cost.prompt) / (len(ticket.pieces) + 0.5)  # half a piece is left over
    return Use(turn, ticket.pieces[:pieces], piece_tokens, piece_tokens / 2 + cost.output, 0, ended)
