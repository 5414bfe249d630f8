"""A named pipe by which one process wakes another, so that nobody has to poll."""

import contextlib
import os
import threading
from collections.abc import Callable
from pathlib import Path

from .descriptors import Descriptor


def ring(path: Path) -> None:
    """A bell that is gone needs no ring, and a full one has been rung."""
    # Opened for reading too, or the owner's death could raise SIGPIPE here.
    with contextlib.suppress(OSError), Descriptor(path, os.O_RDWR | os.O_NONBLOCK) as pipe:
        os.write(pipe.number, b"!")


class Bell:
    def __init__(self, path: Path) -> None:
        path.unlink(missing_ok=True)
        os.mkfifo(path)
        self._reader = Descriptor(path, os.O_RDWR)
        try:
            self._writer = Descriptor(path, os.O_WRONLY | os.O_NONBLOCK)
        except OSError:
            self._reader.close()
            raise
        self._has_listener = False
        self._closed = False

    def is_at(self, path: Path) -> bool:
        return self._writer.is_at(path)

    def listen(self, wake: Callable[[], None]) -> None:
        if not self._has_listener:
            threading.Thread(
                target=self._relay, args=(wake,), name="admission-wake", daemon=True
            ).start()
            self._has_listener = True

    def close(self) -> None:
        self._closed = True
        with self._writer, contextlib.suppress(OSError):
            os.write(self._writer.number, b"!")
        if not self._has_listener:
            self._reader.close()

    def _relay(self, wake: Callable[[], None]) -> None:
        with self._reader:
            while os.read(self._reader.number, 1 << 16) and not self._closed:
                with contextlib.suppress(Exception):
                    wake()
