"""Builds the parts from the settings, and starts and stops them."""

import asyncio
import functools
import time

import anyio
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from .admin.commands import Commands
from .admin.engine_metrics import with_our_metrics
from .admin.leases import Leases
from .admin.routes import Admin
from .admin.status import Status
from .config.routes import WELL_KNOWN_INFERENCE, Routes, route_path
from .controller import Controller
from .engines.link import EngineLink
from .gpu.watch import Threads
from .gpu.wiring import Gpu
from .process import sigterm, workers
from .process.concurrency import clock_of, off_the_loop
from .protocols.layers import inner_layer
from .request.classify import Assessor
from .request.handler import Route
from .request.receive import BodyBudget
from .request.services import Live, Services
from .scheduler.sharing import Sharing
from .startup import Configuration, announce, build_gate, limits_of
from .stores.link import StoreLink
from .telemetry.log import FLUSH_SECONDS
from .telemetry.record import MAX_TEXT, Totals

_WELL_KNOWN = Routes(WELL_KNOWN_INFERENCE)
_REMEMBERED_PATHS = 1024
_LONGEST_REMEMBERED_PATH = 256


class Runtime:
    def __init__(self, app: ASGIApp, configuration: Configuration, engine: EngineLink) -> None:
        settings, log = configuration.settings, configuration.log
        self._configuration, self._settings, self._engine = configuration, settings, engine
        self._limits = limits_of(configuration, engine)
        self._routes = engine.engine.routes if settings.routes is None else settings.routes
        self._gated, self._exempt = Routes(self._routes), Routes(settings.exempt_routes)
        self.destinations: dict[tuple[str, str, str], Route | ASGIApp] = {}

        self.controller, self._link = self._make_controller()
        gpu = self._gpu = Gpu(
            configuration.device,
            configuration.consumers,
            configuration.hooks.on_memory_pressure,
            self.controller,
            log,
        )
        if self._link is not None and gpu.watch is not None:
            self._link.cards = gpu.watch.cards
        if self._link is not None and gpu.evictor is not None:
            gpu.evictor.turn = self._link.store.eviction_turn
        reclaimer = gpu.reclaimer
        self.services = Services(
            app=app,
            settings=settings,
            log=log,
            now=self.controller.now,
            totals=Totals(),
            live=Live(
                self.controller.now,
                min(settings.body_timeout, settings.send_timeout, settings.stall_warning),
            ),
            controller=self.controller,
            budget=BodyBudget(settings.max_body, settings.max_buffered),
            assessor=Assessor(configuration.hooks.classify, log),
            engine=engine,
            memory=reclaimer if engine.is_generic else None,
            cors=inner_layer(app, lambda layer: issubclass(layer, CORSMiddleware)),
        )
        self._leases = Leases(self.controller, reclaimer, log) if reclaimer else None
        identity = workers.identity()
        commands = Commands(identity.server, self.controller, self._leases, self._link)
        if gpu.evictor is not None:
            gpu.evictor.neighbours.protected = commands.lease_names
        status = Status(self.services, identity, gpu.watch, gpu.evictor, self._leases, self._link)
        self._admin = Admin(status, commands)
        # It must not refer to us, or it would keep the app from being collected.
        self.stop_threads = functools.partial(_stop, gpu.threads, self._link)

    async def start(self) -> None:
        self._engine.on_reading = lambda queue: self.controller.step(
            functools.partial(self.controller.gate.read_engine, queue)
        )
        device = functools.cache(lambda: self._configuration.device or open_device("nvml"))
        self._engine.start(self.controller, lambda: device().sample().reading)
        await self._gpu.start()
        if self._link is not None:
            await asyncio.wrap_future(self._link.start())
        drains = self._settings.drain_on_sigterm and sigterm.listen(self.controller)
        announce(self._configuration, self._engine, self._limits, self._routes, drains)

    async def stop(self) -> None:
        sigterm.stop_listening(self.controller)
        self._engine.stop()
        if self._leases is not None:
            self._leases.release_all()
        self._gpu.stop()
        self.stop_threads()
        with anyio.CancelScope(shield=True):
            if self._link is not None:
                await off_the_loop("leave", self._link.wait_until_left)
            await self.flush_log()

    async def flush_log(self) -> None:
        for request in list(self.services.live.requests):
            request.write_owed_line()
        give_up = time.monotonic() + FLUSH_SECONDS  # the log's thread knows no other clock
        with anyio.CancelScope(shield=True):
            while not self.services.log.flush(0) and time.monotonic() < give_up:
                await asyncio.sleep(0.002)

    def find_destination(self, method: str, path: str, root_path: str) -> Route | ASGIApp:
        """A gated route, or whoever else serves the request. It is kept in `destinations`."""
        destination = self._destination(method, path, root_path)
        if len(self.destinations) >= _REMEMBERED_PATHS:
            self.destinations.clear()
        if len(method) + len(path) + len(root_path) <= _LONGEST_REMEMBERED_PATH:
            self.destinations[method, path, root_path] = destination
        return destination

    def _destination(self, method: str, path: str, root_path: str) -> Route | ASGIApp:
        scope, settings = {"method": method, "path": path, "root_path": root_path}, self._settings
        app, inner_path = self.services.app, route_path(scope)
        if settings.admin_prefix != "off" and self._admin.route_of(scope):
            return self._admin
        app = self._engine.around(method, inner_path, app)
        if not self._engine.is_generic and (method, inner_path.rstrip("/")) == ("GET", "/metrics"):
            return with_our_metrics(app, self._admin.metrics, self.services.log)
        if not self._gated.match(scope) or self._exempt.match(scope):
            return app
        mode = settings.on_disconnect
        if mode == "auto":
            named = settings.routes is not None or not self._engine.is_generic
            can_stop = workers.litserve_index() is None  # nothing stops LitServe's workers
            mode = "cancel" if can_stop and (named or _WELL_KNOWN.match(scope)) else "wait"
        return Route(inner_path[:MAX_TEXT], mode)

    def _make_controller(self) -> tuple[Controller, StoreLink | None]:
        configuration, limits = self._configuration, self._limits
        clock = clock_of(asyncio.get_running_loop())
        permits = None if "max_concurrent" in limits.from_engine else limits.permits
        tokens = None if "token_budget" in limits.from_engine else limits.token_budget
        if (opened := configuration.open_store()) is None:
            return Controller(build_gate(configuration, self._engine, limits, None), clock), None
        store, member = opened
        sharing = Sharing(store.shares_memory, permits is not None, tokens is not None)
        controller = Controller(build_gate(configuration, self._engine, limits, sharing), clock)
        fallback, processes = self._settings.shared_fallback, workers.declared_workers()
        return controller, StoreLink(
            store, member, controller, configuration.log, fallback, processes
        )


def _stop(*parts: Threads | StoreLink | None) -> None:
    for part in filter(None, parts):
        part.stop()
