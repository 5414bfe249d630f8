"""The prompts that the engine has seen, as hashes, in the order of their last use.

The engine evicts what was used longest ago, tail first. So a piece of a prompt is still cached if
its *depth*, the tokens that have been used since, is less than the cache's size. The mirror keeps
depths, and so can answer for any size.
"""

import bisect
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

T = TypeVar("T")
# Sums are kept for each batch of uses, so that a depth takes a bounded number of steps.
_USES_IN_A_BATCH, _BATCHES = 128, 256


@dataclass(eq=False, slots=True)
class Use(Generic[T]):
    """One prompt's pieces from `start` on. Those before belong to a later use that shares them."""

    turn: T
    pieces: Sequence[int]
    piece_tokens: float
    other_tokens: float  # its last few, and its reply
    start: int = 0
    ended: float = math.inf
    batch: "_Batch[T] | None" = None

    @property
    def tokens(self) -> float:
        return len(self.pieces) * self.piece_tokens + self.other_tokens


@dataclass(eq=False, slots=True)
class _Batch(Generic[T]):
    uses: deque[Use[T]] = field(default_factory=deque)
    tokens: float = 0


@dataclass(slots=True)
class Match(Generic[T]):
    """Of a prompt's pieces, those from `use.start` to `end` were last used by `use`."""

    use: Use[T]
    end: int

    @property
    def tokens(self) -> float:
        return (self.end - self.use.start) * self.use.piece_tokens


class Mirror(Generic[T]):
    def __init__(self) -> None:
        self._users: dict[int, Use[T]] = {}
        self._running: _Batch[T] = _Batch()
        self._running_pieces = 0
        self._ended: deque[_Batch[T]] = deque([_Batch()])

    def __len__(self) -> int:
        return len(self._users)

    @property
    def running_tokens(self) -> float:
        return self._running.tokens

    def match(self, pieces: Sequence[int]) -> list[Match[T]]:
        """The longest beginning of this prompt that is known, from its head on."""
        matches, at = [], 0
        while at < len(pieces) and (use := self._users.get(pieces[at])) and use.start == at:
            if not (common := _in_common(use.pieces, pieces, at)):
                break
            at += common
            matches.append(Match(use, at))
        return matches

    def tokens_since(self, moment: float) -> float:
        """Of what runs, and what has ended from then on."""
        tokens = self.running_tokens
        for batch in reversed(self._ended):
            if batch.uses and batch.uses[0].ended < moment:
                return tokens + sum(use.tokens for use in batch.uses if use.ended >= moment)
            tokens += batch.tokens
        return tokens

    def depth(self, use: Use[T]) -> float:
        """Of its first piece."""
        return 0 if use.batch is self._running else self.tokens_since(use.ended) - use.tokens

    def cached_pieces(self, matches: list[Match[T]], size: float) -> int:
        for match in matches:
            use = match.use
            if (room := size - self.depth(use)) < match.tokens:
                return use.start + int(max(0, room) / use.piece_tokens)
        return matches[-1].end if matches else 0

    def start(self, use: Use[T]) -> None:
        self._running_pieces += len(use.pieces)
        self._add(use, self._running)

    def stop(self, use: Use[T]) -> None:
        """It no longer runs. What it leaves in the cache is another use, for `keep`."""
        self._running_pieces -= use.start + len(use.pieces)
        self._forget(use)

    def keep(self, use: Use[T], most_pieces: int) -> None:
        if len(self._ended[-1].uses) == _USES_IN_A_BATCH:
            self._ended.append(_Batch())
        self._add(use, self._ended[-1])
        self._ended[-1].uses.append(use)
        most_pieces += self._running_pieces
        while len(self._ended) > _BATCHES or len(self._users) > most_pieces:
            if oldest := self._ended[0].uses:
                self._forget(oldest.popleft())
            elif len(self._ended) > 1:
                self._ended.popleft()
            else:
                break

    def empty(self) -> None:
        """What runs stays in the engine too."""
        for batch in self._ended:
            for use in batch.uses:
                self._forget(use)
        self._ended = deque([_Batch()])

    def _add(self, use: Use[T], batch: _Batch[T]) -> None:
        for match in self.match(use.pieces):
            earlier = match.use
            assert earlier.batch is not None
            earlier.batch.tokens -= match.tokens
            earlier.pieces, earlier.start = earlier.pieces[match.end - earlier.start :], match.end
        self._users.update(dict.fromkeys(use.pieces, use))
        use.batch = batch
        batch.tokens += use.tokens

    def _forget(self, use: Use[T]) -> None:
        assert use.batch is not None
        use.batch.tokens -= use.tokens
        for piece in use.pieces:
            if self._users.get(piece) is use:
                del self._users[piece]


def _in_common(own: Sequence[int], prompt: Sequence[int], start: int) -> int:
    """Each hash covers all the text before it, so after one difference all differ."""
    places = range(min(len(own), len(prompt) - start))
    return bisect.bisect(places, False, key=lambda place: own[place] != prompt[start + place])
