"""Builds the parts from the settings, and starts and stops them."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Callable

import anyio
from starlette.types import ASGIApp

from .admin.commands import Commands
from .admin.leases import Leases
from .admin.routes import Admin
from .admin.status import StatusReader
from .admin.worker import RejectedChange
from .config import reload
from .config.classes import Classifier
from .config.settings import PREFIX, Settings, SettingsError
from .config.warnings import without_effect
from .controller import Controller
from .destinations import Destinations
from .engines.link import EngineLink
from .gate.memory import Memory
from .gate.rules import Rules
from .gate.sharing import Sharing
from .gpu.device import open_device
from .gpu.wiring import GpuParts
from .host import sigterm, workers
from .host.concurrency import Threads, clock_of, off_the_loop
from .host.holds import watch_thread_pools
from .request.classify import Assessor
from .request.context import current
from .request.cors import Cors
from .request.live import Live
from .request.receive import BodyBudget
from .request.services import Charge, Services
from .startup.announce import announce
from .startup.checks import Configuration
from .startup.rules import rules_of, with_pauses
from .stores.link import StoreLink
from .telemetry.log import FLUSH_SECONDS
from .telemetry.totals import Totals

_CACHE_MISSES = (
    "Prompts that should have been in the prefix cache were not, so nothing is held for it now. "
    "Probably the chat template or the client rewrites the beginning of each turn: it moves a "
    "later system message to the top, prints the time, or drops earlier reasoning."
)
_READ_FILE_EVERY = 0.4
_AGREE_ON_SECRET_EVERY = 10


class Runtime:
    def __init__(self, app: ASGIApp, configuration: Configuration, engine: EngineLink) -> None:
        settings, log = configuration.settings, configuration.log
        self._configuration, self._engine = configuration, engine
        self.routes = engine.engine.routes if settings.routes is None else settings.routes

        self.controller, link = self._make_controller()
        warn_of_misses = functools.partial(log.warn, "cache_misses", _CACHE_MISSES)
        self.controller.limits.conversations.on_misses = warn_of_misses
        hook = configuration.hooks.on_memory_pressure
        self._threads = threads = Threads()
        device, consumers = configuration.device, configuration.consumers
        gpu = GpuParts(device, consumers, hook, self.controller, log, threads)
        self._link, self._gpu = link, gpu
        if link is not None and gpu.watch is not None:
            link.cards = gpu.watch.cards
        if link is not None and gpu.evictor is not None:
            gpu.evictor.turn = link.store.eviction_turn
        self.services = Services(
            app=app,
            settings=settings,
            classifier=Classifier(settings),
            pool=(settings.shared, settings.pool) if link else object(),
            log=log,
            now=self.controller.now,
            totals=Totals(),
            live=Live(self.controller.now, _shortest_timeout(settings)),
            controller=self.controller,
            budget=BodyBudget(settings.max_body, settings.max_buffered, settings.body_timeout),
            assessor=Assessor(configuration.hooks.classify, log),
            engine=engine,
            memory=gpu.reclaimer if engine.is_generic else None,
            cors=Cors(app),
            charge=self._charge_for(settings),
        )
        self._leases = Leases(self.controller, gpu.reclaimer, log) if gpu.reclaimer else None
        identity = workers.identity()
        self._commands = Commands(identity.server, self.services, self._leases, link)
        self._commands.on_pause = self._resize
        if gpu.evictor is not None:
            gpu.evictor.neighbours.protected = self._commands.lease_names
        self.status = StatusReader(
            self.services, self.routes, identity, gpu.watch, gpu.evictor, self._leases, link
        )
        self.admin = Admin(self.status, self._commands)
        self.destinations = Destinations(self.services, self.admin, self.routes)
        # It must not refer to us, or it would keep the app from being collected.
        stops = (threads.stop, link.stop) if link else (threads.stop,)
        self.stop_threads = functools.partial(_call_all, stops)

    async def start(self) -> None:
        configuration, controller = self._configuration, self.controller
        settings = self.services.settings
        self._watch_threads(settings)
        device = functools.cache(lambda: configuration.device or open_device("nvml"))
        self._engine.start(controller, lambda: device().sample().reading, self._resize)
        await self._gpu.start()
        if self._link is not None:
            await asyncio.wrap_future(self._link.start())
            await off_the_loop("secret", self._agree_on_secret)
            self._threads.repeat("secret", self._agree_on_secret)
        if settings.config is not None:
            self._watcher = reload.Watcher(settings.config, configuration.keywords)
            self._threads.repeat("config", self._read_file)
        drains = settings.drain_on_sigterm and sigterm.listen(controller)
        rules, app = controller.gate.rules, self.services.app
        announce(configuration, self._engine, rules, app, self.routes, drains)

    def _agree_on_secret(self) -> float:
        """So that all workers give a tenant the same pseudonym, and count it as one. A store can
        be down at the start, or lose its data."""
        services, link = self.services, self._link
        if link is not None and link.is_reachable:
            with contextlib.suppress(Exception):  # the link reports a store that fails
                secret = link.store.agree_on_secret(services.classifier.secret)
                if secret != services.classifier.secret:
                    with self.controller.lock:
                        services.classifier = services.classifier.renewed(services.settings, secret)
        return _AGREE_ON_SECRET_EVERY

    async def stop(self) -> None:
        sigterm.stop_listening(self.controller)
        self._engine.stop()
        if self._leases is not None:
            self._leases.release_all()
        self.stop_threads()
        self._gpu.stop()
        with anyio.CancelScope(shield=True):
            await self._give_up_calls()
            if self._link is not None:
                await off_the_loop("leave", self.leave_store)
            await self.flush_log()

    async def _give_up_calls(self) -> None:
        left = (each for each in list(self.services.live.requests) if each.loop.is_running())
        orders = [asyncio.run_coroutine_threadsafe(each.give_up(), each.loop) for each in left]
        if orders:
            await asyncio.wait(map(asyncio.wrap_future, orders), timeout=FLUSH_SECONDS)

    def leave_store(self) -> None:
        """It blocks."""
        if self._link is not None:
            self._link.stop()
            self._link.wait_until_left()

    def _watch_threads(self, settings: Settings) -> None:
        # `release` is about clients that leave. A request that we stop keeps its permit even so.
        stops = settings.run_timeout or any(each.preemptible for each in settings.classes.values())
        if self._engine.is_generic and (stops or settings.on_disconnect != "release"):
            watch_thread_pools(current)

    async def flush_log(self) -> None:
        for request in list(self.services.live.requests):
            request.write_owed_line()
        give_up = time.monotonic() + FLUSH_SECONDS  # the log's thread knows no other clock
        with anyio.CancelScope(shield=True):
            while not self.services.log.flush(0) and time.monotonic() < give_up:
                await asyncio.sleep(0.002)

    # The file

    def _read_file(self) -> float:
        if (read := self._watcher.poll()) is not None:
            self.reload(read)
        return _READ_FILE_EVERY

    def reload(self, read: Settings | SettingsError) -> None:
        if isinstance(read, SettingsError):
            return self._reject(RejectedChange("reload_failed", f"Nothing has changed: {read}"))
        changed, need_restart = reload.changes(self.services.settings, read)
        if need_restart:
            names = ", ".join(PREFIX + name.upper() for name in need_restart)
            self._reject(RejectedChange("restart_needed", f"A change to {names} needs a restart."))
        else:
            self.status.rejected_change = None
        if changed:
            self._apply(reload.with_live_changes(self.services.settings, read), changed)
        return None

    def _reject(self, change: RejectedChange) -> None:
        self.status.rejected_change = change
        self.services.log.warn_again(change.code, change.message)

    def _apply(self, settings: Settings, changed: object) -> None:
        services, has_classify = self.services, self._configuration.hooks.classify is not None
        classifier = services.classifier.renewed(settings, services.classifier.secret)
        self._watch_threads(settings)
        with self.controller.lock:
            services.settings, services.classifier = settings, classifier
            services.charge = self._charge_for(settings)
            services.live.shortest_timeout = _shortest_timeout(settings)
            self._resize()
        if settings.observe:
            for request in list(services.live.requests):
                request.observe()
        services.log.emit("reloaded", {"changed": changed})
        for message in without_effect(settings, has_classify, self.controller.gate.rules):
            services.log.warn("setting_without_effect", message)

    def _resize(self) -> None:
        with self.controller.lock:
            rules = self._rules_of(self.services.settings)
            self.controller.resize(with_pauses(rules, self._commands.paused))

    def _rules_of(self, settings: Settings) -> Rules:
        return rules_of(settings, self._engine, self._configuration.device is not None)

    def _charge_for(self, settings: Settings) -> Charge | None:
        has_quotas = any(tenant.tokens_per_minute for tenant in settings.tenants.values())
        return self._link.charge if self._link and has_quotas and not settings.observe else None

    # The gate

    def _make_controller(self) -> tuple[Controller, StoreLink | None]:
        configuration, settings = self._configuration, self._configuration.settings
        opened = None if self._engine.must_not_wait else configuration.open_store()
        sharing = Sharing(opened[0].shares_memory) if opened else None
        clock = clock_of(asyncio.get_running_loop())
        controller = Controller(self._rules_of(settings), clock, self._make_memory(), sharing)
        if opened is None:
            return controller, None
        fallback, processes = settings.shared_fallback, workers.declared_workers()
        return controller, StoreLink(*opened, controller, configuration.log, fallback, processes)

    def _make_memory(self) -> Memory | None:
        configuration = self._configuration
        if configuration.device is None or configuration.need is None:
            return None
        # An engine takes its memory at the start, so what is free says nothing about a request.
        need_of = configuration.need.of if self._engine.is_generic else lambda ticket: None
        can_shed = configuration.hooks.on_memory_pressure is not None
        return Memory(configuration.settings.headroom, need_of, can_shed)


def _shortest_timeout(settings: Settings) -> float:
    timeouts = (settings.body_timeout, settings.send_timeout, settings.stall_warning)
    return min(filter(None, (*timeouts, settings.run_timeout)))


def _call_all(calls: tuple[Callable[[], None], ...]) -> None:
    for call in calls:
        call()
