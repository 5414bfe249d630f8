"""The other programs on the device: what they hold, and taking it back from the idle ones."""

from .consumers import Consumer, load_consumers
from .eviction import EvictionPlan, Neighbours

__all__ = ["Consumer", "EvictionPlan", "Neighbours", "load_consumers"]
