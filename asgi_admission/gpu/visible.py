"""Which of the NVIDIA driver's devices CUDA lets this process use. NVML itself ignores that."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import pynvml

from .sample import DeviceError

# The second is no NVMLError.
DRIVER_ERRORS = (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError)


@dataclass(eq=False, slots=True)
class Gpu:
    """A whole card, or one MIG instance."""

    handle: Any = None
    id: str = ""
    name: str = ""
    old_mig_id: str | None = None  # MIG-GPU-<the card's UUID>/<GPU instance>/<compute instance>
    instances: "list[Gpu]" = field(default_factory=list)
    fault: str | None = None  # a broken card matters only to those who would use it

    def as_cuda_uses_it(self) -> "Gpu":
        if self.fault:
            raise DeviceError(self.fault)
        return self.instances[0] if self.instances else self


def visible_gpus() -> list[Gpu]:
    """In CUDA's order, and never none."""
    cards = list(_cards())
    if not cards:
        raise DeviceError("the NVIDIA driver shows no GPU")
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return [card.as_cuda_uses_it() for card in [c for c in cards if not c.fault] or cards]

    chosen: list[Gpu] = []
    for entry in map(str.strip, listed.split(",")):
        if len(named := _named(entry, cards)) != 1:
            break  # as CUDA does: what follows an invalid entry is hidden too
        if (gpu := named[0].as_cuda_uses_it()) in chosen:
            raise DeviceError(f"CUDA_VISIBLE_DEVICES={listed!r} names a GPU twice, which hides all")
        chosen.append(gpu)
    if not chosen:
        known = ", ".join(gpu.id for card in cards for gpu in card.instances or [card] if gpu.id)
        raise DeviceError(f"CUDA_VISIBLE_DEVICES={listed!r} names no GPU. The driver has {known}")
    models = {card.name for card in cards if card.name}
    orders_may_differ = len(models) > 1 and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID"
    if _INDEX.match(listed) and len(chosen) < len(cards) and orders_may_differ:
        raise DeviceError(
            f"CUDA_VISIBLE_DEVICES={listed!r} is ambiguous: the GPUs are different models, which "
            "CUDA numbers by speed and NVML by bus. Set CUDA_DEVICE_ORDER=PCI_BUS_ID, or list UUIDs"
        )
    return chosen


_INDEX = re.compile(r"\s*\+?([0-9]{1,9})")  # CUDA ignores whatever follows the digits


def _named(entry: str, cards: Sequence[Gpu]) -> Sequence[Gpu]:
    if index := _INDEX.match(entry):
        return cards[int(index[1]) :][:1]
    if not entry.startswith(("GPU-", "MIG-")):
        return []
    gpus = (gpu for card in cards for gpu in (card, *card.instances))
    return [g for g in gpus if entry == g.old_mig_id or g.id.lower().startswith(entry.lower())]


def _cards() -> Iterator[Gpu]:
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            card = _gpu(pynvml.nvmlDeviceGetHandleByIndex(index))
            if _is_split(card):
                card.instances = list(_instances(card))
                if not card.instances:
                    card.fault = f"GPU {index} is in MIG mode and has no instance"
        except pynvml.NVMLError_NoPermission:
            continue  # CUDA does not count it either
        except DRIVER_ERRORS as error:
            card = Gpu(fault=f"NVML cannot open GPU {index}: {error}")
        yield card


def _gpu(handle: Any, old_mig_id: str | None = None) -> Gpu:
    uuid, name = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
    return Gpu(handle, uuid, name, old_mig_id)


def _is_split(card: Gpu) -> bool:
    try:
        current, _pending = pynvml.nvmlDeviceGetMigMode(card.handle)
    except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_FunctionNotFound):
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
        yield _gpu(handle, f"MIG-{card.id}/{gpu_instance}/{compute_instance}")
