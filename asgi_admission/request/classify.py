"""What a request asks for: read from its body, and overridden by the `classify` hook."""

import asyncio
import contextvars
import functools
import inspect
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import anyio
from starlette.types import Scope

from ..host.concurrency import in_background
from ..protocols.prompt import Prompt, bytes_to_read, is_quick_to_read, read_prompt
from ..telemetry.log import Log

_HOOK_THREADS = 16
_MOST_HUNG_HOOKS = 64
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
        self.hook = classify
        self._log = log
        # Threads of our own: the app's may be full of the very work that we are limiting.
        self._readers: dict[int, ThreadPoolExecutor] = defaultdict(
            lambda: ThreadPoolExecutor(1, "admission-read")
        )
        self._hook_timers = ThreadPoolExecutor(_HOOK_THREADS, "admission-classify")
        self._asked: set[Future[object]] = set()
        self._running_hooks: set[Future[object]] = set()  # also those that were given up on

    @property
    def waiting(self) -> int:
        """For a thread to call the hook in."""
        return max(0, len(self._asked) - _HOOK_THREADS)

    @property
    def would_wait(self) -> bool:
        return len(self._asked) >= _HOOK_THREADS

    async def prompt(self, body: bytes, path: str, encoding: str, hashes: bool = False) -> Prompt:
        if is_quick_to_read(body, encoding):
            return read_prompt(body, path, encoding, hashes)
        # A thread for each power of four, so that no body waits behind a far larger one.
        reader = self._readers[int(math.log(bytes_to_read(body, encoding), 4))]
        return await asyncio.wrap_future(reader.submit(read_prompt, body, path, encoding, hashes))

    async def demand(self, scope: Scope, body: bytes) -> Demand:
        if self.hook is None:
            return Demand()
        try:
            if inspect.iscoroutinefunction(self.hook):
                answer: object = self.hook(scope, body)
            else:
                call = functools.partial(contextvars.copy_context().run, self.hook, scope, body)
                asked = self._hook_timers.submit(self._call_in_time, call)
                answer = await asyncio.wrap_future(_until_done(self._asked, asked))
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

    def _call_in_time(self, hook: Callable[[], object]) -> object:
        """The pool's thread only waits, so a hook that hangs holds up neither it nor the exit."""
        if len(self._running_hooks) >= _HOOK_THREADS + _MOST_HUNG_HOOKS:
            raise TimeoutError
        running = _until_done(self._running_hooks, in_background("hook", hook))
        return running.result(HOOK_TIMEOUT)


def _until_done(calls: set[Future[object]], call: Future[object]) -> Future[object]:
    """Keeps the call among them for that long."""
    calls.add(call)
    call.add_done_callback(calls.discard)
    return call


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
