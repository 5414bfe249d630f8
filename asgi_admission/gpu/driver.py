"""The two things we ask NVML about a GPU, on new drivers and old."""

import platform
from typing import Any, NamedTuple

import psutil
import pynvml

from .visible import DRIVER_ERRORS, Gpu

_NO_SUCH_CALL = (
    pynvml.NVMLError_FunctionNotFound,
    pynvml.NVMLError_ArgumentVersionMismatch,
    pynvml.NVMLLibraryMismatchError,
)


class Memory(NamedTuple):
    total: int
    free: int
    reserved: int = 0  # by the driver for itself; an old one counts it as used


class Processes(NamedTuple):
    bytes_by_pid: dict[int, int | None] | None
    why_none: str | None = None


def device_memory(gpu: Gpu) -> Memory:
    try:
        info = pynvml.nvmlDeviceGetMemoryInfo(gpu.handle, version=pynvml.nvmlMemory_v2)
    except (*_NO_SUCH_CALL, pynvml.NVMLError_NotSupported):
        info = pynvml.nvmlDeviceGetMemoryInfo(gpu.handle)
        return Memory(info.total, info.free)
    return Memory(info.total, info.free, info.reserved)


def system_memory() -> Memory:
    system = psutil.virtual_memory()
    return Memory(system.total, system.available)


def processes(gpu: Gpu) -> Processes:
    """Never raises: the memory figures are of use without these."""
    try:
        entries = _running("Compute", gpu)
    except _NO_SUCH_CALL:
        return Processes(None, "this driver is too old to give figures for each process")
    except DRIVER_ERRORS as error:
        subject = "this MIG instance" if gpu.old_mig_id else "this GPU"
        return Processes(None, f"the driver does not list the processes on {subject}: {error}")
    for kind in ("Graphics", "MPSCompute"):
        try:
            entries += _running(kind, gpu)
        except DRIVER_ERRORS:
            continue

    # A process that is in several lists has its whole figure in each.
    merged: dict[int, int | None] = {}
    for entry in entries:
        figures = (merged.get(entry.pid), entry.usedGpuMemory)
        merged[entry.pid] = max((size for size in figures if size is not None), default=None)
    if not any(merged.values()) and "microsoft" in platform.release().lower():
        return Processes(None, "WSL gives no figures for each process")
    return Processes(merged)


def _running(kind: str, gpu: Gpu) -> list[Any]:
    name = f"nvmlDeviceGet{kind}RunningProcesses"
    try:
        return list(getattr(pynvml, name)(gpu.handle))
    except _NO_SUCH_CALL:
        if not hasattr(pynvml, name + "_v2"):
            raise
        return list(getattr(pynvml, name + "_v2")(gpu.handle))
