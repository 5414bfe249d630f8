"""The other programs on the device: what they hold, and taking it back from the idle ones."""

from .consumers import Consumer, ConsumersError, load_consumers, read_consumers
from .eviction import Neighbours, Plan

__all__ = ["Consumer", "ConsumersError", "Neighbours", "Plan", "load_consumers", "read_consumers"]
