"""An engine's continuous batch, step by step, at the cost of a real card. No I/O and no clock.

It has a number of seats, reads prompts in chunks between the tokens of the others, preempts the
newest when its cache is full, queues without bound, and can keep prompts in a prefix cache.
"""

import itertools
import random
from collections import abc, defaultdict, deque
from dataclasses import dataclass

from .prefix_cache import PrefixCache

PROMPT_BUDGET = 2048  # tokens in one step


@dataclass(frozen=True)
class StepCosts:
    """In milliseconds. These are fitted to NVIDIA's aiconfigurator tables for Llama-3.1-8B."""

    decode: tuple[float, float, float]  # for a step, each sequence, and each token of context
    prefill: tuple[float, float, float]  # for a step, each prompt token, and their square

    def step_seconds(self, sequences: int, context: int, prompt: int, earlier: int = 0) -> float:
        """`earlier` counts, for each prompt token, those of its prompt that were read before."""
        decode, prefill = self.decode, self.prefill
        fixed = decode[0] if sequences else prefill[0]  # the weights are read once
        decoding = decode[1] * sequences + decode[2] * context
        return (
            fixed + decoding + prefill[1] * prompt + prefill[2] * (prompt**2 + 2 * earlier)
        ) / 1000


A100 = StepCosts((11.57, 0.0327, 0.0000806), (7.49, 0.0546, 0.00000153))
H100 = StepCosts((6.29, 0.0109, 0.0000429), (4.67, 0.0174, 0.00000052))


class Sequence:
    def __init__(self, prompt: int, length: int, blocks: abc.Sequence[int] = ()) -> None:
        self.prompt, self.length = prompt, length
        self.blocks = blocks  # for each whole block of its prompt, a name for all up to there
        self.cached = 0
        self.made = 0  # while it decodes, ask the batch
        self.was_seated = self.is_dropped = False


class Batch:
    """Keeps sums, so that a step takes the same work however many sequences decode."""

    def __init__(
        self,
        card: StepCosts = A100,
        seats: int = 256,
        cache_tokens: int = 420_000,
        keeps_tokens: int | None = None,  # of prefixes. More is as if in host memory, at no cost
        starts_warm_first: bool = False,
    ) -> None:
        self.card, self.seats, self.cache_tokens = card, seats, cache_tokens
        self.prefixes = PrefixCache(cache_tokens if keeps_tokens is None else keeps_tokens)
        self.speed, self._starts_warm_first = 1.0, starts_warm_first
        self.tokens_made = 0
        self.waiting: deque[Sequence] = deque()
        self._reading: dict[Sequence, int] = {}  # to the tokens still unread
        self._decoding: dict[Sequence, int] = {}  # to the step that makes its last token
        self._ending: defaultdict[int, list[Sequence]] = defaultdict(list)
        self._steps = self._context = 0

    @property
    def is_busy(self) -> bool:
        return bool(self._decoding or self._reading or self.waiting)

    def made_by(self, sequence: Sequence) -> int:
        last = self._decoding.get(sequence)
        return sequence.made if last is None else sequence.length - (last - self._steps)

    def drop(self, sequence: Sequence) -> None:
        sequence.is_dropped = True
        self._unseat(sequence)

    def coast(self, seconds: float) -> tuple[int, float]:
        """Takes at once the steps within that time in which nothing starts or ends.
        Returns how many, and how long they take."""
        if self._reading or not (count := len(self._decoding)):
            return 0, 0
        if self.waiting and (self._starts_warm_first or self._can_seat(self.waiting[0])):
            return 0, 0
        steps = min(min(self._ending) - self._steps - 1, self._free_tokens() // count)
        slowest = self.card.step_seconds(count, self._context + steps * count, 0) / self.speed
        if (steps := int(min(steps, seconds / slowest))) <= 0:
            return 0, 0
        usual = self.card.step_seconds(count, self._context + (steps - 1) * count // 2, 0)
        self._count_steps(steps)
        return steps, steps * usual / self.speed

    def _count_steps(self, steps: int) -> None:
        self._steps += steps
        self._context += steps * len(self._decoding)
        self.tokens_made += steps * len(self._decoding)

    def begin_step(self) -> float:
        """Returns how long it takes."""
        reading, decoding = self._reading, self._decoding
        while len(reading) + len(decoding) > 1 and self._free_tokens() < 0:
            self._unseat(newest := next(reversed(reading or decoding)))
            self.waiting.appendleft(newest)  # all that it had is read again
        budget, earlier = PROMPT_BUDGET, 0
        sequence = next(iter(reading), None)
        while budget and (sequence := sequence or self._seat_next()):
            chunk = min(reading[sequence], budget)
            earlier += chunk * (sequence.prompt + sequence.made - reading[sequence])
            reading[sequence] -= chunk
            sequence, budget = None, budget - chunk
        if not (reading or decoding):
            return 0
        read = PROMPT_BUDGET - budget
        return self.card.step_seconds(len(decoding), self._context, read, earlier) / self.speed

    def end_step(self) -> tuple[list[Sequence], list[Sequence]]:
        """Returns those that made their first token, and those that made their last."""
        begun, decoding = [], self._decoding
        for sequence in [each for each, unread in self._reading.items() if not unread]:
            del self._reading[sequence]
            decoding[sequence] = last = self._steps + sequence.length - sequence.made
            self._ending[last].append(sequence)
            self._context += sequence.prompt + sequence.made
            if not sequence.made:
                begun.append(sequence)
        self._count_steps(1)
        due = self._ending.pop(self._steps, ())
        ended = [each for each in due if decoding.get(each) == self._steps]
        for sequence in ended:
            self._unseat(sequence)
        return begun, ended

    def _free_tokens(self) -> int:
        """Once each that has a seat has one more."""
        free = self.cache_tokens - self._context - len(self._decoding) + self.prefixes.shared_tokens
        for sequence in self._reading:
            free -= sequence.prompt + sequence.made + 1
        return free

    def _seat_next(self) -> Sequence | None:
        waiting, seated = self.waiting, len(self._reading) + len(self._decoding)
        while waiting and waiting[0].is_dropped:
            waiting.popleft()
        if not waiting or seated >= self.seats:
            return None
        if self._starts_warm_first and len(waiting) > 1:
            waiting.remove(warmest := max(waiting, key=self._is_warm))
            waiting.appendleft(warmest)
        sequence, prefixes = waiting[0], self.prefixes
        size = sequence.prompt + sequence.made
        if not self._can_seat(sequence):
            return None
        cached = 0
        if sequence.blocks and prefixes.tokens:
            self._make_room()
            cached = min(prefixes.cached_tokens(sequence.blocks), sequence.prompt - 1)
            prefixes.take(sequence.blocks)
        self._reading[sequence] = size - cached
        if not sequence.was_seated:
            sequence.was_seated, sequence.cached = True, cached
        return waiting.popleft()

    def _can_seat(self, sequence: Sequence) -> bool:
        seated = len(self._reading) + len(self._decoding)
        needed = sequence.prompt + sequence.made - self.prefixes.tokens_in_use(sequence.blocks)
        fits = sequence.is_dropped or not seated or needed < self._free_tokens()
        return fits and seated < self.seats

    def _is_warm(self, sequence: Sequence) -> bool:
        cached = self.prefixes.cached_tokens(sequence.blocks)
        return 2 * cached > sequence.prompt and not sequence.is_dropped

    def _make_room(self) -> None:
        self.prefixes.make_room(self.cache_tokens - self._free_tokens())

    def _unseat(self, sequence: Sequence) -> None:
        if sequence not in self._reading and sequence not in self._decoding:
            return
        if is_kept := sequence.blocks and self.prefixes.tokens:
            self._make_room()
        unread = self._reading.pop(sequence, 0)
        if sequence in self._decoding:
            sequence.made = self.made_by(sequence)
            self._context -= sequence.prompt + sequence.made
            del self._decoding[sequence]
        if is_kept:
            self.prefixes.give_back(sequence.blocks, sequence.prompt + sequence.made - unread)


def capacity(card: StepCosts, sizes: abc.Iterable[tuple[int, int]]) -> tuple[float, float]:
    """Requests and output tokens a second of an engine that is kept full of these prompts and
    lengths. They go round in a random order, and whole rounds are timed once the batch is warm."""
    shuffled, batch, warm_up = list(sizes), Batch(card), 1000
    random.Random(0).shuffle(shuffled)
    timed = shuffled * (4000 // len(shuffled) + 1)
    batch.waiting += itertools.starmap(Sequence, timed[-warm_up:] + timed + timed[:warm_up])
    seconds = 0.0
    while (left := len(batch.waiting) - warm_up) > 0:
        seconds += batch.begin_step() * (left <= len(timed))
        batch.end_step()
    return len(timed) / seconds, sum(length for _, length in timed) / seconds
