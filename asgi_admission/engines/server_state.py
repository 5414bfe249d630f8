"""What the API processes of one server tell each other, through a small mapped file.

Each process writes its own slot and reads all. The file has a name only until the last of them
has stopped; a server that is killed leaves its 16 kB behind.
"""

import contextlib
import enum
import mmap
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_PID, _SEQUENCES, _PROMPT_TOKENS, _PROGRESS = range(4)
_WORDS_IN_SLOT = 4
_SLEEP, _SLEEP_SINCE_MS, _MEMORY_TO_WAKE, _CACHE_RESETS = range(4)  # the first slot is the server's
_SIZE = 512 * _WORDS_IN_SLOT * 8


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


class ServerState:
    """Until `share`, it is of this process alone."""

    def __init__(self) -> None:
        self._words = memoryview(bytearray(2 * _WORDS_IN_SLOT * 8)).cast("q")
        self._mine = _WORDS_IN_SLOT
        self._words[self._mine + _PID] = os.getpid()
        self._path: Path | None = None

    def share(self) -> None:
        """With the other children of this process's parent."""
        import psutil

        parent = psutil.Process(os.getppid())
        name = f"asgi-admission-server-{parent.pid}-{round(parent.create_time())}"
        path = Path(tempfile.gettempdir(), name)
        with _locked(path) as descriptor:
            os.ftruncate(descriptor, _SIZE)
            words = memoryview(mmap.mmap(descriptor, _SIZE)).cast("q")
            mine = next(slot for slot in _slots(words) if not _is_alive(words[slot + _PID]))
            words[mine + _SEQUENCES] = words[mine + _PROMPT_TOKENS] = 0
            words[mine + _PID] = os.getpid()
        self._words, self._mine, self._path = words, mine, path

    @property
    def is_shared(self) -> bool:
        return self._path is not None

    def leave(self) -> None:
        self._words[self._mine + _PID] = 0
        if self._path is not None:
            with contextlib.suppress(OSError), _locked(self._path):
                if not self._slots_in_use():
                    self._path.unlink()

    def set_waiting(self, waiting: Waiting) -> None:
        self._words[self._mine + _SEQUENCES], self._words[self._mine + _PROMPT_TOKENS] = waiting

    def all_waiting(self) -> Waiting:
        slots = self._slots_in_use()
        return Waiting(
            sum(self._words[slot + _SEQUENCES] for slot in slots),
            sum(self._words[slot + _PROMPT_TOKENS] for slot in slots),
        )

    def add_progress(self, amount: int) -> None:
        self._words[self._mine + _PROGRESS] += amount

    def all_progress(self) -> int:
        """With that of processes that have gone, so that it never falls."""
        return sum(self._words[slot + _PROGRESS] for slot in _slots(self._words))

    @property
    def sleep(self) -> Sleep:
        return Sleep(self._words[_SLEEP])

    @property
    def sleep_since(self) -> float:
        return self._words[_SLEEP_SINCE_MS] / 1000

    def set_sleep(self, sleep: Sleep, now: float) -> None:
        self._words[_SLEEP_SINCE_MS], self._words[_SLEEP] = int(now * 1000), sleep

    @property
    def memory_to_wake(self) -> int:
        """In bytes; 0 if that could not be measured."""
        return self._words[_MEMORY_TO_WAKE]

    @memory_to_wake.setter
    def memory_to_wake(self, size: int) -> None:
        self._words[_MEMORY_TO_WAKE] = size

    @property
    def cache_resets(self) -> int:
        return self._words[_CACHE_RESETS]

    def count_cache_reset(self) -> None:
        self._words[_CACHE_RESETS] += 1

    def _slots_in_use(self) -> list[int]:
        return [slot for slot in _slots(self._words) if _is_alive(self._words[slot + _PID])]


def _slots(words: memoryview) -> range:
    return range(_WORDS_IN_SLOT, len(words), _WORDS_IN_SLOT)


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
