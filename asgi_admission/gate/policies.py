"""Who goes next, and who makes room at a full queue. Ties go in arrival order."""

from .lanes import Lane, Lanes, Waiters
from .ranking import Key, Ranking
from .rules import PolicyName
from .ticket import Served, Ticket


class Fifo:
    """Also the base of the other policies: each overrides what it does differently."""

    charges_every_request = False

    def rank(self, ticket: Ticket) -> float:
        return 0

    def turn(self, lane: Lane) -> Key:
        return lane.waiters.by_rank.first_key()

    def next(self, lanes: Lanes) -> Ticket:
        return lanes.open_by_turn[0].waiters.by_rank[0]

    def displaced_by(self, arrival: Ticket, lanes: Lanes) -> Ticket | None:
        return None

    def line_of(self, lane: Lane, rivals: Waiters) -> Ranking[Ticket] | None:
        """Waiters in an order that is sure to hold for those of this lane, if there is one."""
        return rivals.by_rank

    def opening(self, lane: Lane, lanes: Lanes) -> None:
        pass

    def starting(self, ticket: Ticket, lanes: Lanes) -> None:
        pass

    def leaving(self, ticket: Ticket, served: Served | None, lanes: Lanes, now: float) -> None:
        """It stops running, or (with nothing `served`) its client stops waiting."""


class ShortestFirst(Fifo):
    def rank(self, ticket: Ticket) -> float:
        # Rounded, so that equal declared costs tie.
        return round(ticket.cost.tokens, 6)


class Priority(Fifo):
    def rank(self, ticket: Ticket) -> float:
        return ticket.priority

    def displaced_by(self, arrival: Ticket, lanes: Lanes) -> Ticket | None:
        least_urgent = lanes.waiters.by_rank[-1]
        return least_urgent if arrival.priority < least_urgent.priority else None


class Fair(Fifo):
    """A tenant is charged its estimate at the start, and what it really took at the end."""

    charges_every_request = True

    def __init__(self) -> None:
        self._level = 0.0  # what the least served tenant had, at the latest start
        self._usual_charge = 0.0

    def turn(self, lane: Lane) -> Key:
        return lane.settled + lane.provisional, lane.waiters.by_arrival[0].number

    def displaced_by(self, arrival: Ticket, lanes: Lanes) -> Ticket | None:
        longest = lanes.by_backlog[-1]
        if longest.backlog <= lanes.of(arrival).backlog:
            return None
        return longest.waiters.by_arrival[-1]

    def line_of(self, lane: Lane, rivals: Waiters) -> Ranking[Ticket] | None:
        return lane.waiters.by_arrival

    def opening(self, lane: Lane, lanes: Lanes) -> None:
        # Idleness earns no credit: a tenant comes back level with the least served one,
        # by what that one has really had, since its estimates may yet be refunded.
        level = self._level
        if lanes.open_by_turn and not lanes.open_by_turn[0].is_new:
            level = min(level, lanes.open_by_turn[0].settled)
        lane.is_new = not lane.running and lane.settled <= level
        lane.settled = max(lane.settled, level - lane.provisional)

    def starting(self, ticket: Ticket, lanes: Lanes) -> None:
        lane = lanes.of(ticket)
        if lane not in lanes.open_by_turn:  # it found the queue empty
            self.opening(lane, lanes)
        least = lanes.open_by_turn[0] if lanes.open_by_turn else lane
        # A newcomer's turn counts, or a flow of newcomers would keep the level down for ever.
        self._level = least.settled + least.is_new * self._usual_charge / least.weight
        lane.is_new = False
        lane.provisional += _charge(ticket.cost.prompt, ticket.cost.output) / lane.weight

    def leaving(self, ticket: Ticket, served: Served | None, lanes: Lanes, now: float) -> None:
        if served is None:
            return
        cost, lane = ticket.cost, lanes.of(ticket)
        prompt = cost.prompt if served.prompt_tokens is None else served.prompt_tokens
        unreported = 0 if served.ending == "failed" else cost.output
        output = unreported if served.output_tokens is None else served.output_tokens
        lane.provisional -= _charge(cost.prompt, cost.output) / lane.weight
        lane.settled += _charge(prompt, output) / lane.weight
        self._usual_charge += (_charge(prompt, output) - self._usual_charge) / 8


def _charge(prompt: float, output: float) -> float:
    return prompt + 2 * output


class Adaptive(Fifo):
    """Newest first while clients give up: the oldest waiter is the one about to leave."""

    _STEP = 1 / 16
    _ALARM = 0.1  # two clients in close succession reach it; one stray cancel does not

    def __init__(self) -> None:
        self._giving_up = 0.0  # their share of recent departures

    @property
    def newest_first(self) -> bool:
        return self._giving_up > self._ALARM

    def next(self, lanes: Lanes) -> Ticket:
        if self.newest_first:
            return lanes.open_by_newest[0].waiters.by_arrival[-1]
        return super().next(lanes)

    def line_of(self, lane: Lane, rivals: Waiters) -> Ranking[Ticket] | None:
        return None if self.newest_first else rivals.by_rank

    def opening(self, lane: Lane, lanes: Lanes) -> None:
        if len(lanes.waiters) == 1:  # the queue had emptied
            self._giving_up = 0

    def leaving(self, ticket: Ticket, served: Served | None, lanes: Lanes, now: float) -> None:
        # A client that leaves while it runs counts if the queue had used up much of its patience.
        gave_up = served is None or (
            served.ending == "abandoned" and ticket.waited > (now - ticket.arrived) / 4
        )
        self._giving_up += (gave_up - self._giving_up) * self._STEP


POLICIES: dict[PolicyName, type[Fifo]] = {
    "fifo": Fifo,
    "shortest_first": ShortestFirst,
    "priority": Priority,
    "fair": Fair,
    "adaptive": Adaptive,
}
