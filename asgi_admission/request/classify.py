"""What a request asks for: read from its body, and overridden by the `classify` hook."""

import asyncio
import contextvars
import inspect
import math
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, TypeVar

import anyio
from starlette.types import Scope

from ..protocols.prompt import Prompt, read_prompt
from ..telemetry.log import Log

T = TypeVar("T")
_INLINE_BYTES = 64 << 10
HOOK_TIMEOUT = 5


@dataclass(frozen=True, kw_only=True)
class Demand:
    """What `classify` knows about a request. What it omits is estimated, or read from headers."""

    tokens: float | None = None
    memory: int | None = None  # in bytes
    priority: int | None = None
    tenant: str | None = None


Classify = Callable[[Scope, bytes], Demand | Awaitable[Demand | None] | None]


class Assessor:
    def __init__(self, classify: Classify | None, log: Log) -> None:
        self._classify = classify
        self._log = log
        # Pools of our own: the app's may be full of the very work that we are limiting.
        self._readers = ThreadPoolExecutor(1, "admission-read")
        self._hooks = ThreadPoolExecutor(4, "admission-classify")

    def is_instant(self, body: bytes) -> bool:
        """Whether it takes no thread and no hook."""
        return self._classify is None and len(body) <= _INLINE_BYTES

    async def prompt(self, body: bytes, path: str) -> Prompt:
        if len(body) <= _INLINE_BYTES:
            return read_prompt(body, path)
        return await _in_thread(self._readers, read_prompt, body, path)

    async def demand(self, scope: Scope, body: bytes) -> Demand:
        if self._classify is None:
            return Demand()
        try:
            with anyio.fail_after(HOOK_TIMEOUT):
                if inspect.iscoroutinefunction(self._classify):
                    answer: object = self._classify(scope, body)
                else:
                    answer = await _in_thread(self._hooks, self._classify, scope, body)
                if inspect.isawaitable(answer):
                    answer = await answer
        except Exception as error:
            self._log.warn("classify_failed", "classify failed; estimates are used.", error)
            return Demand()
        return self._checked(answer)

    def _checked(self, answer: Any) -> Demand:
        if not isinstance(answer, Demand):
            if answer is not None:
                self._log.warn("classify_failed", "classify must return a Demand or None.")
            return Demand()
        tokens, memory = _amount(answer.tokens, 1e12), _amount(answer.memory, 1e18)
        priority: Any = answer.priority
        checked = Demand(
            tokens=tokens,
            memory=None if memory is None else math.ceil(memory),
            priority=int(priority) if isinstance(priority, Integral) else None,
            tenant=None if answer.tenant is None else str(answer.tenant),
        )
        given = zip(
            (tokens, memory, checked.priority),
            (answer.tokens, answer.memory, priority),
            strict=True,
        )
        if any(used is None and stated is not None for used, stated in given):
            message = "A Demand's tokens and memory must be 0 or more, and its priority an integer."
            self._log.warn("classify_failed", message)
        return checked


def _amount(value: Any, limit: float) -> float | None:
    return float(value) if isinstance(value, Real) and not value < 0 and value < limit else None


async def _in_thread(pool: ThreadPoolExecutor, work: Callable[..., T], *arguments: object) -> T:
    context = contextvars.copy_context()
    return await asyncio.wrap_future(pool.submit(lambda: context.run(work, *arguments)))
