"""What all the requests of one middleware share, and those of one route."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from msgspec import Struct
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
from .classify import Assessor, Demand
from .cors import Cors
from .live import Live
from .receive import BodyBudget
from .state import OnDisconnect

Charge = Callable[[Ticket], Awaitable[None]]


class Route(Struct, frozen=True):
    name: str
    on_disconnect: OnDisconnect
    # For work that is no HTTP request: what stands in for the app, and what the work needs.
    app: ASGIApp | None = None
    demand: Demand | None = None
    # Its work goes on in another process, so a stream must too, to show when that ends.
    reads_to_the_end: bool = False
    id_headers: tuple[bytes, ...] = (b"x-request-id",)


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
