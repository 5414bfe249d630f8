"""How a request went: for the gate to learn from, and for its log line."""

import math
from typing import Literal

from ..gate.rules import DEFAULT
from ..gate.ticket import Served, TicketState
from ..protocols.events import ReplyFacts
from ..protocols.tokens import Usage
from ..telemetry import spans
from ..telemetry.record import Outcome, Record, milliseconds
from .account import Account

_NO_ROOM = ("queue_full", "queue_timeout", "deadline", "displaced", "insufficient_memory")
_ENDINGS: dict[Outcome, Literal["completed", "abandoned", "failed"]] = {
    "completed": "completed",
    "disconnected": "abandoned",
    "failed": "failed",
    "rejected": "failed",
}


def served(account: Account) -> Served:
    response, started = account.response, account.ticket.started
    facts = response.facts()
    usage, (outcome, reason) = _reported(account, facts), _ending(account, facts)
    prompt, output = usage.prompt_tokens, _output_tokens(usage, facts)
    if prompt is None and outcome == "failed" and _gave_nothing(account, reason, facts):
        prompt = 0
    # A plain reply's first bytes come at its end, which says nothing about a stream's.
    first_bytes_at = response.started_at if account.may_stream else None
    return Served(
        "completed" if account.leaving_is_success else _ENDINGS[outcome],
        prompt,
        output,
        hit_cap=usage.finish_reason == "length",
        first_bytes_after=first_bytes_at and first_bytes_at - started,
        first_token_after=response.first_token_at and response.first_token_at - started,
        seconds_a_token=_seconds_a_token(account, output),
        chunks=response.chunks if response.is_flowing else 0,
        overrun=0 if account.left_at is None else account.services.now() - account.left_at,
        cached_tokens=usage.cached_tokens,
        response_id=facts.response_id,
        was_invalid=400 <= response.status < 500 and response.status not in (408, 429),
    )


def annotate_span(account: Account) -> None:
    """Before the last chunk, which ends the span."""
    spans.annotate(account.span, _record(account), account.services.log)


def write_line(account: Account) -> None:
    services, ticket = account.services, account.ticket
    if account.peak_in_flight is None:  # a hold may keep its permit
        account.peak_in_flight = services.controller.peak_in_flight(ticket)
    record, held = _record(account), 0.0
    if account.request is not None and record.outcome == "disconnected":
        held = (account.stopped_at or services.now()) - ticket.started
    if record.within_target is False:
        _warn_of_targets_out_of_reach(account)
    is_listed = ticket.tenant != DEFAULT and ticket.tenant in services.settings.tenants
    services.totals.add(record, held, ticket.tenant if is_listed else None)
    services.log.emit("request", record)
    if account.span is not None:
        spans.annotate(account.span, record, services.log)


def _warn_of_targets_out_of_reach(account: Account) -> None:
    with account.services.controller.lock:
        missed = account.services.controller.limits.pace.missed_when_idle()
    for request_class, target in missed:
        message = (
            f"Even a nearly idle engine misses the {target} of the class {request_class}, so "
            "nothing is held back for it until a request meets it."
        )
        account.services.log.warn("target_out_of_reach", message)


def _record(account: Account) -> Record:
    ticket, caller, services = account.ticket, account.caller, account.services
    facts = account.response.facts()
    outcome, reason = _ending(account, facts)
    timeout = min(caller.timeouts)
    record = Record(
        request_id=account.request_id,
        trace_id=caller.trace_id(),
        method=account.method,
        path=account.path,
        model=account.model,
        stream=account.stream,
        tenant=account.tenant,
        priority=ticket.priority,
        status=(200 if account.kept_alive else account.status) if account.is_http else None,
        outcome=outcome,
        reason=reason,
        phase=account.life.phase,
        total_ms=milliseconds(account.arrived, account.ended_at or services.now()),
        peak_in_flight=account.peak_in_flight,
        bytes_sent=account.response.bytes_sent if account.is_http else 0,
        error_type=account.error_type or (None if outcome == "rejected" else facts.error_type),
        request_class=ticket.request_class,
        preemptions=ticket.preemptions,
        response_id=facts.response_id,
        timeout_ms=milliseconds(0, timeout) if timeout < math.inf else None,
        client=caller.address if services.settings.log_client else None,
    )
    if ticket.size.prompts:
        record.max_tokens, record.sequences = ticket.size.max_tokens, ticket.size.choices
    if ticket.state is not TicketState.NEW:
        record.queue_ms = ticket.waited and milliseconds(0, ticket.waited)
        record.queue_depth, record.waited_for = ticket.queue_depth, ticket.waited_for
        record.conversation = ticket.conversation
        record.expected_cached_tokens = ticket.expected_cached
    if account.request is not None:
        _fill_in_the_run(account, record, facts)
    record.within_target = _is_within_target(account, record)
    return record


def _fill_in_the_run(account: Account, record: Record, facts: ReplyFacts) -> None:
    usage, ticket = _reported(account, facts), account.ticket
    prompt, output = usage.prompt_tokens, _output_tokens(usage, facts)
    record.tokens_exact = not account.is_estimated and None not in (prompt, usage.completion_tokens)
    if prompt is None and output and ticket.size.prompts:  # only output shows that it was read
        prompt = round(ticket.cost.prompt)
    record.prompt_tokens, record.completion_tokens = prompt, output
    record.reasoning_tokens, record.cached_tokens = usage.reasoning_tokens, usage.cached_tokens
    record.finish_reason = usage.finish_reason
    if account.response.is_stream:
        record.stream = True
        record.ttft_ms = milliseconds(ticket.started, account.response.first_token_at)
        record.tpot_ms = milliseconds(0, _seconds_a_token(account, output))
    if account.left_at is not None and account.was_abandoned:
        record.overrun_ms = milliseconds(account.left_at, account.stopped_at)


def _ending(account: Account, facts: ReplyFacts) -> tuple[Outcome, str | None]:
    outcome = account.life.outcome
    if outcome is not None and not (account.leaving_is_success and outcome == "disconnected"):
        return outcome, account.life.reason
    if account.response.status >= 400:
        return "failed", "http_error"
    return ("failed", "stream_error") if facts.failed else ("completed", None)


def _gave_nothing(account: Account, failure: str | None, facts: ReplyFacts) -> bool:
    """The app failed or refused before any output. One that we stopped had been working."""
    if failure in ("exception", "truncated"):  # bytes that we cannot read may be output
        return not facts.has_output and (facts.recognised or not account.response.body_bytes)
    return not facts.has_output and failure in ("http_error", "stream_error")


def _reported(account: Account, facts: ReplyFacts) -> Usage:
    usage, request = account.of_turns or facts.reported(), account.request
    if account.job is not None:
        usage = account.job.usage().over(usage)
    return request.reported.over(usage) if request and request.reported else usage


def _seconds_a_token(account: Account, output_tokens: int | None) -> float | None:
    response = account.response
    if response.first_token_at is None:
        return None
    after_first = (output_tokens or 0) / account.ticket.size.choices - 1
    seconds = response.last_chunk_at - response.first_token_at
    return seconds / after_first if after_first > 0 else None


def _is_within_target(account: Account, record: Record) -> bool | None:
    """None with no target, or where a reply does not show what the target is about."""
    line = account.ticket.line
    rules = line and line.request_class.rules
    if not (rules and (rules.ttft_target or rules.tpot_target)):
        return None
    first_token = milliseconds(account.arrived, account.response.first_token_at)
    judged = [(first_token, rules.ttft_target), (record.tpot_ms, rules.tpot_target)]
    met = [took <= target * 1000 for took, target in judged if target and took is not None]
    if met or record.outcome == "completed":
        return all(met) if met else None
    # It never had a first token. That is a miss, unless it is its own doing.
    has_missed = rules.ttft_target and (record.total_ms or 0) > rules.ttft_target * 1000
    was_turned_away = record.outcome == "rejected" and record.reason in _NO_ROOM
    return False if record.stream and (has_missed or was_turned_away) else None


def _output_tokens(reported: Usage, facts: ReplyFacts) -> int | None:
    if reported.completion_tokens is None and facts.has_output:
        return facts.estimated_output()
    return reported.completion_tokens
