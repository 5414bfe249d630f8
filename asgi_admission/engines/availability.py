"""The limit that an engine's sleep or death sets."""

from typing import Protocol

from ..gate.limits import Limit
from ..gate.ticket import GateRefusal, Served, Ticket


class EngineHealth(Protocol):
    @property
    def is_asleep(self) -> bool: ...

    @property
    def is_dead(self) -> bool: ...


class Availability(Limit):
    """Keeps requests out of an engine that is asleep or dead. A lease needs no engine."""

    name = "engine"

    def __init__(self, engine: EngineHealth) -> None:
        self._engine = engine

    def fits(self, ticket: Ticket, now: float) -> bool:
        return not (ticket.claim.permits and (self._engine.is_asleep or self._engine.is_dead))

    def is_eased_by_preemption(self, waiter: Ticket) -> bool:
        return False

    def refusal(self, ticket: Ticket, now: float) -> GateRefusal | None:
        return "engine_unavailable" if ticket.claim.permits and self._engine.is_dead else None

    def take(self, ticket: Ticket, now: float) -> None:
        pass

    def give_back(self, ticket: Ticket, served: Served, now: float) -> None:
        pass
