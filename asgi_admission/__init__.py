"""Admission control for inference servers. These names are public, and nothing else is."""

from .calls import admit
from .config.settings import Settings
from .gpu.device import MemoryReading
from .middleware import AdmissionMiddleware, register_metrics
from .request.call import Refused
from .request.classify import Demand
from .request.context import AdmittedRequest, current_request

__all__ = [
    "AdmissionMiddleware",
    "AdmittedRequest",
    "Demand",
    "MemoryReading",
    "Refused",
    "Settings",
    "admit",
    "current_request",
    "register_metrics",
]
