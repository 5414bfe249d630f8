"""The sources of memory readings: how one is opened, and the one that a user writes."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Literal, Protocol

import anyio

from ..gate.memory import Reading
from ..host.concurrency import in_background
from .sample import IMPOSSIBLE_SIZE, Card, DeviceError, Sample


class Device(Protocol):
    name: str

    def sample(self) -> Sample:
        """Called in a thread. It may block, and it may raise."""


@dataclass(frozen=True)
class MemoryReading:
    """What a `memory_monitor` returns, in bytes. `free` includes what the app can reuse."""

    total: int
    free: int


class Monitor:
    name = "memory_monitor"

    def __init__(self, monitor: Callable[[], MemoryReading]) -> None:
        self._monitor = monitor

    def sample(self) -> Sample:
        answer = self._monitor()
        if not isinstance(answer, MemoryReading) or not 0 <= answer.free <= answer.total > 0:
            raise DeviceError("memory_monitor must return a MemoryReading with 0 <= free <= total")
        if answer.total >= IMPOSSIBLE_SIZE:
            raise DeviceError(f"memory_monitor gives an impossible total, {answer.total}")
        total, free = int(answer.total), int(answer.free)
        return Sample(
            Reading(total, free, own=total - free),
            (Card(self.name, self.name, total, free),),
            why_no_processes="memory_monitor gives no figures for each process",
        )


def open_device(kind: Literal["nvml", "mlx"]) -> Device:
    """Raises DeviceError. It talks to the driver, so it may block."""
    if kind == "mlx":
        from .mlx import Mlx

        return Mlx()
    from .nvml import Nvml

    return Nvml()


class NvmlInBackground:
    """NVML for whoever is on an event loop: its start can take seconds, or never end."""

    name = "nvml"

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._opening: Future[Device] | None = None

    async def check(self, patience: float) -> None:
        """Raises DeviceError if it is known by then that the driver cannot be used."""
        with anyio.move_on_after(patience):
            await asyncio.wrap_future(self._open())

    def sample(self) -> Sample:
        if error := self._open().exception():
            raise DeviceError(str(error))  # a new one, since each raise makes a traceback longer
        return self._open().result().sample()

    def _open(self) -> Future[Device]:
        with self._lock:
            self._opening = self._opening or in_background("driver", lambda: open_device("nvml"))
            return self._opening
