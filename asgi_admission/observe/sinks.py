"""Where lines go. A sink is called from the log's thread, so it may block and it may raise."""

import errno
import logging
import os
import select
import sys
from typing import Protocol


class Sink(Protocol):
    def write(self, line: str) -> None: ...

    def close(self) -> None:
        """Let go of what is open. A later write opens it again."""


class _Descriptor:
    """One `write` for each line, which keeps the lines of several workers whole."""

    _torn = False

    def _write_to(self, descriptor: int, line: str) -> None:
        # After a disk has filled up in mid-line, the next line must not be glued to that stump.
        rest = ("\n" * self._torn + line + "\n").encode()
        while rest:
            try:
                written = os.write(descriptor, rest)
            except BlockingIOError:
                select.select((), (descriptor,), ())
                continue
            self._torn = not rest[:written].endswith(b"\n")
            rest = rest[written:]


class StandardStream(_Descriptor):
    def __init__(self, name: str) -> None:
        self._name = name

    def write(self, line: str) -> None:
        stream = getattr(sys, self._name)
        try:
            # Not `stream.write`: vLLM replaces that with one that prefixes every line.
            descriptor = stream.fileno()
        except (AttributeError, ValueError, OSError):
            stream.write(line + "\n")
            stream.flush()
        else:
            self._write_to(descriptor, line)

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

    def write(self, line: str) -> None:
        if self._descriptor is not None and self._rotated(self._descriptor):
            self.close()
        self._write_to(self._open() if self._descriptor is None else self._descriptor, line)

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
    def __init__(self) -> None:
        self._logger = logging.getLogger("asgi_admission")
        if self._logger.level == logging.NOTSET:  # the root's level would hide every line
            self._logger.setLevel(logging.INFO)

    def write(self, line: str, level: int = logging.INFO) -> None:
        if self._logger.hasHandlers():
            self._logger.log(level, "%s", line)
        else:
            StandardStream("stderr").write(line)

    def close(self) -> None:
        pass


def open_sink(target: str) -> Sink:
    if target in ("stderr", "stdout"):
        return StandardStream(target)
    return Logger() if target == "logging" else File(target)
