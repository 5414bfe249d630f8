"""Readings of the memory that MLX may use, which on a Mac it shares with every other program."""

import importlib
from typing import Any

import psutil

from ..gate.memory import Reading
from .sample import Card, DeviceError, Sample

# Metal's default limit is above the working set that it can keep resident.
_CEILINGS = ("max_recommended_working_set_size", "memory_size", "total_memory")


class Mlx:
    name = "mlx"

    def __init__(self) -> None:
        try:
            self._core: Any = importlib.import_module("mlx.core")
        except ImportError as error:
            raise DeviceError(f"the mlx package cannot be imported: {error}") from error
        if not hasattr(self._core, "get_memory_limit"):
            raise DeviceError("this mlx is too old: it has no mlx.core.get_memory_limit")

    def sample(self) -> Sample:
        try:
            before = self._held()
            device = self._core.device_info() if hasattr(self._core, "device_info") else {}
            limit = self._core.get_memory_limit()
            system = psutil.virtual_memory()
            after = self._held()
        except Exception as error:
            raise DeviceError(f"MLX cannot read its memory: {error}") from error
        # The lesser figures, so that bytes that were freed meanwhile are not both held and free.
        active, cached = map(min, before, after)
        ceilings = [device[key] for key in _CEILINGS if device.get(key)] or [system.total]
        total = min(limit or system.total, *ceilings)
        unclaimed = device.get("free_memory", system.available)  # the first, on a CUDA card
        free = max(0, min(total - active, unclaimed + cached))
        return Sample(
            Reading(
                total,
                free,
                own=active,
                own_is_exact=True,
                reusable=min(cached, free),
                is_steady=before == after,
            ),
            (Card(self.name, device.get("device_name", "MLX"), total, free),),
            why_no_processes="MLX gives no figures for each process",
        )

    def _held(self) -> tuple[int, int]:
        return self._core.get_active_memory(), self._core.get_cache_memory()
