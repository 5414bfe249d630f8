"""The limit that a store keeps for several processes. A claim fits it once the store has agreed.

Nothing is asked from here. The store's link reads what is `asks`, `started` and `ended`, and
brings the answers to `settle`.
"""

import itertools
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from .limits import Limit
from .queue import RequestClass, Tenant
from .rules import Rules
from .ticket import Blocker, GateRefusal, Served, State, Ticket

if TYPE_CHECKING:
    from .core import Gate

# Who decides: the store, this process within its share, or nobody.
Mode = Literal["store", "local", "reject"]
_ASKS_AT_ONCE = 64


class Sharing(Limit):
    gate: "Gate"

    def __init__(self, shares_memory: bool = False) -> None:
        self.name = "permit"  # as the store last said
        self.mode: Mode = "store"
        self.newcomers: dict[Ticket, None] = {}
        self.wanted: Ticket | None = None  # the waiter that only the store keeps from starting
        self.refused: set[Ticket] = set()  # no use asking until something changes
        self.started: list[Ticket] = []  # without the store's leave
        self.ended: list[Ticket] = []
        self._shares_memory = shares_memory
        self.processes = 1  # of the pool, as last seen

    # As a limit

    def fits(self, ticket: Ticket, now: float) -> bool:
        return self.mode != "store"

    def take(self, ticket: Ticket, now: float) -> None:
        self.forget(ticket, now)
        if self.mode != "store":
            self.started.append(ticket)

    def give_back(self, ticket: Ticket, served: Served, now: float) -> None:
        self.ended.append(ticket)
        if served.ending == "preempted":  # the store says whether that was enough
            self.refused.clear()

    def refusal(self, ticket: Ticket, now: float) -> GateRefusal | None:
        return "shared_unavailable" if self.mode == "reject" and ticket.lease is None else None

    def forget(self, ticket: Ticket, now: float) -> None:
        self.newcomers.pop(ticket, None)
        self.refused.discard(ticket)

    def is_eased_by_preemption(self, waiter: Ticket) -> bool:
        return waiter in self.refused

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

    def want(self, ticket: Ticket, in_the_way: Limit) -> None:
        """It is next. Its place is kept also while memory is missing, or others would take all."""
        for_memory = in_the_way.name == "memory" and self._shares_memory and self.mode == "store"
        if (in_the_way is self or for_memory) and (not self.wanted or self.wanted in self.refused):
            self.wanted = ticket

    def ask_about(self, newcomer: Ticket) -> None:
        newcomer.state = State.ASKING
        self.newcomers[newcomer] = None

    @property
    def has_unasked_waiter(self) -> bool:
        return self.wanted is not None and self.wanted not in self.refused

    def asks(self) -> list[Ticket]:
        wanted = [self.wanted] if self.wanted and self.has_unasked_waiter else []
        return list(itertools.islice(itertools.chain(self.newcomers, wanted), _ASKS_AT_ONCE))

    # The store's answers. Like the gate's own methods, these return what they have decided.

    def settle(self, answers: Iterable[tuple[Ticket, Blocker | None]], now: float) -> list[Ticket]:
        """For each ticket that was asked about: what is in its way, or None for a grant."""
        gate = self.gate
        for ticket, blocker in answers:
            in_line = ticket in gate.lines
            undecided = in_line or ticket.state is State.ASKING or ticket in gate.queue.leases
            if blocker is None and undecided and gate.in_the_way(ticket, now) in (self, None):
                gate.start(ticket, now)
                continue
            if blocker is None:
                self.ended.append(ticket)
            held = _group_held_by(blocker, ticket)
            if held is None and undecided:
                self.refused.add(ticket)
                self.name = blocker or self.name
            if ticket.state is State.ASKING:
                del self.newcomers[ticket]
                gate.enqueue(ticket, now, held, asked=True)
            elif held is not None and in_line:
                gate.lines.hold(held)
        return gate.decide(now)

    def ask_again(self, now: float) -> list[Ticket]:
        self.refused.clear()
        self.gate.lines.lift_holds()
        return self.gate.decide(now)

    def set_mode(self, mode: Mode, processes: int, now: float) -> list[Ticket]:
        gate, self.mode, self.processes = self.gate, mode, processes
        gate.resize(gate.rules)
        if gate.memory is not None:
            gate.memory.promised_elsewhere = gate.memory.untaken_elsewhere = 0
        if mode == "reject":
            gate.refuse_waiters("shared_unavailable", now)
        while mode != "store" and self.newcomers:
            del self.newcomers[ticket := next(iter(self.newcomers))]
            gate.enqueue(ticket, now)
        return self.ask_again(now)


def _group_held_by(blocker: Blocker | None, ticket: Ticket) -> Tenant | RequestClass | None:
    if blocker == "tenant":
        return ticket.line.tenant
    return ticket.line.request_class if blocker == "class" else None
