"""A modelled engine's prefix cache: whole blocks, of which the longest unused go first."""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from itertools import takewhile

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
        in_use, idle = self._in_use, self._idle
        return BLOCK * len(list(takewhile(lambda block: block in in_use or block in idle, blocks)))

    def tokens_in_use(self, blocks: Sequence[int]) -> int:
        return BLOCK * len(list(takewhile(self._in_use.__contains__, blocks)))

    def take(self, blocks: Sequence[int]) -> None:
        self._uses += len(blocks)
        self._in_use.update(blocks)
        for block in blocks:
            self._idle.pop(block, None)

    def give_back(self, blocks: Sequence[int], computed: int) -> None:
        """Tail first. Past the prompt come blocks of output, which nobody will ask for."""
        self._uses -= len(blocks)
        self._idle.update((object(), None) for _ in range(len(blocks), computed // BLOCK))
        for place in reversed(range(len(blocks))):
            if (users := self._in_use.pop(block := blocks[place]) - 1) > 0:
                self._in_use[block] = users
            elif place < computed // BLOCK:
                self._idle[block] = None

    def make_room(self, running_tokens: int) -> None:
        while self._idle and running_tokens + len(self._idle) * BLOCK > self.tokens:
            self._idle.popitem(last=False)

    def empty(self) -> None:
        self._idle.clear()
