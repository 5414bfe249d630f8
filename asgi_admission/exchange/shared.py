"""What all the exchanges of one middleware share."""

from collections.abc import Callable
from dataclasses import dataclass, field

from starlette.types import ASGIApp

from ..engines.link import EngineLink
from ..layers import Wrapper
from ..observe.log import Log
from ..settings import Settings
from .demand import Assessor
from .door import Door
from .inbound import BodyBudget


@dataclass(frozen=True)
class Shared:
    app: ASGIApp
    settings: Settings
    log: Log
    door: Door
    budget: BodyBudget
    assessor: Assessor
    engine: EngineLink
    cors: Wrapper | None
    # BaseHTTPMiddleware raises if nothing is sent, even to a client that has left.
    must_always_answer: bool
    # Of abandoned requests whose threads still run, which the server does not wait for.
    owed_lines: set[Callable[[], None]] = field(default_factory=set)
