"""Admission control for inference servers. These names are public, and nothing else is."""

from .config.settings import Settings
from .gpu.device import MemoryReading
from .middleware import AdmissionMiddleware
from .request.classify import Demand
from .request.context import AdmittedRequest, current_request

__all__ = [
    "AdmissionMiddleware",
    "AdmittedRequest",
    "Demand",
    "MemoryReading",
    "Settings",
    "current_request",
]
