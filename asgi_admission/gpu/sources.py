"""Opens the source of readings that `MEMORY` names, and imports no other."""

from typing import Literal

from .device import Device


def open_device(kind: Literal["nvml", "mlx"]) -> Device:
    """Raises DeviceError. It talks to the driver, so it may block."""
    if kind == "mlx":
        from .mlx import Mlx

        return Mlx()
    from .nvml import Nvml

    return Nvml()
