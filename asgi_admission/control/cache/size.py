"""How much the engine really keeps, by the depths at which histories were hit and missed."""

from collections import deque

_HITS = 256
_ENOUGH_MISSES = 3  # one may have another cause
_REMEMBERED = 1800.0  # seconds, for a miss. After that, holding is tried again
_LEAST, _MOST = 1 / 16, 16  # times the size that we were told
_VERDICTS, _FEWEST_VERDICTS, _MOSTLY = 24, 8, 0.75


class CacheSize:
    """Two hits prove that the cache is that deep. Misses that are deeper than the hits suggest
    that it is not. A miss above a hit means that the prompt was rewritten on its way."""

    def __init__(self, told: int) -> None:
        self.told = told
        self.tokens: float = told
        self.has_overflowed = self.misses_anyway = False
        self._in_vain = 0  # misses in a row, although it has shrunk
        self._hits: deque[float] = deque([0, 0], maxlen=_HITS)
        self._misses: list[tuple[float, float]] = []  # the shallowest: their depths, and when
        self._verdicts: deque[tuple[float, bool, float]] = deque(maxlen=_VERDICTS)

    def observe(self, depth: float, was_hit: bool, now: float) -> None:
        if was_hit:
            self._hits.append(depth)
        else:
            self._misses.append((depth, now))
        self._in_vain = 0 if was_hit or self.tokens >= self.told else self._in_vain + 1
        if depth < self.tokens:
            self._verdicts.append((depth, was_hit, now))
        since, proven = now - _REMEMBERED, sorted(self._hits)[-2]
        misses = sorted(miss for miss in self._misses if miss[0] > proven and miss[1] > since)
        self._misses, self.has_overflowed = misses[:_VERDICTS], bool(misses)
        # Who finds more room than was promised may hope for more still.
        size = min(self.told + 3 * max(0, proven - self.told), _MOST * self.told)
        if len(misses) >= _ENOUGH_MISSES and misses[_ENOUGH_MISSES - 1][0] < size:
            size = (proven + misses[0][0]) / 2
        self.tokens = max(size, _LEAST * self.told)
        hits = [hit for depth, hit, at in self._verdicts if depth < size and at > since]
        are_rewritten = len(hits) >= _FEWEST_VERDICTS and sum(hits) <= (1 - _MOSTLY) * len(hits)
        keeps_nothing = size < self.told and self._in_vain >= _VERDICTS
        self.misses_anyway = are_rewritten or keeps_nothing or size < self.tokens
