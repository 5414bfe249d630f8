"""Limits shared through a directory of one machine.

Each process keeps its own record locked for as long as it lives, so the kernel says who is dead.
Records and quotas are used only under one mutex. Notes and reports are files of their own,
which are replaced whole and need no mutex.
"""

import contextlib
import fcntl
import io
import os
import re
import struct
import threading
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from .base import Census, Change, Forgotten, Membership, Receipt, SharedClaim, Store, digest
from .records import Ledger, ProcessRecord, decode, encode

MUTEX = "admission.mutex"
EVICTION_TURN = "admission.eviction"
QUOTAS = "admission.quotas"
SECRET = "admission.secret"
# A process's bell is a named pipe, by which the others wake it.
_KINDS = ("record", "bell", "note", "report", "draft")
_FILE_OF_PROCESS = re.compile(rf"admission-(.+)\.({'|'.join(_KINDS)})")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.0001, 0.002


_open: set["Descriptor"] = set()
# No fork may fall between opening a file and noting it.
_fork_guard = threading.RLock()


class Descriptor(io.FileIO):
    """An open file that a forked child closes, so that it cannot keep a dead parent's locks."""

    def __init__(self, path: Path, flags: int) -> None:
        self.path, flags = path, flags | os.O_NOFOLLOW
        with _fork_guard:
            super().__init__(path, "r+", opener=lambda *_: os.open(path, flags, 0o666))
            _open.add(self)

    def try_lock(self, kind: int = fcntl.LOCK_EX) -> bool:
        """The lock lasts until `close`, or the death of the process."""
        try:
            fcntl.flock(self, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def is_at_its_path(self) -> bool:
        try:
            return not self.closed and os.path.samestat(os.fstat(self.fileno()), self.path.stat())
        except FileNotFoundError:
            return False

    def overwrite(self, content: bytes) -> None:
        written = 0
        while written < len(content):
            written += os.pwrite(self.fileno(), content[written:], written)
        self.truncate(written)

    def close(self) -> None:
        with _fork_guard:
            _open.discard(self)
            super().close()


def _close_in_child() -> None:
    try:
        for descriptor in list(_open):
            descriptor.close()
    finally:
        _fork_guard.release()


os.register_at_fork(
    before=_fork_guard.acquire, after_in_parent=_fork_guard.release, after_in_child=_close_in_child
)


def _open_bell(path: Path) -> Descriptor:
    """For reading too, or the owner's death could raise SIGPIPE here. A write to a full one is
    lost, and its reader wakes anyway."""
    return Descriptor(path, os.O_RDWR | os.O_NONBLOCK)


def _ring(bells: Iterable[Path]) -> None:
    for path in bells:
        with contextlib.suppress(OSError), _open_bell(path) as bell:
            bell.write(b"!")


class _OwnFiles(NamedTuple):
    record: Descriptor  # locked
    bell: Descriptor

    def are_there(self) -> bool:
        return self.record.is_at_its_path() and self.bell.is_at_its_path()

    def close(self) -> None:
        if not self.bell.closed:
            self.bell.write(b"!")  # or our listener would wait at this one for ever
        self.record.close()
        self.bell.close()


class QuotaFiles:
    """A file for each tenant whose bucket is not full. The caller holds the store's mutex."""

    # The level, when that was, and when it will be full. One small write, which no kill can tear.
    _BUCKET = struct.Struct("<ddd")

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._unchecked: list[Path] = []

    def charge(self, tenant: str, tokens: int, per_minute: int) -> tuple[bool, float]:
        path, now = self._directory / digest(tenant), time.monotonic()
        level = self._level(path, per_minute, now)
        if level < min(tokens, per_minute):
            return False, level
        self._set_level(path, level - tokens, per_minute, now)
        return True, level - tokens

    def refund(self, tenant: str, tokens: int, per_minute: int) -> None:
        path, now = self._directory / digest(tenant), time.monotonic()
        self._set_level(path, self._level(path, per_minute, now) + tokens, per_minute, now)

    def remove_full(self, at_most: int) -> None:
        """Looks at a few files, and goes on from there the next time."""
        self._unchecked = self._unchecked or list(self._directory.glob("[0-9a-f]" * 32))
        for _ in range(min(at_most, len(self._unchecked))):
            with contextlib.suppress(OSError):
                if self._read(path := self._unchecked.pop(), time.monotonic()) is None:
                    path.unlink()

    def _level(self, path: Path, size: int, now: float) -> float:
        level, at = self._read(path, now) or (size, now)
        return min(size, level + (now - at) * size / 60)

    def _read(self, path: Path, now: float) -> tuple[float, float] | None:
        try:
            with Descriptor(path, os.O_RDONLY) as file:
                level, at, full_at = self._BUCKET.unpack(file.read())
        except (FileNotFoundError, struct.error):  # its maker may have died before it wrote
            return None
        # A time in the future is from before the machine restarted.
        return (level, at) if at <= now < full_at else None

    def _set_level(self, path: Path, level: float, size: int, now: float) -> None:
        if level >= size:
            path.unlink(missing_ok=True)
            return
        self._directory.mkdir(exist_ok=True)
        with Descriptor(path, os.O_WRONLY | os.O_CREAT) as file:
            file.overwrite(self._BUCKET.pack(level, now, now + (size - level) * 60 / size))


def prepare(directory: Path) -> None:
    """Makes the directory, and raises OSError if it cannot hold what the store puts there."""
    directory.mkdir(0o700, parents=True, exist_ok=True)
    probe = directory / f"admission-{uuid.uuid4().hex}.bell"
    os.mkfifo(probe)
    probe.unlink(missing_ok=True)


class FileStore(Store):
    name = "file"
    shares_memory = True

    def __init__(self, directory: Path, membership: Membership) -> None:
        super().__init__(membership)
        self._directory, self._process = directory, membership.process
        self._ledger = Ledger(membership.pool)
        self._quotas = QuotaFiles(directory / QUOTAS)
        self._own: _OwnFiles | None = None
        self._threads_lock = threading.Lock()  # so that our own threads need not poll the mutex

    def join(self, held: Sequence[SharedClaim]) -> None:
        self._directory.mkdir(0o700, parents=True, exist_ok=True)
        with self._mutex():
            others = self._sweep_and_read()
            own = self._own if self._own and self._own.are_there() else self._make_files()
            # What is promised stays promised, until the next change says otherwise.
            self._ledger = Ledger(self.membership.pool, self._ledger.record.memory)
            self._ledger.apply(Change(register=held), others.values(), time.monotonic())
            try:
                own.record.overwrite(encode(self._ledger.record))
            except BaseException:
                own.record.close()  # half a record must not pass for a live one
                raise
        self._wake_waiting(others)

    def settle(self, change: Change) -> Receipt:
        with self._mutex():
            file, others = self._own_record(), self._sweep_and_read()
            answer = self._ledger.apply(change, others.values(), time.monotonic())
            for refund in change.refunds:
                self._quotas.refund(*refund)
            file.overwrite(encode(self._ledger.record))
        if self._ledger.has_freed:
            self._wake_waiting(others)
        return answer

    def beat(
        self, held: Sequence[SharedClaim], note: bytes, report: bytes | None
    ) -> Sequence[bytes]:
        # The lock on the record keeps all its permits: there is nothing to renew.
        with self._mutex():
            self._own_record()
            pool = self._rest_of_pool()
            self._quotas.remove_full(at_most=32)
        self._post("note", note)
        if report is not None:
            self._post("report", report)
        return [self._posted(process, "note") for process in pool]

    def charge(self, tenant: str, tokens: int, per_minute: int) -> tuple[bool, float]:
        with self._mutex():
            self._quotas.remove_full(at_most=2)  # faster than new tenants can add files
            return self._quotas.charge(tenant, tokens, per_minute)

    def agree_on_secret(self, proposal: bytes) -> bytes:
        with self._mutex(), Descriptor(self._directory / SECRET, os.O_RDWR | os.O_CREAT) as file:
            if not (secret := file.read()):
                file.overwrite(proposal)
            return secret or proposal

    def census(self) -> Census:
        with self._mutex():
            pool = self._rest_of_pool()
            ours = [self._ledger.record] if self._own and self._own.are_there() else []
            permits = sum(record.permits for record in (*pool.values(), *ours))
            tokens = sum(record.tokens for record in (*pool.values(), *ours))
        reports = (self._posted(process, "report") for process in pool)
        return Census(permits, tokens, [report for report in reports if report])

    @contextlib.contextmanager
    def eviction_turn(self) -> Iterator[bool]:
        with contextlib.ExitStack() as stack:
            try:
                turn = Descriptor(self._directory / EVICTION_TURN, os.O_RDONLY | os.O_CREAT)
                is_ours = stack.enter_context(turn).try_lock()
            except OSError:
                is_ours = True  # with the store down, each process looks after itself
            yield is_ours

    def _wakeups(self) -> Iterator[None]:
        with Descriptor(self._path(self._process, "bell"), os.O_RDWR) as bell:
            while bell.is_at_its_path() and not self._closed.is_set():
                yield
                bell.read(1 << 16)

    def _leave(self) -> None:
        # It takes no mutex, so that a frozen neighbour cannot keep this process from leaving.
        if self._own is None or self._own.bell.closed:  # as it is in a forked child
            return
        self._own.close()
        for kind in _KINDS:
            self._path(self._process, kind).unlink(missing_ok=True)
        _ring(self._directory.glob("admission-*.bell"))

    @contextlib.contextmanager
    def _mutex(self) -> Iterator[None]:
        timeout = self.membership.timeout
        give_up, pause = time.monotonic() + timeout, _FIRST_PAUSE
        if not self._threads_lock.acquire(timeout=timeout):
            raise TimeoutError(f"{self._directory} gave no answer for {timeout:g} s")
        try:
            with Descriptor(self._directory / MUTEX, os.O_RDONLY | os.O_CREAT) as mutex:
                # flock has no timeout of its own.
                while not mutex.try_lock():
                    if time.monotonic() >= give_up:
                        raise TimeoutError(f"another process kept {MUTEX} for {timeout:g} s")
                    time.sleep(pause)
                    pause = min(2 * pause, _LONGEST_PAUSE)
                yield
        except FileNotFoundError:
            raise Forgotten(f"{self._directory} is gone") from None
        finally:
            self._threads_lock.release()

    def _own_record(self) -> Descriptor:
        if self._own is None or not self._own.are_there():
            raise Forgotten(f"this process has no record in {self._directory}")
        return self._own.record

    def _make_files(self) -> _OwnFiles:
        record, bell = (self._path(self._process, kind) for kind in ("record", "bell"))
        for path in (record, bell):
            path.unlink(missing_ok=True)
        if self._own is not None:
            self._own.close()
        os.mkfifo(bell)
        with contextlib.ExitStack() as on_failure:
            file = on_failure.enter_context(Descriptor(record, os.O_RDWR | os.O_CREAT | os.O_EXCL))
            if not file.try_lock():
                raise BlockingIOError(f"another program has locked {record}")
            self._own = _OwnFiles(file, _open_bell(bell))
            on_failure.pop_all()
        return self._own

    def _sweep_and_read(self) -> dict[str, ProcessRecord]:
        """The records of the other live processes. The files of dead ones are removed."""
        matches = filter(None, map(_FILE_OF_PROCESS.fullmatch, os.listdir(self._directory)))
        owners = {match[0]: match[1] for match in matches if match[1] != self._process}
        live = {
            process: record
            for process in set(owners.values())
            if (record := self._read_if_alive(process))
        }
        for name, process in owners.items():
            if process not in live:
                with contextlib.suppress(OSError):
                    (self._directory / name).unlink()
        return live

    def _read_if_alive(self, process: str) -> ProcessRecord | None:
        try:
            with Descriptor(self._path(process, "record"), os.O_RDONLY) as file:
                return None if file.try_lock(fcntl.LOCK_SH) else decode(file.read())
        except FileNotFoundError:
            return None

    def _rest_of_pool(self) -> dict[str, ProcessRecord]:
        others, pool = self._sweep_and_read().items(), self._ledger.record.pool
        return {process: record for process, record in others if record.pool == pool}

    def _wake_waiting(self, others: dict[str, ProcessRecord]) -> None:
        _ring(self._path(process, "bell") for process, record in others.items() if record.places())

    def _post(self, kind: str, content: bytes) -> None:
        try:
            with Descriptor(self._path(self._process, "draft"), os.O_WRONLY | os.O_CREAT) as draft:
                draft.overwrite(content)
            draft.path.replace(self._path(self._process, kind))
        except FileNotFoundError:
            raise Forgotten(f"this process's files have left {self._directory}") from None

    def _posted(self, process: str, kind: str) -> bytes:
        try:
            return self._path(process, kind).read_bytes()
        except FileNotFoundError:
            return b""

    def _path(self, process: str, kind: str) -> Path:
        return self._directory / f"admission-{process}.{kind}"
