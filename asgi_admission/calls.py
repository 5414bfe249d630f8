"""`admit()`: a permit for work that has no request of its own."""

import asyncio
import concurrent.futures
import contextlib
import functools
import multiprocessing.util
import os
import threading
from collections.abc import Iterator
from contextvars import Context
from typing import Any

import anyio.from_thread
import anyio.to_thread
from starlette.routing import Router

from .host.concurrency import COUNTS_CANCELS, call_on, in_background, running_loop
from .host.holds import Hold, Stop
from .middleware import AdmissionMiddleware, first_started, starting_up
from .request.call import Call, Refused
from .request.classify import BAD_DEMAND, Demand, checked
from .request.context import AdmittedRequest, LiveRequest, current, holding
from .runtime import Runtime

_BLOCKED_LOOP_SECONDS = 1
_BRIEF_WAIT = 0.02
_lock = threading.Lock()


class _Admission:
    def __init__(self, demand: Demand, name: str) -> None:
        self._demand, self._name = demand, name
        self._call: Call | None = None
        self._hold: Hold | None = None
        self._task: asyncio.Task[Any] | None = None
        self._was_interrupted = False
        self._shared: LiveRequest | None = None
        self.stopped_for: str | None = None

    async def __aenter__(self) -> AdmittedRequest:
        loop = asyncio.get_running_loop()
        if request := self._share_a_permit(lambda why: call_on(loop, lambda: self._stop(why))):
            self._task = asyncio.current_task()
            return request
        call = self._begin()
        self._serving: Any = Context().run(loop.create_task, _serve(call))
        try:
            request = await asyncio.wrap_future(call.admitted)
        except BaseException as error:
            call.leave(error)
            raise
        if request.is_told:  # between its grant and now
            call.leave(None)
            raise Refused(call.stopped_for or "cancelled")
        self._task = asyncio.current_task()
        request.on_disconnect(lambda: call_on(loop, self._interrupt))
        return self._enter(request)

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        task, self._task = self._task, None
        is_ours = self._was_interrupted and not (COUNTS_CANCELS and task and task.uncancel())
        if (call := self._exit(error)) and not isinstance(error, GeneratorExit):
            await asyncio.wait([self._serving])  # so that its permit is back
        if is_ours and isinstance(error, asyncio.CancelledError):
            raise Refused((call or self).stopped_for or "cancelled") from error

    def __enter__(self) -> AdmittedRequest:
        if request := self._share_a_permit(lambda _: None):
            return request
        if running_loop() is not None:
            raise RuntimeError("`with admit()` would block the event loop. Use `async with`.")
        call = self._begin()
        with _lock:
            loop = _loop_for_threads(os.getpid())
        self._serving = Context().run(asyncio.run_coroutine_threadsafe, _serve(call), loop)
        try:
            if not concurrent.futures.wait([call.admitted], _BRIEF_WAIT).done:
                with _an_extra_thread_in_the_pool():
                    concurrent.futures.wait([call.admitted])
            return self._enter(call.admitted.result())
        except BaseException as error:
            call.leave(error)
            raise

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._exit(error):
            concurrent.futures.wait([self._serving])

    def _share_a_permit(self, stop: Stop) -> LiveRequest | None:
        if self._call is not None or self._hold is not None:
            raise RuntimeError("What admit() returns is for one block. Call it again.")
        self._shared, self._hold = holding(current.get(), stop=stop) or (None, None)
        return self._shared

    def _begin(self) -> Call:
        self._call = Call(self._demand, self._name)
        return self._call

    def _enter(self, request: LiveRequest) -> LiveRequest:
        self._outside = current.get()
        current.set(request)
        return request

    def _stop(self, reason: str) -> None:
        """It has outlived its request. Within the app's own call, it is cancelled with that."""
        if self._shared and self._shared.holds.app_is_done and not self.stopped_for:
            self.stopped_for = reason
            self._interrupt()

    def _interrupt(self) -> None:
        self._was_interrupted = self._task is not None and self._task.cancel()

    def _exit(self, error: BaseException | None) -> Call | None:
        if self._hold is not None:
            self._hold.release()
        if self._call is not None:
            # Not by a token: a generator may be resumed in another context than it began in.
            current.set(self._outside)
            self._call.leave(error)
        return self._call


def admit(demand: Demand | None = None, *, name: str = "call") -> _Admission:
    """Waits for a permit, and keeps it for the block: `async with`, or `with` in a thread.

    Raises `Refused`. Within a request that still has its permit, it holds that one.
    """
    if not isinstance(demand, Demand | None):
        raise TypeError(f"admit() takes a Demand or None, not {type(demand).__name__}.")
    usable, is_whole = checked(demand or Demand())
    if not is_whole:
        raise ValueError(BAD_DEMAND)
    return _Admission(usable, str(name))


@contextlib.contextmanager
def _an_extra_thread_in_the_pool() -> Iterator[None]:
    """Waiters could take all of anyio's threads, which those that have the permits need."""

    def add(threads: int) -> None:
        anyio.to_thread.current_default_thread_limiter().total_tokens += threads

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(RuntimeError):  # this thread is none of anyio's
            anyio.from_thread.run_sync(add, 1)
            stack.callback(anyio.from_thread.run_sync, add, -1)
        yield


async def _serve(call: Call) -> None:
    try:
        runtime = first_started() or await _start_a_gate()
    except Exception as error:
        call.admitted.set_exception(error)
    else:
        await call.serve(runtime.services)
        if first_started() is None:  # a worker process may end without its exit handlers
            await runtime.flush_log()


async def _start_a_gate() -> Runtime:
    for middleware, (scope, loop) in list(starting_up.items()):
        # On the server's loop, since only that can hear SIGTERM; unless it is waiting for us.
        start = asyncio.run_coroutine_threadsafe(middleware.started(scope), loop)
        await asyncio.wait([asyncio.wrap_future(start)], timeout=_BLOCKED_LOOP_SECONDS)
        return await middleware.started(scope)
    with _lock:
        own = _own_middleware(os.getpid())
    runtime = await own.started({})
    _leave_at_exit(runtime, os.getpid())
    return runtime


@functools.cache
def _leave_at_exit(runtime: Runtime, pid: int) -> None:
    """Or the store would count this process, and maybe its last permit, until they expire."""
    multiprocessing.util.Finalize(None, runtime.leave_store, exitpriority=0)  # children's atexit


@functools.cache
def _own_middleware(pid: int) -> AdmissionMiddleware:
    """For a process that has none. It leaves the program's signals alone."""
    middleware = AdmissionMiddleware(Router(), drain_on_sigterm=False)
    middleware.is_stand_in = True
    return middleware


@functools.cache
def _loop_for_threads(pid: int) -> asyncio.AbstractEventLoop:
    """Not the server's, which the waiting thread may be keeping from turning."""
    loop = asyncio.new_event_loop()
    in_background("calls", loop.run_forever)
    return loop
