"""What all the exchanges of one middleware share."""

from dataclasses import dataclass, field

from starlette.types import ASGIApp

from ..door import Door
from ..engines.link import EngineLink
from ..gpu.relief import Relief
from ..layers import Wrapper
from ..observe.log import Log
from ..observe.totals import Totals
from ..settings import Settings
from .demand import Assessor
from .inbound import BodyBudget
from .live import Live
from .outbound import Turns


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
    memory: Relief | None
    cors: Wrapper | None
    turns: Turns = field(default_factory=Turns)
