"""Limits shared through a directory of one machine.

Each process keeps its own record locked for as long as it lives, so the kernel says who is dead.
Records and quotas are used only under one mutex. Notes and reports are files of their own,
which are replaced whole and need no mutex.
"""

import contextlib
import fcntl
import os
import re
import struct
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from .base import FORMAT, Census, Change, Forgotten, Membership, Receipt, SharedClaim, digest
from .records import ProcessRecord, Settlement, decode, encode

MUTEX = "admission.mutex"
EVICTION_TURN = "admission.eviction"
QUOTAS = "admission.quotas"
SECRET = "admission.secret"
_WAKEUP = "bell"  # as format 1 names it
_KINDS = ("record", _WAKEUP, "note", "report", "draft")
_FILE_OF_PROCESS = re.compile(rf"admission-(.+)\.({'|'.join(_KINDS)})")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.0001, 0.002


_open: set["Descriptor"] = set()
# No fork may fall between opening a file and noting it.
_fork_guard = threading.RLock()


class Descriptor:
    """An open file that a forked child closes, so that it cannot keep a dead parent's locks."""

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
        return os.pread(self.number, os.fstat(self.number).st_size, 0)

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


def _send_wakeup(path: Path) -> None:
    """A pipe that is gone has nobody to wake, and a full one will wake its reader anyway."""
    # Opened for reading too, or the owner's death could raise SIGPIPE here.
    with contextlib.suppress(OSError), Descriptor(path, os.O_RDWR | os.O_NONBLOCK) as pipe:
        os.write(pipe.number, b"!")


class Wakeup:
    """A named pipe by which other processes wake this one, so that nobody has to poll."""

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
                level, at, full_at = self._BUCKET.unpack(file.read_all())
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
    probe = directory / f"admission-{uuid.uuid4().hex}.{_WAKEUP}"
    os.mkfifo(probe)
    probe.unlink(missing_ok=True)


class FileStore:
    name = "file"
    shares_memory = True

    def __init__(self, directory: Path, membership: Membership) -> None:
        self._directory = directory
        self._membership = membership
        self._process = membership.process
        self._record = ProcessRecord(FORMAT, digest(membership.pool))
        self._quotas = QuotaFiles(directory / QUOTAS)
        self._held: dict[str, SharedClaim] = {}
        self._file: Descriptor | None = None
        self._wakeup: Wakeup | None = None
        self._wake: Callable[[], None] | None = None
        self._state_lock = threading.Lock()
        self._wakeup_lock = threading.Lock()
        self._draft_lock = threading.Lock()

    def join(self, held: Sequence[SharedClaim]) -> None:
        self._directory.mkdir(0o700, parents=True, exist_ok=True)
        with self._mutex():
            others = self._sweep_and_read()
            # What is promised stays promised, until the next change says otherwise.
            blank = ProcessRecord(FORMAT, self._record.pool, memory=self._record.memory)
            fresh = Settlement(blank, {}, [*others.values()], time.monotonic())
            fresh.apply(Change(register=held))
            try:
                file = self._own_record()
            except Forgotten:
                file = self._make_files()
            try:
                self._commit(file, fresh)
            except BaseException:
                file.close()  # half a record must not pass for a live one
                raise
        self._wake_waiting(others)

    def settle(self, change: Change) -> Receipt:
        with self._mutex():
            file, others = self._own_record(), self._sweep_and_read()
            settlement = Settlement(self._record, self._held, [*others.values()], time.monotonic())
            answer = settlement.apply(change)
            for refund in change.refunds:
                self._quotas.refund(*refund)
            self._commit(file, settlement)
        if settlement.freed:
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
        return [self._posted(process, "note") or b"" for process in pool]

    def charge(self, tenant: str, tokens: int, per_minute: int) -> tuple[bool, float]:
        with self._mutex():
            self._quotas.remove_full(at_most=2)  # faster than new tenants can add files
            return self._quotas.charge(tenant, tokens, per_minute)

    def agree_on_secret(self, proposal: bytes) -> bytes:
        with self._mutex(), Descriptor(self._directory / SECRET, os.O_RDWR | os.O_CREAT) as file:
            if not file.read_all():
                file.overwrite(proposal)
            return file.read_all()

    def census(self) -> Census:
        with self._mutex():
            pool = self._rest_of_pool()
            records = [*pool.values(), *([self._record] if self._is_known() else [])]
        reports = (self._posted(process, "report") for process in pool)
        return Census(
            sum(record.permits for record in records),
            sum(record.tokens for record in records),
            [report for report in reports if report is not None],
        )

    def listen(self, wake: Callable[[], None]) -> None:
        with self._wakeup_lock:
            self._wake = wake
            if self._wakeup is not None:
                self._wakeup.listen(wake)

    @contextlib.contextmanager
    def eviction_turn(self) -> Iterator[bool]:
        with contextlib.ExitStack() as stack:
            try:
                turn = Descriptor(self._directory / EVICTION_TURN, os.O_RDONLY | os.O_CREAT)
                is_ours = stack.enter_context(turn).try_lock()
            except OSError:
                is_ours = True  # with the store down, each process looks after itself
            yield is_ours

    def close(self) -> None:
        # It takes no mutex, so that a frozen neighbour cannot keep this process from leaving.
        if self._file is None or not self._file.is_open:
            return
        if not self._state_lock.acquire(timeout=2 * self._membership.timeout):
            return
        try:
            with contextlib.suppress(OSError):
                self._leave(self._file)
        finally:
            self._state_lock.release()

    def _leave(self, file: Descriptor) -> None:
        self._wake = None
        self._replace_wakeup(None)
        with file:
            for kind in _KINDS:
                self._path(self._process, kind).unlink(missing_ok=True)
        for wakeup in self._directory.glob(f"admission-*.{_WAKEUP}"):
            _send_wakeup(wakeup)

    @contextlib.contextmanager
    def _mutex(self) -> Iterator[None]:
        timeout = self._membership.timeout
        give_up, pause = time.monotonic() + timeout, _FIRST_PAUSE
        if not self._state_lock.acquire(timeout=timeout):
            raise TimeoutError(f"{self._directory} gave no answer for {timeout:g} s")
        try:
            with self._open_mutex() as mutex:
                # flock has no timeout of its own.
                while not mutex.try_lock():
                    if time.monotonic() >= give_up:
                        raise TimeoutError(f"another process kept {MUTEX} for {timeout:g} s")
                    time.sleep(pause)
                    pause = min(2 * pause, _LONGEST_PAUSE)
                yield
        finally:
            self._state_lock.release()

    def _open_mutex(self) -> Descriptor:
        try:
            return Descriptor(self._directory / MUTEX, os.O_RDONLY | os.O_CREAT)
        except FileNotFoundError:
            raise Forgotten(f"{self._directory} is gone") from None

    def _is_known(self) -> bool:
        return self._file is not None and self._file.is_at(self._path(self._process, "record"))

    def _own_record(self) -> Descriptor:
        pipe = self._path(self._process, _WAKEUP)
        has_wakeup = self._wakeup is not None and self._wakeup.is_at(pipe)
        if self._file is None or not has_wakeup or not self._is_known():
            raise Forgotten(f"this process has no record in {self._directory}")
        return self._file

    def _make_files(self) -> Descriptor:
        self._replace_wakeup(Wakeup(self._path(self._process, _WAKEUP)))
        if self._file is not None:
            self._file.close()
        path = self._path(self._process, "record")
        path.unlink(missing_ok=True)
        self._file = Descriptor(path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
        if not self._file.try_lock():
            self._file.close()
            raise BlockingIOError(f"another program has locked {path}")
        return self._file

    def _replace_wakeup(self, new: Wakeup | None) -> None:
        with self._wakeup_lock:
            old, self._wakeup = self._wakeup, new
            if old is not None:
                old.close()
            if new is not None and self._wake is not None:
                new.listen(self._wake)

    def _commit(self, file: Descriptor, settlement: Settlement) -> None:
        file.overwrite(encode(settlement.record))
        self._record, self._held = settlement.record, settlement.held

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
                return None if file.try_lock(fcntl.LOCK_SH) else decode(file.read_all())
        except FileNotFoundError:
            return None

    def _rest_of_pool(self) -> dict[str, ProcessRecord]:
        others = self._sweep_and_read().items()
        return {process: record for process, record in others if record.pool == self._record.pool}

    def _wake_waiting(self, others: dict[str, ProcessRecord]) -> None:
        for process, record in others.items():
            if record.has_places:
                _send_wakeup(self._path(process, _WAKEUP))

    def _post(self, kind: str, content: bytes) -> None:
        draft = self._path(self._process, "draft")
        try:
            with self._draft_lock:
                with Descriptor(draft, os.O_WRONLY | os.O_CREAT) as file:
                    file.overwrite(content)
                draft.replace(self._path(self._process, kind))
        except FileNotFoundError:
            raise Forgotten(f"this process's files have left {self._directory}") from None

    def _posted(self, process: str, kind: str) -> bytes | None:
        try:
            return self._path(process, kind).read_bytes()
        except FileNotFoundError:
            return None

    def _path(self, process: str, kind: str) -> Path:
        return self._directory / f"admission-{process}.{kind}"
