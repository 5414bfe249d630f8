"""The app's call, in a task of its own.

`task.cancel()` returns while a `def` endpoint's thread runs on; an anyio cancel scope waits for
it. With the app in its own task, the server's cancel can be turned into the second kind.
"""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
from msgspec import Struct


class AppRun(Struct, eq=False):
    _on_return: Callable[[BaseException | None], None] | None
    _scope: anyio.CancelScope
    task: Any = None
    error: BaseException | None = None
    _grace: asyncio.TimerHandle | None = None
    _context: contextvars.Context | None = None

    def start(self, loop: asyncio.AbstractEventLoop, call: Callable[[], Awaitable[None]]) -> None:
        self.task = loop.create_task(self._run(call))

    @property
    def cancelled(self) -> bool:
        return self._scope.cancel_called

    def cancel(self) -> None:
        self._scope.cancel()

    def cancel_after(self, seconds: float) -> None:
        self._grace = self.task.get_loop().call_later(seconds, self.cancel)

    def spare(self) -> None:
        """Calls off `cancel_after`."""
        if self._grace is not None:
            self._grace.cancel()

    def note_end(self) -> None:
        """Once its task is done: one that was cancelled before its first step has told nobody."""
        if self._on_return is not None and self.task.done():
            self._returned(asyncio.CancelledError())

    def pass_on_context(self) -> None:
        """Middleware outside us sees the app's context variables, as it would without us."""
        for variable, value in (self._context or {}).items():
            if variable.get(self) is not value:
                variable.set(value)

    async def _run(self, call: Callable[[], Awaitable[None]]) -> None:
        try:
            with self._scope:
                await call()
        except BaseException as error:  # raised again in the server's task
            self._context = contextvars.copy_context()
            self._returned(error)
        else:
            self._context = contextvars.copy_context()
            self._returned(None)

    def _returned(self, error: BaseException | None) -> None:
        on_return, self._on_return = self._on_return, None
        if on_return is not None:
            self.error = error
            on_return(error)
