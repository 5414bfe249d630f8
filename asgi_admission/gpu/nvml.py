"""Readings of NVIDIA GPUs: which cards count, and how much of what is used there is ours."""

import enum
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import psutil
import pynvml

from ..gate.memory import Reading
from .driver import (
    DRIVER_ERRORS,
    CardMemory,
    Gpu,
    ProcessMemory,
    device_memory,
    processes_on,
    system_memory,
    visible_gpus,
)
from .lineage import lineage
from .sample import IMPOSSIBLE_SIZE, Card, DeviceError, Sample


class Owner(enum.Enum):
    OURS = enum.auto()  # this process or a descendant
    STRANGER = enum.auto()
    UNKNOWN = enum.auto()  # no such process here: in a container it may be ours, by its host PID


def _owner(pid: int) -> Owner:
    # Without `pid_exists`, psutil would take a thread's number for a process.
    if not (psutil.pid_exists(pid) and (family := lineage(pid))):
        return Owner.UNKNOWN
    return Owner.OURS if os.getpid() in family else Owner.STRANGER


class Held(NamedTuple):
    allocated: int = 0
    cached: int = 0


class TorchCache:
    """What PyTorch holds on each GPU. It is never imported here, and no CUDA context is made."""

    def __init__(self, gpu_ids: Sequence[str]) -> None:
        """`gpu_ids` are the UUIDs of the visible GPUs, in CUDA's order as far as it is known."""
        self._gpu_ids = gpu_ids
        self._id_by_ordinal: dict[int, str] | None = None

    def held(self) -> dict[str, Held] | None:
        """By UUID. None if this process does not use CUDA through PyTorch."""
        cuda: Any = getattr(sys.modules.get("torch"), "cuda", None)
        # Another thread may be half-way through importing it.
        if not hasattr(cuda, "is_initialized") or not cuda.is_initialized():
            return None
        if self._id_by_ordinal is None:
            self._id_by_ordinal = self._match(cuda)
        held = {}
        for ordinal, gpu_id in self._id_by_ordinal.items():
            reserved = cuda.memory_reserved(ordinal)
            allocated = cuda.memory_allocated(ordinal)
            held[gpu_id] = Held(allocated, max(0, reserved - allocated))
        return held

    def _match(self, cuda: Any) -> dict[int, str]:
        by_uuid = {_bare(gpu_id): gpu_id for gpu_id in self._gpu_ids}
        matched = {}
        for ordinal in range(cuda.device_count()):
            uuid = _uuid(cuda, ordinal)
            if uuid in by_uuid:
                matched[ordinal] = by_uuid[uuid]
            elif ordinal < len(self._gpu_ids):
                gpu_id = self._gpu_ids[ordinal]
                # For a MIG instance, CUDA may give the UUID of the whole card.
                if uuid is None or gpu_id.startswith("MIG-"):
                    matched[ordinal] = gpu_id
        return matched


def _uuid(cuda: Any, ordinal: int) -> str | None:
    try:
        return _bare(str(cuda.get_device_properties(ordinal).uuid))
    except AttributeError:  # an older PyTorch
        return None


def _bare(uuid: str) -> str:
    return uuid.lower().removeprefix("gpu-").removeprefix("mig-")


@dataclass(frozen=True, slots=True)
class _Look:
    """One GPU at one moment."""

    gpu: Gpu
    memory: CardMemory
    processes: ProcessMemory
    owners: Mapping[int, Owner]
    torch: Held | None
    is_steady: bool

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
        self._owners: dict[int, Owner] = {}  # kept for as long as the driver lists the PID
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
                # Whichever PID it is listed under: ours, a child's, the host's or none.
                own_may_be_cache=any(look.torch is None for look in counted),
                strangers=tightest.strangers(),
                reusable=tightest.reusable if tightest.torch else None,
                is_steady=all(look.is_steady for look in counted),
            ),
            tuple(Card(c.gpu.id, c.gpu.name, c.memory.total, c.free) for c in counted),
            tightest.processes.bytes_by_pid,
            tightest.processes.why_none,
        )

    def _look(self) -> list[_Look]:
        # Memory is taken and freed meanwhile. What each holds is read before and after what is
        # free, and the lesser figure counts, so that no byte is seen as both held and free.
        torch_before = self._held_by_torch()
        before = [processes_on(gpu) for gpu in self._gpus]
        memories = [self._memory(gpu) for gpu in self._gpus]
        after = [processes_on(gpu) for gpu in self._gpus]
        torch_after = self._held_by_torch()
        pids = (pid for found in after for pid in found.bytes_by_pid or ())
        owners = self._owners = {pid: self._owners.get(pid) or _owner(pid) for pid in pids}
        if os.getpid() not in owners and any(map(any, (torch_before or {}).values())):
            # We hold memory and are not listed, so these are the host's PIDs, and match by chance.
            owners = dict.fromkeys(owners, Owner.UNKNOWN)
        return [
            _Look(
                gpu,
                memory,
                _listed_throughout(first, last),
                owners,
                _held_throughout(gpu, torch_before, torch_after),
                is_steady=(first, torch_before) == (last, torch_after),
            )
            for gpu, memory, first, last in zip(self._gpus, memories, before, after, strict=True)
        ]

    def _memory(self, gpu: Gpu) -> CardMemory:
        try:
            memory = device_memory(gpu)
        except DRIVER_ERRORS as error:
            may_be_unified = gpu.id not in self._with_own_memory and not gpu.old_mig_id
            if may_be_unified and isinstance(error, pynvml.NVMLError_NotSupported):
                return system_memory()
            raise DeviceError(f"NVML cannot read the memory of {gpu.id}: {error}") from error
        if not (
            0 <= memory.free <= memory.total and memory.reserved < memory.total < IMPOSSIBLE_SIZE
        ):
            raise DeviceError(f"NVML gives impossible figures for {gpu.id}: {memory}")
        self._with_own_memory.add(gpu.id)
        return memory

    def _held_by_torch(self) -> dict[str, Held] | None:
        try:
            return self._torch.held()
        except Exception as error:
            raise DeviceError(f"PyTorch cannot say what it has cached: {error}") from error


def _listed_throughout(before: ProcessMemory, after: ProcessMemory) -> ProcessMemory:
    if before.bytes_by_pid is None or after.bytes_by_pid is None:
        return after
    least: dict[int, int | None] = {}
    for pid, size in after.bytes_by_pid.items():
        earlier = before.bytes_by_pid.get(pid, 0)
        least[pid] = None if size is None or earlier is None else min(size, earlier)
    return ProcessMemory(least)


def _held_throughout(
    gpu: Gpu, before: Mapping[str, Held] | None, after: Mapping[str, Held] | None
) -> Held | None:
    if before is None or after is None or gpu.id not in before:
        return None
    return Held(*map(min, before[gpu.id], after[gpu.id]))
