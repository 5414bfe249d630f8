"""One call of the app, in a task of its own, and how it is cancelled.

`task.cancel()` can return while a `def` endpoint's thread runs on; an anyio cancel scope waits for
it. With the app in its own task, the server's cancel can be turned into the second kind. But such
a scope cancels every later `await` too, also those of the clean-up. So an inner scope shields the
app again as soon as one cancel has been delivered. anyio tells nobody when that is, so
`task.cancel` is replaced for that one call; tests/host/test_frames.py fails if it goes unused.
"""

import asyncio
import contextvars
import threading
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
from msgspec import Struct, field

from .frames import NO_RESPONSE, chain_of_base_http, generator_of, is_parked, plain_generator_in
from .holds import Hold, Holds

CLEAN_UP_SECONDS = 30.0


class AppRun(Struct, eq=False):
    _on_return: Callable[[BaseException | None], None] | None
    _scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    _shield: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    task: Any = None
    is_overdue: bool = False  # it was told to stop, and its grace is over
    error: BaseException | None = None
    may_clean_up: bool = True  # else every `await` is cancelled, also a background task's
    _is_spared: bool = False
    _is_cancelled_by_server: bool = False
    _endpoint_is_cut: bool = False
    _generator: Any = None
    _plain_generator: tuple[Any, Hold] | None = None
    _grace: asyncio.TimerHandle | None = None
    _context: contextvars.Context | None = None

    async def run(self, app: Callable[[], Awaitable[None]]) -> None:
        failure = None
        try:
            with self._scope, self._shield:
                await app()
                if self._generator is not None and is_parked(self._generator):
                    await self._generator.aclose()
        except BaseException as error:  # raised again in the server's task
            failure = None if self._endpoint_is_cut and str(error) == NO_RESPONSE else error
        self._context = contextvars.copy_context()
        self._returned(failure)

    def close_plain_generator(self) -> None:
        if self._plain_generator is not None:
            _close_in_a_thread(*self._plain_generator)

    def note_end(self, _: object = None) -> None:
        """Once its task is done: one that was cancelled before its first step has told nobody."""
        if not self.task.done():
            self.task.add_done_callback(self.note_end)
        elif self._on_return is not None:
            self._returned(asyncio.CancelledError())

    def _returned(self, error: BaseException | None) -> None:
        on_return, self._on_return = self._on_return, None
        if on_return is not None:
            self.error = error
            on_return(error)

    def pass_on_context(self) -> None:
        """Middleware outside us sees the app's context variables, as it would without us."""
        for variable, value in (self._context or {}).items():
            if variable.get(self) is not value:
                variable.set(value)

    # Stopping it

    def close_generators_at_the_end(self, holds: Holds) -> None:
        """Starlette leaves the `finally` of a stream that is cut at a `yield` to the collector."""
        *callers, endpoint = chain_of_base_http(self.task)
        generator = generator_of(endpoint)
        if callers and generator:  # else its sends come to us, where it is not cut
            self._generator = generator
        if self._plain_generator is None and (plain := plain_generator_in(generator)):
            self._plain_generator = plain, holds.pool_job()

    def cancel_after(
        self,
        grace: float,
        is_cleaning_up: Callable[[], bool] = bool,
        must_go_on: Callable[[], bool] = bool,
    ) -> None:
        def end_grace() -> None:
            if must_go_on():
                return
            self.is_overdue = True
            if is_cleaning_up():
                self._set_timer(CLEAN_UP_SECONDS, self.cancel)
            else:
                self.cancel()

        if not self._is_spared:
            self._set_timer(grace, end_grace)

    def cancel_for_the_server(self) -> None:
        self._is_cancelled_by_server = True
        self.cancel()

    def cancel(self) -> None:
        self.is_overdue = True
        if self.task.done():
            return
        if self.may_clean_up:
            self._set_timer(CLEAN_UP_SECONDS, self.cancel)
            *callers, endpoint = chain_of_base_http(self.task)
            if callers and not self._scope.cancel_called and self._cancel_alone(endpoint, callers):
                return
            _before_the_next_cancel(self.task, lambda: setattr(self._shield, "shield", True))
        self._shield.shield = False
        self._scope.cancel()

    def spare(self) -> None:
        """Its response has ended, and what it does now is background work."""
        self._is_spared = True
        if self._grace is not None:
            self._grace.cancel()
        if self.is_overdue and self.may_clean_up and not self._is_cancelled_by_server:
            self._shield.shield = True  # a thread may have kept our cancel from landing until now

    def _cancel_alone(self, endpoint: Any, callers: list[Any]) -> bool:
        """A BaseHTTPMiddleware that is cancelled cancels every `await` of the endpoint's clean-up.
        Returns whether the endpoint took it, which one in a thread does not."""
        _before_the_next_cancel(endpoint, lambda: setattr(self, "_endpoint_is_cut", True))
        for task in callers:
            task.cancel = lambda *_, **__: False
        self._scope.cancel()
        self._shield.shield = True
        for task in callers if self._endpoint_is_cut else (*callers, endpoint):
            del task.cancel
        return self._endpoint_is_cut

    def _set_timer(self, seconds: float, callback: Callable[[], None]) -> None:
        if self._grace is not None:
            self._grace.cancel()
        self._grace = self.task.get_loop().call_later(seconds, callback)


def _before_the_next_cancel(task: Any, callback: Callable[[], None]) -> None:
    def cancel(*arguments: object, **keywords: object) -> object:
        del task.cancel
        callback()
        return task.cancel(*arguments, **keywords)

    task.cancel = cancel


def _close_in_a_thread(generator: Any, hold: Hold) -> None:
    """Not a pool's, which may be full. What it raises is only printed, as at a collection."""

    def close() -> None:
        with hold:
            if not generator.gi_running:
                generator.close()

    run = contextvars.copy_context().run
    threading.Thread(target=run, args=(close,), name="admission-close", daemon=False).start()
