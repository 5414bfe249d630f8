"""Puts together what is known of a request, for its log line and for the gate to learn from."""

import time
from typing import Literal

import msgspec
from starlette.types import Scope

from ..engines.link import LinkedJob
from ..gate.ticket import Served, State, Ticket
from ..observe.log import Log
from ..observe.record import Outcome, Record, clipped, milliseconds
from ..routes import route_path
from ..settings import Settings
from ..wire.prompt import Prompt
from ..wire.tokens import Usage
from .caller import Caller
from .demand import Demand
from .request import LiveRequest
from .response import Response


class Account:
    def __init__(self, scope: Scope, caller: Caller, settings: Settings, log: Log) -> None:
        self.arrived = time.monotonic()
        self.ended_at: float | None = None
        self.left_at: float | None = None
        self.record = Record(
            request_id=caller.request_id(),
            trace_id=caller.trace_id(),
            method=clipped(scope["method"]),
            path=clipped(scope["path"]),
            tenant=caller.tenant(settings.tenant_header),
            priority=caller.priority(settings.priority_header),
        )
        self.ticket = Ticket(route=clipped(route_path(scope)))
        self.response = Response(log)
        self.job: LinkedJob | None = None
        self.in_background = False
        self.written = False
        self._may_stream = True
        self._caller = caller
        self._settings = settings
        self._log = log

    def describe(self, prompt: Prompt, demand: Demand) -> None:
        record, ticket = self.record, self.ticket
        record.model = prompt.model and clipped(prompt.model)
        record.stream, self.in_background = prompt.stream, prompt.in_background
        if demand.tenant is not None:
            record.tenant = clipped(demand.tenant)
        if demand.priority is not None:
            record.priority = demand.priority
        ticket.tenant, ticket.priority = record.tenant or "", record.priority
        ticket.size, ticket.declared_tokens = prompt.size, demand.tokens
        self.response.choices = prompt.size.choices
        self._may_stream = prompt.stream is not False or not prompt.size.prompts
        if self._settings.deadlines:
            first, last = self._caller.patience(stream=self._may_stream)
            ticket.answer_by, ticket.finish_by = self.arrived + first, self.arrived + last

    def end_as(self, outcome: Outcome, reason: str | None = None) -> None:
        """The first ending stands."""
        if self.record.outcome is None:
            self.record.outcome, self.record.reason = outcome, reason
            self._take_error_type()

    def served(self, request: LiveRequest) -> Served:
        usage, response = self._reported(request), self.response
        ending: Literal["completed", "abandoned", "failed"] = "failed"
        if self.record.outcome == "disconnected":
            ending = "abandoned"
        elif self.record.outcome is None and self._failure() is None:
            ending = "completed"
        # A plain reply's first bytes come at its end, which says nothing about a stream's.
        first_bytes_at = response.started_at if self._may_stream else None
        return Served(
            ending,
            prompt_tokens=usage.prompt_tokens,
            output_tokens=self._output_tokens(usage),
            hit_cap=usage.finish_reason == "length",
            first_bytes_after=first_bytes_at and first_bytes_at - self.ticket.started,
        )

    def write(self, request: LiveRequest, stopped_at: float | None) -> None:
        if self.written:
            return
        self.written = True
        self.response.close()
        failure = self._failure()
        self.end_as("failed" if failure else "completed", failure)
        record, ticket = self.record, self.ticket
        if ticket.state is not State.NEW:
            record.queue_ms = milliseconds(0, ticket.waited)
            record.queue_depth, record.waited_for = ticket.queue_depth, ticket.waited_for
        if record.phase in ("running", "streaming"):
            self._fill_in_tokens(request)
            record.stream = self.response.is_stream or record.stream
            record.ttft_ms = milliseconds(ticket.started, self.response.first_token_at)
            record.overrun_ms = milliseconds(self.left_at, stopped_at)
        record.total_ms = milliseconds(self.arrived, self.ended_at or time.monotonic())
        self._log.emit("request", msgspec.structs.asdict(record))

    def _failure(self) -> str | None:
        if (self.response.status or 0) >= 400:
            return "http_error"
        return "stream_error" if self.response.facts().failed else None

    def _take_error_type(self) -> None:
        self.record.error_type = self.record.error_type or self.response.facts().error_type

    def _reported(self, request: LiveRequest) -> Usage:
        from_engine = self.job.usage() if self.job else Usage()
        return request.reported.over(from_engine).over(self.response.facts().reported())

    def _output_tokens(self, reported: Usage) -> int | None:
        facts = self.response.facts()
        if reported.completion_tokens is None and facts.has_output:
            return facts.estimated_output()
        return reported.completion_tokens

    def _fill_in_tokens(self, request: LiveRequest) -> None:
        record, usage = self.record, self._reported(request)
        record.finish_reason = usage.finish_reason
        record.reasoning_tokens, record.cached_tokens = usage.reasoning_tokens, usage.cached_tokens
        record.tokens_exact = None not in (usage.prompt_tokens, usage.completion_tokens)
        record.completion_tokens = self._output_tokens(usage)
        record.prompt_tokens = usage.prompt_tokens
        # Only output shows that the prompt was read at all.
        if usage.prompt_tokens is None and record.completion_tokens and self.ticket.size.prompts:
            record.prompt_tokens = round(self.ticket.cost.prompt)
