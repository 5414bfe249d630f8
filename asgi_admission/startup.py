"""What is settled at start-up: the checked settings, the limits in force and the `started` line."""

import contextlib
import inspect
import math
import os
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import metadata
from typing import TYPE_CHECKING, Any, NamedTuple

from .config.settings import PREFIX, Settings, SettingsError, origins
from .config.shown import shown
from .engines.link import EngineLink
from .gpu.device import Device, DeviceError, MemoryReading, Monitor, NvmlInBackground, open_device
from .gpu.reclaim import OnPressure
from .process.concurrency import running_loop
from .process.workers import declared_workers, litserve_index
from .request.classify import Classify
from .scheduler.core import Gate
from .scheduler.memory import Memory
from .scheduler.rules import Rules
from .scheduler.sharing import Sharing
from .stores.base import Membership, Store
from .stores.opening import open_store, without_password
from .telemetry.log import Log
from .telemetry.sinks import open_sink

if TYPE_CHECKING:
    from .gpu.need import Need
    from .gpu.neighbours import Consumer

_LONGEST_STORE_CALL = 1.0


@dataclass(frozen=True)
class Hooks:
    classify: Classify | None = None
    on_memory_pressure: OnPressure | None = None
    memory_monitor: Callable[[], MemoryReading] | None = None


class Configuration:
    """Raises SettingsError. It starts no thread, so a server may still fork."""

    def __init__(self, keywords: dict[str, Any], hooks: Hooks) -> None:
        for name, hook in vars(hooks).items():
            if hook is not None and not callable(hook):
                raise SettingsError(f"The keyword {name} is {hook!r}. It accepts a function.")
        if inspect.iscoroutinefunction(hooks.memory_monitor):
            raise SettingsError("The keyword memory_monitor is async. It accepts a plain function.")
        self.hooks = hooks
        self.settings = Settings(**keywords)
        self.origins = origins(keywords)
        self.log = self._open_log()
        self.device = self._open_device()
        self.need = self._read_need()
        self.consumers = self._read_consumers()
        self.open_store()

    def open_store(self) -> tuple[Store, Membership] | None:
        settings = self.settings
        if settings.shared is None:
            return None
        member = Membership(
            process=f"{os.getpid()}-{secrets.token_hex(6)}",
            pool=settings.pool,
            ttl=settings.shared_lease,
            timeout=min(_LONGEST_STORE_CALL, max(0.25, settings.shared_lease / 2)),
        )
        with _blaming("shared", ValueError):
            return open_store(settings.shared.get_secret_value(), member), member

    def _open_log(self) -> Log:
        try:
            return Log(open_sink(self.settings.log), self.settings.log_format)
        except OSError as error:
            raise SettingsError(
                f"ADMISSION_LOG is {self.settings.log!r}, which cannot be opened: "
                f"{error.strerror}. It accepts {Settings.model_fields['log'].description}."
            ) from None

    def _open_device(self) -> Device | None:
        if self.hooks.memory_monitor is not None:
            return Monitor(self.hooks.memory_monitor)
        if self.settings.memory == "off":
            return None
        if self.settings.memory == "nvml" and running_loop() is not None:
            return NvmlInBackground()
        with _blaming("memory", DeviceError):
            return open_device(self.settings.memory)

    async def check_device(self, patience: float) -> None:
        if isinstance(self.device, NvmlInBackground):
            with _blaming("memory", DeviceError):
                await self.device.check(patience)

    def _read_need(self) -> "Need | None":
        if self.device is None and self.settings.model is None:
            return None
        from .gpu.need import Need

        with _blaming("model", ValueError):
            return Need.from_settings(self.settings)

    def _read_consumers(self) -> "tuple[Consumer, ...] | None":
        if self.settings.consumers is None:
            return None
        from .gpu.neighbours import load_consumers

        with _blaming("consumers", ValueError):
            return load_consumers(self.settings.consumers)


@contextlib.contextmanager
def _blaming(setting: str, kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kind as error:
        raise SettingsError(f"{PREFIX}{setting.upper()}: {error}") from None


_DEFAULT_PERMITS = 8


class Limits(NamedTuple):
    permits: int
    token_budget: int | None
    from_engine: frozenset[str]  # by their settings' names. Each is for this process alone


def limits_of(configuration: Configuration, engine: EngineLink) -> Limits:
    settings, capacity = configuration.settings, engine.capacity
    found = {}
    if capacity is not None and settings.max_concurrent is None:
        found["max_concurrent"] = capacity.permits
    watches_memory = configuration.device is not None
    if capacity and capacity.cache_share and watches_memory and settings.token_budget is None:
        found["token_budget"] = capacity.cache_share
    return Limits(
        found.get("max_concurrent", settings.max_concurrent or _DEFAULT_PERMITS),
        found.get("token_budget", settings.token_budget),
        frozenset(found),
    )


def build_gate(
    configuration: Configuration, engine: EngineLink, limits: Limits, sharing: Sharing | None
) -> Gate:
    settings = configuration.settings
    capacity = engine.capacity if engine.reads_queue else None
    rules = Rules(
        max_concurrent=limits.permits,
        max_queue=settings.max_queue,
        queue_timeout=settings.queue_timeout,
        starvation_timeout=settings.starvation_timeout,
        policy=settings.policy if "policy" in settings.model_fields_set else "adaptive",
        handles_overload=settings.overload == "auto",
        ttft_target=settings.ttft_target,
        tpot_target=settings.tpot_target,
        token_budget=limits.token_budget,
        tenant_max_concurrent=settings.tenant_max_concurrent,
        tenant_weights=settings.tenant_weights or {},
        engine_reserve=max(2, math.ceil(capacity.share / 16)) if capacity else None,
        cache_tokens=capacity.cache_share if capacity else None,
        never_waits=engine.must_not_wait,
    )
    return Gate(rules, _memory(configuration, engine), sharing)


def _memory(configuration: Configuration, engine: EngineLink) -> Memory | None:
    if configuration.device is None or configuration.need is None:
        return None
    # An engine takes its memory at the start, so what is free says nothing about a request.
    need_of = configuration.need.of if engine.is_generic else lambda ticket: None
    can_shed = configuration.hooks.on_memory_pressure is not None
    return Memory(configuration.settings.headroom, need_of, can_shed)


_SHAREABLE = ("max_concurrent", "token_budget", "tenant_max_concurrent")
_NEED_A_READING = ("model", "kv_bytes_per_token", "request_memory", "consumers")


def announce(
    configuration: Configuration,
    engine: EngineLink,
    limits: Limits,
    routes: tuple[str, ...],
    drains: bool,
) -> None:
    settings, device = configuration.settings, configuration.device
    in_force = shown(settings) | {
        "max_concurrent": limits.permits,
        "token_budget": limits.token_budget,
        "routes": routes,
        "drain_on_sigterm": drains,
        "memory": device.name if device else "off",
        "shared": settings.shared and without_password(settings.shared.get_secret_value()),
    }
    sources = {"max_concurrent": "default"} | configuration.origins
    sources |= dict.fromkeys(limits.from_engine, "engine")
    if not engine.is_generic and settings.routes is None:
        sources["routes"] = "engine"
    if drains != settings.drain_on_sigterm:
        sources["drain_on_sigterm"] = "server"
    scopes = {
        name: "shared" if settings.shared and name not in limits.from_engine else "process"
        for name in _SHAREABLE
        if in_force[name] is not None
    }
    fields = {"version": _version(), "settings": in_force, "sources": sources, "limits": scopes}
    configuration.log.emit("started", {**fields, "engine": engine.describe()})
    for code, message in _warnings(configuration, engine, limits, scopes):
        configuration.log.warn(code, message)


def _warnings(
    configuration: Configuration, engine: EngineLink, limits: Limits, scopes: dict[str, str]
) -> Iterator[tuple[str, str]]:
    settings, hooks = configuration.settings, configuration.hooks
    workers = engine.capacity.api_processes if engine.capacity else declared_workers()
    several = f"{workers} workers" if workers > 1 else litserve_index() and "LitServe's API servers"
    if several and settings.shared is None and scopes.keys() - limits.from_engine:
        yield (
            "limits_not_shared",
            f"Each of {several} has the whole limit. Set ADMISSION_SHARED to share it.",
        )
    unused = [name.upper() for name in _NEED_A_READING if getattr(settings, name) is not None]
    unused += ["on_memory_pressure"] * (hooks.on_memory_pressure is not None)
    if configuration.device is None and unused:
        yield (
            "memory_not_used",
            f"MEMORY is off, so nothing is admitted or evicted by {', '.join(unused)}.",
        )
    elif configuration.device is not None and not engine.is_generic:
        instead = f"a budget of {limits.token_budget} tokens" if limits.token_budget else "permits"
        yield (
            "memory_not_used",
            f"{engine.engine.name} takes its GPU memory at the start, so requests are admitted "
            f"by {instead}, not by free memory.",
        )
    elif (need := configuration.need) and not (need.fixed or need.cache or hooks.classify):
        yield (
            "memory_not_used",
            "Only HEADROOM is kept free, since nothing says what a request needs. "
            "Set MODEL, KV_BYTES_PER_TOKEN or REQUEST_MEMORY.",
        )


def _version() -> str | None:
    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.version("asgi-admission")
    return None
