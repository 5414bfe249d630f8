"""Puts together what is known of a request, for its log line and for the gate to learn from."""

import functools
import math
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace
from starlette.types import Scope

from ..engines.link import LinkedJob
from ..gate.rules import DEFAULT
from ..gate.ticket import Served, State, Ticket
from ..protocols.events import ReplyFacts
from ..protocols.prompt import Prompt
from ..protocols.tokens import Usage
from ..telemetry import spans
from ..telemetry.record import MAX_TEXT, Record, milliseconds
from ..telemetry.status import LiveRow
from .classify import Demand
from .context import LiveRequest
from .headers import Caller
from .response import Response
from .services import Services
from .state import Lifecycle

_NO_ROOM = ("queue_full", "queue_timeout", "deadline", "displaced", "insufficient_memory")
_STALL_FIELDS = ("request_id", "method", "path", "model", "tenant")
# Ollama's are lines of JSON, and speech is audio. Among those there can be no comment.
_STREAMS_OF_NO_EVENTS = ("/api/chat", "/api/generate", "/audio/speech")


class Account(Struct, eq=False):
    _services: Services
    _life: Lifecycle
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
    request: LiveRequest | None = None  # once it runs
    job: LinkedJob | None = None
    in_background: bool = False
    stalled: bool = False
    leaving_is_success: bool = False
    is_http: bool = True
    kept_alive: bool = False  # a 200 has gone out, whatever the answer
    _may_stream: bool = True

    @classmethod
    def open(cls, services: Services, life: Lifecycle, scope: Scope, route: str) -> "Account":
        caller, settings = Caller(scope), services.settings
        tenant = caller.tenant(settings.tenant_header)
        record = Record(
            request_id=caller.request_id(),
            trace_id=caller.trace_id(),
            method=scope["method"][:MAX_TEXT],
            path=scope["path"][:MAX_TEXT],
            tenant=tenant and services.classifier.tenant_of(tenant),
            priority=caller.priority(settings.priority_header),
            client=caller.address if settings.log_client else None,
        )
        ticket, span = Ticket(route), spans.recording_span(services.log)
        response = _new_response(services, ticket)
        return cls(services, life, services.now(), caller, record, ticket, response, span)

    def describe(self, scope: Scope, prompt: Prompt, demand: Demand | None) -> None:
        record, ticket, services = self.record, self.ticket, self._services
        record.model = prompt.model and prompt.model[:MAX_TEXT]
        record.stream, self.in_background = prompt.stream, prompt.in_background
        if prompt.size.prompts:
            record.max_tokens, record.sequences = prompt.size.max_tokens, prompt.size.choices
        if services.engine.orders_by_priority and services.settings.priority_header is None:
            record.priority = services.engine.priority_of(prompt.priority, self.caller.header)
        named_class = None if demand is None else self._follow(demand)
        record.request_class = ticket.request_class = named_class or services.classifier.class_of(
            scope, self.caller.header, prompt.model, record.tenant, prompt.service_tier
        )
        # Unlike work is forecast apart.
        ticket.route = f"{ticket.route} {record.request_class} {record.model}"
        ticket.tenant, ticket.priority = record.tenant or "", record.priority
        ticket.size, ticket.streams = prompt.size, bool(prompt.stream)
        ticket.pieces, ticket.continues = prompt.pieces, prompt.previous_response_id
        self._may_stream = prompt.stream is not False or not prompt.size.prompts
        if services.settings.deadlines:
            first, last = self.caller.patience(self._may_stream)
            ticket.answer_by, ticket.finish_by = self.arrived + first, self.arrived + last

    def _follow(self, demand: Demand) -> str | None:
        """Returns the class that it names."""
        record, ticket, services = self.record, self.ticket, self._services
        if demand.tenant is not None:
            record.tenant = services.classifier.tenant_of(demand.tenant[:MAX_TEXT])
        record.priority = record.priority if demand.priority is None else demand.priority
        ticket.declared_tokens, ticket.declared_memory = demand.tokens, demand.memory
        ticket.declared_permits = demand.permits
        if demand.request_class in (None, DEFAULT, *services.settings.classes):
            return demand.request_class
        services.log.warn("classify_failed", "A Demand's request_class is not a listed class.")
        return None

    def start_over(self) -> None:
        """It was preempted. What that call made is of no account."""
        self.response = _new_response(self._services, self.ticket)
        self.request = self.job = self.stopped_at = self.record.error_type = None

    @property
    def wants_events(self) -> bool:
        if b"text/event-stream" in (self.caller.header(b"accept") or b""):
            return self.is_http and (
                self.record.stream is not False or not self.ticket.size.prompts
            )
        return bool(self.record.stream) and not self.record.path.endswith(_STREAMS_OF_NO_EVENTS)

    @property
    def was_abandoned(self) -> bool:
        """Its client left while the app had more to give."""
        return self._life.outcome == "disconnected" and bool(self.request and self.request.is_told)

    @property
    def progressed_at(self) -> float:
        return (self.response.last_chunk_at and self.silent_since) or -math.inf

    def served(self) -> Served:
        facts = self.response.facts()
        usage = self._reported(facts)
        ending: Literal["completed", "abandoned", "failed"] = "failed"
        if self.leaving_is_success:
            ending = "completed"
        elif self._life.outcome == "disconnected":
            ending = "abandoned"
        elif self._life.outcome is None and self._failure(facts) is None:
            ending = "completed"
        # A plain reply's first bytes come at its end, which says nothing about a stream's.
        first_bytes_at = self.response.started_at if self._may_stream else None
        output, first_token_at = _output_tokens(usage, facts), self.response.first_token_at
        # Then its prompt was never read.
        was_turned_down = self.response.status >= 400 and not self.response.is_apps_failure
        return Served(
            ending,
            0 if was_turned_down and usage.prompt_tokens is None else usage.prompt_tokens,
            output,
            hit_cap=usage.finish_reason == "length",
            first_bytes_after=first_bytes_at and first_bytes_at - self.ticket.started,
            first_token_after=first_token_at and first_token_at - self.ticket.started,
            seconds_a_token=self._seconds_a_token(output),
            chunks=self.response.chunks,
            overrun=0 if self.left_at is None else self._services.now() - self.left_at,
            cached_tokens=usage.cached_tokens,
            response_id=facts.response_id,
        )

    def annotate_span(self) -> None:
        """Before the last chunk, which ends the span."""
        spans.annotate(self.span, self._closing_record(), self._services.log)

    def write(self) -> None:
        record, services = self._closing_record(), self._services
        if record.peak_in_flight is None:  # a hold may keep its permit
            record.peak_in_flight = services.controller.peak_in_flight(self.ticket)
        held = 0.0
        if self.request is not None and record.outcome == "disconnected":
            held = (self.stopped_at or self._services.now()) - self.ticket.started
        if record.within_target is False:
            self._warn_of_targets_out_of_reach()
        is_listed = record.tenant != DEFAULT and record.tenant in services.settings.tenants
        services.totals.add(record, held, record.tenant if is_listed else None)
        services.log.emit("request", record)
        if self.span is not None:
            spans.annotate(self.span, record, services.log)

    def _warn_of_targets_out_of_reach(self) -> None:
        with self._services.controller.lock:
            missed = self._services.controller.limits.pace.missed_when_idle()
        for request_class, target in missed:
            message = (
                f"Even a nearly idle engine misses the {target} of the class {request_class}, so "
                "nothing is held back for it until a request meets it."
            )
            self._services.log.warn("target_out_of_reach", message)

    def note_error(self, error: BaseException) -> None:
        # Task groups wrap what their one child raised.
        while len(inner := list(getattr(error, "exceptions", ()))) == 1:
            error = inner[0]
        self.record.error_type = type(error).__name__

    def check_for_stall(self, now: float) -> float:
        """Returns when to check again."""
        if self.silent_since is None or self.stalled or not self.is_http:
            return math.inf
        if self.is_stalled(now):
            self._warn_of_stall(now)
        return self.silent_since + self._services.settings.stall_warning

    def _warn_of_stall(self, now: float) -> None:
        self.stalled = True
        self._services.totals.stalls += 1
        fields = {name: getattr(self.record, name) for name in _STALL_FIELDS}
        fields |= {"phase": self._life.phase, "bytes_sent": self.record.bytes_sent}
        silent = milliseconds(self.silent_since, now)
        stall = {"silent_ms": silent, "disconnected": self.was_abandoned}
        self._services.log.emit("stalled", {**fields, **stall})

    def is_stalled(self, now: float) -> bool:
        since = self.silent_since
        return (
            self.is_http
            and since is not None
            and now - since >= self._services.settings.stall_warning
        )

    def row(self, now: float, on_its_loop: bool) -> LiveRow:
        record, ticket, controller = self.record, self.ticket, self._services.controller
        with controller.lock:
            waiting_for = controller.gate.waiting_for(ticket)
        waited = ticket.waited + (now - ticket.queued_at if waiting_for else 0)
        request = self.request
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
            phase=self._life.phase,
            age_ms=milliseconds(self.arrived, now),
            queue_ms=None if ticket.state is State.NEW else milliseconds(0, waited),
            completion_tokens=self.response.tokens_so_far() if reported is None else reported,
            silent_ms=milliseconds(self.silent_since, now),
            waiting_for=waiting_for,
            disconnected=self.was_abandoned,
            stalled=self.is_stalled(now),
            request_class=record.request_class,
        )

    def _closing_record(self) -> Record:
        """A copy, since another thread writes it out."""
        record, ticket, response = replace(self.record), self.ticket, self.response
        life, facts = self._life, response.facts()
        record.outcome, record.reason, record.phase = life.outcome, life.reason, life.phase
        if self.leaving_is_success and record.outcome == "disconnected":
            record.outcome = None
        if record.outcome is None:
            record.reason = self._failure(facts)
            record.outcome = "failed" if record.reason else "completed"
        if facts.error_type and record.outcome != "rejected":
            record.error_type = record.error_type or facts.error_type
        if ticket.state is not State.NEW:
            record.queue_ms = ticket.waited and milliseconds(0, ticket.waited)
            record.queue_depth, record.waited_for = ticket.queue_depth, ticket.waited_for
            record.conversation = ticket.conversation
            record.expected_cached_tokens = ticket.expected_cached
        if self.request is not None:
            self._fill_in_tokens(record, self._reported(facts), facts)
            if response.is_stream:
                record.stream = True
                record.ttft_ms = milliseconds(ticket.started, response.first_token_at)
                record.tpot_ms = milliseconds(0, self._seconds_a_token(record.completion_tokens))
            if self.was_abandoned:
                record.overrun_ms = milliseconds(self.left_at, self.stopped_at)
        record.total_ms = milliseconds(self.arrived, self.ended_at or self._services.now())
        record.within_target = self._is_within_target(record)
        record.preemptions, record.response_id = ticket.preemptions, facts.response_id
        if not self.is_http:
            record.status, record.bytes_sent = None, 0
        elif self.kept_alive:
            record.status = 200
        return record

    def _seconds_a_token(self, output_tokens: int | None) -> float | None:
        response, after_first = self.response, (output_tokens or 0) / self.ticket.size.choices - 1
        if response.first_token_at is None or after_first <= 0:
            return None
        return (response.last_chunk_at - response.first_token_at) / after_first

    def _is_within_target(self, record: Record) -> bool | None:
        """None with no target, or where a reply does not show what the target is about."""
        line = self.ticket.line
        rules = line and line.request_class.rules
        if not (rules and (rules.ttft_target or rules.tpot_target)):
            return None
        first_token = milliseconds(self.arrived, self.response.first_token_at)
        judged = [(first_token, rules.ttft_target), (record.tpot_ms, rules.tpot_target)]
        met = [took <= target * 1000 for took, target in judged if target and took is not None]
        if met or record.outcome == "completed":
            return all(met) if met else None
        # It never had a first token. That is a miss, unless it is its own doing.
        has_missed = rules.ttft_target and (record.total_ms or 0) > rules.ttft_target * 1000
        was_turned_away = record.outcome == "rejected" and record.reason in _NO_ROOM
        return False if record.stream and (has_missed or was_turned_away) else None

    def _failure(self, facts: ReplyFacts) -> str | None:
        if self.response.status >= 400:
            return "http_error"
        return "stream_error" if facts.failed else None

    def _reported(self, facts: ReplyFacts) -> Usage:
        usage, request = facts.reported(), self.request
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
            if (
                usage.prompt_tokens is None
                and record.completion_tokens
                and self.ticket.size.prompts
            ):
                record.prompt_tokens = round(self.ticket.cost.prompt)


def _new_response(services: Services, ticket: Ticket) -> Response:
    return Response(services.log, functools.partial(services.controller.first_token, ticket))


def _output_tokens(reported: Usage, facts: ReplyFacts) -> int | None:
    if reported.completion_tokens is None and facts.has_output:
        return facts.estimated_output()
    return reported.completion_tokens
