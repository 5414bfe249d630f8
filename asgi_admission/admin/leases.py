"""Memory claimed for work outside any request."""

import asyncio
import secrets
import threading
import time
from dataclasses import dataclass

from ..controller import Controller
from ..gpu.reclaim import Reclaimer
from ..scheduler.ticket import Served, State, Ticket
from ..telemetry.log import Log
from ..telemetry.record import LeaseRow, milliseconds

_OVER = Served("completed")


@dataclass
class _Lease:
    ticket: Ticket
    ttl: float
    expires: float = 0
    timer: threading.Timer | None = None  # not the loop's: a blocked loop must not keep memory


class Leases:
    def __init__(self, controller: Controller, reclaimer: Reclaimer, log: Log) -> None:
        self._controller, self._reclaimer, self._log = controller, reclaimer, log
        self._held: dict[str, _Lease] = {}

    async def take(self, ticket: Ticket, ttl: float, wait: float) -> LeaseRow | None:
        """None if it is refused, and the ticket says why."""
        await self._reclaimer.fresh_reading()
        ticket.finish_by = self._controller.now() + wait
        try:
            if decision := self._controller.enter(ticket):
                await decision
        except asyncio.CancelledError:
            self._controller.leave(ticket, _OVER)
            raise
        if ticket.state is not State.RUNNING:
            self._reclaimer.note_refusal(ticket, None)
            return None
        lease_id = secrets.token_hex(12)
        self._held[lease_id] = _Lease(ticket, ttl)
        return self.renew(lease_id, None)

    def renew(self, lease_id: str, ttl: float | None) -> LeaseRow | None:
        with self._controller.lock:
            if (lease := self._held.get(lease_id)) is None:
                return None
            if lease.timer is not None:
                lease.timer.cancel()
            lease.ttl = ttl or lease.ttl
            lease.expires = time.monotonic() + lease.ttl
            lease.timer = threading.Timer(lease.ttl, self._expire, (lease_id, lease.expires))
            lease.timer.daemon = True
            lease.timer.start()
            return _row(lease_id, lease)

    def release(self, lease_id: str, outcome: str = "released") -> bool:
        with self._controller.lock:
            if (lease := self._held.pop(lease_id, None)) is None:
                return False
            if lease.timer is not None:
                lease.timer.cancel()
            ticket = lease.ticket
            fields = {"id": lease_id, "name": ticket.lease, "memory_bytes": ticket.claim.memory}
            times = {
                "queue_ms": milliseconds(0, ticket.waited),
                "held_ms": milliseconds(ticket.started, self._controller.now()),
            }
            self._log.emit("lease", {**fields, "outcome": outcome, **times})
            self._controller.leave(ticket, _OVER)
            return True

    def release_all(self) -> None:
        for lease_id in list(self._held):
            self.release(lease_id, "shutdown")

    def rows(self) -> list[LeaseRow]:
        return [_row(*held) for held in list(self._held.items())]

    def _expire(self, lease_id: str, expires: float) -> None:
        with self._controller.lock:
            if (lease := self._held.get(lease_id)) and lease.expires == expires:
                self.release(lease_id, "expired")


def _row(lease_id: str, lease: _Lease) -> LeaseRow:
    return LeaseRow(
        id=lease_id,
        name=lease.ticket.lease or "",
        memory_bytes=lease.ticket.claim.memory or 0,
        expires_in_ms=milliseconds(time.monotonic(), lease.expires),
    )
