"""Who holds a permit, and whether one more request fits beside them."""

import bisect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from .ticket import Blocker, Ticket


@dataclass(frozen=True, slots=True)
class EngineQueue:
    """A reading of the admitted requests that the engine has yet to start."""

    length: int
    standing: bool  # they are being kept out of a batch that has free places


class Permits:
    def __init__(self, limit: int, token_budget: int | None) -> None:
        self.limit = limit
        # The engine always gets `reserve` requests to start on, and never much more than
        # `cache_tokens` at once: a burst would be past our policies before any reading.
        self.reserve: int | None = None
        self.cache_tokens: int | None = None
        self.token_budget = token_budget
        self.tokens = 0
        self._holders: dict[Ticket, int] = {}  # to the number of its grant
        self._grants = itertools.count()
        self._peaks: list[tuple[int, int]] = []  # (grant, permits out), none surpassed since
        self._unstarted = self._unstarted_tokens = 0
        self._standing = False

    def __len__(self) -> int:
        return len(self._holders)

    def __iter__(self) -> Iterator[Ticket]:
        return iter(self._holders)

    def blocker(self, ticket: Ticket) -> Blocker | None:
        if not self._holders:
            return None  # however large it is: waiting could not make more room
        if len(self._holders) >= self.limit:
            return "permit"
        if self.token_budget and self.tokens + ticket.tokens > self.token_budget:
            return "tokens"
        if self.reserve is not None and min(self._unstarted, len(self)) >= self.reserve:
            flooded = self.cache_tokens and self._unstarted_tokens >= self.cache_tokens
            if self._standing or flooded:
                return "engine"
        return None

    def take(self, ticket: Ticket) -> None:
        grant = self._holders[ticket] = next(self._grants)
        self.tokens += ticket.tokens
        if self.reserve is not None:
            self._unstarted += 1
            self._unstarted_tokens += _expected_tokens(ticket)
        peaks, out = self._peaks, len(self._holders)
        while peaks and peaks[-1][1] <= out:
            peaks.pop()
        peaks.append((grant, out))

    def give_back(self, ticket: Ticket) -> None:
        del self._holders[ticket]
        self.tokens -= ticket.tokens
        if self.reserve is not None and not self._holders:
            self.read(EngineQueue(0, standing=False))

    def peak_since(self, holder: Ticket) -> int | None:
        grant = self._holders.get(holder)
        return None if grant is None else self._peaks[bisect.bisect(self._peaks, (grant, 0))][1]

    def read(self, queue: EngineQueue) -> None:
        self._unstarted, self._standing = queue.length, queue.standing
        newest = itertools.islice(reversed(self._holders), queue.length)
        self._unstarted_tokens = sum(map(_expected_tokens, newest))


def _expected_tokens(ticket: Ticket) -> int:
    return round(ticket.cost.tokens)
