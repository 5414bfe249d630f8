"""Where lines go. A sink is called from the log's thread, so it may block and it may raise."""

import errno
import logging
import math
import os
import select
import stat
import sys
from collections import deque
from typing import Protocol

LogLine = tuple[str, str]  # its event, and its text
_ATOMIC_BYTES = getattr(select, "PIPE_BUF", 512)


class Sink(Protocol):
    is_stderr: bool

    def write(self, lines: deque[LogLine]) -> None:
        """Takes each line out once it is written."""

    def close(self) -> None:
        """Let go of what is open. A later write opens it again."""


class _Descriptor:
    """No line is split between writes, which keeps the lines of several workers whole."""

    is_stderr = _torn = False

    def _write_to(self, descriptor: int, lines: deque[LogLine]) -> None:
        # Only a pipe splits a long write, and each write hands the interpreter's lock around.
        is_file = len(lines) > 1 and stat.S_ISREG(os.fstat(descriptor).st_mode)
        while lines:
            # After a disk has filled up in mid-line, the next line must not be glued to the stump.
            mend = b"\n" * self._torn
            rest = _first_group(lines, math.inf if is_file else _ATOMIC_BYTES)
            while rest:
                try:
                    written = os.write(descriptor, mend + rest) - len(mend)
                except BlockingIOError:
                    select.select((), (descriptor,), ())
                    continue
                mend, done, rest = b"", rest[:written], rest[written:]
                self._torn = bool(done) and not done.endswith(b"\n")
                for _ in range(min(done.count(b"\n"), len(lines))):
                    lines.popleft()


def _first_group(lines: deque[LogLine], limit: float) -> bytes:
    group: list[str] = []
    size = 0
    for _, text in lines:
        size += len(text) + 1
        if group and size > limit:
            break
        group.append(text)
    return "\n".join((*group, "")).encode()


class StandardStream(_Descriptor):
    def __init__(self, name: str) -> None:
        self._name, self.is_stderr = name, name == "stderr"

    def write(self, lines: deque[LogLine]) -> None:
        stream = getattr(sys, self._name)
        try:
            # Not `stream.write`: vLLM replaces that with one that prefixes every line.
            descriptor = stream.fileno()
        except (AttributeError, ValueError, OSError):
            stream.write("".join(text + "\n" for _, text in lines))
            stream.flush()
            lines.clear()
        else:
            self._write_to(descriptor, lines)

    def close(self) -> None:
        pass


class File(_Descriptor):
    def __init__(self, path: str) -> None:
        self._path = os.path.abspath(os.path.expanduser(path))
        self._descriptor: int | None = None
        try:
            self._open()  # so that a bad path stops the start-up
        except OSError as error:
            if error.errno != errno.ENXIO:  # a named pipe that has no reader yet
                raise
        else:
            if os.path.isfile(self._path):  # a pipe's reader would take a close for the end
                self.close()

    def write(self, lines: deque[LogLine]) -> None:
        if self._descriptor is not None and self._rotated(self._descriptor):
            self.close()
        self._write_to(self._open() if self._descriptor is None else self._descriptor, lines)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def _open(self) -> int:
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_NONBLOCK", 0)
        self._descriptor = os.open(self._path, flags, 0o644)
        return self._descriptor

    def _rotated(self, descriptor: int) -> bool:
        try:
            return not os.path.samestat(os.stat(self._path), os.fstat(descriptor))
        except FileNotFoundError:
            return True


class Logger:
    is_stderr = False

    def __init__(self) -> None:
        self._logger = logging.getLogger("asgi_admission")
        if self._logger.level == logging.NOTSET:  # the root's level would hide every line
            self._logger.setLevel(logging.INFO)

    def write(self, lines: deque[LogLine]) -> None:
        if not self._logger.hasHandlers():
            StandardStream("stderr").write(lines)
        while lines:
            event, text = lines[0]
            level = logging.WARNING if event in ("warning", "stalled") else logging.INFO
            self._logger.log(level, "%s", text)
            lines.popleft()

    def close(self) -> None:
        pass


def open_sink(target: str) -> Sink:
    if target in ("stderr", "stdout"):
        return StandardStream(target)
    return Logger() if target == "logging" else File(target)
