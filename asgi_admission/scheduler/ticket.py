"""The gate's words: the rules that it keeps, and a request before, while and after it runs."""

import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct

Blocker = Literal["permit", "tokens", "memory", "tenant", "engine"]
GateRefusal = Literal[
    "queue_full",
    "queue_timeout",
    "insufficient_memory",
    "too_large",
    "deadline",
    "displaced",
    "draining",
    "tenant_limit",
    "shared_unavailable",
]


class Size(Struct, frozen=True):
    """What a body says about its cost. Amounts are rough tokens, corrected by `CostModel`."""

    text: float = 0
    non_ascii: float = 0  # what other scripts take beyond `text`
    media: float = 0
    token_ids: int = 0
    prompts: int = 0  # 0: no prompt was found, and `text` stands for the body's bytes
    choices: int = 1  # sequences to generate, over all prompts
    max_tokens: int | None = None  # for each choice
    runs_to_cap: bool = False


class Cost(Struct, frozen=True):
    """Expected tokens."""

    prompt: float = 0
    output: float = 0  # of all choices

    @property
    def tokens(self) -> float:
        return self.prompt + self.output


class Claim(Struct, frozen=True):
    """What a request takes of the limits. A lease takes only memory."""

    permits: int = 0
    tokens: int = 0
    memory: int | None = None  # None: not checked


class Served(Struct, frozen=True):
    """How a request went. A count is None where nobody knows it."""

    ending: Literal["completed", "abandoned", "failed"]
    prompt_tokens: int | None = None  # only as reported: it corrects our own estimate
    output_tokens: int | None = None
    hit_cap: bool = False
    first_bytes_after: float | None = None


class State(enum.Enum):
    NEW = enum.auto()
    ASKING = enum.auto()  # nothing here is in its way, and the store has yet to answer
    WAITING = enum.auto()
    RUNNING = enum.auto()
    REFUSED = enum.auto()
    GONE = enum.auto()


class Ticket(Struct, eq=False):
    route: str = ""
    tenant: str = ""
    priority: int = 0
    size: Size = Size()
    declared_tokens: float | None = None
    # When its client stops waiting for the first bytes, and for the last.
    answer_by: float = math.inf
    finish_by: float = math.inf
    declared_memory: int | None = None
    lease: str | None = None  # the name of a lease, which claims memory and no permit

    # The rest is written by the gate.
    state: State = State.NEW
    number: int = 0
    cost: Cost = Cost()
    claim: Claim = Claim()
    arrived: float = 0
    waited: float = 0.0
    queue_depth: int = 0
    waited_for: Blocker | None = None
    refusal: GateRefusal | None = None
    retry_after: float = 0

    @property
    def started(self) -> float:
        return self.arrived + self.waited

    @property
    def could_not_wait(self) -> bool:
        """It was refused for memory on arrival, having no queue or no `wait`."""
        return self.refusal == "insufficient_memory" and self.waited < 0.05

    @property
    def deadline(self) -> float:
        return min(self.answer_by, self.finish_by)

    @property
    def longest_output(self) -> float:
        """Of all choices: the stated maximum, else the expected."""
        if self.size.max_tokens is None or self.declared_tokens is not None:
            return self.cost.output
        return self.size.choices * self.size.max_tokens


PolicyName = Literal["fifo", "shortest_first", "priority", "fair", "adaptive"]


@dataclass(frozen=True)
class Rules:
    max_concurrent: int
    max_queue: int
    queue_timeout: float
    starvation_timeout: float
    policy: PolicyName = "fifo"
    token_budget: int | None = None
    tenant_max_concurrent: int | None = None
    tenant_weights: Mapping[str, float] = field(default_factory=dict)  # by lower-case name
    # With an engine whose queue is read: see `EngineBacklog`.
    engine_reserve: int | None = None
    cache_tokens: int | None = None
