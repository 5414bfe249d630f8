"""How a request went: for the gate to learn from, and for its log line."""

import math
from typing import Literal

from msgspec import Struct

from ..gate.rules import DEFAULT, ClassRules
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


class _Result(Struct, gc=False):
    """What all sources say together, as of now."""

    facts: ReplyFacts
    usage: Usage  # as reported
    output_tokens: int | None  # else as estimated
    seconds_a_token: float | None
    outcome: Outcome
    reason: str | None


def _result(account: Account) -> _Result:
    response, request, life = account.response, account.request, account.life
    facts = response.facts()
    usage = account.of_turns or facts.reported()
    if account.job is not None:
        usage = account.job.usage().over(usage)
    if request is not None and request.reported is not None:
        usage = request.reported.over(usage)

    output, seconds_a_token = usage.completion_tokens, None
    if output is None and facts.has_output:
        output = facts.estimated_output()
    if response.first_token_at is not None:
        after_first = (output or 0) / account.ticket.size.choices - 1
        if after_first > 0:
            seconds_a_token = (response.last_chunk_at - response.first_token_at) / after_first

    outcome, reason = life.outcome, life.reason
    if outcome is None or (outcome == "disconnected" and account.leaving_is_success):
        reason = "stream_error" if facts.failed else None
        reason = "http_error" if response.status >= 400 else reason
        outcome = "failed" if reason else "completed"
    return _Result(facts, usage, output, seconds_a_token, outcome, reason)


def served(account: Account) -> Served:
    response, started, result = account.response, account.ticket.started, _result(account)
    usage = result.usage
    prompt = usage.prompt_tokens
    if prompt is None and result.outcome == "failed" and _gave_nothing(account, result):
        prompt = 0
    # A plain reply's first bytes come at its end, which says nothing about a stream's.
    first_bytes_at = response.started_at if account.may_stream else None
    return Served(
        "completed" if account.leaving_is_success else _ENDINGS[result.outcome],
        prompt,
        result.output_tokens,
        hit_cap=usage.finish_reason == "length",
        first_bytes_after=first_bytes_at and first_bytes_at - started,
        first_token_after=response.first_token_at and response.first_token_at - started,
        seconds_a_token=result.seconds_a_token,
        chunks=response.chunks if response.is_flowing else 0,
        overrun=0 if account.left_at is None else account.services.now() - account.left_at,
        cached_tokens=usage.cached_tokens,
        response_id=result.facts.response_id,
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
    result, timeout = _result(account), min(caller.timeouts)
    facts, outcome = result.facts, result.outcome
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
        reason=result.reason,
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
        _fill_in_the_run(account, record, result)
    rules = ticket.line and ticket.line.request_class.rules
    if rules and (rules.ttft_target or rules.tpot_target):
        record.within_target = _is_within_target(account, record, rules)
    return record


def _fill_in_the_run(account: Account, record: Record, result: _Result) -> None:
    usage, ticket = result.usage, account.ticket
    prompt, output = usage.prompt_tokens, result.output_tokens
    record.tokens_exact = not account.is_estimated and None not in (prompt, usage.completion_tokens)
    if prompt is None and output and ticket.size.prompts:  # only output shows that it was read
        prompt = round(ticket.cost.prompt)
    record.prompt_tokens, record.completion_tokens = prompt, output
    record.reasoning_tokens, record.cached_tokens = usage.reasoning_tokens, usage.cached_tokens
    record.finish_reason = usage.finish_reason
    if account.response.is_stream:
        record.stream = True
        record.ttft_ms = milliseconds(ticket.started, account.response.first_token_at)
        record.tpot_ms = milliseconds(0, result.seconds_a_token)
    if account.left_at is not None and account.was_abandoned:
        record.overrun_ms = milliseconds(account.left_at, account.stopped_at)


def _gave_nothing(account: Account, result: _Result) -> bool:
    """The app failed or refused before any output. One that we stopped had been working."""
    facts = result.facts
    if result.reason in ("exception", "truncated"):  # bytes that we cannot read may be output
        return not facts.has_output and (facts.recognised or not account.response.body_bytes)
    return not facts.has_output and result.reason in ("http_error", "stream_error")


def _is_within_target(account: Account, record: Record, rules: ClassRules) -> bool | None:
    """None where a reply does not show what the target is about."""
    first_token = milliseconds(account.arrived, account.response.first_token_at)
    judged = [(first_token, rules.ttft_target), (record.tpot_ms, rules.tpot_target)]
    met = [took <= target * 1000 for took, target in judged if target and took is not None]
    if met or record.outcome == "completed":
        return all(met) if met else None
    # It never had a first token. That is a miss, unless it is its own doing.
    has_missed = rules.ttft_target and (record.total_ms or 0) > rules.ttft_target * 1000
    was_turned_away = record.outcome == "rejected" and record.reason in _NO_ROOM
    return False if record.stream and (has_missed or was_turned_away) else None
