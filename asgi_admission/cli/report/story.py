"""Finds one request's entries, and tells what they say."""

from collections import deque
from collections.abc import Iterator
from datetime import datetime
from typing import Any

import msgspec

from ...telemetry.entries import LogEntry, LoggedRequest, Notice, as_logged, utc
from ...telemetry.reader import InputAccount
from ..document import Document, Facts
from ..errors import CommandError
from ..reading import Logs, doubts_about, lines_read
from ..wording import TOKEN_KINDS, counted, duration, known_counts, number, share
from .selection import Selection

_MAX_ENTRIES = 100  # a client can send the same id for ever
_RECENT_NOTICES = 1000

_WAITED_FOR = {
    "permit": "a permit",
    "tokens": "room in the token budget",
    "memory": "GPU memory",
    "tenant": "room under its tenant's cap",
    "engine": "room in the engine",
    "pace": "the engine to be quick enough for more",
    "class": "room for its class",
    "cache": "room for its conversation in the prefix cache",
}
_FINISHES = {
    "stop": "It finished by itself.",
    "length": "It hit its length cap.",
    "tool_calls": "It finished with a tool call.",
    "content_filter": "A content filter ended it.",
    "abort": "The engine aborted it.",
}
_FAILURES = {
    "http_error": "the app answered with an error status",
    "stream_error": "its stream carried an error",
    "exception": "the app raised an exception",
    "truncated": "the app returned without ending its response",
    "cancelled": "the server or an operator cancelled it",
    "run_timeout": "it kept its permit for longer than RUN_TIMEOUT",
}


class Step(msgspec.Struct):
    time: datetime | None
    text: str


class Story(msgspec.Struct):
    request_id: str
    requests: int
    steps: list[Step]
    entries: list[dict[str, Any]]
    entries_omitted: int
    input: InputAccount


def find_story(logs: Logs, wanted: str, selection: Selection) -> Story:
    """Of the id itself, else of the only one that begins so."""
    chosen = rival = None
    found: list[LogEntry] = []
    requests = seen = 0
    # A notice comes before its request's line, which alone has the response's id.
    notices: deque[Notice] = deque(maxlen=_RECENT_NOTICES)
    for entry in filter(selection.takes, logs):
        name = next((name for name in _ids(entry) if name.startswith(wanted)), None)
        if name is None:
            if isinstance(entry, Notice) and entry.request_id:
                notices.append(entry)
            continue
        name = wanted if wanted in _ids(entry) else name
        if chosen is None or name == wanted != chosen:
            found = [notice for notice in notices if notice.request_id == entry.request_id]
            chosen, requests, seen = name, 0, len(found)
        if name != chosen:
            rival = name
            continue
        seen += 1
        requests += isinstance(entry, LoggedRequest)
        if len(found) < _MAX_ENTRIES:
            found.append(entry)
    if chosen is None:
        which = f"{wanted!r} {selection.in_words()}".rstrip()
        raise CommandError(
            f"no request {which} in {counted(logs.account.lines, 'line')} "
            f"({number(logs.account.skipped_lines)} skipped). A request is logged when it ends.",
            exit_status=1,
        )
    if rival is not None and chosen != wanted:
        raise CommandError(f"several ids begin with {wanted!r}, such as {chosen} and {rival}")

    found.sort(key=lambda entry: entry.logged_at or 0)
    steps = [step for entry in found for step in _steps(entry)]
    steps.sort(key=lambda step: step.time.timestamp() if step.time else 0)
    if not requests:
        steps.append(Step(None, "The log has no end for it: it may still be running."))
    fields, omitted = list(map(as_logged, found)), seen - len(found)
    return Story(found[0].request_id or wanted, requests, steps, fields, omitted, logs.account)


def tell(story: Story) -> Document:
    title = f"Request {story.request_id}"
    if day := next((step.time for step in story.steps if step.time), None):
        title += f", {day:%Y-%m-%d} UTC"
    caveats = list(doubts_about(story.input))
    if story.requests > 1:
        caveats.append(f"{story.requests:,} requests have this id. Their steps may mingle.")
    if story.entries_omitted:
        caveats.append(f"Not shown: {counted(story.entries_omitted, 'more line')} with this id.")
    steps = [(f"{s.time:%H:%M:%S.%f}"[:-3] if s.time else "", s.text) for s in story.steps]
    return Document(title, lines_read(story.input), caveats, [Facts(steps)])


def _ids(entry: LogEntry) -> list[str]:
    """Whatever a client or a trace may know a request by."""
    others = (entry.response_id, entry.trace_id) if isinstance(entry, LoggedRequest) else ()
    return [name for name in (entry.request_id, *others) if name]


def _steps(entry: LogEntry) -> Iterator[Step]:
    def step(ms_before_the_line: float, text: str) -> Step:
        logged_at = entry.logged_at
        return Step(None if logged_at is None else utc(logged_at - ms_before_the_line / 1000), text)

    if isinstance(entry, Notice):
        yield step(0, _event(entry))
        return
    yield step(entry.total_ms or 0, _arrival(entry))
    if (running_ms := entry.running_ms) is not None:
        yield step(running_ms, _admission(entry))
        if entry.ttft_ms is not None:
            text = f"Its first token came {duration(entry.ttft_ms)} after it started."
            yield step(max(0, running_ms - entry.ttft_ms), text)
    if entry.outcome == "disconnected" and entry.overrun_ms is not None:
        yield step(entry.overrun_ms, _departure(entry))
    yield step(0, " ".join(filter(None, (_ending(entry), *_measures(entry), _verdict(entry)))))


def _event(entry: Notice) -> str:
    if entry.event == "stalled":
        left = ", and its client had left" if entry.disconnected else ""
        return f"It stalled: it had been silent for {duration(entry.silent_ms)}{left}."
    return f"Warning {entry.code}: {entry.message or entry.error_type or 'no message'}"


def _arrival(request: LoggedRequest) -> str:
    details = {
        "model": request.model,
        "tenant": request.tenant,
        "class": request.request_class != "default" and request.request_class,
        "priority": request.priority,
        "max_tokens": request.max_tokens,
        "sequences": request.sequences != 1 and request.sequences,
        "conversation": request.conversation,
        "timeout": request.timeout_ms and duration(request.timeout_ms),
        "client": request.client,
    }
    known = [f"{name} {value}" for name, value in details.items() if value]
    route = " ".join(filter(None, (request.method, request.path)))
    described = ", ".join(filter(None, (route, *known)))
    text = f"It arrived: {described}." if described else "It arrived."
    if request.queue_depth:
        text += f" The queue held {counted(request.queue_depth, 'waiter')}."
    return text


def _admission(request: LoggedRequest) -> str:
    if not request.queue_ms and not request.waited_for:
        return "It got a permit at once."
    return f"It started after {_wait(request)}."


def _wait(request: LoggedRequest) -> str:
    cause = _WAITED_FOR.get(request.waited_for or "", request.waited_for)
    return f"waiting {duration(request.queue_ms)}" + (f" for {cause}" if cause else "")


def _departure(request: LoggedRequest) -> str:
    if request.reason == "slow_client":
        return "It was abandoned: its client stopped reading."
    return "It was abandoned: its client left."


def _ending(request: LoggedRequest) -> str:
    status = f" (status {request.status})" if request.status else ""
    after_waiting = f" after {_wait(request)}" if request.queue_ms else ""
    if request.outcome == "rejected":
        return f"It was refused with {request.reason or 'no reason'}{status}{after_waiting}."
    if request.outcome == "failed":
        cause = _FAILURES.get(request.reason or "", request.reason or "no reason was logged")
        error_type = f", {request.error_type}" if request.error_type else ""
        return f"It failed: {cause}{error_type}{status}."
    if request.outcome == "completed":
        finish = request.finish_reason
        unusual = f"It completed, with the finish reason {finish}." if finish else "It completed."
        return _FINISHES.get(finish or "", unusual)
    if request.phase == "receiving":
        return "It was abandoned: its client left during the upload."
    if not request.ran:
        return f"It was abandoned: its client left{after_waiting}. It never ran."
    if request.overrun_ms is None:
        return f"{_departure(request)} When its work stopped is not known."
    return f"Its work stopped {duration(request.overrun_ms)} later."


def _measures(request: LoggedRequest) -> Iterator[str]:
    if request.preemptions:
        yield f"It gave way to more urgent requests {counted(request.preemptions, 'time')}."
    if known := known_counts({kind: getattr(request, f"{kind}_tokens") for kind in TOKEN_KINDS}):
        yield f"Tokens{'' if request.tokens_exact else ' (estimated)'}: {known}."
    if request.expected_cached_tokens is not None:
        yield f"The gate expected {request.expected_cached_tokens:,} to be cached."
    if (ms := request.ms_per_token) is not None:
        yield f"Each after the first took {duration(ms)}."
    if request.within_target is not None:
        yield f"It {'met' if request.within_target else 'missed'} its latency target."
    if request.response_id:
        yield f"The response's id is {request.response_id}."


def _verdict(request: LoggedRequest) -> str | None:
    running_ms, queue_ms, total_ms = request.running_ms, request.queue_ms, request.total_ms
    if running_ms is None or queue_ms is None or not total_ms:
        return None
    parts = [(queue_ms, "waiting")]
    if (generating_ms := request.generating_ms) is None:
        parts.append((running_ms, "running, which includes any wait in the engine's own queue"))
    else:
        parts.append((running_ms - generating_ms, "the engine's own queue and the prompt"))
        parts.append((generating_ms, "generating"))
    part, activity = max(parts)
    return f"Of its {duration(total_ms)}, {share(part, total_ms)} went on {activity}."
