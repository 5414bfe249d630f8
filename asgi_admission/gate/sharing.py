"""What the gate has to ask and tell a store, when its limits are shared with other processes."""

import itertools
from dataclasses import dataclass, field
from typing import Literal

from .ticket import Blocker, Ticket

_ASKS_AT_ONCE = 64


@dataclass
class Sharing:
    shares_memory: bool = False
    # A limit that was taken from an engine's own size is not a total.
    shares_permits: bool = True
    shares_tokens: bool = True
    # Who decides: the store, this process within its share, or nobody.
    mode: Literal["store", "local", "reject"] = "store"
    newcomers: dict[Ticket, None] = field(default_factory=dict)
    wanted: Ticket | None = None  # the waiter that only the store keeps from starting
    refused: set[Ticket] = field(default_factory=set)  # no use asking until something changes
    blocker: Blocker = "permit"
    started: list[Ticket] = field(default_factory=list)  # without the store's leave
    ended: list[Ticket] = field(default_factory=list)

    def has_a_say(self, local_blocker: Blocker | None) -> bool:
        if self.mode != "store":
            return False
        return local_blocker is None or (local_blocker == "memory" and self.shares_memory)

    def want(self, ticket: Ticket) -> None:
        if self.wanted is None or self.wanted in self.refused:
            self.wanted = ticket

    def forget(self, ticket: Ticket) -> None:
        self.newcomers.pop(ticket, None)
        self.refused.discard(ticket)

    @property
    def has_unasked_waiter(self) -> bool:
        return self.wanted is not None and self.wanted not in self.refused

    def asks(self) -> list[Ticket]:
        wanted = [self.wanted] if self.wanted and self.has_unasked_waiter else []
        return list(itertools.islice(itertools.chain(self.newcomers, wanted), _ASKS_AT_ONCE))
