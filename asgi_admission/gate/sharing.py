"""The limit that a store keeps for several processes. A claim fits it once the store has agreed.

Nothing is asked from here. The store's link reads `asks`, `unregistered` and `released`, and
brings the answers to `hear`.
"""

import itertools
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal

from .limit import Answer, Limit, Verdict, go_if
from .lines import Lines
from .memory import Memory
from .rules import Rules
from .ticket import Blocker, GateRefusal, Served, Ticket, TicketState

# Who decides: the store, this process within its share, or nobody.
Decider = Literal["store", "local", "reject"]
_ASKS_AT_ONCE = 64
_UNDECIDED = (TicketState.ASKING, TicketState.WAITING)


class Sharing(Limit):
    def __init__(self, shares_memory: bool = False) -> None:
        self.name = "permit"  # as the store last said
        self.mode: Decider = "store"
        self.processes = 1  # of the pool, as last seen
        self.newcomers: dict[Ticket, None] = {}
        self.refused: set[Ticket] = set()  # no use asking until something changes
        self.unregistered: list[Ticket] = []  # they started without the store's leave
        self.released: list[Ticket] = []
        self.lacks_memory = False  # the waiter that was last wanted, here or in the store
        self._granted: set[Ticket] = set()
        self._wanted: Ticket | None = None
        self._shares_memory = shares_memory

    # As a limit

    def answer(self, ticket: Ticket, now: float) -> Answer:
        return go_if(self.mode != "store" or ticket in self._granted)

    def refusal(self, ticket: Ticket, now: float) -> GateRefusal | None:
        return "shared_unavailable" if self.mode == "reject" and ticket.lease is None else None

    def started(self, ticket: Ticket, now: float) -> None:
        self.dropped(ticket, now)
        if ticket in self._granted:
            self._granted.remove(ticket)
        else:
            self.unregistered.append(ticket)

    def ended(self, ticket: Ticket, served: Served, now: float) -> None:
        self.released.append(ticket)
        if served.ending == "preempted":  # the store says whether that was enough
            self.refused.clear()

    def dropped(self, ticket: Ticket, now: float) -> None:
        self.newcomers.pop(ticket, None)
        self.refused.discard(ticket)

    def freed_by_preemption(self, waiter: Ticket) -> int | None:
        return 0 if waiter in self.refused else None

    def review(self, now: float) -> Iterable[Verdict]:
        self._wanted = None
        return ()

    def next_is_held(self, ticket: Ticket, by: Limit) -> None:
        """Its place is kept also while memory is missing, or others would take all."""
        lacks_memory = by.name == Memory.name
        for_memory = lacks_memory and self._shares_memory and self.mode == "store"
        if (by is self or for_memory) and (not self.wanted or self.wanted in self.refused):
            self._wanted, self.lacks_memory = ticket, lacks_memory

    def takes_over(self, newcomer: Ticket) -> bool:
        if self._wanted is newcomer:
            self.newcomers[newcomer] = None
        return self._wanted is newcomer

    def share_of(self, rules: Rules) -> Rules:
        """Without the store, each of the processes keeps to its share."""
        if self.mode != "local":
            return rules

        def share(total: Any, name: str = "") -> Any:
            if not total or name in rules.from_engine:
                return total
            return max(1, total // self.processes)

        return replace(
            rules,
            max_concurrent=share(rules.max_concurrent, "max_concurrent"),
            token_budget=share(rules.token_budget, "token_budget"),
            tenant_max_concurrent=share(rules.tenant_max_concurrent),
            classes={
                name: replace(
                    each,
                    max_concurrent=share(each.max_concurrent),
                    reserved=each.reserved // self.processes,
                )
                for name, each in rules.classes.items()
            },
            tenants={
                name: replace(
                    each,
                    max_concurrent=share(each.max_concurrent),
                    tokens_per_minute=share(each.tokens_per_minute),
                )
                for name, each in rules.tenants.items()
            },
        )

    # What to ask

    @property
    def wanted(self) -> Ticket | None:
        """The waiter that only the store keeps from starting."""
        return self._wanted if self._wanted and self._wanted.state is TicketState.WAITING else None

    @property
    def has_unasked_waiter(self) -> bool:
        return self.wanted is not None and self.wanted not in self.refused

    def asks(self) -> list[Ticket]:
        wanted = [self.wanted] if self.wanted and self.has_unasked_waiter else []
        return list(itertools.islice(itertools.chain(self.newcomers, wanted), _ASKS_AT_ONCE))

    # The store's answers

    def hear(self, ticket: Ticket, blocker: Blocker | None, lines: Lines) -> None:
        """What is in its way there, or None for a grant. Have the gate reconsider it next."""
        self.newcomers.pop(ticket, None)
        if blocker is None:
            self._granted.add(ticket)
        elif ticket.state not in _UNDECIDED:
            return
        elif blocker == "tenant":
            lines.hold(ticket.line.tenant)
        elif blocker == "class":
            lines.hold(ticket.line.request_class)
        else:
            self.refused.add(ticket)
            self.name, self.lacks_memory = blocker, blocker == Memory.name
            self.shortage = Memory.shortage if self.lacks_memory else None

    def take_newcomers(self) -> list[Ticket]:
        """No answers will come for them."""
        newcomers, self.newcomers = self.newcomers, {}
        return list(newcomers)

    def release_unused_grants(self) -> None:
        self.released += self._granted
        self._granted.clear()
