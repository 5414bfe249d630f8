"""Hooks into an engine's inner methods. One that fails gives one warning, and is then left out."""

import asyncio
import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from ..host.concurrency import clock_of
from ..telemetry.log import Log

_WITHOUT = {
    "sizing": "the permits are not taken from its batch size",
    "cache": "the size of its prefix cache is unknown, so set ADMISSION_CACHE_TOKENS",
    "resets": "the mirror is not emptied when its prefix cache is",
    "jobs": "abandoned requests are stopped and tokens are counted in the generic way",
    "queue": "requests are not held back for its own queue",
    "authentication": "requests with a wrong key wait in the queue",
    "options": "its priorities and a split of prefill and decode are not taken into account",
    "background": "responses in the background do not keep their permits",
    "load": "its reports of its load leave out the requests that wait here",
    "health": "its death is not noticed",
    "sleep": "requests reach it while it is asleep",
    "processes": "each API process reports only its own waiters, and knows only its own sleeps",
}


class Faults:
    def __init__(self, engine: str, log: Log) -> None:
        self.broken: set[str] = set()
        self.log = log
        self._engine = engine

    @contextlib.contextmanager
    def guarded(self, feature: str, cause: str | None = None) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.report(feature, error, cause)

    def report(self, feature: str, error: Exception, cause: str | None = None) -> None:
        if feature not in self.broken:
            self.broken.add(feature)
            missing = getattr(error, "name", None)
            cause = cause or (f"has no `{missing}`" if missing else "does not answer as expected")
            message = f"{self._engine} {cause}: {_WITHOUT[feature]}."
            self.log.warn("engine_hook_missing", message, error)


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
