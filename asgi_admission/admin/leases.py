"""Memory claimed for work outside any request, and the JSON bodies that ask for it."""

import asyncio
import secrets
import threading
import time
import weakref
from typing import Annotated, NamedTuple, TypeVar

import msgspec
from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from ..config import units
from ..controller import Controller
from ..gate.ticket import Served, Ticket, TicketState
from ..gpu.reclaim import Reclaimer
from ..host.concurrency import weakly
from ..protocols.prompt import UNREADABLE
from ..telemetry.log import Log
from ..telemetry.record import milliseconds
from ..telemetry.status import LeaseRow

_DAY = 86_400
_OVER = Served("completed")

_Seconds = Annotated[float, BeforeValidator(units.duration)]
_TTL = "a duration up to 168h, such as 5m"


class NewLease(BaseModel, str_strip_whitespace=True):
    name: str = Field(min_length=1, max_length=100, description="a text of 1 to 100 characters")
    memory: Annotated[int, BeforeValidator(units.size)] = Field(
        gt=0, lt=1 << 60, description="a size above zero, such as 4GiB"
    )
    ttl: _Seconds = Field(gt=0, le=7 * _DAY, description=_TTL)
    wait: _Seconds = Field(0, ge=0, le=_DAY, description="a duration up to 24h, such as 30s")


class Renewal(BaseModel):
    ttl: _Seconds | None = Field(None, gt=0, le=7 * _DAY, description=_TTL)


LeaseBody = TypeVar("LeaseBody", NewLease, Renewal)


def read_body(body: bytes, shape: type[LeaseBody]) -> LeaseBody:
    """Raises ValueError, with a message for the client."""
    try:
        given = msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf").strip() or b"{}")
    except UNREADABLE:
        given = None
    if not isinstance(given, dict):
        raise ValueError("The body must be a JSON object.")
    given = {units.folded(name): value for name, value in given.items() if value is not None}
    fields = shape.model_fields
    if unknown := sorted(given.keys() - fields.keys()):
        raise ValueError(
            f"{unknown[0][:50]!a} is not a field. The fields are: {', '.join(fields)}."
        )
    try:
        return shape.model_validate(given)
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        problem = "is not usable" if name in given else "is missing"
        raise ValueError(f"`{name}` {problem}. It accepts {fields[name].description}.") from None


class _Lease(NamedTuple):
    ticket: Ticket
    ttl: float
    expires: float
    timer: threading.Timer  # not the loop's: a blocked loop must not keep memory


class Leases:
    def __init__(self, controller: Controller, reclaimer: Reclaimer, log: Log) -> None:
        self._controller, self._reclaimer, self._log = controller, reclaimer, log
        self._held: dict[str, _Lease] = {}
        weakref.finalize(self, _cancel_timers, self._held)  # for an app with no lifespan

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
        if ticket.state is not TicketState.RUNNING:
            self._reclaimer.note_refusal(ticket, None)
            return None
        return self._keep(secrets.token_hex(12), ticket, ttl)

    def renew(self, lease_id: str, ttl: float | None) -> LeaseRow | None:
        with self._controller.lock:
            if (lease := self._held.get(lease_id)) is None:
                return None
            lease.timer.cancel()
            return self._keep(lease_id, lease.ticket, ttl or lease.ttl)

    def _keep(self, lease_id: str, ticket: Ticket, ttl: float) -> LeaseRow:
        expires = time.monotonic() + ttl
        timer = threading.Timer(ttl, weakly(self._expire, None), (lease_id, expires))
        timer.name, timer.daemon = "admission-lease", True
        lease = self._held[lease_id] = _Lease(ticket, ttl, expires, timer)
        timer.start()
        return _row(lease_id, lease)

    def release(self, lease_id: str, outcome: str = "released") -> bool:
        with self._controller.lock:
            if (lease := self._held.pop(lease_id, None)) is None:
                return False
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


def _cancel_timers(held: dict[str, _Lease]) -> None:
    for lease in held.values():
        lease.timer.cancel()


def _row(lease_id: str, lease: _Lease) -> LeaseRow:
    return LeaseRow(
        id=lease_id,
        name=lease.ticket.lease or "",
        memory_bytes=lease.ticket.claim.memory or 0,
        expires_in_ms=milliseconds(time.monotonic(), lease.expires),
    )
