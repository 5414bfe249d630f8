"""How many tokens a request will take, by what others like it have taken."""

import bisect
from collections import deque

from ..gate.ticket import Cost, Served, Size, Ticket
from .fit import LinearFit

_UNKNOWN_PROMPT, _LONG_PROMPT = 256, 2048
_UNSEEN_LENGTH = 512  # how much further a reply is expected to go past the longest one seen
_DOUBT = 0.05  # the weight of one imagined longer reply, so that a higher cap always costs more


class OutputLengths:
    """Expected length under a cap, by the Kaplan-Meier estimate of recent lengths.

    A reply that was cut off says only that it would have gone on. A plain mean would let a flow
    of `max_tokens=16` requests make every long request look short.
    """

    def __init__(self) -> None:
        self._recent: deque[tuple[float, bool]] = deque(maxlen=256)
        self._lengths = [0.0]
        # At each length: the expectation under that cap, and the share of replies that go on.
        self._steps = [(0.0, 1.0)]

    def observe(self, length: float, cut_off: bool) -> None:
        self._recent.append((length, cut_off))

    def solve(self) -> None:
        self._lengths, self._steps = [0.0], [(0.0, 1.0)]
        expected, going_on = 0.0, 1.0
        for shorter, (length, cut_off) in enumerate(sorted(self._recent)):
            expected += going_on * (length - self._lengths[-1])
            if not cut_off:
                going_on *= 1 - 1 / (len(self._recent) - shorter + _DOUBT)
            self._lengths.append(length)
            self._steps.append((expected, going_on))

    def expected(self, cap: int | None) -> float:
        if cap is None:
            expected, going_on = self._steps[-1]
            return expected + going_on * _UNSEEN_LENGTH
        step = bisect.bisect_right(self._lengths, cap) - 1
        expected, going_on = self._steps[step]
        further = cap - self._lengths[step]
        if step == len(self._steps) - 1:
            further *= _UNSEEN_LENGTH / (further + _UNSEEN_LENGTH)
        return expected + going_on * further


class CostModel:
    def __init__(self) -> None:
        # Text, other scripts, media, and what a chat template adds to each prompt.
        self._prompts = LinearFit(prior=(1, 1, 1, 0), stiffness=(1e-3, 1e-3, 1e-3, 1e-2))
        self._lengths = OutputLengths()
        self._usual_prompt: float = _UNKNOWN_PROMPT
        self._usual_context: float = _UNKNOWN_PROMPT  # of those that continue a stored response

    def estimate(self, ticket: Ticket) -> Cost:
        size = ticket.size
        if size.prompts:
            prompt = max(1, size.token_ids + self._prompts.predict(_features(size)))
        else:
            prompt = self._usual_prompt + size.text  # being unreadable must not pay
        prompt += self._usual_context if ticket.context is None else ticket.context
        if not size.generates:
            output: float = 0
        elif size.runs_to_cap and size.max_tokens:
            output = size.choices * size.max_tokens
        else:
            output = size.choices * max(self._lengths.expected(size.max_tokens), _floor(size))
        if ticket.declared_tokens is None:
            return Cost(prompt, output)
        prompt = ticket.declared_tokens * prompt / (prompt + output)
        return Cost(prompt, ticket.declared_tokens - prompt)

    def observe(self, ticket: Ticket, served: Served) -> None:
        size = ticket.size
        if served.prompt_tokens and ticket.continues:  # its body says little about its prompt
            self._usual_context += (served.prompt_tokens - self._usual_context) / 4
        elif served.prompt_tokens:
            self._usual_prompt += (served.prompt_tokens - self._usual_prompt) / 16
            if size.prompts and served.prompt_tokens > size.token_ids:
                self._prompts.observe(_features(size), served.prompt_tokens - size.token_ids)
        if served.output_tokens is not None:
            length = served.output_tokens / size.choices
            capped = served.hit_cap or (size.max_tokens is not None and length >= size.max_tokens)
            self._lengths.observe(length, cut_off=capped or served.ending == "abandoned")

    def solve(self) -> None:
        self._prompts.solve()
        self._lengths.solve()


def _floor(size: Size) -> int:
    return min(size.min_tokens, size.max_tokens or size.min_tokens)


def _features(size: Size) -> tuple[float, ...]:
    """Long prompts of similar length would be explained as well by a huge template."""
    has_template = not size.token_ids and size.text < _LONG_PROMPT * size.prompts
    return size.text, size.non_ascii, size.media, size.prompts * has_template
