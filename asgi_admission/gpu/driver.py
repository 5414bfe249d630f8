"""What we ask NVML: which devices CUDA lets this process use, their memory and processes."""

import os
import platform
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import psutil
import pynvml

from .sample import IMPOSSIBLE_SIZE, DeviceError

# The second is no NVMLError.
DRIVER_ERRORS = (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError)
_NOT_OFFERED = (pynvml.NVMLError_NotSupported, pynvml.NVMLError_FunctionNotFound)


@dataclass(frozen=True, slots=True)
class Gpu:
    """A whole card, or one MIG instance."""

    handle: Any
    id: str
    name: str
    old_mig_id: str | None = None  # MIG-GPU-<the card's UUID>/<GPU instance>/<compute instance>


@dataclass(frozen=True, slots=True)
class _Slot:
    """One of the driver's indices. A broken card matters only to those who would use it."""

    id: str = ""
    name: str = ""
    gpus: tuple[Gpu, ...] = ()
    fault: str | None = None

    def default(self) -> Gpu:
        """Of a card that is split up, CUDA takes the first instance."""
        if self.fault:
            raise DeviceError(self.fault)
        return self.gpus[0]


def visible_gpus() -> list[Gpu]:
    """In CUDA's order, and never none."""
    slots = list(_slots())
    if not slots:
        raise DeviceError("the NVIDIA driver shows no GPU")
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return [slot.gpus[0] for slot in slots if slot.gpus] or [slots[0].default()]

    chosen: list[Gpu] = []
    for entry in map(str.strip, listed.split(",")):
        gpu = _named(entry, slots)
        if gpu is None:
            break  # as CUDA does: what follows an invalid entry is hidden too
        if any(gpu is earlier for earlier in chosen):
            raise DeviceError(f"CUDA_VISIBLE_DEVICES={listed!r} names a GPU twice, which hides all")
        chosen.append(gpu)
    if not chosen:
        known = ", ".join(gpu.id for slot in slots for gpu in slot.gpus)
        raise DeviceError(f"CUDA_VISIBLE_DEVICES={listed!r} names no GPU. The driver has {known}")
    if _index(listed) is not None and len(chosen) < len(slots) and _orders_may_differ(slots):
        raise DeviceError(
            f"CUDA_VISIBLE_DEVICES={listed!r} is ambiguous: the GPUs are different models, which "
            "CUDA numbers by speed and NVML by bus. Set CUDA_DEVICE_ORDER=PCI_BUS_ID, or list UUIDs"
        )
    return chosen


def _named(entry: str, slots: Sequence[_Slot]) -> Gpu | None:
    if (index := _index(entry)) is not None:
        return slots[index].default() if index < len(slots) else None
    if entry.startswith("GPU-"):
        cards = [slot for slot in slots if slot.id.lower().startswith(entry.lower())]
        return cards[0].default() if len(cards) == 1 else None
    if entry.startswith("MIG-"):
        instances = [
            gpu
            for slot in slots
            for gpu in slot.gpus
            if entry == gpu.old_mig_id or gpu.id.lower().startswith(entry.lower())
        ]
        return instances[0] if len(instances) == 1 else None
    return None


def _index(entry: str) -> int | None:
    digits = re.match(r"\s*\+?([0-9]{1,9})", entry)  # CUDA ignores whatever follows them
    return int(digits[1]) if digits else None


def _orders_may_differ(slots: Sequence[_Slot]) -> bool:
    models = {slot.name for slot in slots if slot.name}
    return len(models) > 1 and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID"


def _slots() -> Iterator[_Slot]:
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            yield _slot(index)
        except pynvml.NVMLError_NoPermission:
            continue  # CUDA does not count it either
        except DRIVER_ERRORS as error:
            yield _Slot(fault=f"NVML cannot open GPU {index}: {error}")


def _slot(index: int) -> _Slot:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    card = Gpu(handle, pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle))
    gpus = tuple(_instances(card)) if _is_split(card) else (card,)
    fault = None if gpus else f"GPU {index} is in MIG mode and has no instance"
    return _Slot(card.id, card.name, gpus, fault)


def _is_split(card: Gpu) -> bool:
    try:
        current, _pending = pynvml.nvmlDeviceGetMigMode(card.handle)
    except _NOT_OFFERED:
        return False
    return bool(current == pynvml.NVML_DEVICE_MIG_ENABLE)


def _instances(card: Gpu) -> Iterator[Gpu]:
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card.handle)):
        try:
            handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card.handle, index)
        except (pynvml.NVMLError_NotFound, pynvml.NVMLError_NoPermission):
            continue  # an empty place, or another container's
        gpu_instance = pynvml.nvmlDeviceGetGpuInstanceId(handle)
        compute_instance = pynvml.nvmlDeviceGetComputeInstanceId(handle)
        yield Gpu(
            handle,
            pynvml.nvmlDeviceGetUUID(handle),
            pynvml.nvmlDeviceGetName(handle),
            f"MIG-{card.id}/{gpu_instance}/{compute_instance}",
        )


_ALL_ONES_32 = 2**32 - 1
_NO_SUCH_CALL = (
    pynvml.NVMLError_FunctionNotFound,
    pynvml.NVMLError_ArgumentVersionMismatch,
    pynvml.NVMLLibraryMismatchError,
)


class CardMemory(NamedTuple):
    total: int
    free: int
    reserved: int = 0  # by the driver for itself; an old one counts it as used


class ProcessMemory(NamedTuple):
    bytes_by_pid: dict[int, int | None] | None
    why_none: str | None = None


def device_memory(gpu: Gpu) -> CardMemory:
    try:
        info = pynvml.nvmlDeviceGetMemoryInfo(gpu.handle, version=pynvml.nvmlMemory_v2)
    except (*_NO_SUCH_CALL, pynvml.NVMLError_NotSupported):
        info = pynvml.nvmlDeviceGetMemoryInfo(gpu.handle)
        return CardMemory(info.total, info.free)
    return CardMemory(info.total, info.free, _known(info.reserved) or 0)


def system_memory() -> CardMemory:
    system = psutil.virtual_memory()
    return CardMemory(system.total, system.available)


def processes_on(gpu: Gpu) -> ProcessMemory:
    """Never raises: the memory figures are of use without these."""
    try:
        entries = _running("Compute", gpu)
    except _NO_SUCH_CALL:
        return ProcessMemory(None, "this driver is too old to give figures for each process")
    except DRIVER_ERRORS as error:
        subject = "this MIG instance" if gpu.old_mig_id else "this GPU"
        return ProcessMemory(None, f"the driver does not list the processes on {subject}: {error}")
    for kind in ("Graphics", "MPSCompute"):
        try:
            entries += _running(kind, gpu)
        except DRIVER_ERRORS:
            continue

    # A process that is in several lists has its whole figure in each.
    merged: dict[int, int | None] = {}
    for entry in (entry for entry in entries if entry.pid != _ALL_ONES_32):
        figures = (merged.get(entry.pid), _known(entry.usedGpuMemory))
        merged[entry.pid] = max((size for size in figures if size is not None), default=None)
    if not any(merged.values()) and "microsoft" in platform.release().lower():
        return ProcessMemory(None, "WSL gives no figures for each process")
    return ProcessMemory(merged)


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
