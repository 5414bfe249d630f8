"""What the API processes of one server tell each other, through a small mapped file.

Each process writes its own slot and reads all. The file has a name only until the last of them
has stopped; a server that is killed leaves its 16 kB behind.
"""

import contextlib
import ctypes
import enum
import mmap
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .hooks import now


class Waiting(NamedTuple):
    """Our waiters, as the engine would have counted them."""

    sequences: int = 0
    prompt_tokens: int = 0


class Sleep(enum.IntEnum):
    AWAKE = 0
    FALLING_ASLEEP = 1
    ASLEEP = 2  # until somebody wakes it
    BEING_EVICTED = 3
    EVICTED = 4  # until a request comes and its memory is free


class _Slot(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in ("pid", "progress", *Waiting._fields)]


class ServerState(ctypes.Structure):
    """Of this process alone, unless it was made by `shared`."""

    _fields_ = [
        ("sleep", ctypes.c_int64),
        ("sleep_since", ctypes.c_double),
        ("memory_to_wake", ctypes.c_int64),  # in bytes; 0 if that could not be measured
        ("cache_resets", ctypes.c_int64),
        ("_all_slots", _Slot * 511),
    ]
    path: Path | None = None

    def __init__(self) -> None:
        self.own = _Slot(os.getpid())
        self._slots = [self.own]

    @classmethod
    def shared(cls) -> "ServerState":
        """With the other children of this process's parent."""
        import psutil

        parent = psutil.Process(os.getppid())
        name = f"asgi-admission-server-{parent.pid}-{round(parent.create_time())}"
        with _locked(path := Path(tempfile.gettempdir(), name)) as descriptor:
            os.ftruncate(descriptor, ctypes.sizeof(cls))
            state = cls.from_buffer(mmap.mmap(descriptor, 0))
            state.path, state._slots = path, list(state._all_slots)
            state.own = next(slot for slot in state._slots if not _is_alive(slot.pid))
            state.set_waiting(Waiting())
            state.own.pid = os.getpid()
        return state

    def leave(self) -> None:
        self.own.pid = 0
        if self.path is not None:
            with contextlib.suppress(OSError), _locked(self.path):
                if not any(_is_alive(slot.pid) for slot in self._slots):
                    self.path.unlink()

    def set_waiting(self, waiting: Waiting) -> None:
        self.own.sequences, self.own.prompt_tokens = waiting

    def all_waiting(self) -> Waiting:
        alive = [slot for slot in self._slots if _is_alive(slot.pid)]
        return Waiting(sum(s.sequences for s in alive), sum(s.prompt_tokens for s in alive))

    def all_progress(self) -> int:
        """With that of processes that have gone, so that it never falls."""
        return sum(slot.progress for slot in self._slots)

    def set_sleep(self, sleep: Sleep) -> None:
        self.sleep_since, self.sleep = now(), sleep


def _is_alive(pid: int) -> bool:
    if pid:
        with contextlib.suppress(OSError):  # a stranger who has been given its PID refuses too
            os.kill(pid, 0)
            return True
    return False


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[int]:
    import fcntl

    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        if os.fstat(descriptor).st_uid != os.geteuid():
            raise PermissionError(f"{path} belongs to another user")
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        try:
            yield descriptor
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a mapping keeps a copy of the descriptor open
    finally:
        os.close(descriptor)
