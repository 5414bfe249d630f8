"""Puts together what is known of a request, for its log line and for the gate to learn from."""

import time
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace
from starlette.types import Scope

from ..engines.link import LinkedJob
from ..gate.ticket import Served, State, Ticket
from ..observe import spans
from ..observe.record import MAX_TEXT, Outcome, Record, milliseconds
from ..observe.status import LiveRow
from ..wire.facts import ReplyFacts
from ..wire.prompt import Prompt, read_prompt
from ..wire.tokens import Usage
from .caller import Caller
from .demand import Demand
from .request import LiveRequest
from .response import Response
from .shared import Shared

_STALL_FIELDS = ("request_id", "method", "path", "model", "tenant", "phase", "bytes_sent")
_UNOBSERVED = Served("completed")  # the gate learns nothing from it


class Account(Struct, eq=False):
    _shared: Shared
    arrived: float
    caller: Caller
    record: Record
    ticket: Ticket
    response: Response
    span: Any
    ended_at: float | None = None  # when the last chunk had gone out
    left_at: float | None = None
    stopped_at: float | None = None
    silent_since: float | None = None
    job: LinkedJob | None = None
    in_background: bool = False
    stalled: bool = False
    written: bool = False
    _may_stream: bool = True
    _unmeasured_body: bytes = b""

    @classmethod
    def open(cls, shared: Shared, scope: Scope, route: str) -> "Account":
        caller, settings, log = Caller(scope), shared.settings, shared.log
        record = Record(
            request_id=caller.request_id(),
            trace_id=caller.trace_id(),
            method=scope["method"][:MAX_TEXT],
            path=scope["path"][:MAX_TEXT],
            tenant=caller.tenant(settings.tenant_header),
            priority=caller.priority(settings.priority_header),
        )
        span = spans.recording_span(log)
        return cls(shared, time.monotonic(), caller, record, Ticket(route), Response(log), span)

    def describe_briefly(self, prompt: Prompt, body: bytes) -> None:
        """The body is measured only if the reply turns out to have no counts."""
        self.record.model = prompt.model and prompt.model[:MAX_TEXT]
        self.record.stream, self._unmeasured_body = prompt.stream, body

    def describe(self, prompt: Prompt, demand: Demand | None) -> None:
        record, ticket = self.record, self.ticket
        record.model = prompt.model and prompt.model[:MAX_TEXT]
        record.stream, self.in_background = prompt.stream, prompt.in_background
        if demand is not None:
            record.tenant = record.tenant if demand.tenant is None else demand.tenant[:MAX_TEXT]
            record.priority = record.priority if demand.priority is None else demand.priority
            ticket.declared_tokens, ticket.memory = demand.tokens, demand.memory
        ticket.tenant, ticket.priority = record.tenant or "", record.priority
        ticket.size = prompt.size
        self._may_stream = prompt.stream is not False or not prompt.size.prompts
        if self._shared.settings.deadlines:
            first, last = self.caller.patience(self._may_stream)
            ticket.answer_by, ticket.finish_by = self.arrived + first, self.arrived + last

    def end_as(self, outcome: Outcome, reason: str | None = None) -> None:
        """The first ending stands."""
        if self.record.outcome is None:
            self.record.outcome, self.record.reason = outcome, reason

    def served(self, request: LiveRequest | None) -> Served:
        if not self.ticket.is_measured:
            return _UNOBSERVED
        facts = self.response.facts()
        usage = self._reported(request, facts)
        ending: Literal["completed", "abandoned", "failed"] = "failed"
        if self.record.outcome == "disconnected":
            ending = "abandoned"
        elif self.record.outcome is None and self._failure(facts) is None:
            ending = "completed"
        # A plain reply's first bytes come at its end, which says nothing about a stream's.
        first_bytes_at = self.response.started_at if self._may_stream else None
        return Served(
            ending,
            usage.prompt_tokens,
            _output_tokens(usage, facts),
            hit_cap=usage.finish_reason == "length",
            first_bytes_after=first_bytes_at and first_bytes_at - self.ticket.started,
        )

    def annotate_span(self, request: LiveRequest | None) -> None:
        """Before the last chunk, which ends the span."""
        spans.annotate(self.span, self._closing_record(request), self._shared.log)

    def write(self, request: LiveRequest | None) -> None:
        self.written = True
        record, shared = self._closing_record(request), self._shared
        held = 0.0
        if request is not None and record.outcome == "disconnected":
            held = (self.stopped_at or time.monotonic()) - self.ticket.started
        shared.totals.add(record, held)
        shared.log.emit("request", record)
        if self.span is not None:
            spans.annotate(self.span, record, shared.log)

    def warn_of_stall(self, now: float) -> None:
        self.stalled = True
        self._shared.totals.stalls += 1
        fields = {name: getattr(self.record, name) for name in _STALL_FIELDS}
        silent = milliseconds(self.silent_since, now)
        stall = {"silent_ms": silent, "disconnected": self.left_at is not None}
        self._shared.log.emit("stalled", {**fields, **stall})

    def is_stalled(self, now: float) -> bool:
        since = self.silent_since
        return since is not None and now - since >= self._shared.settings.stall_warning

    def row(self, request: LiveRequest | None, now: float, on_its_loop: bool) -> LiveRow:
        record, ticket, door = self.record, self.ticket, self._shared.door
        with door.lock:
            waiting_for = door.gate.waiting_for(ticket)
        waited = now - ticket.arrived if waiting_for else ticket.waited
        reported = request.reported.completion_tokens if request and request.reported else None
        if reported is None and self.job is not None and on_its_loop:  # no other thread may ask
            reported = self.job.usage().completion_tokens
        return LiveRow(
            request_id=record.request_id,
            method=record.method,
            path=record.path,
            model=record.model,
            tenant=record.tenant,
            priority=record.priority,
            phase=record.phase,
            age_ms=milliseconds(self.arrived, now),
            queue_ms=None if ticket.state is State.NEW else milliseconds(0, waited),
            completion_tokens=self.response.tokens_so_far() if reported is None else reported,
            silent_ms=milliseconds(self.silent_since, now),
            waiting_for=waiting_for,
            disconnected=self.left_at is not None,
            stalled=self.is_stalled(now),
        )

    def _closing_record(self, request: LiveRequest | None) -> Record:
        """A copy, since another thread writes it out."""
        record, ticket, response = replace(self.record), self.ticket, self.response
        facts = response.facts()
        if record.outcome is None:
            record.reason = self._failure(facts)
            record.outcome = "failed" if record.reason else "completed"
        if facts.error_type and record.outcome != "rejected":
            record.error_type = record.error_type or facts.error_type
        if ticket.state is not State.NEW:
            record.queue_ms = ticket.waited and milliseconds(0, ticket.waited)
            record.queue_depth, record.waited_for = ticket.queue_depth, ticket.waited_for
        if request is not None:
            self._fill_in_tokens(record, self._reported(request, facts), facts)
            if response.is_stream:
                record.stream = True
                record.ttft_ms = milliseconds(ticket.started, response.first_token_at)
            if self.left_at is not None:
                record.overrun_ms = milliseconds(self.left_at, self.stopped_at)
        record.total_ms = milliseconds(self.arrived, self.ended_at or time.monotonic())
        return record

    def _failure(self, facts: ReplyFacts) -> str | None:
        if self.response.status >= 400:
            return "http_error"
        return "stream_error" if facts.failed else None

    def _reported(self, request: LiveRequest | None, facts: ReplyFacts) -> Usage:
        usage = facts.reported()
        if self.job is not None:
            usage = self.job.usage().over(usage)
        return request.reported.over(usage) if request and request.reported else usage

    def _fill_in_tokens(self, record: Record, usage: Usage, facts: ReplyFacts) -> None:
        record.finish_reason = usage.finish_reason
        record.reasoning_tokens, record.cached_tokens = usage.reasoning_tokens, usage.cached_tokens
        record.prompt_tokens, record.completion_tokens = (
            usage.prompt_tokens,
            usage.completion_tokens,
        )
        record.tokens_exact = None not in (usage.prompt_tokens, usage.completion_tokens)
        if not record.tokens_exact:
            record.completion_tokens = _output_tokens(usage, facts)
            # Only output shows that the prompt was read at all.
            if usage.prompt_tokens is None and record.completion_tokens:
                record.prompt_tokens = self._estimated_prompt()

    def _estimated_prompt(self) -> int | None:
        ticket, door = self.ticket, self._shared.door
        if not ticket.is_measured:
            ticket.size = read_prompt(self._unmeasured_body, self.record.path).size
            with door.lock:
                ticket.cost = door.gate.cost_of(ticket)
        return round(ticket.cost.prompt) if ticket.size.prompts else None


def _output_tokens(reported: Usage, facts: ReplyFacts) -> int | None:
    if reported.completion_tokens is None and facts.has_output:
        return facts.estimated_output()
    return reported.completion_tokens
