"""Device memory at one moment, as the gate needs it."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Reading:
    """In bytes."""

    total: int
    free: int  # with what this process has cached and can reuse
    # What this process holds and cannot reuse. Where that cannot be measured, it is all that is
    # not known to be another's, which is still good for seeing it grow.
    own: int
    own_is_exact: bool = False
    own_may_be_cache: bool = False  # its allocator is one that we cannot ask
    strangers: Mapping[int, int] = field(default_factory=dict)  # by PID, those known not to be us
