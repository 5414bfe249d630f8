"""How long a request can be held before its client would leave."""

import itertools
import math
import statistics
from collections import OrderedDict, deque
from dataclasses import dataclass

from ...gate.ticket import Served, Ticket

_UNDECLARED = 300.0  # the agents' clients all wait this long for a first token
_LEAST_LEAD, _MOST_LEAD = 0.06, 0.5  # shares of a timeout that are kept for the engine
_SLOWER = 1.5  # than any first token lately
_LONG_RUN = 0.9
_ALIKE = 0.02
_SHORTEST_TIMEOUT = 10.0
_SENT_AGAIN_WITHIN = 90.0
_REMEMBERED, _MOST_TIMEOUTS = 7200.0, 1024
_EVERYBODY = ("all", "")


@dataclass
class _Leaving:
    prompt: int  # its last hash
    tenant: str
    first_arrived: float
    at: float
    after: float
    was_sent_again: bool = False


class Patience:
    """A client that leaves may only have been stopped by its user. If it sends the request again,
    its conversation is held for less long. If two leave in close succession at the same age, that
    is a timeout of their tenant's; or, where their tenants differ, of a proxy before everybody."""

    def __init__(self) -> None:
        self.cold_start = _UNDECLARED  # the usual seconds until a held request begins to answer
        self.usual_run = self._long_run = 0.0  # the seconds that a large request takes
        self._cold_starts: deque[float] = deque(maxlen=64)
        self._first_tokens: deque[float] = deque([0], maxlen=64)  # of those that stream
        self._runs: deque[float] = deque([0], maxlen=256)
        self._leavings: deque[_Leaving] = deque(maxlen=256)
        self._outlasted: deque[float] = deque([0], maxlen=64)  # the waits of those who stayed
        # For a conversation, a tenant or everybody: seconds, and until when that holds.
        self._timeouts: OrderedDict[tuple[str, str], tuple[float, float]] = OrderedDict()

    def last_start(self, ticket: Ticket, now: float) -> float:
        rules = ticket.line.request_class.rules
        # Another cold prompt may be read before its own.
        cold_start = self.cold_start if self._cold_starts else 0
        to_end = max(self._long_run, 2 * min(self._cold_starts, default=0))
        to_first_token = max(_SLOWER * max(self._first_tokens), 2.5 * cold_start)
        to_answer = to_first_token if ticket.streams else to_end
        unset = math.inf if ticket.deadline < math.inf else _in_time(_UNDECLARED, to_answer)
        hold = min(
            unset if rules.cache_wait is None else rules.cache_wait,
            _in_time(ticket.answer_by - ticket.arrived, to_answer),
            _in_time(ticket.finish_by - ticket.arrived, to_end),
            _in_time(self._timeout_of(_holders(ticket), now), to_answer),
            _in_time(rules.queue_timeout or math.inf, 0),
        )
        earlier = self._sent_before(ticket)
        return min((earlier.first_arrived if earlier else ticket.arrived) + hold, ticket.last_start)

    def note_run(self, ticket: Ticket, served: Served, was_held: bool, now: float) -> None:
        self._runs.append(seconds := now - ticket.started)
        runs = sorted(self._runs)
        self.usual_run, self._long_run = runs[len(runs) // 2], runs[int(_LONG_RUN * len(runs))]
        if was_held:
            self._outlasted.append(ticket.waited)
        if was_held and ticket.cost.uncached > ticket.cost.cached:
            if served.first_token_after is not None:
                self._first_tokens.append(seconds := served.first_token_after)
            self._cold_starts.append(seconds)
            self.cold_start = statistics.median(self._cold_starts)

    # These two return whether others now have less time.

    def note_arrival(self, ticket: Ticket, now: float) -> bool:
        if (earlier := self._sent_before(ticket)) is None:
            return False
        earlier.was_sent_again = True
        self._learn(_holders(ticket)[0], earlier.after, now)
        return self._compare(earlier, now)

    def note_leaving(self, ticket: Ticket, now: float) -> bool:
        """Of one that was held, and got nothing."""
        after, earlier = now - ticket.arrived, self._sent_before(ticket)
        if ticket.started and ticket.streams:
            self._first_tokens.append(now - ticket.started)
        if after > (1 - _LEAST_LEAD) * (ticket.deadline - ticket.arrived):
            return False
        first_arrived = earlier.first_arrived if earlier else ticket.arrived
        self._leavings.append(_Leaving(ticket.pieces[-1], ticket.tenant, first_arrived, now, after))
        return self._compare(self._leavings[-1], now)

    def _compare(self, own: _Leaving, now: float) -> bool:
        for other in itertools.islice(reversed(self._leavings), 4):
            is_alike = other is not own and abs(other.after - own.after) < _ALIKE * own.after
            # Those that leave together for good are one program that was stopped.
            is_apart = 1 < abs(other.at - own.at) < _REMEMBERED
            if is_alike and (is_apart or (own.was_sent_again and other.was_sent_again)):
                is_a_proxy = other.tenant != own.tenant and own.after > max(self._outlasted)
                if is_a_proxy or other.tenant == own.tenant:
                    holder = _EVERYBODY if is_a_proxy else ("tenant", own.tenant)
                    return self._learn(holder, own.after, now)
        return False

    def _learn(self, holder: tuple[str, str], timeout: float, now: float) -> bool:
        if not _SHORTEST_TIMEOUT <= timeout < (1 - _ALIKE) * self._timeout_of([holder], now):
            return False
        self._timeouts[holder] = timeout, now + _REMEMBERED
        if len(self._timeouts) > _MOST_TIMEOUTS:
            self._timeouts.popitem(last=False)
        return True

    def _timeout_of(self, holders: list[tuple[str, str]], now: float) -> float:
        learnt = filter(None, map(self._timeouts.get, holders))
        return min((timeout for timeout, until in learnt if now < until), default=math.inf)

    def _sent_before(self, ticket: Ticket) -> _Leaving | None:
        for leaving in reversed(self._leavings):
            if leaving.at + _SENT_AGAIN_WITHIN < ticket.arrived:
                break
            is_same = (leaving.prompt, leaving.tenant) == (ticket.pieces[-1], ticket.tenant)
            if is_same and leaving.at <= ticket.arrived:
                return leaving
        return None


def _holders(ticket: Ticket) -> list[tuple[str, str]]:
    return [("conversation", ticket.conversation or ""), ("tenant", ticket.tenant), _EVERYBODY]


def _in_time(timeout: float, needed: float) -> float:
    return max(timeout * (1 - _MOST_LEAD), min(timeout * (1 - _LEAST_LEAD), timeout - needed))
