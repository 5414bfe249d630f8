"""An admin request reaches one worker of several. It leaves its command in the note that workers
swap through the store, and the worker that it concerns carries it out."""

import contextlib
import time
from collections.abc import Callable, Sequence

import msgspec

from ..host.concurrency import off_the_loop, weakly
from ..request.services import Services
from ..stores.link import StoreLink
from ..telemetry.status import LeaseRow
from .leases import Leases

_COMMAND_SECONDS = 30
_MOST_CANCELS = 256


class _LeaseCommand(msgspec.Struct):
    at: float
    release: bool = False
    ttl: float | None = None


class _Cancel(msgspec.Struct, frozen=True):
    at: float
    request_id: str | None
    tenant: str | None


class _Note(msgspec.Struct):
    server: str
    draining: bool = False
    draining_set_at: float = 0  # only compared within a server, so on one clock
    leases: dict[str, tuple[str, int]] = {}  # name and memory, by id
    orders: dict[str, _LeaseCommand] = {}
    cancels: list[_Cancel] = []
    paused: list[tuple[str, str]] = []
    paused_set_at: float = 0


class Commands:
    def __init__(
        self, server: str, services: Services, leases: Leases | None, link: StoreLink | None
    ):
        self._controller, self._leases, self._link = services.controller, leases, link
        self._live = services.live
        self._cancelled: set[_Cancel] | None = None  # until the first notes, which are history
        self.on_pause: Callable[[], None] = lambda: None
        self._note = _Note(server)
        self._elsewhere: dict[str, tuple[str, int]] = {}
        self._obeyed: set[tuple[str, float]] = set()
        if link is not None:
            link.note, link.on_notes = weakly(self._write_note, b""), weakly(self._read_notes, None)

    def lease_names(self) -> set[str]:
        here = {row.name for row in self._leases.rows()} if self._leases else set()
        return here | {name for name, _ in self._elsewhere.values()}

    async def set_draining(self, draining: bool) -> None:
        with self._controller.lock:
            self._note.draining, self._note.draining_set_at = draining, time.time()
            self._controller.set_draining(draining)
        await self.swap_notes()

    @property
    def paused(self) -> list[tuple[str, str]]:
        return self._note.paused

    async def set_paused(self, group: tuple[str, str], paused: bool) -> None:
        await self.swap_notes()
        with self._controller.lock:
            others = [each for each in self._note.paused if each != group]
            self._note.paused = others + [group] * paused
            self._note.paused_set_at = max(time.time(), self._note.paused_set_at + 0.001)
            self.on_pause()
        await self.swap_notes()

    async def cancel(self, request_id: str | None, tenant: str | None) -> int:
        """Returns how many of this worker's that were."""
        command = _Cancel(time.time(), request_id, tenant)
        count = self._cancel(command)
        with self._controller.lock:
            self._note.cancels = [*self._note.cancels[-_MOST_CANCELS:], command]
        await self.swap_notes()
        return count

    def _cancel(self, command: _Cancel) -> int:
        requests = list(self._live.requests)
        return sum(each.cancel_if(command.request_id, command.tenant) for each in requests)

    async def renew(self, lease_id: str, ttl: float | None) -> LeaseRow | None:
        row = self._leases and self._leases.renew(lease_id, ttl)
        return row or await self._command(lease_id, _LeaseCommand(time.time(), ttl=ttl))

    async def release(self, lease_id: str) -> bool:
        if self._leases and self._leases.release(lease_id):
            await self.swap_notes()
            return True
        return bool(await self._command(lease_id, _LeaseCommand(time.time(), release=True)))

    async def swap_notes(self) -> None:
        if self._link is not None:
            await off_the_loop("notes", self._link.beat)

    async def _command(self, lease_id: str, command: _LeaseCommand) -> LeaseRow | None:
        await self.swap_notes()
        if (held := self._elsewhere.get(lease_id)) is None:
            return None
        with self._controller.lock:
            self._note.orders[lease_id] = command
        await self.swap_notes()
        expires_in = command.ttl and command.ttl * 1000
        return LeaseRow(id=lease_id, name=held[0], memory_bytes=held[1], expires_in_ms=expires_in)

    def _write_note(self) -> bytes:
        note, rows = self._note, self._leases.rows() if self._leases else ()
        with self._controller.lock:
            oldest = time.time() - _COMMAND_SECONDS
            note.orders = {
                key: command for key, command in note.orders.items() if command.at > oldest
            }
            note.cancels = [command for command in note.cancels if command.at > oldest]
            note.leases = {row.id: (row.name, row.memory_bytes) for row in rows}
            return msgspec.json.encode(note)

    def _read_notes(self, encoded: Sequence[bytes]) -> None:
        notes = []
        for each in encoded:
            with contextlib.suppress(msgspec.DecodeError):  # none yet, or a later release's
                notes.append(msgspec.json.decode(each, type=_Note))
        commands = [
            command for note in (self._note, *notes) for command in list(note.orders.items())
        ]
        released = {lease_id for lease_id, command in commands if command.release}
        self._elsewhere = {
            key: held for note in notes for key, held in note.leases.items() if key not in released
        }
        for note in notes:
            self._follow(note)
        cancels = {command for note in notes for command in note.cancels}
        for cancel in () if self._cancelled is None else cancels - self._cancelled:
            self._cancel(cancel)
        # Also those of a worker that is out of sight for now, as after an outage.
        oldest = time.time() - 2 * _COMMAND_SECONDS
        self._cancelled = cancels | {each for each in self._cancelled or () if each.at > oldest}
        for lease_id, command in sorted(commands, key=lambda each: each[1].at):
            if self._leases is None or (lease_id, command.at) in self._obeyed:
                continue
            if command.release:
                self._leases.release(lease_id)
            else:
                self._leases.renew(lease_id, command.ttl)
        self._obeyed = {(lease_id, command.at) for lease_id, command in commands}

    def _follow(self, theirs: _Note) -> None:
        """A drain is of one server, and a pause of the whole pool."""
        ours = self._note
        with self._controller.lock:
            if theirs.server == ours.server and theirs.draining_set_at > ours.draining_set_at:
                ours.draining, ours.draining_set_at = theirs.draining, theirs.draining_set_at
                self._controller.set_draining(ours.draining)
            if theirs.paused_set_at > ours.paused_set_at:
                ours.paused, ours.paused_set_at = theirs.paused, theirs.paused_set_at
                self.on_pause()
