"""The limits that the gate keeps."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

PolicyName = Literal["fifo", "shortest_first", "priority", "fair", "adaptive"]


@dataclass(frozen=True)
class Rules:
    max_queue: int
    queue_timeout: float
    starvation_timeout: float
    policy: PolicyName = "fifo"
    token_budget: int | None = None
    tenant_max_concurrent: int | None = None
    tenant_weights: Mapping[str, float] = field(default_factory=dict)  # by lower-case name
