"""Admission control for inference servers. These names are public, and nothing else is."""

from .exchange.demand import Demand
from .exchange.request import AdmittedRequest, current_request
from .middleware import AdmissionMiddleware
from .settings import Settings

__all__ = ["AdmissionMiddleware", "AdmittedRequest", "Demand", "Settings", "current_request"]
