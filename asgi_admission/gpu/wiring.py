"""Builds the parts that the settings ask for, and starts and stops them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..controller import Controller
from ..telemetry.log import Log
from .device import Device, NvmlInBackground
from .reclaim import Evictor, OnPressure, Reclaimer
from .watch import Threads, Watch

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
    ) -> None:
        memory, self.threads = controller.limits.memory, Threads()
        if device is None and consumers is not None:
            device = NvmlInBackground()  # only to show what the neighbours hold
        watch = self.watch = (
            Watch(device, controller, memory, log, self.threads) if device else None
        )

        self.evictor: Evictor | None = None
        if consumers is not None:
            from .neighbours import Neighbours

            sample = watch.sample if watch else lambda: None
            neighbours = Neighbours(consumers, sample, log, self.threads.stopped)
            self.evictor = Evictor(neighbours, sample, controller, log)
            if memory is not None:
                memory.leases.processes_of = neighbours.processes_of

        self.reclaimer: Reclaimer | None = None
        if watch is not None and memory is not None:
            self.reclaimer = Reclaimer(watch, controller, memory, log, hook, self.evictor)

    async def start(self) -> None:
        if self.watch is not None:
            await self.watch.start()
        for part in (self.evictor, self.reclaimer):
            if part is not None:
                part.start(self.threads)

    def stop(self) -> None:
        self.threads.stop()
        if self.watch is not None:
            self.watch.release_readers()
