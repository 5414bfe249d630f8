"""The wiring: everything that lives from the app's start-up to its shutdown."""

import asyncio
import functools

import anyio
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from .. import workers
from ..admin.engine_metrics import with_our_metrics
from ..admin.leases import Leases
from ..admin.orders import Orders
from ..admin.routes import Admin
from ..admin.status import Status
from ..door import Door
from ..engines.link import EngineLink
from ..exchange.demand import Assessor
from ..exchange.exchange import Route
from ..exchange.inbound import BodyBudget
from ..exchange.live import Live
from ..exchange.shared import Shared
from ..gate.sharing import Sharing
from ..layers import inner_layer
from ..observe.log import FLUSH_SECONDS
from ..observe.record import MAX_TEXT
from ..observe.totals import Totals
from ..routes import WELL_KNOWN_INFERENCE, Routes, route_path
from ..stores.link import StoreLink
from ..threads import off_the_loop
from . import sigterm
from .configuration import Configuration
from .gpu import Gpu
from .sizing import build_gate, limits_of
from .started import announce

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

        self._door, self._link = self._make_door()
        gpu = self._gpu = Gpu(configuration, self._door, self._link)
        relief = gpu.relief
        self.shared = Shared(
            app=app,
            settings=settings,
            log=log,
            totals=Totals(),
            live=Live(min(settings.body_timeout, settings.send_timeout, settings.stall_warning)),
            door=self._door,
            budget=BodyBudget(settings.max_body, settings.max_buffered),
            assessor=Assessor(configuration.hooks.classify, log),
            engine=engine,
            memory=relief if engine.is_generic else None,
            cors=inner_layer(app, lambda layer: issubclass(layer, CORSMiddleware)),
        )
        self._leases = Leases(self._door, relief, log) if relief else None
        identity = workers.identity()
        orders = Orders(identity.server, self._door, self._leases, self._link)
        if gpu.evictor is not None:
            gpu.evictor.neighbours.protected = orders.lease_names
        status = Status(self.shared, identity, gpu.watch, gpu.evictor, self._leases, self._link)
        self._admin = Admin(status, orders)
        # It must not refer to us, or it would keep the app from being collected.
        self.stop_threads = functools.partial(_stop, gpu, self._link)

    async def start(self) -> None:
        self._engine.on_reading = lambda queue: self._door.step(
            functools.partial(self._door.gate.read_engine, queue)
        )
        await self._gpu.start()
        if self._link is not None:
            await asyncio.wrap_future(self._link.start())
        drains = self._settings.drain_on_sigterm and sigterm.listen(self._door)
        announce(self._configuration, self._engine, self._limits, self._routes, drains)

    async def stop(self) -> None:
        sigterm.stop_listening(self._door)
        if self._leases is not None:
            self._leases.release_all()
        self.stop_threads()
        with anyio.CancelScope(shield=True):
            if self._link is not None:
                await off_the_loop("leave", self._link.wait_until_left)
            await self.flush_log()

    async def flush_log(self) -> None:
        for request in list(self.shared.live.requests):
            request.write_owed_line()
        give_up = anyio.current_time() + FLUSH_SECONDS
        with anyio.CancelScope(shield=True):
            while not self.shared.log.flush(0) and anyio.current_time() < give_up:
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
        app, inner_path = self.shared.app, route_path(scope)
        if settings.admin_prefix != "off" and self._admin.route_of(scope):
            return self._admin
        if not self._engine.is_generic and (method, inner_path.rstrip("/")) == ("GET", "/metrics"):
            return with_our_metrics(app, self._admin.metrics, self.shared.log)
        if not self._gated.match(scope) or self._exempt.match(scope):
            return app
        mode = settings.on_disconnect
        if mode == "auto":
            named = settings.routes is not None or not self._engine.is_generic
            mode = "cancel" if named or _WELL_KNOWN.match(scope) else "wait"
        return Route(inner_path[:MAX_TEXT], mode)

    def _make_door(self) -> tuple[Door, StoreLink | None]:
        configuration, limits = self._configuration, self._limits
        permits = None if "max_concurrent" in limits.from_engine else limits.permits
        tokens = None if "token_budget" in limits.from_engine else limits.token_budget
        if (opened := configuration.open_store(permits, tokens)) is None:
            return Door(build_gate(configuration, self._engine, limits, None)), None
        store, member = opened
        sharing = Sharing(store.shares_memory, permits is not None, tokens is not None)
        door = Door(build_gate(configuration, self._engine, limits, sharing))
        fallback, processes = self._settings.shared_fallback, workers.declared_workers()
        return door, StoreLink(store, member, door, configuration.log, fallback, processes)


def _stop(*parts: Gpu | StoreLink | None) -> None:
    for part in filter(None, parts):
        part.stop()
