"""What a request asks for: read from its body, and overridden by the `classify` hook."""

import asyncio
import contextvars
import functools
import inspect
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import anyio
from starlette.types import Scope

from ..host.concurrency import Workers
from ..protocols.prompt import SMALL_BODY, Prompt, read_prompt
from ..telemetry.log import Log

_HOOK_THREADS = 16
HOOK_TIMEOUT = 5
_BEATS = 10


@dataclass(frozen=True, kw_only=True)
class Demand:
    """What `classify` knows about a request. What it omits is estimated, or read from headers."""

    tokens: float | None = None
    memory: int | None = None  # in bytes
    priority: int | None = None
    tenant: str | None = None
    request_class: str | None = None
    permits: int | None = None


Classify = Callable[[Scope, bytes], Demand | Awaitable[Demand | None] | None]


class Assessor:
    def __init__(self, classify: Classify | None, log: Log) -> None:
        self._classify = classify
        self._log = log
        # Threads of our own: the app's may be full of the very work that we are limiting.
        self._readers = Workers("read", 1)
        self._hooks = Workers("classify", _HOOK_THREADS)

    @property
    def waiting(self) -> int:
        """For a thread to call the hook in."""
        return self._hooks.waiting

    @property
    def would_wait(self) -> bool:
        return self._hooks.is_busy

    def is_instant(self, body: bytes) -> bool:
        """Whether it takes no thread and no hook."""
        return self._classify is None and len(body) <= SMALL_BODY

    async def prompt(self, body: bytes, path: str, encoding: str) -> Prompt:
        if len(body) <= SMALL_BODY:
            return read_prompt(body, path, encoding)
        return await self._readers.call(functools.partial(read_prompt, body, path, encoding))

    async def demand(self, scope: Scope, body: bytes) -> Demand:
        if self._classify is None:
            return Demand()
        try:
            if inspect.iscoroutinefunction(self._classify):
                answer: object = self._classify(scope, body)
            else:
                call = functools.partial(
                    contextvars.copy_context().run, self._classify, scope, body
                )
                answer = await self._hooks.call(call, HOOK_TIMEOUT)
            if inspect.isawaitable(answer):
                answer = await _in_time(answer)
        except Exception as error:
            self._log.warn("classify_failed", "classify failed; estimates are used.", error)
            return Demand()
        if not isinstance(answer, Demand):
            if answer is not None:
                self._log.warn("classify_failed", "classify must return a Demand or None.")
            return Demand()
        usable, is_whole = checked(answer)
        if not is_whole:
            self._log.warn("classify_failed", BAD_DEMAND)
        return usable


async def _in_time(answer: Awaitable[object]) -> object:
    """The time is counted in beats, so that a blocked loop costs the hook at most one."""
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def beat(left: int) -> None:
        nonlocal timer
        if left:
            timer = loop.call_later(HOOK_TIMEOUT / _BEATS, beat, left - 1)
        else:
            waiting.cancel()

    with anyio.CancelScope() as waiting:
        timer = loop.call_later(HOOK_TIMEOUT / _BEATS, beat, _BEATS - 1)
        try:
            return await answer
        finally:
            timer.cancel()
    raise TimeoutError


BAD_DEMAND = (
    "A Demand's tokens and memory must be 0 or more, its priority an integer, "
    "and its permits an integer of 1 or more."
)


def checked(demand: Any) -> tuple[Demand, bool]:
    """What is usable of it, and whether that is all."""
    memory, priority, permits = _amount(demand.memory, 1e18), demand.priority, demand.permits
    usable = Demand(
        tokens=_amount(demand.tokens, 1e12),
        memory=None if memory is None else math.ceil(memory),
        priority=int(priority) if isinstance(priority, Integral) else None,
        tenant=None if demand.tenant is None else str(demand.tenant),
        request_class=None if demand.request_class is None else str(demand.request_class).lower(),
        permits=int(permits) if isinstance(permits, Integral) and int(permits) > 0 else None,
    )
    given = (name for name in vars(usable) if getattr(demand, name) is not None)
    return usable, all(getattr(usable, name) is not None for name in given)


def _amount(value: Any, limit: float) -> float | None:
    return float(value) if isinstance(value, Real) and not value < 0 and value < limit else None
