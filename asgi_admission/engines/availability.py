"""The limit that an engine's sleep or death sets."""

from typing import Protocol

from ..gate.limit import Answer, Limit, go_if
from ..gate.ticket import GateRefusal, Ticket


class EngineHealth(Protocol):
    @property
    def is_asleep(self) -> bool: ...

    @property
    def is_dead(self) -> bool: ...


class Availability(Limit):
    """Keeps requests out of an engine that is asleep or dead."""

    name = "engine"

    def __init__(self, engine: EngineHealth, code: GateRefusal) -> None:
        self._engine, self._code = engine, code

    def answer(self, ticket: Ticket, now: float) -> Answer:
        return go_if(not (self._engine.is_asleep or self._engine.is_dead))

    def freed_by_preemption(self, waiter: Ticket) -> None:
        return None

    def refusal(self, ticket: Ticket, now: float) -> GateRefusal | None:
        return self._code if self._engine.is_dead else None
