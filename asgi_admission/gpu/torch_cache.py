"""What PyTorch holds on each GPU. It is never imported here, and no CUDA context is made."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple


class Held(NamedTuple):
    allocated: int = 0
    cached: int = 0


class TorchCache:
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
