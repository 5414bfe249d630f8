"""Admission control for inference servers. These names are public, and nothing else is."""

from .exchange.demand import Demand
from .exchange.request import AdmittedRequest, current_request
from .gpu.device import MemoryReading
from .middleware import AdmissionMiddleware
from .settings import Settings

__all__ = [
    "AdmissionMiddleware",
    "AdmittedRequest",
    "Demand",
    "MemoryReading",
    "Settings",
    "current_request",
]
