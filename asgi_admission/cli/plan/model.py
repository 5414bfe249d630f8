"""A server's engine as the plan knows it, and how much of some work it can do."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...simulation.batch import PROMPT_BUDGET, Batch, StepCosts
from .excerpt import Floats, Visit

UNLIMITED = 10**12
ROUND_SEATS = sorted({1, *(base << power for base in (2, 3, 5) for power in range(12))})


class Costs(NamedTuple):
    """In seconds."""

    step: float
    sequence: float  # in a step
    context_token: float  # in a step
    prompt_token: float
    prompt_pair: float  # for each prompt token and each before it, twice
    latency: float  # of each request, outside the engine


class Sizes(NamedTuple):
    seats: int
    kv_cache_tokens: int = UNLIMITED
    prefix_cache_tokens: int = UNLIMITED


class Model(NamedTuple):
    costs: Costs
    sizes: Sizes

    def with_seats(self, seats: int) -> "Model":
        return Model(self.costs, self.sizes._replace(seats=seats))

    def batch(self) -> Batch:
        step, sequence, context, prompt, pair, _ = (1000 * each for each in self.costs)
        return Batch(StepCosts((step, sequence, context), (step, prompt, pair)), *self.sizes)


class TokenArrays:
    """Of some requests, as arrays."""

    def __init__(self, visits: Sequence[Visit]) -> None:
        counts = [(each.prompt, each.cached, each.shared, each.output) for each in visits]
        prompt, cached, shared, output = np.array(counts, float).T
        self.output: Floats = np.maximum(output, 1)  # an embedding takes a step too
        self.tokens: Floats = prompt + output
        self.uncached: Floats = prompt - cached
        self.pairs: Floats = prompt**2 - cached**2
        self.context: Floats = prompt + self.output / 2  # on average, while it generates
        self.memory: Floats = self.context - np.minimum(shared, prompt)

    def fullest_batch(self, sizes: Sizes) -> float:
        memory = np.average(self.memory, weights=self.output)
        return float(np.clip(sizes.kv_cache_tokens / memory, 1, sizes.seats))

    def amounts(self, sizes: Sizes) -> Floats:
        """For each request, how much it takes of each of the `Costs` in a full engine."""
        steps = self.output / self.fullest_batch(sizes)
        steps *= max(1, self.uncached.sum() / PROMPT_BUDGET / steps.sum())
        columns = steps, self.output, self.output * self.context, self.uncached, self.pairs
        return np.column_stack((*columns, np.zeros_like(steps)))

    def seconds(self, model: Model) -> Floats:
        """Of a full engine's time, for each request."""
        seconds: Floats = self.amounts(model.sizes) @ model.costs
        return seconds

    def capacity(self, model: Model) -> float:
        """In prompt and output tokens a second."""
        return float(self.tokens.sum() / max(self.seconds(model).sum(), 1e-9))
