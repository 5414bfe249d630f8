"""The ASGI entry: lifespan, which requests are gated, and the wiring."""

import asyncio
import contextlib
import math
import threading
from importlib import metadata
from typing import Any, overload

import anyio
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from . import sigterm
from .engines.link import EngineLink, find_engine
from .exchange.demand import Assessor, Classify
from .exchange.door import Door, running_loop
from .exchange.exchange import Exchange, Mode
from .exchange.inbound import BodyBudget
from .exchange.request import current_request, put_in_state
from .exchange.shared import Shared
from .gate.rules import Rules
from .gate.scheduler import Gate
from .layers import declared_layer, inner_layer
from .observe.log import FLUSH_SECONDS, Log, tell_operator
from .observe.sinks import open_sink
from .routes import WELL_KNOWN_INFERENCE, Routes
from .settings import Settings, SettingsError, origins, unknown_variables

_DEFAULT_PERMITS = 8


class AdmissionMiddleware:
    """Admission control for an ASGI app. Every setting is a lower-case keyword."""

    # Type checkers need `app` to be positional for `add_middleware`. Older Starlettes name it.
    @overload
    def __init__(
        self, app: ASGIApp, /, *, classify: Classify | None = None, **settings: Any
    ) -> None: ...

    @overload
    def __init__(
        self, *, app: ASGIApp, classify: Classify | None = None, **settings: Any
    ) -> None: ...

    def __init__(self, app: ASGIApp, *, classify: Classify | None = None, **settings: Any) -> None:  # type: ignore[misc]
        self.app = app
        self._classify = classify
        self._keywords = settings
        self._bad_settings: SettingsError | None = None
        self._shared: Shared | None = None
        self._starting = threading.Lock()
        try:
            self._settings, self._log = configure(settings)
            if classify is not None and not callable(classify):
                raise SettingsError(f"The keyword classify is {classify!r}. It accepts a function.")
        except SettingsError as error:
            # Starlette builds its middleware during the first call. Raising there would leave
            # the server up and answering 500; failing the lifespan stops it.
            if running_loop() is None:
                raise
            self._bad_settings = error
        for warning in unknown_variables():
            tell_operator(warning)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._bad_settings is not None:
            await self._refuse_to_start(self._bad_settings, scope, receive, send)
        elif scope["type"] == "lifespan":
            await self._lifespan(scope, receive, send)
        elif scope["type"] == "http" and self._is_gated(shared := await self._start(scope), scope):
            try:
                await Exchange(shared, scope, receive, send, self._mode(shared, scope)).serve()
            finally:
                if shared.door.gate.draining:  # the process may end at any moment, by its signal
                    await self._flush_log()
        else:
            put_in_state(scope, current_request())
            await self.app(scope, receive, send)

    def _is_gated(self, shared: Shared, scope: Scope) -> bool:
        return (
            self._gated.match(scope)
            and not self._exempt.match(scope)
            and not shared.engine.engine.is_own_request(scope)
        )

    def _mode(self, shared: Shared, scope: Scope) -> Mode:
        if self._settings.on_disconnect != "auto":
            return self._settings.on_disconnect
        named = self._settings.routes is not None or shared.engine.engine.name != "generic"
        return "cancel" if named or _WELL_KNOWN.match(scope) else "wait"

    async def _refuse_to_start(
        self, error: SettingsError, scope: Scope, receive: Receive, send: Send
    ) -> None:
        if scope["type"] == "lifespan":
            await receive()
            await send({"type": "lifespan.startup.failed", "message": f"asgi-admission: {error}"})
        raise SettingsError(str(error))

    async def _lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watching_send(message: Message) -> None:
            # Only now has the app's own start-up made its engine.
            if message["type"] == "lifespan.startup.complete":
                await self._start(scope)
            elif message["type"].startswith("lifespan.shutdown."):
                if self._shared is not None:
                    sigterm.stop_listening(self._shared.door)
                await self._flush_log()
            await send(message)

        await self.app(scope, receive, watching_send)

    async def _start(self, scope: Scope) -> Shared:
        """At the end of the start-up; without a lifespan, at the first request."""
        if self._shared is not None:
            return self._shared
        with self._starting:
            if self._shared is not None:
                return self._shared
            shared = self._shared = self._wire(scope.get("app", self.app))
        with anyio.CancelScope(shield=True):
            await shared.engine.connect(shared.door.read_engine)
        self._size(shared)
        # After connecting, which is when SGLang sets the handler that we have to chain to.
        drains = self._settings.drain_on_sigterm and sigterm.listen(shared.door)
        self._log.emit("started", self._started_fields(shared, drains))
        return shared

    def _wire(self, outer_app: object) -> Shared:
        settings = self._settings
        engine = find_engine(outer_app, self.app)
        self._routes = engine.routes if settings.routes is None else settings.routes
        self._gated, self._exempt = Routes(self._routes), Routes(settings.exempt_routes)
        rules = Rules(
            max_queue=settings.max_queue,
            queue_timeout=settings.queue_timeout,
            starvation_timeout=settings.starvation_timeout,
            policy=settings.policy,
            token_budget=settings.token_budget,
            tenant_max_concurrent=settings.tenant_max_concurrent,
            tenant_weights=settings.tenant_weights or {},
        )
        base_http = declared_layer(outer_app, lambda layer: issubclass(layer, BaseHTTPMiddleware))
        return Shared(
            app=self.app,
            settings=settings,
            log=self._log,
            door=Door(Gate(rules, settings.max_concurrent or _DEFAULT_PERMITS)),
            budget=BodyBudget(settings.max_body, settings.max_buffered),
            assessor=Assessor(self._classify, self._log),
            engine=EngineLink(engine, self._log),
            cors=inner_layer(self.app, lambda layer: issubclass(layer, CORSMiddleware)),
            must_always_answer=base_http is not None,
        )

    def _size(self, shared: Shared) -> None:
        permits, capacity = shared.door.gate.permits, shared.engine.capacity
        if capacity is None:
            return
        shared.door.gate.resize(self._settings.max_concurrent or capacity.permits)
        if shared.engine.reads_queue:
            permits.reserve = max(2, math.ceil(capacity.share / 16))
            if capacity.kv_cache_tokens:
                all_caches = capacity.kv_cache_tokens * capacity.data_parallel_size
                permits.cache_tokens = all_caches // capacity.api_processes

    def _started_fields(self, shared: Shared, drains: bool) -> dict[str, object]:
        engine = shared.engine
        in_force = self._settings.model_dump() | {
            "max_concurrent": shared.door.gate.permits.limit,
            "routes": self._routes,
            "drain_on_sigterm": drains,
        }
        sources = origins(self._keywords)
        sources.setdefault("max_concurrent", "default")
        if engine.capacity is not None and self._settings.max_concurrent is None:
            sources["max_concurrent"] = "engine"
        if engine.engine.name != "generic" and self._settings.routes is None:
            sources["routes"] = "engine"
        if drains != self._settings.drain_on_sigterm:
            sources["drain_on_sigterm"] = "server"
        return {
            "version": _version(),
            "settings": in_force,
            "sources": sources,
            "engine": engine.describe(),
        }

    async def _flush_log(self) -> None:
        for write_line in list(self._shared.owed_lines if self._shared else ()):
            write_line()
        give_up = anyio.current_time() + FLUSH_SECONDS
        with anyio.CancelScope(shield=True):
            while not self._log.flush(0) and anyio.current_time() < give_up:
                await asyncio.sleep(0.002)


_WELL_KNOWN = Routes(WELL_KNOWN_INFERENCE)


def configure(keywords: dict[str, Any]) -> tuple[Settings, Log]:
    settings = Settings(**keywords)
    try:
        sink = open_sink(settings.log)
    except OSError as error:
        raise SettingsError(
            f"ADMISSION_LOG is {settings.log!r}, which cannot be opened: {error.strerror}. "
            f"It accepts {Settings.model_fields['log'].description}."
        ) from None
    return settings, Log(sink, settings.log_format)


def _version() -> str | None:
    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.version("asgi-admission")
    return None
