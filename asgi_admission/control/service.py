"""The model of the service: what a request will cost, and how long it will take.

Each route is kept apart, since an embedding says nothing about a chat.
"""

import bisect
import math
from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass

from ..gate.limit import Listener
from ..gate.ticket import Cost, Served, Size, Ticket
from .chains import Chains
from .fit import LinearFit

_UNKNOWN_PROMPT, _LONG_PROMPT = 256, 2048
_UNSEEN_LENGTH = 512  # how much further a reply is expected to go past the longest one seen
_DOUBT = 0.05  # the weight of one imagined longer reply, so that a higher cap always costs more
_MIN_EVIDENCE = 3  # completed requests on a route before its time is forecast
_MAX_ROUTES = 64
_WINDOW = 96
# Learning costs more than a short reply does, so a busy route learns from a sample.
_WELL_KNOWN = 256  # completed requests
_LESSON_PAUSE = 0.05
_KEPT_AT_LEAST, _KEPT_AT_MOST = 300.0, 1800.0  # between them, ten times what the last run took
_SURPRISE = 0.5  # of a quick run
_UNFINISHED = 1.25  # a request cut off by its deadline needed more than it got; assume this much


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
    """How many tokens a request will take, by what others like it have taken."""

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
            floor = size.min_tokens and min(size.min_tokens, size.max_tokens or math.inf)
            output = size.choices * max(self._lengths.expected(size.max_tokens), floor)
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


def _features(size: Size) -> tuple[float, ...]:
    """Long prompts of similar length would be explained as well by a huge template."""
    has_template = not size.token_ids and size.text < _LONG_PROMPT * size.prompts
    return size.text, size.non_ascii, size.media, size.prompts * has_template


@dataclass(frozen=True, slots=True)
class Span:
    """Seconds: the 10th, 50th and 97th percentile."""

    quick: float
    usual: float
    slow: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Span":
        values = sorted(values)
        last = max(len(values) // 2, len(values) - 2)  # one outlier does not make a tail
        return cls(*(values[min(int(len(values) * share), last)] for share in (0.1, 0.5, 0.97)))

    def times(self, factor: float) -> "Span":
        return Span(self.quick * factor, self.usual * factor, self.slow * factor)


class RouteHistory:
    def __init__(self) -> None:
        self.costs = CostModel()
        self._learnt_at = self._known_until = -math.inf
        self._forget_times()

    def _forget_times(self) -> None:
        # Seconds for each output token, for each prompt token, and for any request.
        self._seconds = LinearFit(prior=(0, 0, 0), stiffness=(1e-4, 1e-2, 3e-3))
        self._runs: deque[tuple[Ticket, float]] = deque(maxlen=_WINDOW)
        self._first_bytes: deque[tuple[float, float]] = deque(maxlen=_WINDOW)  # with the prompt
        self._surprises: list[tuple[Ticket, Served, float]] = []
        self._completed = self._unsolved = 0
        self._longest_output = self._longest_prompt = 0.0
        self._first_bytes_span: Span | None = None
        self._short_prompt = 1.0
        self._error: Span | None = None  # measured over forecast seconds

    def seconds(self, ticket: Ticket, now: float, for_others: bool = False) -> Span | None:
        """What a request says of its own length may refuse itself, but not those behind it."""
        if self._error is None or now > self._known_until:
            return None
        return self._error.times(self._plain_forecast(ticket, trusts_cap=not for_others))

    def first_bytes(self, ticket: Ticket, now: float) -> Span | None:
        if self._first_bytes_span is None or now > self._known_until:
            return None
        # A prompt that is far shorter than those measured may be that much quicker.
        return self._first_bytes_span.times(min(1, 2 * ticket.cost.uncached / self._short_prompt))

    def observe(self, ticket: Ticket, served: Served, now: float) -> None:
        is_well_known = self._completed > _WELL_KNOWN and not self._surprises
        if is_well_known and now < self._learnt_at + _LESSON_PAUSE:
            return
        if now > self._known_until:
            self._forget_times()
        seconds = max(now - ticket.started, 1e-6)
        expected = self.seconds(ticket, now)
        kept_for = min(max(_KEPT_AT_LEAST, 10 * seconds), _KEPT_AT_MOST)
        self._learnt_at, self._known_until = now, now + kept_for
        self.costs.observe(ticket, served)
        if served.ending != "completed":
            self._observe_abandoned(ticket, served, seconds, expected, now)
        elif expected is None or seconds > _SURPRISE * expected.quick:
            self._learn_from([*self._surprises, (ticket, served, seconds)])
        else:
            self._observe_surprise(ticket, served, seconds)
        if self._unsolved > len(self._runs) // 8:
            self._solve()

    def _observe_completed(self, ticket: Ticket, served: Served, seconds: float) -> None:
        self._completed += 1
        self._unsolved += 1
        self._runs.append((ticket, seconds))
        self._observe_time(ticket, served, seconds)
        if served.first_bytes_after is not None:
            self._first_bytes.append((served.first_bytes_after, ticket.cost.uncached))

    def _observe_surprise(self, ticket: Ticket, served: Served, seconds: float) -> None:
        """It was far quicker than any forecast. A few of those in a row mean that the past, such as
        a model that was loading, is over."""
        lessons = self._surprises = [*self._surprises, (ticket, served, seconds)]
        if len(lessons) >= _MIN_EVIDENCE:
            self._forget_times()
            self._learn_from(lessons)

    def _learn_from(self, lessons: list[tuple[Ticket, Served, float]]) -> None:
        self._surprises = []
        for lesson in lessons:
            self._observe_completed(*lesson)

    def _observe_abandoned(
        self, ticket: Ticket, served: Served, seconds: float, expected: Span | None, now: float
    ) -> None:
        self._unsolved += 1
        if served.first_bytes_after is not None:
            self._first_bytes.append((served.first_bytes_after, ticket.cost.uncached))
        # A client's clock starts a little before ours.
        timed_out = now >= ticket.finish_by - 0.05 * (now - ticket.arrived)
        if timed_out and expected is not None and seconds > expected.usual:
            # Learning from survivors alone would make the forecast ever more hopeful.
            self._runs.append((ticket, seconds * _UNFINISHED))
            self._unsolved = _WINDOW

    def _observe_time(self, ticket: Ticket, served: Served, seconds: float) -> None:
        cost = self.costs.estimate(ticket)
        output = cost.output if served.output_tokens is None else served.output_tokens
        length = output / ticket.size.choices
        prompt = max(0, (served.prompt_tokens or cost.prompt) - ticket.used(served).cached)
        self._longest_output = max(self._longest_output, length)
        self._longest_prompt = max(self._longest_prompt, prompt)
        self._seconds.observe((length, prompt, 1), seconds)

    def _solve(self) -> None:
        self._unsolved = 0
        self.costs.solve()
        self._seconds.solve()
        if len(self._first_bytes) >= _MIN_EVIDENCE:
            seconds, prompts = zip(*self._first_bytes, strict=True)
            self._first_bytes_span = Span.of(seconds)
            self._short_prompt = max(1, Span.of(prompts).quick)
        if self._completed >= _MIN_EVIDENCE:
            # Against what could be known beforehand, so that uncertain lengths widen the span.
            self._error = Span.of([took / self._plain_forecast(run) for run, took in self._runs])

    def _plain_forecast(self, ticket: Ticket, trusts_cap: bool = True) -> float:
        cost = self.costs.estimate(ticket)
        length = cost.output / ticket.size.choices
        # Far past what was measured there is no evidence, and nobody is refused on a guess.
        if not (ticket.size.runs_to_cap and trusts_cap):
            length = min(length, 2 * self._longest_output)
        prompt = min(max(0, cost.prompt - ticket.cost.cached), 2 * self._longest_prompt)
        return max(self._seconds.predict((length, prompt, 1)), 1e-6)


class Service(Listener):
    def __init__(self) -> None:
        self.chains = Chains()
        self._routes: OrderedDict[str, RouteHistory] = OrderedDict()
        self._blank = RouteHistory()

    def of(self, ticket: Ticket) -> RouteHistory:
        return self._routes.get(ticket.route, self._blank)

    def arrived(self, ticket: Ticket, now: float) -> None:
        if ticket.continues:
            ticket.context = self.chains.tokens_of(ticket.continues)
        ticket.cost = self.of(ticket).costs.estimate(ticket)
        ticket.claim.tokens = round(ticket.cost.prompt + ticket.longest_output)

    def ended(self, ticket: Ticket, served: Served, now: float) -> None:
        if served.response_id and served.response_id.startswith("resp"):
            self.chains.keep(served.response_id, ticket, served)
        route = self._routes.get(ticket.route)
        # Only a success opens a record, so that made-up paths cannot push real ones out.
        if route is None and served.ending == "completed":
            route = self._routes[ticket.route] = RouteHistory()
            if len(self._routes) > _MAX_ROUTES:
                self._routes.popitem(last=False)
        if route is not None and served.ending in ("completed", "abandoned"):
            self._routes.move_to_end(ticket.route)
            route.observe(ticket, served, now)
