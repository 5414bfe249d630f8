"""Reads logs back, in either `LOG_FORMAT`, holding little of a file at a time.

One rule finds an entry among other output: it is the first thing in a line that reaches the
line's end. Whatever stands before it is a prefix. If that thing is a collector's wrapping, the
same rule is applied to what it wraps. An entry that a logged prompt quotes does not end its line.
"""

import contextlib
import functools
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, cast

import msgspec

from .entries import LogEntry, LoggedRequest, Notice

MAX_LINE = 1 << 20  # far more than an entry takes
_MAX_STARTS = 32  # tried in one line
_MAX_LAYERS = 6
_GZIP = b"\x1f\x8b"

_STAMP = r"\d{4}-\d\d-\d\dT[\d:.]{8,18}(?:Z|[+-][\d:]{4,5})"
_START = re.compile(
    r'(?P<json>\{\s*")'
    rf"|(?P<time>{_STAMP}) (?:"
    r"(?P<stream>stdout|stderr) (?P<part>[PF])(?: |$)"  # as Kubernetes' runtimes write a line
    r"|(?P<event>[a-z]+)(?= [a-z_]+=))"
)
_PAIR = re.compile(r' (\w+)=(?:([^\s"\[{][^\s"]*)|(?=["\[{]))')
_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")
# Where collectors put a line, as text or parsed. Another key may hold a client's prompt.
_PAYLOAD_KEYS = (
    *("jsonPayload", "textPayload", "line", "_source", "result", "_raw", "_msg", "@message"),
    *("LogMessage", "body", "log", "MESSAGE", "message", "msg", "attributes"),
)
_DOCKER_KEYS = {"log", "stream", "time", "attrs"}
_UNREADABLE = (msgspec.DecodeError, ValueError, RecursionError)

_decode_request = msgspec.json.Decoder(LoggedRequest, strict=False).decode
_decode_value = json.JSONDecoder().raw_decode


class InputAccount(msgspec.Struct):
    lines: int = 0
    skipped_lines: int = 0
    lines_with_bad_fields: int = 0
    damaged_files: list[str] = []
    files_without_entries: list[str] = []  # an empty one is not among them


def read_entries(name: str, file: io.BufferedReader, account: InputAccount) -> Iterator[LogEntry]:
    """In the order of their lines. Of a line over `MAX_LINE`, only its end is looked at."""
    unpacked = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
    text = io.TextIOWrapper(unpacked, "utf-8-sig", errors="replace")
    finder, lines, skipped = _Finder(account), account.lines, account.skipped_lines
    try:
        while line := text.readline(MAX_LINE):
            if line.startswith('{"time"'):  # as nearly every line of a plain log does
                try:
                    yield _decode_request(line)
                    account.lines += 1
                    continue
                except _UNREADABLE:
                    pass
            if len(line) < MAX_LINE or line.endswith("\n"):
                # Entries are ASCII. A rotation in place adds zeros, and UTF-16 a mark too.
                line = line.replace("\0", "").strip("\n\ufffd")
                yield from finder.entries(finder.unindented(line))
    except (EOFError, zlib.error, gzip.BadGzipFile):
        account.damaged_files.append(name)
    text.detach()  # the file is its caller's to close
    yield from finder.entries(list(finder.parts.values()))  # lines whose rest never came
    if account.lines - lines == account.skipped_lines - skipped > 0:
        account.files_without_entries.append(name)


class _Unfinished(Exception):
    """The rest of this line is still to come."""


class _Finder:
    """Applies the rule to one file's lines, and joins those that a collector has split."""

    def __init__(self, account: InputAccount) -> None:
        self._account = account
        self.parts: dict[str, str] = {}  # by the stream that they came on
        self._margin = 0  # of the indented object that is being joined

    def entries(self, lines: Iterable[str]) -> Iterator[LogEntry]:
        for line in lines:
            try:
                entry = self._find(line)
            except _Unfinished:
                continue
            self._account.lines += 1
            if entry is None:
                self._account.skipped_lines += 1
            else:
                yield entry

    def unindented(self, line: str) -> Iterator[str]:
        """Makes one line of each indented object, as `jq` and log services write them."""
        if not (text := line.strip()):
            return
        if "indented" in self.parts:
            if len(line) - len(line.lstrip()) > self._margin:
                self._hold("indented", text)
                return
            is_closed = text in ("}", "},")
            yield self.parts.pop("indented") + "}" * is_closed
            if is_closed:
                return
        if text == "{":
            self.parts["indented"], self._margin = text, line.index("{")
        elif text not in ("[", "]"):
            yield line

    def _find(self, line: str, depth: int = 0) -> LogEntry | None:
        if depth > _MAX_LAYERS:
            return None
        if "\x1b" in line:
            line = _COLOUR.sub("", line)
        for start in itertools.islice(_START.finditer(line), _MAX_STARTS):
            if start["stream"]:
                part, is_last = line[start.end() :], start["part"] == "F"
                return self._find(self._joined(start["stream"], part, is_last), depth + 1)
            text = _text_as_json(start) if start["event"] else line[start.start() :]
            if text is None:
                continue
            try:
                return _decode_request(text)
            except _UNREADABLE:
                with contextlib.suppress(*_UNREADABLE):
                    return self._open(json.loads(text.rstrip().removesuffix(",")), depth)
        return None

    def _open(self, fields: dict[str, Any], depth: int) -> LogEntry | None:
        """An object is an entry, or a wrapping around one."""
        if entry := self._as_entry(fields):
            return entry
        for key in _PAYLOAD_KEYS:
            payload = fields.get(key)
            if isinstance(payload, list):  # journald's form for a line with colours in it
                payload = bytes(msgspec.convert(payload, list[int])).decode(errors="replace")
            if isinstance(payload, str):
                # Log shippers use Docker's keys too, but add their own and drop the newline.
                if fields.get("stream") in ("stdout", "stderr") and fields.keys() <= _DOCKER_KEYS:
                    stream = f"docker {fields['stream']}"
                    payload = self._joined(stream, payload, payload.endswith("\n"))
                entry = self._find(payload, depth + 1)
            elif isinstance(payload, dict):
                # Google Cloud Logging moves an entry's `time` out, to its own `timestamp`.
                entry = self._open({"time": fields.get("timestamp")} | payload, depth + 1)
            if entry:
                return entry
        return None

    def _as_entry(self, fields: dict[str, Any]) -> LogEntry | None:
        """A field whose value is unusable counts as unknown."""
        if "event" not in fields:
            return None
        kind = LoggedRequest if fields["event"] == "request" else Notice
        usable, has_bad_fields = {}, False
        for name, expected in _types(kind).items():
            if (value := fields.get(name)) is None:
                continue
            if isinstance(value, str):
                value = value[:1000].encode(errors="replace").decode()  # half a surrogate pair
            try:
                usable[name] = msgspec.convert(value, expected, strict=False)
            except _UNREADABLE:
                has_bad_fields = True
        try:
            entry = cast("LogEntry", msgspec.convert(usable, kind))
        except _UNREADABLE:
            return None
        self._account.lines_with_bad_fields += has_bad_fields
        return entry

    def _joined(self, stream: str, part: str, is_last: bool) -> str:
        self._hold(stream, part)
        if not is_last:
            raise _Unfinished
        return self.parts.pop(stream)

    def _hold(self, stream: str, part: str) -> None:
        held = self.parts.pop(stream, "")
        self.parts[stream] = held + part if len(held) < MAX_LINE else held


@functools.cache
def _types(kind: type[LogEntry]) -> dict[str, Any]:
    return {field.encode_name: field.type for field in msgspec.structs.fields(kind)}


def _text_as_json(start: re.Match[str]) -> str | None:
    """The `name=value` pairs from here to the end of the line, if it has nothing else."""
    pairs = start.string[start.end() :].rstrip()
    # Text has no closing brace to show that it is whole, but a request always gets this far.
    if start["event"] == "request" and " bytes_sent=" not in pairs:
        return None
    if '"' not in pairs and "[" not in pairs and "{" not in pairs:  # then every value is one word
        words = f"time={start['time']} event={start['event']}{pairs}"
        return '{"' + words.replace("=", '":"').replace(" ", '","') + '"}'
    fields, position = {"time": start["time"], "event": start["event"]}, 0
    while position < len(pairs):
        if (pair := _PAIR.match(pairs, position)) is None:
            return None
        try:
            word = pair[2]
            fields[pair[1]], position = (
                (word, pair.end()) if word else _decode_value(pairs, pair.end())
            )
        except _UNREADABLE:
            return None
    return json.dumps(fields)
