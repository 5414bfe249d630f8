"""A modelled engine's prefix cache: whole blocks, of which the longest unused go first."""

from bisect import bisect
from collections import Counter, OrderedDict
from collections.abc import Sequence

BLOCK = 64  # tokens


class PrefixCache:
    def __init__(self, tokens: int) -> None:
        self.tokens = tokens
        self._in_use: Counter[int] = Counter()
        self._idle: OrderedDict[object, None] = OrderedDict()
        self._uses = 0

    @property
    def shared_tokens(self) -> int:
        """What running sequences save by having blocks in common."""
        return (self._uses - len(self._in_use)) * BLOCK

    def cached_tokens(self, blocks: Sequence[int]) -> int:
        """A head outlives its tail."""
        in_use, idle = self._in_use, self._idle
        return BLOCK * bisect(blocks, False, key=lambda b: b not in in_use and b not in idle)

    def tokens_in_use(self, blocks: Sequence[int]) -> int:
        return BLOCK * bisect(blocks, False, key=lambda block: block not in self._in_use)

    def take(self, blocks: Sequence[int]) -> None:
        self._uses += len(blocks)
        self._in_use.update(blocks)
        for block in self._idle.keys() & blocks:
            del self._idle[block]

    def give_back(self, blocks: Sequence[int], computed: int) -> None:
        """Tail first. Past the prompt come blocks of output, which nobody will ask for."""
        self._uses -= len(blocks)
        self._idle.update((object(), None) for _ in range(len(blocks), computed // BLOCK))
        shared = bisect(blocks, False, key=lambda block: self._in_use[block] == 1)
        self._in_use.subtract(blocks[:shared])
        for block in blocks[shared:]:
            self._in_use.pop(block)
        self._idle.update(dict.fromkeys(reversed(blocks[shared : computed // BLOCK])))

    def make_room(self, running_tokens: int) -> None:
        while self._idle and running_tokens + len(self._idle) * BLOCK > self.tokens:
            self._idle.popitem(last=False)
