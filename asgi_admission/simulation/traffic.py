"""Requests and their clients, and what those clients saw."""

import bisect
import itertools
import math
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from .prefix_cache import BLOCK

_RETRIES = 2  # as OpenAI's and Anthropic's clients have it
PLACE_BITS = 32  # the bits of a block's name that are below its conversation's number


@dataclass
class Request:
    at: float
    prompt: int
    output: int
    stream: bool = False
    patience: float = math.inf  # for the whole reply
    silence: float = math.inf  # its patience for the first token
    declares: float = math.inf  # the timeout that it names
    max_tokens: int | None = None
    pause: float = 0  # after its client's request before
    blocks: Sequence[int] = ()  # as in `batch.Sequence`. With none, it shares nothing
    # What it sends to an app; and for `replay`, fields of its ticket.
    headers: dict[str, object] = field(default_factory=dict)
    body: dict[str, object] = field(default_factory=dict)
    ticket: dict[str, Any] = field(default_factory=dict)
    # What its client saw.
    status: int | None = None
    refusal: str | None = None
    first_token_at: float | None = None
    ended_at: float | None = None
    cached: int = 0
    # What the gate did, in `replay`.
    waited: float = 0
    waited_for: str | None = None

    @property
    def seeming_prompt(self) -> float:
        """As with real text, its length tells the number of tokens only to within a quarter."""
        rest = self.prompt - BLOCK * len(self.blocks)
        tools = bisect.bisect(self.blocks, 1 << PLACE_BITS)
        own = (len(self.blocks) - tools) * sum(map(seeming_tokens, self.blocks[-1:]))
        return tools * seeming_tokens(0) + own + rest * _error(self.prompt, self.output)

    @property
    def was_served(self) -> bool:
        return self.status == 200 and self.ended_at is not None

    def is_within(self, ttft: float, tpot: float) -> bool:
        first, end = self.first_token_at, self.ended_at
        if self.status != 200 or first is None or end is None:
            return False
        return first - self.at <= ttft and end - first <= tpot * max(1, self.output - 1)


def _error(*seed: int) -> float:
    return 0.75 + hash(seed) % 51 / 100


def seeming_tokens(block: int) -> float:
    return BLOCK * _error(block >> PLACE_BITS)


def chat_traffic(
    rate: float, seconds: float, patience: float = math.inf, seed: int = 1
) -> list[Request]:
    """Random arrivals, with prompts of about 1,100 tokens and replies of about 200."""
    rng, at, requests = random.Random(seed), 0.0, []
    while (at := at + rng.expovariate(rate)) < seconds:
        prompt, output = (math.ceil(rng.gammavariate(2, mean / 2)) for mean in (1100, 200))
        requests.append(Request(at, prompt, output, patience=patience))
    return requests


class Turn(NamedTuple):
    """Of a conversation, in tokens."""

    tools: int  # at the start of its prompt. Equal sizes are equal text
    pause: float  # seconds since the reply before
    prompt: int
    kept: int  # at the start of its prompt, from the prompt before
    output: int


def agent(conversations: Mapping[int, Iterable[Turn]], **fields: Any) -> Iterator[Request]:
    """A client that holds one after another. It sends a turn again if that is not served.
    The conversations are numbered from 1, and no two agents have the same."""
    for number, turns in conversations.items():
        names, blocks = itertools.count(number << PLACE_BITS), list[int]()
        for turn in turns:
            tools = [turn.tools << 12 | place for place in range(turn.tools // BLOCK)]
            blocks = max(blocks[: turn.kept // BLOCK], tools, key=len)[: turn.prompt // BLOCK]
            blocks += itertools.islice(names, turn.prompt // BLOCK - len(blocks))
            unsent = Request(0, turn.prompt, turn.output, blocks=blocks, **fields)
            yield (request := replace(unsent, pause=turn.pause))
            for _ in range(_RETRIES):
                if not request.was_served:
                    yield (request := replace(unsent, pause=1))


def ended_between(requests: Iterable[Request], start: float, end: float) -> list[Request]:
    """Those whose whole reply reached their client."""
    return [
        each
        for each in requests
        if each.status == 200 and each.ended_at is not None and start <= each.ended_at < end
    ]


def tokens_a_second(
    requests: Iterable[Request], start: float, end: float, with_prompts: bool = False
) -> float:
    served = ended_between(requests, start, end)
    return sum(each.output + with_prompts * each.prompt for each in served) / (end - start)
