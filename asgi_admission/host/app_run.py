"""One call of the app, in a task of its own, and how it is cancelled.

An anyio cancel scope would cancel every later `await` too, also those of the clean-up. A plain
`task.cancel()` comes once, but breaks into what the app has shielded, such as the wait for a `def`
endpoint's thread. So the task is cancelled, but only at an `await` that is not shielded.
"""

import asyncio
import contextvars
import threading
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import Struct

from .frames import (
    NO_RESPONSE,
    awaited_by,
    chain_of_base_http,
    generator_of,
    groups_around_the_shield,
    is_parked,
    is_shielded,
    plain_generator_in,
)
from .holds import Hold, Holds

CLEAN_UP_SECONDS = 30.0


class AppRun(Struct, eq=False):
    _on_return: Callable[[BaseException | None], None] | None
    task: Any = None
    is_overdue: bool = False  # it was told to stop, and its grace is over
    error: BaseException | None = None
    may_clean_up: bool = True  # else every `await` is cancelled, also a background task's
    _has_begun: bool = False
    _is_spared: bool = False
    _is_cancelled_by_server: bool = False
    _owes_a_cancel: bool = False
    _was_cut: bool = False
    _generator: Any = None
    _plain_generator: tuple[Any, Hold] | None = None
    _grace: asyncio.Handle | None = None
    _context: contextvars.Context | None = None

    async def run(self, app: Callable[[], Awaitable[None]]) -> None:
        failure, self._has_begun = None, True
        try:
            await app()
            if self._generator is not None and is_parked(self._generator):
                await self._generator.aclose()
        except BaseException as error:  # raised again in the server's task, unless it is our doing
            is_cancel = isinstance(error, asyncio.CancelledError)
            if not (self._was_cut and (is_cancel or str(error) == NO_RESPONSE)):
                failure = error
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
        if self.task.done() or self._owes_a_cancel:
            return
        # A BaseHTTPMiddleware that is cancelled cancels every `await` of its endpoint's clean-up.
        is_gentle = self.may_clean_up and not self._was_cut
        self._owes_a_cancel = True
        self._deliver(chain_of_base_http(self.task)[-1] if is_gentle else self.task)

    def spare(self) -> None:
        """Its response has ended, and what it does now is background work."""
        self._is_spared = True
        if self._grace is not None:
            self._grace.cancel()
        if self._owes_a_cancel and self.may_clean_up and not self._is_cancelled_by_server:
            self._owes_a_cancel = False  # a thread has kept it from landing until now

    def _deliver(self, target: asyncio.Task[Any]) -> None:
        target = self.task if target.done() else target
        if target.done() or not self._owes_a_cancel:
            return
        loop, awaited = target.get_loop(), awaited_by(target)
        has_a_result = awaited is not None and awaited.done()  # which would be lost
        if has_a_result or target is asyncio.current_task() or not self._has_begun:
            loop.call_soon(self._deliver, target)
        elif is_shielded(target):
            for scope in groups_around_the_shield(target):  # it may be waiting for their children
                scope.cancel()
            after_its_step = loop.call_soon if awaited is None else awaited.add_done_callback
            after_its_step(lambda *_: self._deliver(target))
        else:
            target.cancel()
            self._was_cut, self._owes_a_cancel = True, False
            if self.may_clean_up:
                self._set_timer(CLEAN_UP_SECONDS, self.cancel)
            else:
                loop.call_soon(self.cancel)

    def _set_timer(self, seconds: float, callback: Callable[[], None]) -> None:
        """The callback comes after the tasks that are awake by then, which uvloop would pass:
        while the loop was blocked, the app had no turn in which to hear the disconnect."""
        loop = self.task.get_loop()

        def join_the_ready() -> None:
            self._grace = loop.call_soon(callback)

        if self._grace is not None:
            self._grace.cancel()
        self._grace = loop.call_later(seconds, join_the_ready)


def _close_in_a_thread(generator: Any, hold: Hold) -> None:
    """Not a pool's, which may be full. What it raises is only printed, as at a collection."""

    def close() -> None:
        with hold:
            if not generator.gi_running:
                generator.close()

    run = contextvars.copy_context().run
    threading.Thread(target=run, args=(close,), name="admission-close", daemon=False).start()
