"""A request as the gate knows it, and the tenant, class and line that it belongs to."""

import enum
import math
from collections.abc import Sequence
from typing import Literal, cast

from msgspec import Struct, field

from .ranking import Key, Ranking
from .rules import DEFAULT, ClassRules, Rules, TenantRules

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
    "upstream_unavailable",
]


PIECE_BYTES = 512  # of a prompt's text, for each hash in `Ticket.pieces`
PIECE_TOKENS = PIECE_BYTES // 4  # roughly


class Size(Struct, frozen=True, gc=False):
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


class Cost(Struct, frozen=True, gc=False):
    """Expected tokens."""

    prompt: float = 0
    output: float = 0  # of all choices
    cached: float = 0  # of the prompt

    @property
    def tokens(self) -> float:
        return self.prompt + self.output

    @property
    def uncached(self) -> float:
        return self.prompt - self.cached

    def charged_prompt(self, cached_weight: float) -> float:
        return self.uncached + cached_weight * self.cached


class Claim(Struct, gc=False):
    """What a request takes of the limits. A lease takes only memory."""

    permits: int = 0
    tokens: int = 0
    memory: int | None = None  # None: not checked


class Served(Struct, frozen=True, gc=False):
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
    was_invalid: bool = False  # it failed for its client's own mistake

    def ran_to_its_end(self, seconds: float) -> bool:
        """Work that can be stopped ends soon after its client has left."""
        is_unstopped = self.ending == "abandoned" and self.overrun > max(0.1, seconds / 10)
        return self.ending == "completed" or is_unstopped


class TicketState(enum.Enum):
    NEW = enum.auto()
    ASKING = enum.auto()  # nothing here is in its way, and the store has yet to answer
    WAITING = enum.auto()
    RUNNING = enum.auto()
    REFUSED = enum.auto()
    GONE = enum.auto()


class Standing(enum.Enum):
    """A waiter's. Within its policy, a lower `tier` goes first."""

    PREEMPTED = "it has run before, and goes back to the head", -1
    PATIENT = "under overload, it has outlasted the clients that left", 0
    TIMELY = "it can be served in time", 0
    STALE = "under overload, its client has used up some of its patience", 1
    LATE = "it can no longer meet its target", 1

    def __init__(self, meaning: str, tier: int) -> None:
        self.tier = tier


class Quota(Struct, frozen=True, gc=False):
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
    state: TicketState = TicketState.NEW
    number: int = 0
    context: float | None = 0  # the tokens of the response that it `continues`; None if unknown
    cost: Cost = Cost()
    claim: Claim = field(default_factory=Claim)
    line: "Line" = cast("Line", None)  # a lease has none
    standing: Standing = Standing.TIMELY
    is_cold: bool = False  # much of its prompt is not cached, so it lets others pass for a while
    last_start: float = math.inf  # for its first token to meet its target
    is_starved: bool = False  # it goes out of turn, having waited for too long
    was_abandoned: bool = False  # while it waited
    preemptions: int = 0
    arrived: float = 0
    queued_at: float = 0  # later than that only if it was preempted
    started: float = 0
    waited: float = 0.0
    queue_depth: int = 0
    # Once it has ended: the mean and the highest number of permits out while it ran.
    crowd: float = 0
    peak: int | None = None
    waited_for: Blocker | None = None
    refusal: GateRefusal | None = None
    retry_after: float = 0
    conversation: str | None = None
    expected_cached: int | None = None  # tokens, as of its start

    def used(self, served: Served) -> Cost:
        """As reported, else as expected."""
        prompt = self.cost.prompt if served.prompt_tokens is None else served.prompt_tokens
        cached = self.cost.cached if served.cached_tokens is None else served.cached_tokens
        unreported = 0 if served.ending in ("failed", "preempted") else self.cost.output
        output = unreported if served.output_tokens is None else served.output_tokens
        return Cost(prompt, output, min(cached, prompt))

    @property
    def is_running(self) -> bool:
        return self.state is TicketState.RUNNING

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


class Waiters:
    """Some waiters, in arrival order and in the policy's order."""

    def __init__(self) -> None:
        self.by_arrival: Ranking[Ticket] = Ranking()
        self.by_rank: Ranking[Ticket] = Ranking()

    def __len__(self) -> int:
        return len(self.by_arrival)

    def put(self, ticket: Ticket, rank: Key) -> None:
        self.by_arrival.put(ticket, (ticket.number,))
        self.by_rank.put(ticket, (*rank, ticket.number))

    def remove(self, ticket: Ticket) -> None:
        self.by_arrival.discard(ticket)
        self.by_rank.discard(ticket)


class Tenant:
    """It is open unless it is `full`, or `held`: other processes have the rest of its cap."""

    def __init__(self, name: str) -> None:
        self.name, self.rules = name, TenantRules()
        self.rules_from: Rules | None = None
        self.lines: dict[RequestClass, Line] = {}
        self.present = self.waiting = self.running = 0  # the last in permits
        self.held = self.full = False

    @property
    def is_open(self) -> bool:
        return not (self.held or self.full)


class Line:
    """One tenant's waiters in one class."""

    def __init__(self, tenant: Tenant, request_class: "RequestClass") -> None:
        self.tenant, self.request_class = tenant, request_class
        self.waiters = Waiters()
        # Kept by the fair policy. Weighted tokens: of ended requests, and of running ones.
        self.settled = self.provisional = 0.0
        self.running = 0
        self.is_new = False  # it came back owing nothing, and has had no turn since

    @property
    def weight(self) -> float:
        return self.tenant.rules.weight or 1

    @property
    def first(self) -> Ticket:
        return self.waiters.by_rank[0]

    @property
    def backlog(self) -> float:
        return len(self.waiters) / self.weight

    @property
    def is_open(self) -> bool:
        return self.tenant.is_open and self.request_class.is_open

    @property
    def is_paused(self) -> bool:
        return 0 in (self.request_class.rules.max_concurrent, self.tenant.rules.max_concurrent)


class RequestClass:
    """A class's waiters. It is `full` or `held` as a tenant is."""

    def __init__(self, name: str, rules: ClassRules) -> None:
        self.name, self.rules = name, rules
        self.waiters = Waiters()
        self.waiting = self.running = 0  # the first with those aside, the second in permits
        self.held, self.full = False, rules.max_concurrent == 0
        self.last_turn = 0
        # Of the lines that have waiters: those whose tenants are open, and all.
        self.open_by_turn: Ranking[Line] = Ranking()
        self.open_by_oldest: Ranking[Line] = Ranking()
        self.by_backlog: Ranking[Line] = Ranking()

    @property
    def is_open(self) -> bool:
        return not (self.held or self.full)

    @property
    def oldest(self) -> Ticket:
        return self.open_by_oldest[0].waiters.by_arrival[0]

    @property
    def unused_reservation(self) -> int:
        return max(0, self.rules.reserved - self.running)
