"""What all the exchanges of one middleware share."""

from dataclasses import dataclass, field
from typing import Protocol

from starlette.types import ASGIApp

from ..door import Door
from ..engines.link import EngineLink
from ..gate.ticket import Ticket
from ..layers import Wrapper
from ..observe.log import Log
from ..observe.totals import Totals
from ..settings import Settings
from .demand import Assessor
from .inbound import BodyBudget
from .live import Live
from .outbound import Turns


class DeviceMemory(Protocol):
    async def fresh_reading(self) -> None:
        """Waits a moment for one, so that a newcomer is not judged by the past."""

    def explain_refusal(self, ticket: Ticket, request_id: str | None) -> None:
        """Logs who holds the memory that it lacked."""


@dataclass(frozen=True, slots=True)
class Shared:
    app: ASGIApp
    settings: Settings
    log: Log
    totals: Totals
    live: Live
    door: Door
    budget: BodyBudget
    assessor: Assessor
    engine: EngineLink
    memory: DeviceMemory | None
    cors: Wrapper | None
    turns: Turns = field(default_factory=Turns)
