"""What the middleware asks of an engine. `Engine` itself is the generic one: it knows nothing."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from starlette.types import Message, Scope

from ..config.routes import EVERY_POST
from ..gate.limits import EngineQueue
from .hooks import Faults
from .job import Job
from .load import Gauge
from .server_state import Waiting

STANDING_SECONDS = 0.5  # a queue that lasts this long is more than a pause between steps

HasEmptied = Callable[[dict[str, Any], Any], object]  # given a call's arguments and its result


@dataclass(frozen=True)
class Capacity:
    batch_size: int  # of one data-parallel engine; 0 if it tells only of its cache
    data_parallel_size: int = 1
    api_processes: int = 1
    kv_cache_tokens: int | None = None  # of one data-parallel engine
    prefix_cache_tokens: int | None = None  # with a host tier; None if off or unknown
    cache_block: int = 1  # the tokens in a block or page, of which only whole ones are cached

    def part_of(self, of_each_engine: int) -> float:
        """This API process's part of what all data-parallel engines have together."""
        return of_each_engine * self.data_parallel_size / self.api_processes

    @property
    def share(self) -> int:
        return math.ceil(self.part_of(self.batch_size))

    @property
    def cache_share(self) -> int | None:
        return math.floor(self.part_of(self.kv_cache_tokens or 0)) or None

    @property
    def slack(self) -> int:
        """Requests that are being tokenized take no place yet, and processes fill unevenly."""
        return max(2, math.ceil(self.share / (4 if self.api_processes == 1 else 2)))


@dataclass(frozen=True)
class Priorities:
    """How an engine with priority scheduling orders its queue."""

    lower_first: bool
    header: bytes | None  # it wins over the body's field
    default: int | None  # None: behind all others


@dataclass(frozen=True)
class Options:
    """The engine's own settings that bear on ours. A release that lacks one has it off."""

    priorities: Priorities | None = None
    keepalive: float | None = None
    is_disaggregated: bool = False  # prefill and decode are on separate nodes
    cache_window: int = 0  # among how many of its waiters it starts the warm ones first


class Engine:
    name = "generic"
    version: str | None = None
    routes: tuple[str, ...] = EVERY_POST
    waiting_gauges: tuple[Gauge, ...] = ()
    app_state: Any = None
    is_apart = False  # it is the proxy's upstream, which can go and come back while we stay up

    def __init__(self) -> None:
        self.jobs: set[Any] = set()  # each that `begin` has made, until it ends

    def options(self) -> Options:
        return Options()

    async def capacity(self) -> Capacity | None:
        return None

    async def with_cache(self, capacity: Capacity) -> Capacity:
        """With the prefix cache filled in."""
        return capacity

    def emptying_methods(self) -> tuple[object, dict[str, HasEmptied]]:
        """An object, and those of its methods that may empty the prefix cache."""
        return None, {}

    def hook_jobs(self, faults: Faults) -> None:
        """Raises if this version lacks what `begin` needs."""

    def hook_restarts(self, note: Callable[[Capacity | None], None]) -> None:
        """`note` is for each time that it has come back, with an empty cache."""

    def begin(self, scope: Scope) -> Job | None:
        return None

    async def queue(self, capacity: Capacity) -> EngineQueue | None:
        return None

    def hook_load(self, waiting: Callable[[], Waiting], capacity: Capacity) -> None:
        """Adds our waiters to the reports that the engine makes in this process."""

    def is_dead(self) -> bool:
        return False

    def is_paused(self) -> bool:
        """By an operator. It then holds requests itself."""
        return False

    def take_progress(self) -> int:
        """Above 0 if the engine has sent this process any output since the last call."""
        return 0

    def is_own_request(self, scope: Scope) -> bool:
        """Whether the engine sent it to itself, so that it must pass ungated."""
        return False

    async def own_refusal(self, scope: Scope) -> list[Message]:
        """The answer of the engine's authentication, if that would not let the request in."""
        return []
