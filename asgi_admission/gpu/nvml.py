"""Readings of NVIDIA GPUs: which cards count, and how much of what is used there is ours."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

import pynvml

from ..scheduler.memory import Reading
from . import driver
from .device import Card, DeviceError, Sample
from .owners import Owner, Owners
from .torch_cache import Held, TorchCache
from .visible import DRIVER_ERRORS, Gpu, visible_gpus


@dataclass(frozen=True, slots=True)
class _Look:
    """One GPU at one moment."""

    gpu: Gpu
    memory: driver.Memory
    processes: driver.Processes
    owners: Mapping[int, Owner]
    torch: Held | None

    @property
    def usable(self) -> int:
        return self.memory.total - self.memory.reserved

    @property
    def used(self) -> int:
        return max(0, self.usable - self.memory.free)

    @property
    def reusable(self) -> int:
        return min(self.torch.cached, self.used) if self.torch else 0

    @property
    def free(self) -> int:
        return self.usable - self.used + self.reusable

    @property
    def has_our_memory(self) -> bool:
        return any(size != 0 for size in self._sizes(Owner.OURS)) or any(self.torch or ())

    @property
    def own_may_be_cache(self) -> bool:
        listed = self.processes.bytes_by_pid or {}
        return self.torch is None and listed.get(os.getpid()) is not None

    def own(self) -> tuple[int, bool]:
        """The bytes, and whether they were measured."""
        ours = self._sizes(Owner.OURS)
        if ours and None not in ours:
            return max(0, sum(filter(None, ours)) - self.reusable), True
        if self.torch is not None:
            return self.torch.allocated, True
        return max(0, self.used - sum(self.strangers().values())), False

    def strangers(self) -> dict[int, int]:
        listed = (self.processes.bytes_by_pid or {}).items()
        return {pid: size for pid, size in listed if size and self.owners[pid] is Owner.STRANGER}

    def _sizes(self, owner: Owner) -> list[int | None]:
        listed = self.processes.bytes_by_pid or {}
        return [size for pid, size in listed.items() if self.owners[pid] is owner]


class Nvml:
    name = "nvml"

    def __init__(self) -> None:
        try:
            pynvml.nvmlInit()
            self._gpus = visible_gpus()
        except pynvml.NVMLError_LibraryNotFound as error:
            raise DeviceError(
                "no NVIDIA driver was found: its NVML library (libnvidia-ml.so.1) cannot be loaded"
            ) from error
        except DRIVER_ERRORS as error:
            raise DeviceError(f"the NVIDIA driver cannot be used: NVML says {error}") from error
        self._torch = TorchCache([gpu.id for gpu in self._gpus])
        self._owners = Owners()
        self._with_own_memory: set[str] = set()

    def sample(self) -> Sample:
        looks = self._look()
        counted = [look for look in looks if look.has_our_memory] or looks
        counted.sort(key=lambda look: look.free)
        tightest = counted[0]
        return Sample(
            Reading(
                tightest.usable,
                tightest.free,
                own=sum(look.own()[0] for look in counted),
                own_is_exact=len(counted) == 1 and tightest.own()[1],
                own_may_be_cache=any(look.own_may_be_cache for look in counted),
                strangers=tightest.strangers(),
            ),
            tuple(Card(c.gpu.id, c.gpu.name, c.memory.total, c.free) for c in counted),
            tightest.reusable,
            tightest.processes.bytes_by_pid,
            tightest.processes.why_none,
        )

    def _look(self) -> list[_Look]:
        # The app allocates meanwhile. With what is ours read first and what is free read after,
        # bytes taken in between are counted twice for a moment, and never missed.
        before = self._held_by_torch()
        processes = [driver.processes(gpu) for gpu in self._gpus]
        memories = [self._memory(gpu) for gpu in self._gpus]
        after = self._held_by_torch()
        owners = self._owners.of(pid for found in processes for pid in found.bytes_by_pid or ())
        return [
            _Look(gpu, memory, found, owners, _held_throughout(gpu, before, after))
            for gpu, memory, found in zip(self._gpus, memories, processes, strict=True)
        ]

    def _memory(self, gpu: Gpu) -> driver.Memory:
        try:
            memory = driver.device_memory(gpu)
        except DRIVER_ERRORS as error:
            may_be_unified = gpu.id not in self._with_own_memory and not gpu.old_mig_id
            if may_be_unified and isinstance(error, pynvml.NVMLError_NotSupported):
                return driver.system_memory()
            raise DeviceError(f"NVML cannot read the memory of {gpu.id}: {error}") from error
        if not 0 <= memory.free <= memory.total > memory.reserved:
            raise DeviceError(f"NVML gives impossible figures for {gpu.id}: {memory}")
        self._with_own_memory.add(gpu.id)
        return memory

    def _held_by_torch(self) -> dict[str, Held] | None:
        try:
            return self._torch.held()
        except Exception as error:
            raise DeviceError(f"PyTorch cannot say what it has cached: {error}") from error


def _held_throughout(
    gpu: Gpu, before: Mapping[str, Held] | None, after: Mapping[str, Held] | None
) -> Held | None:
    """A cache that was emptied or filled during the driver's calls may be in its free figure."""
    if before is None or after is None or gpu.id not in before:
        return None
    return Held(before[gpu.id].allocated, min(before[gpu.id].cached, after[gpu.id].cached))
