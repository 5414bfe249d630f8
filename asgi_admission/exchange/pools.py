"""The one wrapper around the standard library: `ThreadPoolExecutor.submit`.

Cancelling `asyncio.to_thread` or `run_in_executor` returns while the thread runs on, and nothing
tells when it ends. So each job submitted from within a request is noted on that request.
"""

import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

from .work import Work

current_work: ContextVar[Work | None] = ContextVar("admission_work", default=None)


@functools.cache
def watch_thread_pools() -> None:
    submit: Callable[..., Future[Any]] = ThreadPoolExecutor.submit

    @functools.wraps(submit)
    def noting_submit(pool: ThreadPoolExecutor, /, *args: Any, **kwargs: Any) -> Future[Any]:
        future = submit(pool, *args, **kwargs)
        if (work := current_work.get()) is not None:
            job = work.pool_job()
            future.add_done_callback(lambda _: job.release())
        return future

    ThreadPoolExecutor.submit = noting_submit  # type: ignore[method-assign, assignment]
