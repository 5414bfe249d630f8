"""The other programs on the device: what they hold, and taking it back from the idle ones."""

from .consumers import Consumer, load_consumers
from .eviction import Neighbours, Plan

__all__ = ["Consumer", "Neighbours", "Plan", "load_consumers"]
