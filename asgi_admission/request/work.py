"""What a request has running, and so keeps its permit out: its app, its holds and its pool jobs.

Cancelling a task that awaits a thread returns while the thread runs on, and nothing tells when it
ends. So the two ways into a thread pool are wrapped, to note each job on the request that submitted
it. They are our only wrappers around other people's code.
"""

import asyncio
import concurrent.futures
import contextvars
import functools
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import anyio
import anyio.to_thread
from msgspec import Struct, field

from ..host.concurrency import cancels_of
from ..protocols.layers import (
    NO_RESPONSE,
    chain_of_base_http,
    generator_behind_base_http,
    is_parked,
)

CLEAN_UP_SECONDS = 30.0
Stop = Callable[[str], None]  # given the reason


def _nothing() -> None:
    pass


class Hold:
    """Keeps the permit until `release`, which any thread may call, any number of times."""

    def __init__(self, on_release: Callable[["Hold"], None] | None = None) -> None:
        self._on_release = on_release

    @property
    def is_live(self) -> bool:
        return self._on_release is not None

    def release(self) -> None:
        on_release, self._on_release = self._on_release, None
        if on_release is not None:
            on_release(self)

    def __enter__(self) -> "Hold":
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


class Holds(Struct, eq=False):
    _on_release: Callable[[], None]
    app_is_done: bool = False
    stopped: bool = False
    has_wsgi_thread: bool = False
    _pool_jobs_count: bool = False
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _holds: dict[Hold, Stop | None] = {}
    _pool_jobs: dict[Hold, Callable[[], bool]] = {}

    def hold(self, stop: Stop | None = None) -> Hold:
        """One with a `stop` is never ended for its owner, who is asked to stop instead."""
        return self._add_to(self._holds, stop)

    def pool_job(self, is_given_up: Callable[[], bool] = bool) -> Hold:
        """Counts only after `count_pool_jobs`. After a success it is background work, unless
        the app has given up waiting for it."""
        return self._add_to(self._pool_jobs, is_given_up)

    def count_pool_jobs(self) -> None:
        self._pool_jobs_count = True

    def end_holds(self, reason: str) -> bool:
        """Whether any was ended. A pool job cannot be."""
        holds = self._holds.copy()
        for hold, stop in holds.items():
            if stop is None:
                hold.release()
            else:
                stop(reason)
        return None in holds.values()

    def try_to_stop(self) -> bool:
        """True once, when the app is done and nothing is held.

        Later holds are inert, since the permit has gone."""
        with self._lock:
            jobs = self._pool_jobs.values()
            is_held = self._holds or any(self._pool_jobs_count or given_up() for given_up in jobs)
            if self.stopped or is_held or not self.app_is_done:
                return False
            self.stopped, self._on_release = True, _nothing  # no cycle is left for the collector
            return True

    def _add_to(self, holds: dict[Hold, Any], stop: object) -> Hold:
        with self._lock:
            if self.stopped:
                return Hold()
            hold = Hold(self._release)
            holds[hold] = stop
            return hold

    def _release(self, hold: Hold) -> None:
        with self._lock:
            self._holds.pop(hold, None)
            self._pool_jobs.pop(hold, None)
        if self.app_is_done:
            self._on_release()


current_holds: contextvars.ContextVar[Holds | None]
current_holds = contextvars.ContextVar("admission_holds", default=None)


class AppRun(Struct, eq=False):
    """The app's call, in a task of its own.

    `task.cancel()` returns while a `def` endpoint's thread runs on; an anyio cancel scope waits for
    it. With the app in its own task, the server's cancel can be turned into the second kind. But
    such a scope cancels every later `await` too, also those of the clean-up. So an inner scope
    shields the app again as soon as one cancel has been delivered.
    """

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
    _grace: asyncio.TimerHandle | None = None
    _context: contextvars.Context | None = None

    def start(self, loop: asyncio.AbstractEventLoop, call: Callable[[], Awaitable[None]]) -> None:
        self.task = loop.create_task(self._run(call))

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
            self._before_the_next_cancel(self.task, lambda: setattr(self._shield, "shield", True))
        self._shield.shield = False
        self._scope.cancel()

    def _cancel_alone(self, endpoint: Any, callers: list[Any]) -> bool:
        """A BaseHTTPMiddleware that is cancelled cancels every `await` of the endpoint's clean-up.
        Returns whether the endpoint took it, which one in a thread does not."""
        self._before_the_next_cancel(endpoint, lambda: setattr(self, "_endpoint_is_cut", True))
        for task in callers:
            task.cancel = lambda *_, **__: False
        self._scope.cancel()
        self._shield.shield = True
        for task in callers if self._endpoint_is_cut else (*callers, endpoint):
            del task.cancel
        return self._endpoint_is_cut

    @staticmethod
    def _before_the_next_cancel(task: Any, callback: Callable[[], None]) -> None:
        def cancel(*arguments: object, **keywords: object) -> object:
            del task.cancel
            callback()
            return task.cancel(*arguments, **keywords)

        task.cancel = cancel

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

    def note_generator(self) -> None:
        """If the stream is cancelled at a `yield`, nobody else will run its `finally`."""
        self._generator = generator_behind_base_http(self.task)

    def spare(self) -> None:
        """Its response has ended, and what it does now is background work."""
        self._is_spared = True
        if self._grace is not None:
            self._grace.cancel()
        if self.is_overdue and self.may_clean_up and not self._is_cancelled_by_server:
            self._shield.shield = True  # a thread may have kept our cancel from landing until now

    def _set_timer(self, seconds: float, callback: Callable[[], None]) -> None:
        if self._grace is not None:
            self._grace.cancel()
        self._grace = self.task.get_loop().call_later(seconds, callback)

    def note_end(self) -> None:
        """Once its task is done: one that was cancelled before its first step has told nobody."""
        if self._on_return is not None and self.task.done():
            self._returned(asyncio.CancelledError())

    def note_end_once_done(self) -> None:
        if self.task.done():
            self.note_end()
        else:
            self.task.add_done_callback(lambda _: self.note_end())

    def pass_on_context(self) -> None:
        """Middleware outside us sees the app's context variables, as it would without us."""
        for variable, value in (self._context or {}).items():
            if variable.get(self) is not value:
                variable.set(value)

    async def _run(self, call: Callable[[], Awaitable[None]]) -> None:
        try:
            with self._scope, self._shield:
                await call()
                if is_parked(self._generator):
                    await self._generator.aclose()
        except BaseException as error:  # raised again in the server's task
            self._context = contextvars.copy_context()
            is_ours = self._endpoint_is_cut and str(error) == NO_RESPONSE
            self._returned(None if is_ours else error)
        else:
            self._context = contextvars.copy_context()
            self._returned(None)

    def _returned(self, error: BaseException | None) -> None:
        on_return, self._on_return = self._on_return, None
        if on_return is not None:
            self.error = error
            on_return(error)


@functools.cache
def watch_thread_pools() -> None:
    from .context import current  # which imports this module

    submit: Callable[..., Future[Any]] = ThreadPoolExecutor.submit
    run_sync: Callable[..., Any] = anyio.to_thread.run_sync
    pool_that_pickles = getattr(concurrent.futures, "InterpreterPoolExecutor", ())  # since 3.14

    @functools.wraps(submit)
    def noting_submit(pool: ThreadPoolExecutor, /, *args: Any, **kwargs: Any) -> Future[Any]:
        if (holds := current_holds.get()) is None:
            return submit(pool, *args, **kwargs)
        holds.has_wsgi_thread |= any(type(a) is dict and "wsgi.input" in a for a in args)
        if not isinstance(pool, pool_that_pickles):
            args = (as_part_of, current.get(), *args)
        future, job = submit(pool, *args, **kwargs), holds.pool_job()

        def give_up() -> bool:
            if future.running():
                holds.count_pool_jobs()
            return Future.cancel(future)

        def ended(_: object) -> None:
            del future.cancel  # or the result would wait for the collector
            job.release()

        future.cancel = give_up  # type: ignore[method-assign]
        future.add_done_callback(ended)
        return future

    def as_part_of(request: Any, job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`run_in_executor` passes on no context, and the job may call the app again."""
        token = current.set(request)
        try:
            return job(*args, **kwargs)
        finally:
            current.reset(token)

    @functools.wraps(run_sync)
    async def noting_run_sync(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if (holds := current_holds.get()) is None:
            return await run_sync(func, *args, **kwargs)
        # Since anyio 4.17, a cancelled task stays in `run_sync` until the thread has returned.
        cancels = cancels_of(task := asyncio.current_task())

        def as_pool_job() -> Any:
            with holds.pool_job(lambda: cancels_of(task) > cancels):
                return func(*args)

        try:
            return await run_sync(as_pool_job, **kwargs)
        except asyncio.CancelledError:
            holds.count_pool_jobs()
            raise

    ThreadPoolExecutor.submit = noting_submit  # type: ignore[method-assign, assignment]
    anyio.to_thread.run_sync = noting_run_sync  # type: ignore[assignment]
