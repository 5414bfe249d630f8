"""The log. Entries wait in a bounded buffer, and a thread writes them.

Both formats are pure ASCII, so no client's text can break a line, forge one or steer a terminal.
"""

import atexit
import contextlib
import functools
import json
import os
import re
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Mapping

import msgspec

from .record import Record
from .sinks import LogLine, Sink, StandardStream

Fields = Mapping[str, object] | Record

_PLAIN = re.compile(r"[\w./:@+-]+", re.ASCII)
_escaped = json.JSONEncoder(separators=(",", ":"), default=str).encode


def in_ascii(encoded: bytes) -> str:
    """For msgspec's JSON, which escapes too little to be safe on a terminal."""
    text = encoded.decode()
    if text.isascii() and "\x7f" not in text:
        return text
    return re.sub("[^\0-~]+", lambda run: _escaped(run[0])[1:-1], text)


def as_json(time: str, event: str, fields: Fields) -> str:
    if isinstance(fields, Record):  # msgspec takes a tenth of the time
        try:
            line = in_ascii(msgspec.json.encode(fields))
            return f'{{"time":"{time}","event":"{event}",{line[1:]}'
        except UnicodeEncodeError:  # half of a surrogate pair
            pass
    return _escaped({"time": time, "event": event, **_as_mapping(fields)})


def as_text(time: str, event: str, fields: Fields) -> str:
    """The time, the event, then `name=value` for each field that is known."""
    pairs = (
        f"{name}={value if isinstance(value, str) and _PLAIN.fullmatch(value) else _escaped(value)}"
        for name, value in _as_mapping(fields).items()
        if value is not None
    )
    return " ".join((time, event, *pairs))


def _as_mapping(fields: Fields) -> Mapping[str, object]:
    return msgspec.to_builtins(fields) if isinstance(fields, Record) else fields


FORMATS: dict[str, Callable[[str, str, Fields], str]] = {"json": as_json, "text": as_text}


MAX_WAITING = 10_000
FLUSH_SECONDS = 2
_GATHER_SECONDS = 0.05  # waking a thread for each line would cost more than the line
_BATCH = 256
_MAX_WARNING_KINDS = 256

_Item = tuple[float, str, Fields]
_logs: weakref.WeakSet["Log"] = weakref.WeakSet()


class Log:
    def __init__(self, sink: Sink, log_format: str = "json") -> None:
        self._sink = sink
        self._format = FORMATS[log_format]
        self._warned: set[str] = set()
        self._failing = False
        self._reset()
        _logs.add(self)

    def _reset(self) -> None:
        self.dropped = self._reported_drops = 0
        self._changed = threading.Condition()
        self._waiting: deque[_Item] = deque()  # each stays until it has been written
        self._has_thread = self._awake = False

    def emit(self, event: str, fields: Fields) -> None:
        """Never blocks. Any thread may call it."""
        if len(self._waiting) >= MAX_WAITING:
            with self._changed:
                self.dropped += 1
            return
        self._waiting.append((time.time(), event, fields))
        if not self._awake:
            self._wake()

    def warn(
        self, code: str, message: str, error: BaseException | None = None, on_stderr: bool = False
    ) -> None:
        """Once for each kind. Of an error only the class is given: its text may hold a prompt."""
        error_type = error and type(error).__name__
        kind = f"{code} {error_type} {message}"
        if kind not in self._warned and len(self._warned) < _MAX_WARNING_KINDS:
            self._warned.add(kind)
            self.emit("warning", {"code": code, "message": message, "error_type": error_type})
            if on_stderr and not self._sink.is_stderr:
                tell_operator(message)

    def warn_again(self, code: str, message: str) -> None:
        """Each time, for what an operator has just done."""
        self.emit("warning", {"code": code, "message": message, "error_type": None})

    def flush(self, timeout: float = FLUSH_SECONDS) -> bool:
        """Blocks until all is written, or for the timeout."""
        with self._changed:
            if self._waiting:
                self._changed.notify_all()
            return self._changed.wait_for(lambda: not self._waiting, timeout)

    def _wake(self) -> None:
        with self._changed:
            if not self._has_thread:
                with contextlib.suppress(RuntimeError):  # out of threads: the next line tries
                    threading.Thread(target=self._run, name="admission-log", daemon=True).start()
                    self._has_thread = True
            self._awake = self._has_thread
            self._changed.notify_all()

    def _run(self) -> None:
        while self._wait_for_lines():
            count = min(len(self._waiting), _BATCH)
            lost = self._write([self._waiting[place] for place in range(count)])
            with self._changed:
                self.dropped += lost
            if not lost and self.dropped > self._reported_drops:
                self._report_drops()
            with self._changed:
                for _ in range(count):
                    self._waiting.popleft()
                self._changed.notify_all()
                if count < _BATCH:
                    self._changed.wait(_GATHER_SECONDS)

    def _wait_for_lines(self) -> bool:
        with self._changed:
            self._awake = False
            has_lines = bool(self._waiting)  # else the thread ends, so that no app leaves one
            self._has_thread = self._awake = has_lines
            return has_lines

    def _report_drops(self) -> None:
        dropped = self.dropped
        fields = {
            "code": "log_lines_dropped",
            "message": "Log lines were lost.",
            "error_type": None,
            "dropped": dropped - self._reported_drops,
        }
        if not self._write([(time.time(), "warning", fields)]):
            self._reported_drops = dropped

    def _write(self, items: list[_Item]) -> int:
        """Returns how many were lost."""
        lines: deque[LogLine] = deque()
        try:
            lines += [(event, self._format(_stamp(at), event, what)) for at, event, what in items]
            self._sink.write(lines)
        except Exception as error:
            if not self._failing:
                tell_operator(f"cannot write the log ({error}); lost lines are being counted")
            self._failing = True
            return len(lines) or len(items)
        self._failing = False
        return 0

    def _at_exit(self) -> None:
        if self.flush() and (unreported := self.dropped - self._reported_drops):
            tell_operator(f"{unreported} log lines were lost")

    def __del__(self) -> None:
        self._sink.close()


def _stamp(at: float) -> str:
    return f"{_second(int(at))}.{int(at % 1 * 1000):03}Z"


@functools.lru_cache(1)
def _second(at: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(at))


def tell_operator(message: str) -> None:
    """On stderr, wherever the log goes. It may block."""
    with contextlib.suppress(Exception):
        StandardStream("stderr").write(deque([("", f"asgi-admission: {message}")]))


@atexit.register
def _flush_all() -> None:
    for log in list(_logs):
        log._at_exit()


def _forget_the_parents_threads() -> None:
    for log in _logs:
        log._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_the_parents_threads)
