"""Readings of NVIDIA GPUs: how much is free, and how much of what is used is ours."""

import contextlib
import enum
import os
import platform
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import psutil
import pynvml

from ..gate.memory import Reading
from .lineage import lineage
from .sample import IMPOSSIBLE_SIZE, Card, DeviceError, Sample
from .visible import DRIVER_ERRORS, Gpu, visible_gpus

_ALL_ONES_32 = 2**32 - 1
_NO_SUCH_CALL = (
    pynvml.NVMLError_FunctionNotFound,
    pynvml.NVMLError_ArgumentVersionMismatch,
    pynvml.NVMLLibraryMismatchError,
)


class Owner(enum.Enum):
    OURS = enum.auto()  # this process or a descendant
    STRANGER = enum.auto()
    UNKNOWN = enum.auto()  # no such process here: in a container it may be ours, by its host PID


class CardMemory(NamedTuple):
    total: int
    free: int
    reserved: int = 0  # by the driver for itself; an old one counts it as used


class Held(NamedTuple):
    """On one GPU, in bytes."""

    torch: tuple[int, ...]  # what PyTorch has allocated, and what it has cached; or nothing
    by_pid: dict[int, int | None]
    why_no_pids: str | None = None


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
        self._owners: dict[int, Owner] = {}  # kept for as long as the driver lists the PID
        self._with_own_memory: set[Gpu] = set()

    def sample(self) -> Sample:
        # Memory is taken and freed meanwhile. What each holds is read before and after what is
        # free, and the lesser figure counts, so that no byte is seen as both held and free.
        before, memories, after = self._held(), list(map(self._memory, self._gpus)), self._held()
        pids = (pid for held in after for pid in held.by_pid)
        owners = self._owners = {pid: self._owners.get(pid) or _owner(pid) for pid in pids}
        if os.getpid() not in owners and any(any(held.torch) for held in before):
            # We hold memory and are not listed, so these are the host's PIDs, and match by chance.
            owners = dict.fromkeys(owners, Owner.UNKNOWN)

        every, used_by_us = [], []
        for gpu, memory, first, last in zip(self._gpus, memories, before, after, strict=True):
            held = _throughout(first, last)
            every.append(_sample_of(gpu, memory, held, owners, is_steady=first == last))
            if any(held.torch) or any(size != 0 for size in _ours(held, owners)):
                used_by_us.append(every[-1])
        counted = sorted(used_by_us or every, key=lambda each: each.reading.free)
        tightest, readings = counted[0], [each.reading for each in counted]
        reading = replace(
            tightest.reading,
            own=sum(each.own for each in readings),
            own_is_exact=len(counted) == 1 and tightest.reading.own_is_exact,
            own_may_be_cache=any(each.own_may_be_cache for each in readings),
            is_steady=all(each.is_steady for each in readings),
        )
        return replace(tightest, reading=reading, cards=tuple(each.cards[0] for each in counted))

    def _held(self) -> list[Held]:
        try:
            by_torch = _held_by_torch(self._gpus)
        except Exception as error:
            raise DeviceError(f"PyTorch cannot say what it has cached: {error}") from error
        return [Held(by_torch.get(gpu, ()), *_processes_on(gpu)) for gpu in self._gpus]

    def _memory(self, gpu: Gpu) -> CardMemory:
        try:
            memory = device_memory(gpu)
        except DRIVER_ERRORS as error:
            may_be_unified = gpu not in self._with_own_memory and not gpu.old_mig_id
            if may_be_unified and isinstance(error, pynvml.NVMLError_NotSupported):
                system = psutil.virtual_memory()
                return CardMemory(system.total, system.available)
            raise DeviceError(f"NVML cannot read the memory of {gpu.id}: {error}") from error
        total, free, reserved = memory
        if not (0 <= free <= total and reserved < total < IMPOSSIBLE_SIZE):
            raise DeviceError(f"NVML gives impossible figures for {gpu.id}: {memory}")
        self._with_own_memory.add(gpu)
        return memory


def _sample_of(
    gpu: Gpu, memory: CardMemory, held: Held, owners: Mapping[int, Owner], is_steady: bool
) -> Sample:
    usable = memory.total - memory.reserved
    used = max(0, usable - memory.free)
    allocated, cached = held.torch or (0, 0)
    reusable = min(cached, used)
    strangers = {pid: n for pid, n in held.by_pid.items() if n and owners[pid] is Owner.STRANGER}
    ours = _ours(held, owners)
    if is_listed := bool(ours) and None not in ours:
        own = sum(filter(None, ours)) - reusable
    else:
        own = allocated if held.torch else used - sum(strangers.values())
    reading = Reading(
        usable,
        usable - used + reusable,
        own=max(0, own),
        own_is_exact=is_listed or bool(held.torch),
        own_may_be_cache=not held.torch,  # whichever PID it is listed under, if any
        strangers=strangers,
        reusable=reusable if held.torch else None,
        is_steady=is_steady,
    )
    card = Card(gpu.id, gpu.name, memory.total, reading.free)
    return Sample(reading, (card,), None if held.why_no_pids else held.by_pid, held.why_no_pids)


def _throughout(before: Held, after: Held) -> Held:
    least: dict[int, int | None] = {}
    for pid, size in after.by_pid.items():
        earlier = size if before.why_no_pids else before.by_pid.get(pid, 0)
        least[pid] = None if size is None or earlier is None else min(size, earlier)
    return Held(tuple(map(min, before.torch, after.torch)), least, after.why_no_pids)


def _ours(held: Held, owners: Mapping[int, Owner]) -> list[int | None]:
    return [size for pid, size in held.by_pid.items() if owners[pid] is Owner.OURS]


def _owner(pid: int) -> Owner:
    # Without `pid_exists`, psutil would take a thread's number for a process.
    if not (psutil.pid_exists(pid) and (family := lineage(pid))):
        return Owner.UNKNOWN
    return Owner.OURS if os.getpid() in family else Owner.STRANGER


def _held_by_torch(gpus: list[Gpu]) -> dict[Gpu, tuple[int, int]]:
    """PyTorch is never imported here, and no CUDA context is made."""
    cuda: Any = getattr(sys.modules.get("torch"), "cuda", None)
    # Another thread may be half-way through importing it.
    if not hasattr(cuda, "is_initialized") or not cuda.is_initialized():
        return {}
    held = {}
    for ordinal in range(cuda.device_count()):
        uuid = str(getattr(cuda.get_device_properties(ordinal), "uuid", "")).lower()
        by_uuid = [gpu for gpu in gpus if uuid and gpu.id.lower().endswith(uuid)]
        # An older PyTorch gives no UUID, and for a MIG instance it may be the whole card's.
        by_order = [gpu for gpu in gpus[ordinal:][:1] if not uuid or gpu.id.startswith("MIG-")]
        for gpu in by_uuid or by_order:
            reserved, allocated = cuda.memory_reserved(ordinal), cuda.memory_allocated(ordinal)
            held[gpu] = allocated, max(0, reserved - allocated)
    return held


def device_memory(gpu: Gpu) -> CardMemory:
    try:
        info = pynvml.nvmlDeviceGetMemoryInfo(gpu.handle, version=pynvml.nvmlMemory_v2)
    except (*_NO_SUCH_CALL, pynvml.NVMLError_NotSupported):
        info = pynvml.nvmlDeviceGetMemoryInfo(gpu.handle)
        return CardMemory(info.total, info.free)
    return CardMemory(info.total, info.free, _known(info.reserved) or 0)


def _processes_on(gpu: Gpu) -> tuple[dict[int, int | None], str | None]:
    """Bytes by PID, or why there are none: the memory figures are of use without these."""
    try:
        entries = _running("Compute", gpu)
    except _NO_SUCH_CALL:
        return {}, "this driver is too old to give figures for each process"
    except DRIVER_ERRORS as error:
        subject = "this MIG instance" if gpu.old_mig_id else "this GPU"
        return {}, f"the driver does not list the processes on {subject}: {error}"
    for kind in ("Graphics", "MPSCompute"):
        with contextlib.suppress(*DRIVER_ERRORS):
            entries += _running(kind, gpu)

    # A process that is in several lists has its whole figure in each.
    merged: dict[int, int | None] = {}
    for entry in (entry for entry in entries if entry.pid != _ALL_ONES_32):
        figures = (merged.get(entry.pid), _known(entry.usedGpuMemory))
        merged[entry.pid] = max((size for size in figures if size is not None), default=None)
    if not any(merged.values()) and "microsoft" in platform.release().lower():
        return {}, "WSL gives no figures for each process"
    return merged, None


def _known(size: int | None) -> int | None:
    return None if size is None or size == _ALL_ONES_32 or size >= IMPOSSIBLE_SIZE else size


def _running(kind: str, gpu: Gpu) -> list[Any]:
    name = f"nvmlDeviceGet{kind}RunningProcesses"
    try:
        return list(getattr(pynvml, name)(gpu.handle))
    except _NO_SUCH_CALL:
        if not hasattr(pynvml, name + "_v2"):
            raise
        return list(getattr(pynvml, name + "_v2")(gpu.handle))
