"""All that can be checked before the app starts, so that a mistake stops the server."""

import contextlib
import inspect
import os
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from ..config.fields import LOG_TARGETS
from ..config.settings import PREFIX, Settings, SettingsError, load_classify
from ..config.sources import Sources
from ..gpu.device import Device, MemoryReading, Monitor, NvmlInBackground, open_device
from ..gpu.reclaim import OnPressure
from ..gpu.sample import DeviceError
from ..host.concurrency import running_loop
from ..request.classify import Classify
from ..stores.base import Membership, Store
from ..stores.opening import open_store
from ..telemetry.log import Log
from ..telemetry.sinks import open_sink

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
        self.keywords, self.settings = keywords, Settings(**keywords)
        if hooks.classify is None and self.settings.classify is not None:
            hooks = replace(hooks, classify=load_classify(self.settings.classify))
        self.hooks = hooks
        self.origins = Sources(Settings, keywords).origins
        self.log = self._open_log()
        with _blaming("memory", DeviceError):
            self.device = self._open_device()
        self.need = self.consumers = None
        if self.device is not None or self.settings.model is not None:
            from ..gpu.need import Need

            with _blaming("model", ValueError):
                self.need = Need.from_settings(self.settings)
        if self.settings.consumers is not None:
            from ..gpu.neighbours import load_consumers

            with _blaming("consumers", ValueError):
                self.consumers = load_consumers(self.settings.consumers)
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
                f"{error.strerror}. It accepts {LOG_TARGETS}."
            ) from None

    def _open_device(self) -> Device | None:
        if self.hooks.memory_monitor is not None:
            return Monitor(self.hooks.memory_monitor)
        if self.settings.memory == "off":
            return None
        if self.settings.memory == "nvml" and running_loop() is not None:
            return NvmlInBackground()
        return open_device(self.settings.memory)

    async def check_device(self, patience: float) -> None:
        if isinstance(self.device, NvmlInBackground):
            with _blaming("memory", DeviceError):
                await self.device.check(patience)


@contextlib.contextmanager
def _blaming(setting: str, kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kind as error:
        raise SettingsError(f"{PREFIX}{setting.upper()}: {error}") from None
