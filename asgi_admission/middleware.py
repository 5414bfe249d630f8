"""The ASGI entry."""

import asyncio
import concurrent.futures
import functools
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, overload

import anyio
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .admin.status import StatusReader
from .config.settings import SettingsError, unknown_variables
from .engines.link import EngineLink, find_engine
from .gpu.device import MemoryReading
from .gpu.reclaim import OnPressure
from .gpu.watch import HUNG_SECONDS, STARTING_PATIENCE
from .host.concurrency import running_future, running_loop
from .host.holds import Hold
from .host.layers import inner_layer, layers_of
from .request.classify import Classify
from .request.context import LiveRequest, current, holding, put_in_state
from .request.handler import Handler
from .request.response import is_last
from .request.services import Route, Services
from .request.websocket import Socket
from .runtime import Runtime
from .startup.checks import Configuration, Hooks
from .telemetry.log import tell_operator

_TWO_GATES = (
    "admit() was called before the app had started, so it made a gate of its own. What runs or "
    "waits there does not count here. Start such work in the app's lifespan."
)


class AdmissionMiddleware:
    """Admission control for an ASGI app. Every setting is a lower-case keyword."""

    # Type checkers need `app` to be positional for `add_middleware`. Older Starlettes name it.
    @overload
    def __init__(
        self,
        app: ASGIApp,
        /,
        *,
        classify: Classify | str | None = None,
        on_memory_pressure: OnPressure | None = None,
        memory_monitor: Callable[[], MemoryReading] | None = None,
        **settings: Any,
    ) -> None: ...

    @overload
    def __init__(self, *, app: ASGIApp, **keywords: Any) -> None: ...

    def __init__(  # type: ignore[misc]
        self,
        app: ASGIApp,
        *,
        classify: Classify | str | None = None,
        on_memory_pressure: OnPressure | None = None,
        memory_monitor: Callable[[], MemoryReading] | None = None,
        **settings: Any,
    ) -> None:
        self.app = app
        self.is_stand_in = False  # made by `admit()`, for a process that has none
        self._runtime: Runtime | None = None
        self._starting: concurrent.futures.Future[None] | None = None
        self._lock = threading.Lock()
        self._configuration: Configuration | SettingsError
        try:
            if isinstance(classify, str):  # the setting, as in a dump of `Settings`
                settings["classify"], classify = classify, None
            hooks = Hooks(classify, on_memory_pressure, memory_monitor)
            self._configuration = Configuration(settings, hooks)
        except SettingsError as error:
            # Starlette builds its middleware during the first call. Raising there would leave
            # the server up and answering 500; failing the lifespan stops it.
            if running_loop() is None:
                raise
            self._configuration = error
        for warning in unknown_variables():
            tell_operator(warning)
        if inner_layer(app, lambda layer: layer.__module__.startswith("litestar.middleware.")):
            _warn_of_litestar()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._lifespan(scope, receive, send)
        runtime = self._runtime or await self.started(scope)
        # Every request of the app pays for these lines, so they call as little as they can.
        key = scope.get("method", "WS"), scope.get("path", ""), scope.get("root_path", "")
        destination = runtime.destinations[key]
        if not isinstance(destination, Route):
            put_in_state(scope, current.get())
            return await destination(scope, receive, send)
        try:
            return await self._gated(runtime.services, destination, scope, receive, send)
        finally:
            if runtime.controller.terminating:  # the process may end at any moment
                await runtime.flush_log()

    def _gated(
        self, services: Services, route: Route, scope: Scope, receive: Receive, send: Send
    ) -> Awaitable[None]:
        # Through a call to its own app, or a second middleware, it may have its permit already.
        if held := holding(current.get(), services.pool):
            return self._with_its_permit(*held, scope, receive, send)
        if not services.engine.is_generic and services.engine.engine.is_own_request(scope):
            put_in_state(scope, current.get())
            return self.app(scope, receive, send)
        if scope["type"] == "websocket":
            return Socket(services, scope, receive, send).serve(route)
        return Handler(services, route, scope, receive, send).serve()

    async def _with_its_permit(
        self, request: LiveRequest, hold: Hold, scope: Scope, receive: Receive, send: Send
    ) -> None:
        async def releasing_send(message: Message) -> None:
            if is_last(message):
                hold.release()
            await send(message)

        put_in_state(scope, request)
        with hold:
            await self.app(scope, receive, releasing_send)

    async def _lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watching_send(message: Message) -> None:
            # Only now has the app's own start-up made its engine.
            if message["type"] == "lifespan.startup.complete":
                await self.started(scope)
                starting_up.pop(self, None)
            elif message["type"].startswith("lifespan.shutdown.") and (runtime := self._runtime):
                self._runtime = self._starting = None
                _started.pop(self, None)
                await runtime.stop()
            await send(message)

        await self._check_device(HUNG_SECONDS)
        if isinstance(error := self._configuration, SettingsError):
            await receive()
            await send({"type": "lifespan.startup.failed", "message": f"asgi-admission: {error}"})
            raise SettingsError(str(error))
        starting_up[self] = scope, asyncio.get_running_loop()
        try:
            await self.app(scope, receive, watching_send)
        finally:
            starting_up.pop(self, None)

    async def _check_device(self, patience: float) -> None:
        if isinstance(configuration := self._configuration, Configuration):
            try:
                await configuration.check_device(patience)
            except SettingsError as error:
                self._configuration = error

    async def started(self, scope: Scope) -> Runtime:
        """At the end of the start-up; without a lifespan, at the first request."""
        await self._check_device(STARTING_PATIENCE)
        if isinstance(configuration := self._configuration, SettingsError):
            raise SettingsError(str(configuration))
        while self._runtime is None:
            with self._lock:
                others, self._starting = self._starting, self._starting or running_future()
                starting = self._starting
            if others is not None:
                await asyncio.wrap_future(others)
                continue
            try:
                with anyio.CancelScope(shield=True):
                    self._runtime = await self._wire(configuration, scope.get("app", self.app))
            finally:
                self._starting = starting if self._runtime else None
                starting.set_result(None)
        return self._runtime

    async def _wire(self, configuration: Configuration, outer_app: object) -> Runtime:
        engine = EngineLink(find_engine(outer_app, self.app), configuration.log)
        # First, since SGLang then sets the SIGTERM handler that we have to chain to.
        await engine.connect()
        runtime = Runtime(self.app, configuration, engine)
        try:
            await runtime.start()
        except BaseException:
            runtime.stop_threads()
            raise
        weakref.finalize(self, runtime.stop_threads)  # for an app with no lifespan
        inner = [each for each in layers_of(self.app) if isinstance(each, AdmissionMiddleware)]
        runtime.admin.include(lambda: [each._runtime.admin for each in inner if each._runtime])
        if self.is_stand_in:
            _stand_ins.add(self)
            return runtime
        _started[self] = None
        if _stand_ins and configuration.settings.shared is None:
            configuration.log.warn("limits_not_shared", _TWO_GATES, on_stderr=True)
        return runtime


_started: weakref.WeakKeyDictionary[AdmissionMiddleware, None] = weakref.WeakKeyDictionary()
_stand_ins: weakref.WeakSet[AdmissionMiddleware] = weakref.WeakSet()
# Those whose app is in its own start-up, where it may already call `admit()`.
starting_up: dict[AdmissionMiddleware, tuple[Scope, asyncio.AbstractEventLoop]] = {}
if hasattr(os, "register_at_fork"):  # a child has none of a gate's threads
    os.register_at_fork(after_in_child=_started.clear)
    os.register_at_fork(after_in_child=_stand_ins.clear)
    os.register_at_fork(after_in_child=starting_up.clear)


def first_started() -> Runtime | None:
    """Of this process's middlewares that have not shut down."""
    return next(_runtimes(), None)


def _runtimes() -> Iterator[Runtime]:
    return (each._runtime for each in list(_started) if each._runtime)


def _outermost_status() -> StatusReader | None:
    """It counts those within it too."""
    statuses = [runtime.status for runtime in _runtimes()]
    return next((s for s in statuses if not any(s in other.inner() for other in statuses)), None)


def register_metrics(registry: Any) -> None:
    """Adds this process's metrics to a `prometheus_client` registry, before or after start-up."""
    from .admin.metrics import Deferred

    registry.register(Deferred(_outermost_status))


@functools.cache
def _warn_of_litestar() -> None:
    tell_operator(
        "WARNING: Litestar builds this middleware once for each route, so each has a limit of its "
        "own and there are no admin routes. Write instead: app = AdmissionMiddleware(Litestar(...))"
    )
