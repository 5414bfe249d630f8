"""The log. Entries wait in a bounded buffer, and a thread writes them."""

import atexit
import contextlib
import logging
import os
import threading
import time
import weakref
from collections import deque
from datetime import datetime, timezone

from .formats import FORMATS, Entry
from .sinks import Logger, Sink, StandardStream

MAX_WAITING = 10_000
_IDLE_SECONDS = 5
FLUSH_SECONDS = 2
_MAX_WARNING_KINDS = 256

_Item = tuple[float, str, Entry]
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
        self._changed = threading.Condition()
        self._waiting: deque[_Item] = deque()
        self._unwritten = 0
        self._dropped = 0
        self._has_thread = False

    def emit(self, event: str, fields: Entry) -> None:
        """Never blocks. Any thread may call it."""
        with self._changed:
            if self._unwritten >= MAX_WAITING:
                self._dropped += 1
                return
            self._waiting.append((time.time(), event, fields))
            self._unwritten += 1
            self._changed.notify_all()
            if not self._has_thread:
                with contextlib.suppress(RuntimeError):  # out of threads: the next line tries
                    threading.Thread(target=self._run, name="admission-log", daemon=True).start()
                    self._has_thread = True

    def warn(self, code: str, message: str, error: BaseException | None = None) -> None:
        """Once for each kind. Of an error only the class is given: its text may hold a prompt."""
        error_type = error and type(error).__name__
        kind = f"{code} {error_type} {message}"
        if kind not in self._warned and len(self._warned) < _MAX_WARNING_KINDS:
            self._warned.add(kind)
            self.emit("warning", {"code": code, "message": message, "error_type": error_type})

    def flush(self, timeout: float = FLUSH_SECONDS) -> bool:
        """Blocks until all is written, or for the timeout."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._unwritten, timeout)

    def _run(self) -> None:
        while True:
            with self._changed:
                if not self._changed.wait_for(lambda: self._waiting, _IDLE_SECONDS):
                    self._has_thread = False
                    return
                batch, self._waiting = self._waiting, deque()
            for item in batch:
                written = self._write(*item)
                with self._changed:
                    self._dropped += not written
                if written and self._dropped:
                    self._report_dropped()
                with self._changed:
                    self._unwritten -= 1
                    if not self._unwritten:
                        self._changed.notify_all()

    def _report_dropped(self) -> None:
        dropped = self._dropped
        fields = {
            "code": "log_lines_dropped",
            "message": "Log lines were lost.",
            "error_type": None,
        }
        if self._write(time.time(), "warning", {**fields, "dropped": dropped}):
            with self._changed:
                self._dropped -= dropped

    def _write(self, when: float, event: str, fields: Entry) -> bool:
        stamp = datetime.fromtimestamp(when, timezone.utc).isoformat(timespec="milliseconds")
        try:
            line = self._format({"time": stamp.replace("+00:00", "Z"), "event": event, **fields})
            if isinstance(self._sink, Logger) and event in ("warning", "stalled"):
                self._sink.write(line, logging.WARNING)
            else:
                self._sink.write(line)
        except Exception as error:
            if not self._failing:
                tell_operator(f"cannot write the log ({error}); lost lines are being counted")
            self._failing = True
            return False
        self._failing = False
        return True

    def _at_exit(self) -> None:
        if self.flush() and self._dropped:
            tell_operator(f"{self._dropped} log lines were lost")

    def __del__(self) -> None:
        self._sink.close()


def tell_operator(message: str) -> None:
    """On stderr, wherever the log goes. It may block."""
    with contextlib.suppress(Exception):
        StandardStream("stderr").write(f"asgi-admission: {message}")


@atexit.register
def _flush_all() -> None:
    for log in list(_logs):
        log._at_exit()


def _forget_the_parents_threads() -> None:
    for log in _logs:
        log._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_the_parents_threads)
