"""The parts that look after device memory. Each is None where its settings are off."""

import contextlib

from ..door import Door
from ..gpu.device import DeviceError
from ..gpu.evictor import Evictor
from ..gpu.relief import Relief
from ..gpu.sources import open_device
from ..gpu.watch import Watch
from ..stores.link import StoreLink
from .configuration import Configuration


class Gpu:
    def __init__(self, configuration: Configuration, door: Door, link: StoreLink | None) -> None:
        device, log, memory = configuration.device, configuration.log, door.gate.memory
        if device is None and configuration.consumers is not None:
            with contextlib.suppress(DeviceError):  # only to show what the neighbours hold
                device = open_device("nvml")
        watch = self.watch = Watch(device, door, memory, log) if device else None
        if watch is not None and link is not None:
            link.cards = watch.cards

        self.evictor: Evictor | None = None
        if configuration.consumers is not None:
            from ..gpu.neighbours import Neighbours

            sample = watch.sample if watch else lambda: None
            neighbours = Neighbours(configuration.consumers, sample, log)
            self.evictor = Evictor(neighbours, sample, door, log)
            if link is not None:
                self.evictor.turn = link.store.eviction_turn
            if memory is not None:
                memory.leases.processes_of = neighbours.processes_of

        self.relief: Relief | None = None
        if watch is not None and memory is not None:
            hook = configuration.hooks.on_memory_pressure
            self.relief = Relief(watch, door, memory, log, hook, self.evictor)

    async def start(self) -> None:
        if self.watch is not None:
            await self.watch.start()
        for part in (self.evictor, self.relief):
            if part is not None:
                part.start()

    def stop(self) -> None:
        for part in (self.relief, self.evictor, self.watch):
            if part is not None:
                part.stop()
