"""What keeps a request's permit out beside its app: its holds, and its jobs in thread pools.

Cancelling a task that awaits a thread can return while the thread runs on, and nothing tells when
it ends. So the two ways into a thread pool are wrapped, to note each job on the request that
submitted it.
"""

import asyncio
import concurrent.futures
import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

import anyio.to_thread
from msgspec import Struct, field

from .concurrency import cancels_of

Stop = Callable[[str], None]  # given the reason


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
    _on_release: Callable[[], None] | None  # None once the work has stopped
    app_is_done: bool = False
    # After a success, a pool job is background work, unless the app has given up waiting for it.
    pool_jobs_count: bool = False
    has_wsgi_thread: bool = False
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _holds: dict[Hold, Stop | None] = {}
    _pool_jobs: dict[Hold, Callable[[], bool]] = {}

    def hold(self, stop: Stop | None = None) -> Hold:
        """One with a `stop` is never ended for its owner, who is asked to stop instead."""
        return self._add_to(self._holds, stop)

    def pool_job(self, is_given_up: Callable[[], bool] = bool) -> Hold:
        return self._add_to(self._pool_jobs, is_given_up)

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
            if self._on_release is None or self._holds or not self.app_is_done:
                return False
            for is_given_up in self._pool_jobs.values():
                if self.pool_jobs_count or is_given_up():
                    return False
            self._on_release = None
            return True

    def _add_to(self, holds: dict[Hold, Any], value: object) -> Hold:
        with self._lock:
            if self._on_release is None:
                return Hold()
            hold = Hold(self._release)
            holds[hold] = value
            return hold

    def _release(self, hold: Hold) -> None:
        with self._lock:
            self._holds.pop(hold, None)
            self._pool_jobs.pop(hold, None)
        if self.app_is_done and (on_release := self._on_release):
            on_release()


@functools.cache
def watch_thread_pools(current: ContextVar[Any]) -> None:
    """`current` gives the request that is being served. One with a permit has `holds`."""
    submit: Callable[..., Future[Any]] = ThreadPoolExecutor.submit
    run_sync: Callable[..., Any] = anyio.to_thread.run_sync
    pool_that_pickles = getattr(concurrent.futures, "InterpreterPoolExecutor", ())  # since 3.14

    @functools.wraps(submit)
    def noting_submit(pool: ThreadPoolExecutor, /, *args: Any, **kwargs: Any) -> Future[Any]:
        if (holds := getattr(current.get(), "holds", None)) is None:
            return submit(pool, *args, **kwargs)
        holds.has_wsgi_thread |= any(type(a) is dict and "wsgi.input" in a for a in args)
        if not isinstance(pool, pool_that_pickles):
            args = (as_part_of, current.get(), *args)
        future, job = submit(pool, *args, **kwargs), holds.pool_job()

        def give_up() -> bool:
            holds.pool_jobs_count |= future.running()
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
        if (holds := getattr(current.get(), "holds", None)) is None:
            return await run_sync(func, *args, **kwargs)
        # Since anyio 4.17, a cancelled task stays in `run_sync` until the thread has returned.
        cancels = cancels_of(task := asyncio.current_task())

        def as_pool_job() -> Any:
            with holds.pool_job(lambda: cancels_of(task) > cancels):
                return func(*args)

        try:
            return await run_sync(as_pool_job, **kwargs)
        except asyncio.CancelledError:
            holds.pool_jobs_count = True
            raise

    ThreadPoolExecutor.submit = noting_submit  # type: ignore[method-assign, assignment]
    anyio.to_thread.run_sync = noting_run_sync  # type: ignore[assignment]
