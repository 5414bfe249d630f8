"""What the middleware asks of an engine. `Engine` itself is the generic one: it knows nothing."""

import abc
import asyncio
import functools
import inspect
import math
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from starlette.types import Message, Scope

from ..config.routes import EVERY_POST
from ..gate.limits import EngineQueue
from ..gate.ticket import GateRefusal
from ..host.concurrency import clock_of
from ..protocols.tokens import Usage
from .faults import Faults
from .load import Gauge
from .server_state import Waiting

STANDING_SECONDS = 0.5  # a queue that lasts this long is more than a pause between steps
SUBMITTING_SECONDS = 1.0  # an admitted request is taken to be tokenizing for at most this long

Cancel = Callable[[], Awaitable[object]]
HasEmptied = Callable[[dict[str, Any], Any], object]  # given a call's arguments and its result


@dataclass(frozen=True)
class Capacity:
    batch_size: int  # of one data-parallel engine; 0 if it tells only of its cache
    data_parallel_size: int = 1
    api_processes: int = 1
    kv_cache_tokens: int | None = None  # of one data-parallel engine
    prefix_cache_tokens: int | None = None  # with a host tier; None if off or unknown
    cache_block: int = 1  # the tokens in a block or page, of which only whole ones are cached

    @property
    def share(self) -> int:
        """This API process's part of all the places in all batches."""
        return math.ceil(self.batch_size * self.data_parallel_size / self.api_processes)

    @property
    def cache_share(self) -> int | None:
        """This API process's part of all KV caches, in tokens."""
        all_caches = (self.kv_cache_tokens or 0) * self.data_parallel_size
        return all_caches // self.api_processes or None

    @property
    def slack(self) -> int:
        """Requests that are being tokenized take no place yet, and processes fill unevenly."""
        return max(2, math.ceil(self.share / (4 if self.api_processes == 1 else 2)))

    @property
    def permits(self) -> int:
        return self.share + self.slack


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


class Job(abc.ABC):
    """What one HTTP request has put into the engine."""

    # Whether cancelling the app is a safe way to keep it from submitting more.
    cancels_at_once = False
    # If the engine goes on with the request after the app has returned: its task, and its cancel.
    on_background: Callable[[asyncio.Task[Any], Cancel], None] | None = None

    def __init__(self) -> None:
        self.admitted = now()
        self.submitted: float | None = None

    @abc.abstractmethod
    def usage(self) -> Usage:
        """The counts that the engine has so far."""

    @abc.abstractmethod
    async def stop(self) -> None:
        """Aborts what was submitted up to now, and returns when the engine has let go of it."""


# How an engine's hooks know which request is calling them.
current_job: ContextVar[Job | None] = ContextVar("admission_job", default=None)


class Engine:
    name = "generic"
    version: str | None = None
    routes: tuple[str, ...] = EVERY_POST
    waiting_gauges: tuple[Gauge, ...] = ()
    app_state: object = None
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

    @property
    def unavailable_code(self) -> GateRefusal:
        return "upstream_unavailable" if self.is_apart else "engine_unavailable"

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


def now() -> float:
    return clock_of(asyncio.get_running_loop())()


def require(owner: object, *names: str) -> None:
    for name in names:
        getattr(owner, name)


def after_each_call(owner: object, name: str, note: Callable[[dict[str, Any], Any], None]) -> None:
    """Wraps a coroutine method, if this release has it. When a call returns, `note` gets its
    arguments by name, with the defaults filled in, and its result."""
    if (method := getattr(owner, name, None)) is None:
        return
    signature = inspect.signature(method)

    @functools.wraps(method)
    async def noting(*args: Any, **kwargs: Any) -> Any:
        result = await method(*args, **kwargs)
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        note(call.arguments, result)
        return result

    setattr(owner, name, noting)
