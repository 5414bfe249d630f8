"""What the gate has to ask and tell a store, when its limits are shared with other processes."""

from dataclasses import dataclass, field
from typing import Literal

from .ticket import Blocker, Ticket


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

    def asks(self) -> list[Ticket]:
        if self.wanted is None or self.wanted in self.refused:
            return list(self.newcomers)
        return [*self.newcomers, self.wanted]
