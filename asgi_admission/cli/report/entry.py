"""One entry of the log, and how it is read from a line in either `LOG_FORMAT`, behind any prefix.

An entry has to reach the end of its line. One that an engine quotes in a logged prompt does not.
"""

import contextlib
import json
import re
from collections.abc import Iterator
from datetime import datetime, timezone
from typing import Annotated, Any, get_args

import msgspec
from msgspec import Meta

from ...telemetry.record import Outcome

MAX_TEXT = 1000
OUTCOMES: tuple[str, ...] = get_args(Outcome)
# A field that each of the other events always has.
_MARKS: dict[str | None, str] = {
    "started": "settings",
    "stalled": "request_id",
    "evicted": "consumer",
    "lease": "outcome",
    "warning": "code",
    "reloaded": "changed",
}

Text = Annotated[str, Meta(max_length=MAX_TEXT)] | None
Count = Annotated[int, Meta(ge=0, le=2**53)] | None
Milliseconds = Annotated[float, Meta(ge=0, le=1e11)] | None


class SettingsInForce(msgspec.Struct):
    policy: Text = None
    max_concurrent: Count = None
    overload: Text = None
    tenants: dict[str, Any] | None = None


class Entry(msgspec.Struct, omit_defaults=True):
    time: Annotated[datetime, Meta(tz=True)] | None = None
    event: Text = None
    request_id: Text = None
    trace_id: Text = None
    method: Text = None
    path: Text = None
    model: Text = None
    stream: bool | None = None
    tenant: Text = None
    request_class: Text = msgspec.field(default=None, name="class")
    priority: int | None = None
    client: Text = None
    response_id: Text = None
    max_tokens: Count = None
    sequences: Count = None
    status: Count = None
    outcome: Text = None
    reason: Text = None
    phase: Text = None
    finish_reason: Text = None
    prompt_tokens: Count = None
    completion_tokens: Count = None
    reasoning_tokens: Count = None
    cached_tokens: Count = None
    tokens_exact: bool | None = None
    queue_ms: Milliseconds = None
    ttft_ms: Milliseconds = None
    tpot_ms: Milliseconds = None
    within_target: bool | None = None
    preemptions: Count = None
    total_ms: Milliseconds = None
    overrun_ms: Milliseconds = None
    queue_depth: Count = None
    peak_in_flight: Count = None
    waited_for: Text = None
    bytes_sent: Count = None
    error_type: Text = None
    # started
    settings: SettingsInForce | None = None
    # reloaded
    changed: list[str] | None = None
    # stalled
    silent_ms: Milliseconds = None
    disconnected: bool | None = None
    # evicted
    consumer: Text = None
    result: Text = None
    # warning
    code: Text = None
    message: Text = None
    dropped: Count = None
    # Not of the log: set by the parser.
    has_bad_fields: bool = False

    @property
    def is_ours(self) -> bool:
        """Other programs' JSON logs have an `event` too."""
        if self.event == "request":
            return self.outcome in OUTCOMES
        mark = _MARKS.get(self.event)
        return mark is not None and getattr(self, mark) is not None

    @property
    def ran(self) -> bool:
        """Whether the request got a permit."""
        return self.outcome != "rejected" and self.phase not in ("receiving", "queued")

    @property
    def class_name(self) -> str:
        """Logs from before there were classes have none."""
        return self.request_class or "default"

    @property
    def running_ms(self) -> float | None:
        """All of its time but the wait here: the upload and the engine's own queue are in it."""
        if not self.ran or self.total_ms is None or self.queue_ms is None:
            return None
        return max(0.0, self.total_ms - self.queue_ms)

    @property
    def after_first_token_ms(self) -> float | None:
        """The only time that is known to have gone on generating."""
        if self.ttft_ms is None or (running_ms := self.running_ms) is None:
            return None
        return max(0.0, running_ms - self.ttft_ms)

    @property
    def ms_per_token(self) -> float | None:
        """As logged, else worked out for a whole stream of one sequence."""
        if self.tpot_ms is not None:
            return self.tpot_ms
        later_tokens, ms = (self.completion_tokens or 0) - 1, self.after_first_token_ms
        is_whole = self.outcome == "completed" and (self.sequences or 1) == 1
        return ms / later_tokens if ms and is_whole and later_tokens > 0 else None

    @property
    def logged_at(self) -> float | None:
        """In seconds since the epoch, if the time is believable."""
        return self.time.timestamp() if self.time and 1980 < self.time.year < 3000 else None

    @property
    def happened_at(self) -> float | None:
        """A request's arrival, or another event's own time."""
        logged_at = self.logged_at
        return None if logged_at is None else logged_at - (self.total_ms or 0) / 1000


def utc(seconds: float) -> datetime:
    return datetime.fromtimestamp(round(seconds, 3), timezone.utc)


_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")
_JSON_START = re.compile(r'\{\s*"time"')
_TEXT_START = re.compile(r"(\d{4}-\d\d-\d\dT[\d:.]{8,18}Z) ([a-z]+)(?= [a-z_]+=)")
_PAIR = re.compile(r' (\w+)=(?:([^\s"\[{][^\s"]*)|(?=["\[{]))')
_UNREADABLE = (msgspec.DecodeError, ValueError, RecursionError)
_FIELDS = {field.encode_name: field for field in msgspec.structs.fields(Entry)}

_decode_entry = msgspec.json.Decoder(Entry).decode
_decode_value = json.JSONDecoder().raw_decode


def parse_line(line: str) -> Entry | None:
    if "\x1b" in line:
        line = _COLOUR.sub("", line)
    line = line.rstrip()
    for entry in _readings(line):
        if entry is not None and entry.is_ours:
            return entry
    return None


def _readings(line: str) -> Iterator[Entry | None]:
    # The last start counts too: a line that a crash cut short runs into the next one.
    if line.endswith("}") and '"event"' in line:
        yield _from_json(line[line.find("{") :])
        if start := _last(_JSON_START, line):
            yield _from_json(line[start.start() :])
    if first := _TEXT_START.search(line):
        yield _from_text(first)
        yield _from_text(_last(_TEXT_START, line) or first)


def _last(pattern: re.Pattern[str], line: str) -> re.Match[str] | None:
    return max(pattern.finditer(line), key=re.Match.start, default=None)


def _from_json(text: str) -> Entry | None:
    try:
        return _decode_entry(text)
    except _UNREADABLE:
        pass
    try:
        fields = json.loads(text)  # it takes more: NaN, half a surrogate pair
    except _UNREADABLE:
        return None
    return _from_fields(fields) if isinstance(fields, dict) else None


def _from_text(start: re.Match[str]) -> Entry | None:
    fields: dict[str, Any] = {"time": start[1], "event": start[2]}
    line, position = start.string, start.end()
    while position < len(line):
        pair = _PAIR.match(line, position)
        if pair is None or pair[1] in fields:
            return None
        if pair[2] is not None:
            fields[pair[1]], position = pair[2], pair.end()
            continue
        try:
            fields[pair[1]], position = _decode_value(line, pair.end())
        except _UNREADABLE:
            return None
    # Text has no closing brace to show that it is whole, but a request always gets this far.
    if fields["event"] == "request" and "bytes_sent" not in fields:
        return None
    return _from_fields(fields)


def _from_fields(fields: dict[str, Any]) -> Entry:
    with contextlib.suppress(*_UNREADABLE):
        return msgspec.convert(fields, Entry, strict=False)
    entry = Entry()
    for name in fields.keys() & _FIELDS.keys():
        value = fields[name][:MAX_TEXT] if isinstance(fields[name], str) else fields[name]
        try:
            field = _FIELDS[name]
            setattr(entry, field.name, msgspec.convert(value, field.type, strict=False))
        except _UNREADABLE:
            entry.has_bad_fields = True
    return entry
