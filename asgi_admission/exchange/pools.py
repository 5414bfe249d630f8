"""The only wrappers around other people's code: the two ways into a thread pool.

Cancelling a task that awaits a thread returns while the thread runs on, and nothing tells when
it ends. So each job that is submitted from within a request is noted on that request.
"""

import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import anyio.to_thread

from .request import LiveRequest, current
from .work import Work


@functools.cache
def watch_thread_pools() -> None:
    submit: Callable[..., Future[Any]] = ThreadPoolExecutor.submit
    run_sync: Callable[..., Any] = anyio.to_thread.run_sync

    @functools.wraps(submit)
    def noting_submit(pool: ThreadPoolExecutor, /, *args: Any, **kwargs: Any) -> Future[Any]:
        future = submit(pool, *args, **kwargs)
        if isinstance(request := current.get(), LiveRequest):
            job = request.work.pool_job()
            future.add_done_callback(lambda _: job.release())
        return future

    @functools.wraps(run_sync)
    async def noting_run_sync(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not isinstance(request := current.get(), LiveRequest):
            return await run_sync(func, *args, **kwargs)
        return await run_sync(_as_pool_job, request.work, func, *args, **kwargs)

    ThreadPoolExecutor.submit = noting_submit  # type: ignore[method-assign, assignment]
    anyio.to_thread.run_sync = noting_run_sync  # type: ignore[assignment]


def _as_pool_job(work: Work, func: Callable[..., Any], *args: Any) -> Any:
    with work.pool_job():
        return func(*args)
