"""Puts together what is known of a request, for its log line and for the gate to learn from."""

import functools
import math
from typing import Any, Literal

from msgspec import Struct
from starlette.types import Scope

from ..engines.job import LinkedJob
from ..gate.rules import DEFAULT
from ..gate.ticket import Served, State, Ticket
from ..protocols.events import ReplyFacts
from ..protocols.prompt import Prompt
from ..protocols.refusal import Headers, closing_events, id_headers, with_quota
from ..protocols.tokens import Usage
from ..telemetry import spans
from ..telemetry.record import MAX_TEXT, Outcome, Record, milliseconds
from ..telemetry.status import LiveRow
from .classify import Demand
from .context import LiveRequest
from .headers import Caller, sane_id
from .response import Response
from .services import Services
from .state import Lifecycle
from .tally import Tally

_NO_ROOM = ("queue_full", "queue_timeout", "deadline", "displaced", "insufficient_memory")
_STALL_FIELDS = ("request_id", "method", "path", "model", "tenant")
_ENDINGS: dict[Outcome, Literal["completed", "abandoned", "failed"]] = {
    "completed": "completed",
    "disconnected": "abandoned",
    "failed": "failed",
    "rejected": "failed",
}
# Ollama's are lines of JSON, and speech is audio. Among those there can be no comment.
_STREAMS_OF_NO_EVENTS = ("/api/chat", "/api/generate", "/audio/speech")


class Account(Struct, eq=False):
    _services: Services
    _life: Lifecycle
    arrived: float
    caller: Caller
    ticket: Ticket
    response: Response
    span: Any
    is_http: bool
    request_id: str
    method: str
    path: str
    model: str | None = None
    stream: bool | None = None
    in_background: bool = False
    status: int | None = None
    bytes_sent: int = 0
    error_type: str | None = None
    peak_in_flight: int | None = None
    ended_at: float | None = None  # when the last chunk had gone out
    left_at: float | None = None
    stopped_at: float | None = None
    silent_since: float | None = None
    request: LiveRequest | None = None  # once it runs
    job: LinkedJob | None = None
    stalled: bool = False
    kept_alive: bool = False  # a 200 has gone out, whatever the answer
    # Of a WebSocket.
    leaving_is_success: bool = False
    tally: Tally | None = None
    _may_stream: bool = True

    @classmethod
    def open(
        cls, services: Services, life: Lifecycle, scope: Scope, route: str, is_http: bool
    ) -> "Account":
        caller, settings = Caller(scope), services.settings
        name, is_private = caller.tenant(settings.tenant_header)
        tenant = services.classifier.tenant_of(name, is_private) if name else ""
        ticket = Ticket(route, tenant, caller.priority(settings.priority_header))
        return cls(
            services,
            life,
            services.now(),
            caller,
            ticket,
            _new_response(services, ticket),
            spans.recording_span(services.log),
            is_http,
            caller.request_id(),
            scope["method"][:MAX_TEXT],
            scope["path"][:MAX_TEXT],
        )

    # What it asks for

    def describe(self, scope: Scope, prompt: Prompt, demand: Demand | None) -> None:
        ticket, services, caller = self.ticket, self._services, self.caller
        self.model = prompt.model and prompt.model[:MAX_TEXT]
        self.stream, self.in_background = prompt.stream, prompt.in_background
        if services.engine.orders_by_priority and services.settings.priority_header is None:
            ticket.priority = services.engine.priority_of(prompt.priority, caller.header)
        named_class = None if demand is None else self._follow(demand)
        ticket.request_class = named_class or services.classifier.class_of(
            scope, caller.header, prompt.model, ticket.tenant, prompt.service_tier
        )
        # Unlike work is forecast apart.
        ticket.route = f"{ticket.route} {ticket.request_class} {self.model}"
        ticket.size, ticket.streams = prompt.size, bool(prompt.stream)
        ticket.pieces, ticket.continues = prompt.pieces, prompt.previous_response_id
        self._may_stream = prompt.stream is not False or not prompt.size.prompts
        if services.settings.deadlines:
            first, last = caller.patience(self._may_stream)
            ticket.answer_by, ticket.finish_by = self.arrived + first, self.arrived + last

    def _follow(self, demand: Demand) -> str | None:
        """Returns the class that it names."""
        ticket, services = self.ticket, self._services
        if demand.tenant is not None:
            ticket.tenant = services.classifier.tenant_of(demand.tenant[:MAX_TEXT])
        if demand.priority is not None:
            ticket.priority = demand.priority
        ticket.declared_tokens, ticket.declared_memory = demand.tokens, demand.memory
        ticket.declared_permits = demand.permits
        if demand.request_class in (None, DEFAULT, *services.settings.classes):
            return demand.request_class
        services.log.warn("classify_failed", "A Demand's request_class is not a listed class.")
        return None

    @property
    def tenant(self) -> str | None:
        """As it may be shown."""
        return self._services.classifier.shown(self.ticket.tenant) or None

    @property
    def may_be_kept_alive(self) -> bool:
        if self.caller.ignores_comments() and not self.is_responses:  # no other API has an event
            return False
        if b"text/event-stream" in (self.caller.header(b"accept") or b""):
            return self.is_http and self._may_stream
        return bool(self.stream) and not self.path.endswith(_STREAMS_OF_NO_EVENTS)

    @property
    def is_responses(self) -> bool:
        return self.path.rstrip("/").endswith("/responses")

    # What we add to its response

    def with_own_headers(
        self, headers: Headers, given: dict[bytes, bytes] | None = None
    ) -> Headers:
        """`given` is the app's headers, by name."""
        for name in id_headers(self.path):
            if given is None or name not in given:
                headers.append((name, self.request_id.encode()))
            elif name == b"x-request-id" and not self.kept_alive:
                # The log must have the id that the client sees.
                self.request_id = sane_id(given[name]) or self.request_id
        if self.ticket.quota is None or self._life.on_disconnect == "observe":
            return headers
        return with_quota(headers, self.path, self.ticket.quota)

    def closing_events(self, status: int, body: bytes) -> bytes:
        response_id = self.response.facts().response_id or f"resp_{self.request_id}"
        return closing_events(self.path, status, body, response_id, self.response.last_chunk)

    # While it runs

    def start_over(self) -> None:
        """It was preempted. What that call made is of no account."""
        self.response = _new_response(self._services, self.ticket)
        self.request = self.job = self.stopped_at = self.error_type = None

    def note_error(self, error: BaseException) -> None:
        # Task groups wrap what their one child raised.
        while len(inner := list(getattr(error, "exceptions", ()))) == 1:
            error = inner[0]
        self.error_type = type(error).__name__

    def note_stop(self, was_cut_short: bool) -> None:
        progress, now = self._services.live.progress, self._services.now()
        if was_cut_short:  # which is no progress
            progress.note(self.progressed_at)
            if self._life.phase == "streaming" and self.silent_since is not None:
                progress.note_silence(self.silent_since, now)
        else:
            progress.note(now)
        self.stopped_at, self.silent_since = now, None

    @property
    def was_abandoned(self) -> bool:
        """Its client left while the app had more to give."""
        return self._life.outcome == "disconnected" and bool(self.request and self.request.is_told)

    @property
    def progressed_at(self) -> float:
        return (self.response.last_chunk_at and self.silent_since) or -math.inf

    def is_stalled(self, now: float) -> bool:
        since, limit = self.silent_since, self._services.settings.stall_warning
        return self.is_http and since is not None and now - since >= limit

    def check_for_stall(self, now: float) -> float:
        """Returns when to check again."""
        if self.silent_since is None or self.stalled or not self.is_http:
            return math.inf
        if self.is_stalled(now):
            self.stalled = True
            self._services.totals.stalls += 1
            stall = {
                **{name: getattr(self, name) for name in _STALL_FIELDS},
                "phase": self._life.phase,
                "bytes_sent": self.bytes_sent,
                "silent_ms": milliseconds(self.silent_since, now),
                "disconnected": self.was_abandoned,
            }
            self._services.log.emit("stalled", stall)
        return self.silent_since + self._services.settings.stall_warning

    def row(self, now: float, on_its_loop: bool) -> LiveRow:
        ticket, controller, request = self.ticket, self._services.controller, self.request
        with controller.lock:
            waiting_for = controller.gate.waiting_for(ticket)
        waited = ticket.waited + (now - ticket.queued_at if waiting_for else 0)
        reported = request.reported.completion_tokens if request and request.reported else None
        if reported is None and self.job is not None and on_its_loop:  # no other thread may ask
            reported = self.job.usage().completion_tokens
        return LiveRow(
            request_id=self.request_id,
            method=self.method,
            path=self.path,
            model=self.model,
            tenant=self.tenant,
            priority=ticket.priority,
            phase=self._life.phase,
            age_ms=milliseconds(self.arrived, now),
            queue_ms=None if ticket.state is State.NEW else milliseconds(0, waited),
            completion_tokens=self.response.tokens_so_far() if reported is None else reported,
            silent_ms=milliseconds(self.silent_since, now),
            waiting_for=waiting_for,
            disconnected=self.was_abandoned,
            stalled=self.is_stalled(now),
            request_class=ticket.request_class,
        )

    # How it went

    def served(self) -> Served:
        response, started = self.response, self.ticket.started
        facts = response.facts()
        usage, (outcome, reason) = self._reported(facts), self._ending(facts)
        prompt, output = usage.prompt_tokens, _output_tokens(usage, facts)
        if prompt is None and outcome == "failed" and self._gave_nothing(reason, facts):
            prompt = 0
        # A plain reply's first bytes come at its end, which says nothing about a stream's.
        first_bytes_at = response.started_at if self._may_stream else None
        return Served(
            "completed" if self.leaving_is_success else _ENDINGS[outcome],
            prompt,
            output,
            hit_cap=usage.finish_reason == "length",
            first_bytes_after=first_bytes_at and first_bytes_at - started,
            first_token_after=response.first_token_at and response.first_token_at - started,
            seconds_a_token=self._seconds_a_token(output),
            chunks=response.chunks,
            overrun=0 if self.left_at is None else self._services.now() - self.left_at,
            cached_tokens=usage.cached_tokens,
            response_id=facts.response_id,
        )

    def annotate_span(self) -> None:
        """Before the last chunk, which ends the span."""
        spans.annotate(self.span, self._record(), self._services.log)

    def write(self) -> None:
        services, ticket = self._services, self.ticket
        if self.peak_in_flight is None:  # a hold may keep its permit
            self.peak_in_flight = services.controller.peak_in_flight(ticket)
        record, held = self._record(), 0.0
        if self.request is not None and record.outcome == "disconnected":
            held = (self.stopped_at or services.now()) - ticket.started
        if record.within_target is False:
            self._warn_of_targets_out_of_reach()
        is_listed = ticket.tenant != DEFAULT and ticket.tenant in services.settings.tenants
        services.totals.add(record, held, ticket.tenant if is_listed else None)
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

    def _record(self) -> Record:
        ticket, caller, services = self.ticket, self.caller, self._services
        facts = self.response.facts()
        outcome, reason = self._ending(facts)
        timeout = min(caller.timeouts)
        record = Record(
            request_id=self.request_id,
            trace_id=caller.trace_id(),
            method=self.method,
            path=self.path,
            model=self.model,
            stream=self.stream,
            tenant=self.tenant,
            priority=ticket.priority,
            status=(200 if self.kept_alive else self.status) if self.is_http else None,
            outcome=outcome,
            reason=reason,
            phase=self._life.phase,
            total_ms=milliseconds(self.arrived, self.ended_at or services.now()),
            peak_in_flight=self.peak_in_flight,
            bytes_sent=self.bytes_sent if self.is_http else 0,
            error_type=self.error_type or (None if outcome == "rejected" else facts.error_type),
            request_class=ticket.request_class,
            preemptions=ticket.preemptions,
            response_id=facts.response_id,
            timeout_ms=milliseconds(0, timeout) if timeout < math.inf else None,
            client=caller.address if services.settings.log_client else None,
        )
        if ticket.size.prompts:
            record.max_tokens, record.sequences = ticket.size.max_tokens, ticket.size.choices
        if ticket.state is not State.NEW:
            record.queue_ms = ticket.waited and milliseconds(0, ticket.waited)
            record.queue_depth, record.waited_for = ticket.queue_depth, ticket.waited_for
            record.conversation = ticket.conversation
            record.expected_cached_tokens = ticket.expected_cached
        if self.request is not None:
            self._fill_in_the_run(record, facts)
        record.within_target = self._is_within_target(record)
        return record

    def _fill_in_the_run(self, record: Record, facts: ReplyFacts) -> None:
        usage, ticket = self._reported(facts), self.ticket
        prompt, output = usage.prompt_tokens, _output_tokens(usage, facts)
        is_estimated = self.tally is not None and not self.tally.is_exact
        record.tokens_exact = not is_estimated and None not in (prompt, usage.completion_tokens)
        if prompt is None and output and ticket.size.prompts:  # only output shows that it was read
            prompt = round(ticket.cost.prompt)
        record.prompt_tokens, record.completion_tokens = prompt, output
        record.reasoning_tokens, record.cached_tokens = usage.reasoning_tokens, usage.cached_tokens
        record.finish_reason = usage.finish_reason
        if self.response.is_stream:
            record.stream = True
            record.ttft_ms = milliseconds(ticket.started, self.response.first_token_at)
            record.tpot_ms = milliseconds(0, self._seconds_a_token(output))
        if self.left_at is not None and self.was_abandoned:
            record.overrun_ms = milliseconds(self.left_at, self.stopped_at)

    def _ending(self, facts: ReplyFacts) -> tuple[Outcome, str | None]:
        outcome = self._life.outcome
        if outcome is not None and not (self.leaving_is_success and outcome == "disconnected"):
            return outcome, self._life.reason
        if self.response.status >= 400:
            return "failed", "http_error"
        return ("failed", "stream_error") if facts.failed else ("completed", None)

    def _gave_nothing(self, failure: str | None, facts: ReplyFacts) -> bool:
        """The app failed or refused before any output. One that we stopped had been working."""
        if failure in ("exception", "truncated"):  # bytes that we cannot read may be output
            return not facts.has_output and (facts.recognised or not self.response.body_bytes)
        return not facts.has_output and failure in ("http_error", "stream_error")

    def _reported(self, facts: ReplyFacts) -> Usage:
        usage, request = (self.tally and self.tally.usage) or facts.reported(), self.request
        if self.job is not None:
            usage = self.job.usage().over(usage)
        return request.reported.over(usage) if request and request.reported else usage

    def _seconds_a_token(self, output_tokens: int | None) -> float | None:
        response = self.response
        if response.first_token_at is None:
            return None
        after_first = (output_tokens or 0) / self.ticket.size.choices - 1
        seconds = response.last_chunk_at - response.first_token_at
        return seconds / after_first if after_first > 0 else None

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


def _new_response(services: Services, ticket: Ticket) -> Response:
    return Response(services.log, functools.partial(services.controller.first_token, ticket))


def _output_tokens(reported: Usage, facts: ReplyFacts) -> int | None:
    if reported.completion_tokens is None and facts.has_output:
        return facts.estimated_output()
    return reported.completion_tokens
