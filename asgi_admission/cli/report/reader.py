"""From the files named on the command line to entries, holding little of a file at a time."""

import contextlib
import gzip
import importlib.util
import io
import json
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO

import msgspec
from msgspec import Struct, field

from ..errors import CommandError
from .entry import Entry, parse_line

_LINES_BETWEEN_UPDATES = 4096


class InputAccount(Struct):
    lines: int = 0
    skipped_lines: int = 0
    lines_with_bad_fields: int = 0
    damaged_files: list[str] = field(default_factory=list)


class LogReader:
    def __init__(self, names: Sequence[str]) -> None:
        # A file that two patterns match is still read once.
        self._names = list({os.path.realpath(name): name for name in names}.values())
        self.account = InputAccount()

    @contextlib.contextmanager
    def entries(self) -> Iterator[Iterator[Entry]]:
        sizes = [_size(name) for name in self._names]
        with progress_bar(None if None in sizes else sum(filter(None, sizes))) as show_progress:
            yield self._read_all(sizes, show_progress)

    def _read_all(
        self, sizes: Sequence[int | None], show_progress: Callable[[int, int], None]
    ) -> Iterator[Entry]:
        earlier_bytes = 0
        for name, size in zip(self._names, sizes, strict=True):
            with _naming_the_file(name), _open(name) as file:
                for index, entry in enumerate(self._read(name, file)):
                    if index % _LINES_BETWEEN_UPDATES == 0:
                        position = file.tell() if size and not file.closed else 0
                        show_progress(earlier_bytes + position, self.account.lines)
                    self.account.lines += 1
                    if entry is None:
                        self.account.skipped_lines += 1
                    else:
                        self.account.lines_with_bad_fields += entry.has_bad_fields
                        yield entry
            earlier_bytes += size or 0

    def _read(self, name: str, file: BinaryIO) -> Iterator[Entry | None]:
        unwrapper = Unwrapper()
        try:
            for line in read_lines(file):
                if (whole := unwrapper.unwrap(line)) is not None:
                    yield parse_line(whole)
        except DamagedFile:
            self.account.damaged_files.append(name)
        yield from map(parse_line, unwrapper.unfinished())


def _size(name: str) -> int | None:
    """None for a pipe. A missing file is reported here, before any other is read."""
    if name == "-":
        return None
    with _naming_the_file(name):
        size = os.stat(name).st_size
    return size if os.path.isfile(name) else None


def _open(name: str) -> BinaryIO:
    return sys.stdin.buffer if name == "-" else open(name, "rb")


@contextlib.contextmanager
def _naming_the_file(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CommandError(f"cannot read {name}: {error.strerror or error}") from None


@contextlib.contextmanager
def progress_bar(total_bytes: int | None) -> Iterator[Callable[[int, int], None]]:
    """Gives a function to call with the bytes and the lines read so far."""
    if not sys.stderr.isatty() or importlib.util.find_spec("rich") is None:
        yield lambda _bytes, _lines: None
        return

    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

    from ..drawing import open_console

    columns = (BarColumn(), TaskProgressColumn(), "{task.fields[lines]:,} lines")
    with Progress(
        *("Reading", *columns, TimeRemainingColumn()),
        console=open_console(stderr=True),
        transient=True,
        refresh_per_second=4,
    ) as progress:
        task = progress.add_task("", total=total_bytes, lines=0)
        yield lambda done, lines: progress.update(task, completed=done, lines=lines)


MAX_LINE = 1 << 20  # far more than an entry takes
_GZIP = b"\x1f\x8b"
_OTHER_PACKINGS = {
    b"BZh9": "bzcat",
    b"\xfd7zX": "xzcat",
    b"\x28\xb5\x2f\xfd": "zstdcat",
    b"PK\x03\x04": "unzip -p",
    b"LPKS": "journalctl --file",
}


class DamagedFile(Exception):
    """A gzip file that is cut short or corrupt. The lines before that were good."""


def read_lines(file: BinaryIO) -> Iterator[str]:
    """Blank lines are left out, and one over `MAX_LINE` is given as an empty string."""
    stream: Any = file
    try:
        if stream.peek(2).startswith(_GZIP):
            stream = gzip.GzipFile(fileobj=stream)
        head = stream.peek(4)[:4]
        if unpacker := _OTHER_PACKINGS.get(head):
            raise OSError(
                f"it is neither text nor gzip. Pipe it in: {unpacker} FILE | ... report -"
            )
        # Rotation by truncating can leave zeros at the start, which are no sign of UTF-32.
        encoding = json.detect_encoding(head) if any(head) else "utf-8"
        with io.TextIOWrapper(stream, encoding, errors="replace") as text:
            yield from _one_to_a_line(_bounded_lines(text))
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise DamagedFile from error


def _bounded_lines(text: io.TextIOWrapper) -> Iterator[str]:
    while line := text.readline(MAX_LINE):
        if len(line) == MAX_LINE and not line.endswith("\n"):
            while (rest := text.readline(MAX_LINE)) and not rest.endswith("\n"):
                pass
            yield ""
        elif not (line := line.lstrip("\0\ufeff")).isspace() and line:
            yield line.removesuffix("\n")  # a space stays: the line may be part of a longer one


def _one_to_a_line(lines: Iterator[str]) -> Iterator[str]:
    """Joins each object of indented JSON, as `gcloud`, Grafana and `jq` write it, into one line.

    They may be in an array. One that is cut short, or over `MAX_LINE`, gives an empty string.
    """
    parts: list[str] = []
    margin = length = 0
    for line in lines:
        text = line.lstrip(" \t")
        indent = len(line) - len(text)
        if parts and indent > margin:
            if (length := length + len(text)) <= MAX_LINE:
                parts.append(text)
            continue
        if parts:
            is_closed = text.rstrip() in ("}", "},")
            yield "".join(parts) + "}" if is_closed and length <= MAX_LINE else ""
            parts = []
            if is_closed:
                continue
        if text.rstrip() == "{":
            parts, margin, length = ["{"], indent, 0
        elif text.startswith('{"') and text.endswith("},"):
            yield text.removesuffix(",")
        elif text.rstrip() not in ("[", "]"):
            yield text
    if parts:
        yield ""


_CRI = re.compile(r"\d{4}-\d\d-\d\dT\S{8,40} (stdout|stderr) ([PF])(?: |$)")
_OUR_START = re.compile(r'\{"time":"[^"]*","event":')
# Where runtimes, shippers and log services put a line, as text or parsed. Other keys are not
# searched, since a logged prompt may quote an entry.
_PAYLOAD_KEYS = (
    *("jsonPayload", "textPayload"),  # Google Cloud Logging
    "line",  # Loki
    *("_source", "result", "_raw", "_msg"),  # Elasticsearch, Splunk, VictoriaLogs
    *("@message", "LogMessage", "body"),  # CloudWatch, Azure Monitor, OpenTelemetry
    *("log", "MESSAGE", "message", "msg"),
    "attributes",  # Datadog
)
_DOCKER_KEYS = {"log", "stream", "time", "attrs"}
_MAX_LAYERS = 4


class Unwrapper:
    """Takes one file's lines out of what a runtime, a shipper or a log service put around them.

    Container runtimes split a long line, and its parts are joined here. A plain prefix, such as
    vLLM's or syslog's, stays on: the parser looks past it.
    """

    def __init__(self) -> None:
        self._parts: dict[str, list[str]] = {}
        self._lengths: dict[str, int] = {}

    def unwrap(self, line: str) -> str | None:
        """None while the rest of the line is still to come."""
        whole: str | None = line
        for _ in range(_MAX_LAYERS):
            if whole is None or _OUR_START.match(whole):
                break
            if cri := _CRI.match(whole):
                whole = self._join(cri[1], whole[cri.end() :], is_last=cri[2] == "F")
                continue
            if (payload := _payload(wrapper := _as_object(whole))) is None:
                break
            stream = wrapper.get("stream")
            # Log shippers use Docker's key too, but add their own and drop the newline.
            if stream in ("stdout", "stderr") and wrapper.keys() <= _DOCKER_KEYS:
                whole = self._join(f"docker {stream}", payload, is_last=payload.endswith("\n"))
            else:
                whole = payload
        return whole

    def unfinished(self) -> list[str]:
        return ["".join(parts) for parts in self._parts.values()]

    def _join(self, stream: str, part: str, *, is_last: bool) -> str | None:
        parts = self._parts.setdefault(stream, [])
        length = self._lengths[stream] = self._lengths.get(stream, 0) + len(part)
        if length > MAX_LINE:
            parts.clear()
        elif part:
            parts.append(part)
        if not is_last:
            return None
        del self._parts[stream], self._lengths[stream]
        return "".join(parts)


def _as_object(line: str) -> dict[str, Any]:
    if not line.startswith("{"):
        return {}
    try:
        return msgspec.json.decode(line, type=dict)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return {}


def _payload(wrapper: dict[str, Any]) -> str | None:
    if isinstance(wrapper.get("event"), str) and "time" in wrapper:
        return None  # ours: a warning has a `message` of its own
    parsed = None
    for key in _PAYLOAD_KEYS:
        payload = wrapper.get(key)
        if isinstance(payload, str):
            return payload
        if isinstance(payload, list):  # journald's form for a line with colours in it
            with contextlib.suppress(TypeError, ValueError):
                return bytes(payload).decode(errors="replace")
        elif isinstance(payload, dict) and (parsed is None or "event" in payload):
            parsed = payload
            if "event" in payload:
                break
    if parsed is None:
        return None
    # Google Cloud Logging moves an entry's `time` out, to its own `timestamp`.
    time = {"time": wrapper["timestamp"]} if "timestamp" in wrapper else {}
    return msgspec.json.encode(time | parsed).decode()
