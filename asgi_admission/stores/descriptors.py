"""File descriptors that a forked child closes, so that it cannot keep a dead parent's locks."""

import fcntl
import os
import threading
from pathlib import Path

_open: set["Descriptor"] = set()
# No fork may fall between opening a file and noting it.
_fork_guard = threading.RLock()


class Descriptor:
    def __init__(self, path: Path, flags: int) -> None:
        with _fork_guard:
            self.number = os.open(path, flags | os.O_NOFOLLOW, 0o666)
            _open.add(self)

    def __enter__(self) -> "Descriptor":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def is_open(self) -> bool:
        return self in _open

    def try_lock(self, kind: int = fcntl.LOCK_EX) -> bool:
        """The lock lasts until `close`, or the death of the process."""
        try:
            fcntl.flock(self.number, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def is_at(self, path: Path) -> bool:
        try:
            return self.is_open and os.path.samestat(os.fstat(self.number), path.stat())
        except FileNotFoundError:
            return False

    def read_all(self) -> bytes:
        size = 1 << 14
        while len(content := os.pread(self.number, size, 0)) == size:
            size *= 4
        return content

    def overwrite(self, content: bytes) -> None:
        written = 0
        while written < len(content):
            written += os.pwrite(self.number, content[written:], written)
        os.ftruncate(self.number, written)

    def close(self) -> None:
        with _fork_guard:
            if self.is_open:
                _open.remove(self)
                number, self.number = self.number, -1
                os.close(number)


def _close_in_child() -> None:
    try:
        for descriptor in list(_open):
            descriptor.close()
    finally:
        _fork_guard.release()


os.register_at_fork(
    before=_fork_guard.acquire, after_in_parent=_fork_guard.release, after_in_child=_close_in_child
)
