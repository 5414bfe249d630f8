"""What one look at a device gives, whichever kind it is."""

from collections.abc import Mapping
from dataclasses import dataclass

from ..gate.memory import Reading

IMPOSSIBLE_SIZE = 1 << 60  # and above: a driver says "not available" with all bits set


class DeviceError(Exception):
    """Its message names the cause, and is fit for a log."""


@dataclass(frozen=True, slots=True)
class Card:
    id: str
    name: str
    total: int
    free: int


@dataclass(frozen=True, slots=True)
class Sample:
    reading: Reading
    cards: tuple[Card, ...]  # those that the reading stands for, the tightest first
    # Bytes on the tightest card by PID, as the driver names them. None is unknown.
    processes: Mapping[int, int | None] | None = None
    why_no_processes: str | None = None


def format_size(size: int) -> str:
    """In MiB, as `nvidia-smi` shows it."""
    if 0 < size < 2**20:
        return f"{size:,} bytes"
    decimals = 1 if size % 2**20 and size < 100 * 2**20 else 0
    return f"{size / 2**20:,.{decimals}f} MiB"
