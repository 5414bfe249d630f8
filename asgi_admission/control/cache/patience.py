"""How long a request can be held before its client would leave."""

import math
from collections import deque
from typing import NamedTuple

from ...gate.ticket import Served, Ticket

_UNDECLARED = 300.0  # the agents' clients all wait this long for a first token
_MARGIN = 0.1  # of a timeout
_ALIKE = 0.05
_REMEMBERED = 6 * 3600.0
_LONG_RUN = 0.98


class _Leaving(NamedTuple):
    prompt: int  # its last hash
    tenant: str
    arrived: float
    after: float


class Patience:
    """A client that leaves may only have been stopped by its user. It has a timeout if it sends the
    request again, and so have its tenant's others if two leave at the same age. If those two are of
    different tenants, the timeout is a proxy's, and holds for all."""

    def __init__(self) -> None:
        self._leavings: deque[_Leaving] = deque(maxlen=256)
        self._timeouts: dict[str | None, tuple[float, float]] = {}  # seconds, and until when
        self._first_tokens: deque[float] = deque([0], maxlen=64)
        self._runs: deque[float] = deque([0], maxlen=256)

    def last_start(self, ticket: Ticket, now: float) -> float:
        rules, to_end = ticket.line.request_class.rules, self._long_run()
        to_answer = 1.25 * max(self._first_tokens) if ticket.streams else to_end

        def in_time(timeout: float, needed: float) -> float:
            return timeout * (1 - min(0.5, max(_MARGIN, needed / timeout))) if timeout > 0 else 0

        declared = ticket.deadline < math.inf
        unset = math.inf if declared else in_time(_UNDECLARED, to_answer)
        hold = min(
            unset if rules.cache_wait is None else rules.cache_wait,
            in_time(ticket.answer_by - ticket.arrived, to_answer),
            in_time(ticket.finish_by - ticket.arrived, to_end),
            in_time(self._timeout_of(ticket.tenant, now), to_answer),
            in_time(rules.queue_timeout or math.inf, 0),
        )
        if earlier := self._sent_before(ticket):
            return earlier.arrived
        return min(ticket.arrived + hold, ticket.last_start)

    def note_run(self, ticket: Ticket, served: Served, now: float) -> None:
        self._runs.append(now - ticket.started)
        if served.first_token_after is not None:
            self._first_tokens.append(served.first_token_after)

    def note_leaving(self, ticket: Ticket, now: float) -> bool:
        """Of one that was held, and got nothing. Whether that has taught a timeout."""
        after = now - ticket.arrived
        if after > (1 - _ALIKE) * (ticket.deadline - ticket.arrived):
            return False
        # Those that leave together may be one program that was stopped.
        peers = {
            other.tenant
            for other in self._leavings
            if abs(other.after - after) < _ALIKE * after
            and 1 < abs(other.arrived - ticket.arrived) < _REMEMBERED
        }
        self._leavings.append(_Leaving(ticket.pieces[-1], ticket.tenant, ticket.arrived, after))
        if peers:
            self._learn(ticket.tenant if peers == {ticket.tenant} else None, after, now)
        return bool(peers)

    def _learn(self, tenant: str | None, timeout: float, now: float) -> None:
        known = {None, *(leaving.tenant for leaving in self._leavings)}
        self._timeouts = {name: kept for name, kept in self._timeouts.items() if name in known}
        self._timeouts[tenant] = min(timeout, self._timeout_of(tenant, now)), now + _REMEMBERED

    def _timeout_of(self, tenant: str | None, now: float) -> float:
        learnt = filter(None, map(self._timeouts.get, (tenant, None)))
        return min((timeout for timeout, until in learnt if now < until), default=math.inf)

    def _sent_before(self, ticket: Ticket) -> _Leaving | None:
        own = ticket.pieces[-1], ticket.tenant
        return next((leaving for leaving in self._leavings if leaving[:2] == own), None)

    def _long_run(self) -> float:
        return sorted(self._runs)[int(_LONG_RUN * len(self._runs))]
