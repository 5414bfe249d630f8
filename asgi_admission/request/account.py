"""What is known of a request while it is under way."""

import functools
import math
from typing import Any

from msgspec import Struct
from starlette.types import Scope

from ..engines.job import Job
from ..gate.rules import DEFAULT
from ..gate.ticket import Ticket, TicketState
from ..protocols.prompt import Prompt
from ..protocols.refusal import Headers, closing_events, with_quota
from ..protocols.tokens import Usage
from ..telemetry import spans
from ..telemetry.record import MAX_TEXT, milliseconds
from ..telemetry.status import LiveRow
from .classify import Demand
from .context import LiveRequest
from .headers import Caller, sane_id
from .response import Response
from .services import Route, Services
from .state import Lifecycle

_STALL_FIELDS = ("request_id", "method", "path", "model", "tenant")
# Ollama's are lines of JSON, and speech is audio. Among those there can be no comment.
_STREAMS_OF_NO_EVENTS = ("/api/chat", "/api/generate", "/audio/speech")


class Account(Struct, eq=False):
    services: Services
    life: Lifecycle
    arrived: float
    caller: Caller
    ticket: Ticket
    response: Response
    span: Any
    route: Route
    is_http: bool
    request_id: str
    method: str
    path: str
    model: str | None = None
    stream: bool | None = None
    in_background: bool = False
    status: int | None = None
    error_type: str | None = None
    peak_in_flight: int | None = None
    ended_at: float | None = None  # when the last chunk had gone out
    left_at: float | None = None
    told_at: float = math.inf  # to stop
    stopped_at: float | None = None
    request: LiveRequest | None = None  # once it runs
    job: Job | None = None
    stalled: bool = False
    kept_alive: bool = False  # a 200 has gone out, whatever the answer
    # Of a WebSocket.
    leaving_is_success: bool = False
    of_turns: Usage | None = None
    is_estimated: bool = False
    may_stream: bool = True

    @classmethod
    def open(cls, services: Services, life: Lifecycle, scope: Scope, route: Route) -> "Account":
        caller, settings = Caller(scope), services.settings
        name, is_private = caller.tenant(settings.tenant_header)
        tenant = services.classifier.tenant_of(name, is_private) if name else ""
        ticket = Ticket(route.name, tenant, caller.priority(settings.priority_header))
        return cls(
            services,
            life,
            services.now(),
            caller,
            ticket,
            _new_response(services, ticket),
            spans.recording_span(services.log),
            route,
            route.app is None,
            caller.request_id(),
            scope["method"][:MAX_TEXT],
            scope["path"][:MAX_TEXT],
        )

    # What it asks for

    def describe(self, scope: Scope, prompt: Prompt, demand: Demand | None) -> None:
        ticket, services, caller = self.ticket, self.services, self.caller
        self.model = prompt.model and prompt.model[:MAX_TEXT]
        self.stream, self.in_background = prompt.stream, prompt.in_background
        engine, settings = services.engine, services.settings
        if not engine.is_generic and engine.orders_by_priority and not settings.priority_header:
            ticket.priority = engine.priority_of(prompt.priority, caller.header)
        named_class = None if demand is None else self._follow(demand)
        ticket.request_class = named_class or services.classifier.class_of(
            scope, caller.header, prompt.model, ticket.tenant, prompt.service_tier
        )
        # Unlike work is forecast apart.
        ticket.route = f"{ticket.route} {ticket.request_class} {self.model}"
        ticket.size, ticket.streams = prompt.size, bool(prompt.stream)
        ticket.pieces, ticket.continues = prompt.pieces, prompt.previous_response_id
        self.may_stream = prompt.stream is not False or not prompt.size.prompts
        if settings.deadlines:
            first, last = caller.patience(self.may_stream)
            ticket.answer_by, ticket.finish_by = self.arrived + first, self.arrived + last

    def _follow(self, demand: Demand) -> str | None:
        """Returns the class that it names."""
        ticket, services = self.ticket, self.services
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
        return self.services.classifier.shown(self.ticket.tenant) or None

    @property
    def may_be_kept_alive(self) -> bool:
        if self.caller.ignores_comments() and not self.is_responses:  # no other API has an event
            return False
        if b"text/event-stream" in (self.caller.header(b"accept") or b""):
            return self.is_http and self.may_stream
        return bool(self.stream) and not self.path.endswith(_STREAMS_OF_NO_EVENTS)

    @property
    def is_responses(self) -> bool:
        return self.path.rstrip("/").endswith("/responses")

    # What we add to its response

    def with_own_headers(
        self, headers: Headers, given: dict[bytes, bytes] | None = None
    ) -> Headers:
        """`given` is the app's headers, by name."""
        for name in self.route.id_headers:
            if given is None or name not in given:
                headers.append((name, self.request_id.encode()))
            elif name == b"x-request-id" and not self.kept_alive:
                # The log must have the id that the client sees.
                self.request_id = sane_id(given[name]) or self.request_id
        if self.ticket.quota is None or self.life.on_disconnect == "observe":
            return headers
        return with_quota(headers, self.path, self.ticket.quota)

    def closing_events(self, status: int, body: bytes) -> bytes:
        response_id = self.response.facts().response_id or f"resp_{self.request_id}"
        return closing_events(self.path, status, body, response_id, self.response.last_read)

    # While it runs

    def start_over(self) -> None:
        """It was preempted. What that call made is of no account."""
        self.response = _new_response(self.services, self.ticket)
        self.request = self.job = self.stopped_at = self.error_type = None
        self.told_at = math.inf

    def note_error(self, error: BaseException) -> None:
        # Task groups wrap what their one child raised.
        while len(inner := list(getattr(error, "exceptions", ()))) == 1:
            error = inner[0]
        self.error_type = type(error).__name__

    def note_stop(self) -> None:
        progress, now, response = self.services.live.progress, self.services.now(), self.response
        if self.told_at < math.inf:  # being cut short is no progress
            progress.note(self.progressed_at)
            if self.life.phase == "streaming" and response.silent_since is not None:
                progress.note_silence(response.silent_since, now)
        else:
            progress.note(now)
        self.stopped_at, response.silent_since = now, None

    @property
    def was_abandoned(self) -> bool:
        """Its client left while the app had more to give."""
        return self.life.outcome == "disconnected" and bool(self.request and self.request.is_told)

    @property
    def progressed_at(self) -> float:
        return (self.response.last_chunk_at and self.response.silent_since) or -math.inf

    def is_stalled(self, now: float) -> bool:
        since, limit = self.response.silent_since, self.services.settings.stall_warning
        return self.is_http and since is not None and now - since >= limit

    def check_for_stall(self, now: float) -> float:
        """Returns when to check again."""
        if (since := self.response.silent_since) is None or self.stalled or not self.is_http:
            return math.inf
        if self.is_stalled(now):
            self.stalled = True
            self.services.totals.stalls += 1
            stall = {
                **{name: getattr(self, name) for name in _STALL_FIELDS},
                "phase": self.life.phase,
                "bytes_sent": self.response.bytes_sent,
                "silent_ms": milliseconds(since, now),
                "disconnected": self.was_abandoned,
            }
            self.services.log.emit("stalled", stall)
        return since + self.services.settings.stall_warning

    def row(self, now: float, on_its_loop: bool) -> LiveRow:
        ticket, controller, request = self.ticket, self.services.controller, self.request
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
            phase=self.life.phase,
            age_ms=milliseconds(self.arrived, now),
            queue_ms=None if ticket.state is TicketState.NEW else milliseconds(0, waited),
            completion_tokens=self.response.tokens_so_far() if reported is None else reported,
            silent_ms=milliseconds(self.response.silent_since, now),
            waiting_for=waiting_for,
            disconnected=self.was_abandoned,
            stalled=self.is_stalled(now),
            request_class=ticket.request_class,
        )


def _new_response(services: Services, ticket: Ticket) -> Response:
    return Response(services.log, functools.partial(services.controller.first_token, ticket))
