"""How long a request can be held before its client would leave."""

import math
import statistics
from collections import deque
from typing import NamedTuple

from ...gate.ticket import Served, Ticket

_UNDECLARED = 300.0  # the agents' clients all wait this long for a first token
_LEAST_LEAD, _MOST_LEAD = 0.06, 0.5  # shares of a timeout that are kept for the engine
_SLOWER = 1.5  # than any first token lately
_LONG_RUN = 0.9
_ALIKE = 0.05
_SENT_AGAIN_WITHIN = 90.0
_REMEMBERED = 7200.0


class _Leaving(NamedTuple):
    prompt: int  # its last hash
    tenant: str
    arrived: float
    after: float


class Patience:
    """A client that leaves may only have been stopped by its user. It has a timeout, and so have
    its tenant's others, if it sends the request again, or if another leaves at the same age. If
    that one is of another tenant, the timeout is a proxy's, and holds for all."""

    def __init__(self) -> None:
        self.cold_start = _UNDECLARED  # the usual seconds until a held request begins to answer
        self._cold_starts: deque[float] = deque(maxlen=64)
        self._first_tokens: deque[float] = deque([0], maxlen=64)  # of those that stream
        self._runs: deque[float] = deque([0], maxlen=256)
        self._leavings: deque[_Leaving] = deque(maxlen=256)
        self._timeouts: dict[str | None, tuple[float, float]] = {}  # seconds, and until when

    def last_start(self, ticket: Ticket, now: float) -> float:
        if earlier := self._sent_before(ticket):
            return earlier.arrived  # it has waited its time
        rules = ticket.line.request_class.rules
        to_end = max(self.run(_LONG_RUN), 2 * self.cold_start * bool(self._cold_starts))
        to_answer = _SLOWER * max(self._first_tokens) if ticket.streams else to_end
        unset = math.inf if ticket.deadline < math.inf else _in_time(_UNDECLARED, to_answer)
        hold = min(
            unset if rules.cache_wait is None else rules.cache_wait,
            _in_time(ticket.answer_by - ticket.arrived, to_answer),
            _in_time(ticket.finish_by - ticket.arrived, to_end),
            _in_time(self._timeout_of(ticket.tenant, now), to_answer),
            _in_time(rules.queue_timeout or math.inf, 0),
        )
        return min(ticket.arrived + hold, ticket.last_start)

    def run(self, percentile: float) -> float:
        """The seconds that a large request takes."""
        return sorted(self._runs)[int(percentile * len(self._runs))]

    def note_run(self, ticket: Ticket, served: Served, was_held: bool, now: float) -> None:
        self._runs.append(seconds := now - ticket.started)
        if was_held:
            if served.first_token_after is not None:
                self._first_tokens.append(seconds := served.first_token_after)
            self._cold_starts.append(seconds)
            self.cold_start = statistics.median(self._cold_starts)

    # These two return whether they have taught a timeout.

    def note_arrival(self, ticket: Ticket, now: float) -> bool:
        if earlier := self._sent_before(ticket):
            self._learn(ticket.tenant, earlier.after, now)
        return earlier is not None

    def note_leaving(self, ticket: Ticket, now: float) -> bool:
        """Of one that was held, and got nothing."""
        after = now - ticket.arrived
        if ticket.started and ticket.streams:
            self._first_tokens.append(now - ticket.started)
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
        for leaving in reversed(self._leavings):
            if leaving.arrived + leaving.after + _SENT_AGAIN_WITHIN < ticket.arrived:
                break
            if (leaving.prompt, leaving.tenant) == (ticket.pieces[-1], ticket.tenant):
                return leaving
        return None


def _in_time(timeout: float, needed: float) -> float:
    return max(timeout * (1 - _MOST_LEAD), min(timeout * (1 - _LEAST_LEAD), timeout - needed))
