"""What one sequence's cache costs, as a function of its length."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Window:
    """All the layers that keep only this many of the latest tokens."""

    tokens: int
    per_token: int


@dataclass(frozen=True, slots=True)
class KvCache:
    """In bytes."""

    per_token: int  # past any window
    per_request: int = 0  # the state of Mamba and linear layers
    windows: tuple[Window, ...] = ()
    max_length: int | None = None  # in tokens
    value_bytes: int | None = None  # of one cached number

    @classmethod
    def flat(cls, bytes_per_token: int) -> "KvCache":
        return cls(bytes_per_token)

    def bytes_for(self, tokens: float) -> int:
        """Not capped at `max_length`, which a server can be told to exceed."""
        length = max(0, math.ceil(tokens))
        size = self.per_request + self.per_token * length
        for window in self.windows:
            size += window.per_token * min(length, window.tokens)
        return size
