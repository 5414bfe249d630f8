"""What the app sees of its request."""

import asyncio
import functools
import inspect
import operator
import threading
from collections.abc import Awaitable, Callable
from contextvars import ContextVar, copy_context

from starlette.types import Scope

from ..host.concurrency import call_on
from ..host.holds import Hold, Holds, Stop
from ..protocols import tokens
from ..telemetry.log import Log

_LATE_HOLD = (
    "hold() was called after the request's permit had gone back, so it holds nothing. "
    "Take it before the response ends, or use admit()."
)


class AdmittedRequest:
    """The request that is being served. This class itself is the inert one: it never
    disconnects, and what it is told goes nowhere."""

    id: str | None = None
    disconnected: bool = False

    async def wait_disconnected(self) -> None:
        """Returns once `disconnected` is true. After a success it never does."""
        await asyncio.Event().wait()

    def on_disconnect(self, callback: Callable[[], object]) -> None:
        """Calls it once, on the event loop; or here and now if the client has already left."""

    def report(
        self,
        *,
        prompt_tokens: int | None = None,
        completion_tokens: int | None = None,
        reasoning_tokens: int | None = None,
        cached_tokens: int | None = None,
        finish_reason: str | None = None,
    ) -> None:
        """Exact figures for the log line. A later call replaces those that it names."""

    def hold(self) -> Hold:
        """Keeps the permit for a thread or job that outlives the response."""
        return Hold()


class LiveRequest(AdmittedRequest):
    def __init__(
        self, request_id: str, holds: Holds, log: Log, loop: asyncio.AbstractEventLoop, pool: object
    ) -> None:
        self.id = request_id
        self.pool = pool  # equal for all gates that count the same permits
        self.outer = current.get()  # that of another gate, if it has passed through one
        self.is_told = self.has_heard = False  # to stop
        self.reported: tokens.Usage | None = None
        self.holds = holds
        self._log = log
        self._loop = loop
        self._lock = threading.Lock()
        self._callbacks: dict[object, Callable[[], object]] = {}

    @property
    def disconnected(self) -> bool:  # type: ignore[override]
        self.has_heard |= self.is_told
        return self.is_told

    async def wait_disconnected(self) -> None:
        left, loop = asyncio.Event(), asyncio.get_running_loop()
        try:
            self._subscribe(left, lambda: call_on(loop, left.set))
            await left.wait()
            self.has_heard = True
        finally:
            with self._lock:
                self._callbacks.pop(left, None)

    def on_disconnect(self, callback: Callable[[], object]) -> None:
        # In the caller's context, so that `current_request()` works in it.
        self._subscribe(object(), functools.partial(copy_context().run, self._call, callback))

    def report(
        self,
        *,
        prompt_tokens: int | None = None,
        completion_tokens: int | None = None,
        reasoning_tokens: int | None = None,
        cached_tokens: int | None = None,
        finish_reason: str | None = None,
    ) -> None:
        counts = (prompt_tokens, completion_tokens, reasoning_tokens, cached_tokens)
        prompt, completion, reasoning, cached = map(self._count, counts)
        reason = tokens.finish_reason(finish_reason)
        if reason is None and finish_reason is not None:
            known = "stop, length, tool_calls, content_filter or abort"
            self._log.warn("bad_report", f"report() takes a finish_reason of {known}.")
        with self._lock:
            usage = tokens.Usage(prompt, completion, reasoning, cached, reason)
            self.reported = usage.over(self.reported) if self.reported else usage

    def hold(self) -> Hold:
        if not (hold := self.holds.hold()).is_live:
            self._log.warn("late_hold", _LATE_HOLD, on_stderr=True)
        return hold

    def turn_flag(self) -> None:
        with self._lock:
            self.is_told = True
            callbacks, self._callbacks = self._callbacks, {}
        for callback in callbacks.values():
            callback()

    def _subscribe(self, key: object, callback: Callable[[], object]) -> None:
        with self._lock:
            if not self.is_told:
                self._callbacks[key] = callback
                return
        callback()

    def _call(self, callback: Callable[[], object]) -> None:
        try:
            result = callback()
            if inspect.isawaitable(result):
                future = asyncio.run_coroutine_threadsafe(self._finish(result), self._loop)
                _async_callbacks.add(future)
                future.add_done_callback(_async_callbacks.discard)
        except Exception as error:
            self._callback_failed(error)

    async def _finish(self, result: Awaitable[object]) -> None:
        try:
            await result
        except Exception as error:
            self._callback_failed(error)

    def _callback_failed(self, error: Exception) -> None:
        self._log.warn("callback_failed", "An on_disconnect callback raised.", error)

    def _count(self, value: int | None) -> int | None:
        if value is None:
            return None
        try:
            count = tokens.first_count(int(operator.index(value)))  # also NumPy's and torch's
        except TypeError:
            count = None
        if count is None:
            self._log.warn("bad_report", "report() takes counts that are integers, 0 or more.")
        return count


_async_callbacks: set[object] = set()  # the loop keeps only weak references to tasks
_INERT = AdmittedRequest()
current: ContextVar[AdmittedRequest] = ContextVar("admission_request", default=_INERT)


def put_in_state(scope: Scope, request: AdmittedRequest) -> None:
    state = scope.setdefault("state", {})
    if "admission" in state and state["admission"] is not current.get():
        state = scope["state"] = dict(state)  # asgi-lifespan gives all requests the same one
    state["admission"] = request


def holding(
    request: object, pool: object = None, stop: Stop | None = None
) -> tuple[LiveRequest, Hold] | None:
    """A hold on the permit that it, or a request around it, still has: of that pool, or of any."""
    while isinstance(request, LiveRequest):
        if pool in (None, request.pool) and (hold := request.holds.hold(stop)).is_live:
            return request, hold
        request = request.outer
    return None


def current_request() -> AdmittedRequest:
    """The gated request that this code runs for; outside of one, an inert one."""
    return current.get()
