"""What each route has cost so far, and so how long a request will keep its permit."""

import math
from collections import OrderedDict, deque
from dataclasses import dataclass

from .cost import CostModel
from .fit import LinearFit
from .ticket import Served, Ticket

MIN_EVIDENCE = 3  # completed requests on a route before its time is forecast
_MAX_ROUTES = 64
_WINDOW = 96
# Learning costs more than a short reply does, so a busy route learns from a sample.
_WELL_KNOWN = 256  # completed requests
_LESSON_PAUSE = 0.1
_UNFINISHED = 1.25  # a request cut off by its deadline needed more than it got; assume this much


@dataclass(frozen=True, slots=True)
class Span:
    """Seconds: the 10th, 50th and 97th percentile."""

    quick: float
    usual: float
    slow: float

    @classmethod
    def of(cls, values: list[float]) -> "Span":
        values = sorted(values)
        return cls(*(values[int(len(values) * share)] for share in (0.1, 0.5, 0.97)))

    def times(self, factor: float) -> "Span":
        return Span(self.quick * factor, self.usual * factor, self.slow * factor)


class RouteHistory:
    def __init__(self) -> None:
        self.costs = CostModel()
        self.first_bytes: Span | None = None
        # Seconds for each output token, for each prompt token, and for any request.
        self._seconds = LinearFit(prior=(0, 0, 0), stiffness=(1e-4, 1e-2, 3e-3))
        self._runs: deque[tuple[Ticket, float]] = deque(maxlen=_WINDOW)
        self._first_bytes: deque[float] = deque(maxlen=_WINDOW)
        self._completed = 0
        self._learnt_at = self._measured_at = -math.inf
        self._unsolved = 0
        self._longest_output = self._longest_prompt = 0.0
        self._error: Span | None = None  # measured over forecast seconds

    def service(self, ticket: Ticket) -> Span | None:
        return self._error and self._error.times(self._plain_forecast(ticket))

    def wants_a_sample(self, now: float) -> bool:
        if self._completed > _WELL_KNOWN and now < self._measured_at + _LESSON_PAUSE:
            return False
        self._measured_at = now
        return True

    def observe(self, ticket: Ticket, served: Served, now: float) -> None:
        if self._completed > _WELL_KNOWN and now < self._learnt_at + _LESSON_PAUSE / 2:
            return
        self._learnt_at = now
        seconds = max(now - ticket.started, 1e-6)
        self.costs.observe(ticket.size, served)
        self._unsolved += 1
        if served.first_bytes_after is not None:
            self._first_bytes.append(served.first_bytes_after)
        if served.ending == "completed":
            self._completed += 1
            self._runs.append((ticket, seconds))
            self._observe_time(ticket, served, seconds)
        elif self._outlasted_forecast(ticket, seconds, now):
            # Learning from survivors alone would make the forecast ever more hopeful.
            self._runs.append((ticket, seconds * _UNFINISHED))
            self._unsolved = _WINDOW
        if self._unsolved > len(self._runs) // 8:
            self._solve()

    def _observe_time(self, ticket: Ticket, served: Served, seconds: float) -> None:
        cost = self.costs.estimate(ticket)
        output = cost.output if served.output_tokens is None else served.output_tokens
        length = output / ticket.size.choices
        prompt = served.prompt_tokens or cost.prompt
        self._longest_output = max(self._longest_output, length)
        self._longest_prompt = max(self._longest_prompt, prompt)
        self._seconds.observe((length, prompt, 1), seconds)

    def _outlasted_forecast(self, ticket: Ticket, seconds: float, now: float) -> bool:
        service = self.service(ticket)
        # A client's clock starts a little before ours.
        timed_out = now >= ticket.finish_by - 0.05 * (now - ticket.arrived)
        return timed_out and service is not None and seconds > service.usual

    def _solve(self) -> None:
        self._unsolved = 0
        self.costs.solve()
        self._seconds.solve()
        if len(self._first_bytes) >= MIN_EVIDENCE:
            self.first_bytes = Span.of(list(self._first_bytes))
        if self._completed >= MIN_EVIDENCE:
            # Against what could be known beforehand, so that uncertain lengths widen the span.
            self._error = Span.of([took / self._plain_forecast(run) for run, took in self._runs])

    def _plain_forecast(self, ticket: Ticket) -> float:
        cost = self.costs.estimate(ticket)
        length = cost.output / ticket.size.choices
        # Far past what was measured there is no evidence, and nobody is refused on a guess.
        if not ticket.size.runs_to_cap:
            length = min(length, 2 * self._longest_output)
        prompt = min(cost.prompt, 2 * self._longest_prompt)
        return max(self._seconds.predict((length, prompt, 1)), 1e-6)


class History:
    """Routes are kept apart, since an embedding says nothing about a chat."""

    def __init__(self) -> None:
        self._routes: OrderedDict[str, RouteHistory] = OrderedDict()
        self._blank = RouteHistory()

    def of(self, ticket: Ticket) -> RouteHistory:
        return self._routes.get(ticket.route, self._blank)

    def observe(self, ticket: Ticket, served: Served, now: float) -> None:
        # Only a success opens a record, so that made-up paths cannot push real ones out.
        if served.ending == "completed" and ticket.route not in self._routes:
            self._routes[ticket.route] = RouteHistory()
            if len(self._routes) > _MAX_ROUTES:
                self._routes.popitem(last=False)
        if served.ending != "failed" and ticket.route in self._routes:
            self._routes.move_to_end(ticket.route)
            self._routes[ticket.route].observe(ticket, served, now)
