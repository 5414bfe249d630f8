"""Plays clients at the real gate and a modelled engine, with no event loop and no HTTP between."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from ..config.settings import Settings
from ..control.assembly import Limits
from ..gate.rules import Rules
from ..gate.ticket import PIECE_TOKENS, Served, Size, Ticket, TicketState
from .batch import Batch, Sequence
from .prefix_cache import BLOCK
from .traffic import Request

PERMITS = 320  # what the middleware takes for an engine with 256 seats


def default_limits(**rules: Any) -> Limits:
    """As with no setting, whatever the environment says, but for these `rules`."""
    names = ("max_queue", "queue_timeout", "starvation_timeout")
    defaults = {name: Settings.model_fields[name].default for name in names}
    return Limits(Rules(PERMITS, **defaults, **rules))


class _Run(Sequence):
    def __init__(self, request: Request, ticket: Ticket) -> None:
        super().__init__(request.prompt, request.output, request.blocks)
        self.request, self.ticket = request, ticket


class Replay:
    """Without `limits`, the engine is bare."""

    def __init__(self, batch: Batch, limits: Limits | None, reports_cached: bool = True) -> None:
        self.batch, self.limits, self.now = batch, limits, 0.0
        self.sent: list[Request] = []
        self._reports_cached = reports_cached
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._clients: dict[Ticket, tuple[Request, Iterator[Request]]] = {}
        self._runs: dict[Ticket, _Run] = {}
        self._streams, self._tick_at = 0, math.inf

    def add(self, client: Iterable[Request]) -> None:
        """It sends each request at its `at`, and `pause` seconds after the one before has ended."""
        requests = iter(client)
        if request := next(requests, None):
            at = max(request.at, self.now + request.pause)
            self._at(at, partial(self._arrive, request, requests))

    def run(self, until: float = math.inf) -> list[Request]:
        """Returns all that were sent, with what each client saw."""
        batch = self.batch
        while self.now < until and (batch.is_busy or self._clients or self._events):
            if batch.is_busy:
                steps, seconds = batch.coast(self._next_event() - self.now)
                self._pass_time(self.now + seconds + batch.begin_step())
                self._end_step(1 + steps)
            elif (due := min(self._next_event(), until)) < math.inf:
                self._pass_time(due)
            else:
                break
        return self.sent

    def _at(self, when: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (when, next(self._order), action))

    def _next_event(self) -> float:
        return min(self._events[0][0] if self._events else math.inf, self._tick_at)

    def _pass_time(self, end: float) -> None:
        while (due := self._next_event()) <= end:
            self.now = max(self.now, due)
            if self.limits and due == self._tick_at:
                self._carry_out(self.limits.gate.decide(self.now))
            else:
                heapq.heappop(self._events)[2]()
        self.now = end

    def _arrive(self, request: Request, rest: Iterator[Request]) -> None:
        request.at, ticket = self.now, _ticket_of(request, self.now)
        self.sent.append(request)
        self._clients[ticket] = request, rest
        for seconds, is_for_all in ((request.patience, True), (request.silence, False)):
            if seconds < math.inf:
                self._at(self.now + seconds, partial(self._give_up, ticket, is_for_all))
        if self.limits is None:
            self._start(ticket)
        else:
            self._carry_out(self.limits.gate.arrive(ticket, self.now))

    def _give_up(self, ticket: Ticket, even_if_answered: bool) -> None:
        if ticket in self._clients:
            request = self._clients[ticket][0]
            if even_if_answered or request.first_token_at is None:
                self._leave(ticket, is_whole=False)

    def _carry_out(self, decided: list[Ticket]) -> None:
        assert self.limits is not None
        gate = self.limits.gate
        for ticket in decided:
            if ticket.state is TicketState.RUNNING:
                self._start(ticket)
            elif ticket.state is TicketState.REFUSED:
                request, rest = self._clients.pop(ticket)
                request.status, request.refusal, request.ended_at = 503, ticket.refusal, self.now
                self.add(rest)
        for ticket in gate.preemption.take_orders():
            self._stop(ticket)
            self._carry_out(gate.requeue(ticket, self.now))
        self._tick_at = max(gate.next_tick(), self.now + 0.001)

    def _start(self, ticket: Ticket) -> None:
        request = self._clients[ticket][0]
        request.waited, request.waited_for = ticket.waited, ticket.waited_for
        self._runs[ticket] = run = _Run(request, ticket)
        self.batch.waiting.append(run)

    def _stop(self, ticket: Ticket) -> _Run | None:
        if run := self._runs.pop(ticket, None):
            self.batch.drop(run)
            self._streams -= run.request.first_token_at is not None
        return run

    def _end_step(self, steps: int) -> None:
        begun, ended = self.batch.end_step()
        if self.limits:
            self.limits.progress.chunks += steps * self._streams
        for run in begun:
            assert isinstance(run, _Run)
            if run.request.stream:
                run.request.first_token_at = self.now
                self._streams += 1
                if self.limits:
                    self.limits.gate.preemption.spare(run.ticket)
                    self._carry_out(self.limits.gate.first_token(run.ticket, self.now))
        for run in ended:
            assert isinstance(run, _Run)
            if self._runs.get(run.ticket) is run:
                self._leave(run.ticket, is_whole=True)

    def _leave(self, ticket: Ticket, is_whole: bool) -> None:
        run, (request, rest) = self._stop(ticket), self._clients.pop(ticket)
        if run and is_whole:
            request.status, request.ended_at, request.cached = 200, self.now, run.cached
            request.first_token_at = request.first_token_at or self.now
        if self.limits:
            served = self._served(run, is_whole) if run else Served("abandoned")
            self._carry_out(self.limits.gate.leave(ticket, served, self.now))
        self.add(rest)

    def _served(self, run: _Run, is_whole: bool) -> Served:
        """What the middleware could have read from the reply."""
        first = run.request.first_token_at if run.request.stream else None
        after = None if first is None else first - run.ticket.started
        return Served(
            "completed" if is_whole else "abandoned",
            prompt_tokens=run.prompt if is_whole else None,
            output_tokens=run.made if is_whole or run.request.stream else None,
            cached_tokens=run.cached if is_whole and self._reports_cached else None,
            first_bytes_after=0 if run.request.stream else self.now - run.ticket.started,
            first_token_after=after,
            seconds_a_token=(self.now - first) / (run.made - 1) if first and run.made > 1 else None,
            chunks=run.made - 1 if first else 0,
        )


def _ticket_of(request: Request, now: float) -> Ticket:
    step = PIECE_TOKENS // BLOCK
    return Ticket(
        size=Size(text=request.seeming_prompt, prompts=1, max_tokens=request.max_tokens),
        answer_by=now + request.declares,
        finish_by=math.inf if request.stream else now + request.declares,
        streams=request.stream,
        can_be_preempted=True,
        pieces=request.blocks[step - 1 :: step],
        **request.ticket,
    )


def replay(
    batch: Batch,
    limits: Limits | None,
    clients: Iterable[Iterable[Request]],
    until: float = math.inf,
) -> list[Request]:
    played = Replay(batch, limits)
    for client in clients:
        played.add(client)
    return played.run(until)
