"""The `started` line, and warnings about settings that will not do what they seem to."""

import contextlib
from collections.abc import Iterator
from importlib import metadata

from ..engines.link import EngineLink
from ..stores.opening import without_password
from ..workers import declared_workers
from .configuration import Configuration
from .sizing import Limits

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
    in_force = settings.model_dump() | {
        "max_concurrent": limits.permits,
        "token_budget": limits.token_budget,
        "routes": routes,
        "drain_on_sigterm": drains,
        "memory": device.name if device else "off",
        "shared": settings.shared and without_password(settings.shared.get_secret_value()),
        "admin_token": settings.admin_token and "***",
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
    if workers > 1 and settings.shared is None and scopes.keys() - limits.from_engine:
        yield (
            "limits_not_shared",
            f"Each of {workers} workers has the whole limit. Set ADMISSION_SHARED to share it.",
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
