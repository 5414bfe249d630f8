"""What all the requests of one middleware share."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from starlette.types import ASGIApp

from ..config.classes import Classifier
from ..config.settings import Settings
from ..controller import Controller
from ..engines.link import EngineLink
from ..gate.ticket import Ticket
from ..gpu.reclaim import Reclaimer
from ..host.concurrency import Clock
from ..telemetry.log import Log
from ..telemetry.totals import Totals
from .classify import Assessor
from .cors import Cors
from .live import Live
from .receive import BodyBudget

Charge = Callable[[Ticket], Awaitable[None]]


@dataclass(slots=True)
class Services:
    app: ASGIApp
    settings: Settings  # this and the classifier change with the file
    classifier: Classifier
    pool: object
    log: Log
    now: Clock
    totals: Totals
    live: Live
    controller: Controller
    budget: BodyBudget
    assessor: Assessor
    engine: EngineLink
    memory: Reclaimer | None
    cors: Cors
    # With a store: charges a ticket to its tenant's quota there.
    charge: Charge | None
