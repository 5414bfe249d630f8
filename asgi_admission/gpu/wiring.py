"""Builds the parts that the settings ask for, and starts and stops them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..controller import Controller
from ..host.concurrency import Threads
from ..telemetry.log import Log
from .device import Device, NvmlInBackground
from .reclaim import Evictor, OnPressure, Reclaimer
from .watch import Watch

if TYPE_CHECKING:
    from .neighbours import Consumer


class GpuParts:
    def __init__(
        self,
        device: Device | None,
        consumers: "Sequence[Consumer] | None",
        hook: OnPressure | None,
        controller: Controller,
        log: Log,
        threads: Threads,
    ) -> None:
        memory = controller.limits.memory
        if device is None and consumers is not None:
            device = NvmlInBackground()  # only to show what the neighbours hold
        watch = self.watch = Watch(device, controller, log, threads) if device else None
        self.evictor: Evictor | None = None
        self.reclaimer: Reclaimer | None = None
        if watch is not None and consumers is not None:
            self.evictor = Evictor(consumers, watch, controller, log)
        if watch is not None and memory is not None:
            self.reclaimer = Reclaimer(watch, controller, memory, log, hook, self.evictor)
            if self.evictor is not None:
                memory.leases.processes_of = self.evictor.neighbours.processes_of

    async def start(self) -> None:
        if self.watch is not None:
            await self.watch.start()
        for part in (self.evictor, self.reclaimer):
            if part is not None:
                part.start()

    def stop(self) -> None:
        if self.watch is not None:
            self.watch.release_readers()
