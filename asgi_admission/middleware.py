"""The ASGI entry."""

import asyncio
import concurrent.futures
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, overload

import anyio
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .config.settings import SettingsError, unknown_variables
from .engines.link import EngineLink, find_engine
from .gpu.device import MemoryReading
from .gpu.reclaim import OnPressure
from .gpu.watch import HUNG_SECONDS, STARTING_PATIENCE
from .process.concurrency import running_future, running_loop
from .protocols.layers import inner_layer
from .request.classify import Classify
from .request.context import current, put_in_state
from .request.handler import Handler, Route
from .runtime import Runtime
from .startup import Configuration, Hooks
from .telemetry.log import tell_operator


class AdmissionMiddleware:
    """Admission control for an ASGI app. Every setting is a lower-case keyword."""

    # Type checkers need `app` to be positional for `add_middleware`. Older Starlettes name it.
    @overload
    def __init__(
        self,
        app: ASGIApp,
        /,
        *,
        classify: Classify | None = None,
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
        classify: Classify | None = None,
        on_memory_pressure: OnPressure | None = None,
        memory_monitor: Callable[[], MemoryReading] | None = None,
        **settings: Any,
    ) -> None:
        self.app = app
        self._runtime: Runtime | None = None
        self._starting: concurrent.futures.Future[None] | None = None
        self._lock = threading.Lock()
        self._configuration: Configuration | SettingsError
        try:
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
        runtime = self._runtime
        if runtime is not None and scope["type"] == "http":
            # Every request of the app pays for these lines, so they call as little as they can.
            key = scope["method"], scope["path"], scope.get("root_path", "")
            destination = runtime.destinations.get(key) or runtime.find_destination(*key)
        elif scope["type"] == "lifespan":
            return await self._lifespan(scope, receive, send)
        elif runtime is None:
            await self._start(scope)
            return await self(scope, receive, send)
        else:
            destination = self.app
        if isinstance(destination, Route):
            services = runtime.services
            if services.engine.is_generic or not services.engine.engine.is_own_request(scope):
                handler = Handler(services, destination, scope, receive, send)
                try:
                    return await handler.serve()
                finally:
                    if services.controller.terminating:  # the process may end at any moment
                        await runtime.flush_log()
            destination = self.app
        put_in_state(scope, current.get())
        return await destination(scope, receive, send)

    async def _lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watching_send(message: Message) -> None:
            # Only now has the app's own start-up made its engine.
            if message["type"] == "lifespan.startup.complete":
                await self._start(scope)
            elif message["type"].startswith("lifespan.shutdown.") and (runtime := self._runtime):
                self._runtime = self._starting = None
                await runtime.stop()
            await send(message)

        await self._check_device(HUNG_SECONDS)
        if isinstance(error := self._configuration, SettingsError):
            await receive()
            await send({"type": "lifespan.startup.failed", "message": f"asgi-admission: {error}"})
            raise SettingsError(str(error))
        await self.app(scope, receive, watching_send)

    async def _check_device(self, patience: float) -> None:
        if isinstance(configuration := self._configuration, Configuration):
            try:
                await configuration.check_device(patience)
            except SettingsError as error:
                self._configuration = error

    async def _start(self, scope: Scope) -> None:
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
        return runtime


@functools.cache
def _warn_of_litestar() -> None:
    tell_operator(
        "WARNING: Litestar builds this middleware once for each route, so each has a limit of its "
        "own and there are no admin routes. Write instead: app = AdmissionMiddleware(Litestar(...))"
    )
