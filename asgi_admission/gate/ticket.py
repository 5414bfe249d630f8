"""A request as the gate knows it: before it runs, while it waits, and after."""

import enum
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, cast

from msgspec import Struct

from .rules import DEFAULT

if TYPE_CHECKING:
    from .queue import Line

Blocker = Literal["permit", "tokens", "memory", "tenant", "engine", "pace", "class", "cache"]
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
    "quota",
    "engine_unavailable",
]


PIECE_BYTES = 512  # of a prompt's text, for each hash in `Ticket.pieces`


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
    generates: bool = True  # False for embeddings and scores, which count as one sequence
    min_tokens: int = 0  # for each choice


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

    ending: Literal["completed", "abandoned", "failed", "preempted"]
    prompt_tokens: int | None = None  # only as reported: it corrects our own estimate
    output_tokens: int | None = None
    hit_cap: bool = False
    first_bytes_after: float | None = None
    # Of a stream.
    first_token_after: float | None = None
    seconds_a_token: float | None = None
    chunks: int = 0  # after the first token
    overrun: float = 0  # seconds for which its work went on after its client had left
    cached_tokens: int | None = None
    response_id: str | None = None

    def ran_to_its_end(self, seconds: float) -> bool:
        """Work that can be stopped ends soon after its client has left."""
        is_unstopped = self.ending == "abandoned" and self.overrun > max(0.1, seconds / 10)
        return self.ending == "completed" or is_unstopped


class State(enum.Enum):
    NEW = enum.auto()
    ASKING = enum.auto()  # nothing here is in its way, and the store has yet to answer
    WAITING = enum.auto()
    RUNNING = enum.auto()
    REFUSED = enum.auto()
    GONE = enum.auto()


class Standing(enum.Enum):
    """A waiter's. Within its policy, a lower `tier` goes first."""

    PREEMPTED = "it has run before, and goes back to the head", -1
    TIMELY = "it can be served in time", 0
    STALE = "under overload, its client has used up some of its patience", 1
    LATE = "it can no longer meet its target", 1

    def __init__(self, meaning: str, tier: int) -> None:
        self.tier = tier


class Quota(Struct, frozen=True):
    """A tenant's, as a request found it."""

    size: int
    level: float  # after the charge
    charged: float | None  # None: it was not covered
    is_shared: bool = False

    def seconds_until(self, level: float) -> float:
        return max(0, min(level, self.size) - self.level) * 60 / self.size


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
    request_class: str = DEFAULT
    declared_permits: int | None = None
    streams: bool = False
    can_be_preempted: bool = False
    quota: Quota | None = None
    # For each whole piece of its prompt, a hash of all the text up to that piece's end.
    pieces: Sequence[int] = ()
    continues: str | None = None  # the id of a stored response, whose context is not in its body

    # The rest is written by the gate.
    state: State = State.NEW
    number: int = 0
    cost: Cost = Cost()
    claim: Claim = Claim()
    line: "Line" = cast("Line", None)  # a lease has none
    standing: Standing = Standing.TIMELY
    is_starved: bool = False  # it goes out of turn, having waited for too long
    was_abandoned: bool = False  # while it waited
    preemptions: int = 0
    arrived: float = 0
    queued_at: float = 0  # later than that only if it was preempted
    started: float = 0
    waited: float = 0.0
    queue_depth: int = 0
    waited_for: Blocker | None = None
    refusal: GateRefusal | None = None
    retry_after: float = 0
    conversation: str | None = None
    expected_cached: int | None = None  # tokens, as of its start

    def tokens_used(self, served: Served) -> tuple[float, float]:
        """Prompt and output: as reported, else as expected."""
        prompt = self.cost.prompt if served.prompt_tokens is None else served.prompt_tokens
        unreported = 0 if served.ending in ("failed", "preempted") else self.cost.output
        return prompt, unreported if served.output_tokens is None else served.output_tokens

    @property
    def is_running(self) -> bool:
        return self.state is State.RUNNING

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
