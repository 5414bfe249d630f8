"""Limits shared through a directory of one machine.

Each process keeps its own record locked for as long as it lives, so the kernel says who is dead.
Records are read and written only under one mutex. Notes and reports are files of their own,
which are replaced whole and need no mutex.
"""

import contextlib
import fcntl
import os
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from .base import FORMAT, Answer, Census, Change, Claim, Forgotten, Membership
from .bell import Bell, ring
from .descriptors import Descriptor
from .names import digest
from .records import Record, Settlement, decode, encode

MUTEX = "admission.mutex"
EVICTION_TURN = "admission.eviction"
_KINDS = ("record", "bell", "note", "report", "draft")
_FILE_OF_PROCESS = re.compile(rf"admission-(.+)\.({'|'.join(_KINDS)})")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.0001, 0.002


def prepare(directory: Path) -> None:
    """Makes the directory, and raises OSError if it cannot hold what the store puts there."""
    directory.mkdir(0o700, parents=True, exist_ok=True)
    probe = directory / f"admission-{uuid.uuid4().hex}.bell"
    os.mkfifo(probe)
    probe.unlink(missing_ok=True)


class FileStore:
    name = "file"
    shares_memory = True

    def __init__(self, directory: Path, membership: Membership) -> None:
        self._directory = directory
        self._membership = membership
        self._process = membership.process
        self._record = Record(FORMAT, digest(membership.pool))
        self._held: dict[str, Claim] = {}
        self._file: Descriptor | None = None
        self._bell: Bell | None = None
        self._wake: Callable[[], None] | None = None
        self._state_lock = threading.Lock()
        self._bell_lock = threading.Lock()
        self._draft_lock = threading.Lock()

    def join(self, held: Sequence[Claim]) -> None:
        self._directory.mkdir(0o700, parents=True, exist_ok=True)
        with self._mutex():
            others = self._sweep_and_read()
            # What is promised stays promised, until the next change says otherwise.
            blank = Record(FORMAT, self._record.pool, memory=self._record.memory)
            fresh = Settlement(self._membership, blank, {}, [*others.values()], time.monotonic())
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
        self._ring_waiting(others)

    def settle(self, change: Change) -> Answer:
        with self._mutex():
            file, others = self._own_record(), self._sweep_and_read()
            settlement = Settlement(
                self._membership, self._record, self._held, [*others.values()], time.monotonic()
            )
            answer = settlement.apply(change)
            self._commit(file, settlement)
        if settlement.freed:
            self._ring_waiting(others)
        return answer

    def beat(self, held: Sequence[Claim], note: bytes, report: bytes | None) -> Sequence[bytes]:
        # The lock on the record is the lease of all its permits: there is nothing to renew.
        with self._mutex():
            self._own_record()
            pool = self._rest_of_pool()
        self._post("note", note)
        if report is not None:
            self._post("report", report)
        return [self._posted(process, "note") or b"" for process in pool]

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
        with self._bell_lock:
            self._wake = wake
            if self._bell is not None:
                self._bell.listen(wake)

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
        self._replace_bell(None)
        with file:
            for kind in _KINDS:
                self._path(self._process, kind).unlink(missing_ok=True)
        for bell in self._directory.glob("admission-*.bell"):
            ring(bell)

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
        has_bell = self._bell is not None and self._bell.is_at(self._path(self._process, "bell"))
        if self._file is None or not has_bell or not self._is_known():
            raise Forgotten(f"this process has no record in {self._directory}")
        return self._file

    def _make_files(self) -> Descriptor:
        self._replace_bell(Bell(self._path(self._process, "bell")))
        if self._file is not None:
            self._file.close()
        path = self._path(self._process, "record")
        path.unlink(missing_ok=True)
        self._file = Descriptor(path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
        if not self._file.try_lock():
            self._file.close()
            raise BlockingIOError(f"another program has locked {path}")
        return self._file

    def _replace_bell(self, new: Bell | None) -> None:
        with self._bell_lock:
            old, self._bell = self._bell, new
            if old is not None:
                old.close()
            if new is not None and self._wake is not None:
                new.listen(self._wake)

    def _commit(self, file: Descriptor, settlement: Settlement) -> None:
        file.overwrite(encode(settlement.record))
        self._record, self._held = settlement.record, settlement.held

    def _sweep_and_read(self) -> dict[str, Record]:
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

    def _read_if_alive(self, process: str) -> Record | None:
        try:
            with Descriptor(self._path(process, "record"), os.O_RDONLY) as file:
                return None if file.try_lock(fcntl.LOCK_SH) else decode(file.read_all())
        except FileNotFoundError:
            return None

    def _rest_of_pool(self) -> dict[str, Record]:
        others = self._sweep_and_read().items()
        return {process: record for process, record in others if record.pool == self._record.pool}

    def _ring_waiting(self, others: dict[str, Record]) -> None:
        for process, record in others.items():
            if record.has_places:
                ring(self._path(process, "bell"))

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
