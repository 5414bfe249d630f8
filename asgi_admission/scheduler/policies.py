"""Who goes next, and who makes room at a full queue. Ties go in arrival order."""

from .queue import Key, Line, Lines, Ranking, Waiters
from .ticket import PolicyName, Served, Ticket


class Fifo:
    """Also the base of the other policies: each overrides what it does differently."""

    charges_every_request = False

    def rank(self, ticket: Ticket) -> float:
        return 0

    def turn(self, line: Line) -> Key:
        return line.waiters.by_rank.first_key()

    def next(self, lines: Lines) -> Ticket:
        return lines.open_by_turn[0].waiters.by_rank[0]

    def displaced_by(self, arrival: Ticket, lines: Lines) -> Ticket | None:
        return None

    def order_for(self, line: Line, rivals: Waiters) -> Ranking[Ticket] | None:
        """Waiters in an order that is sure to hold for those of this line, if there is one."""
        return rivals.by_rank

    def opening(self, line: Line, lines: Lines) -> None:
        pass

    def starting(self, ticket: Ticket, lines: Lines) -> None:
        pass

    def leaving(self, ticket: Ticket, served: Served | None, lines: Lines, now: float) -> None:
        """It stops running, or (with nothing `served`) its client stops waiting."""


class ShortestFirst(Fifo):
    def rank(self, ticket: Ticket) -> float:
        # Rounded, so that equal declared costs tie.
        return round(ticket.cost.tokens, 6)


class Priority(Fifo):
    def rank(self, ticket: Ticket) -> float:
        return ticket.priority

    def displaced_by(self, arrival: Ticket, lines: Lines) -> Ticket | None:
        least_urgent = lines.waiters.by_rank[-1]
        return least_urgent if arrival.priority < least_urgent.priority else None


class Fair(Fifo):
    """A tenant is charged its estimate at the start, and what it really took at the end."""

    charges_every_request = True

    def __init__(self) -> None:
        self._level = 0.0  # what the least served tenant had, at the latest start
        self._usual_charge = 0.0

    def turn(self, line: Line) -> Key:
        return line.settled + line.provisional, line.waiters.by_arrival[0].number

    def displaced_by(self, arrival: Ticket, lines: Lines) -> Ticket | None:
        longest = lines.by_backlog[-1]
        if longest.backlog <= lines.of(arrival).backlog:
            return None
        return longest.waiters.by_arrival[-1]

    def order_for(self, line: Line, rivals: Waiters) -> Ranking[Ticket] | None:
        return line.waiters.by_arrival

    def opening(self, line: Line, lines: Lines) -> None:
        # Idleness earns no credit: a tenant comes back level with the least served one,
        # by what that one has really had, since its estimates may yet be refunded.
        level = self._level
        if lines.open_by_turn and not lines.open_by_turn[0].is_new:
            level = min(level, lines.open_by_turn[0].settled)
        line.is_new = not line.running and line.settled <= level
        line.settled = max(line.settled, level - line.provisional)

    def starting(self, ticket: Ticket, lines: Lines) -> None:
        line = lines.of(ticket)
        if line not in lines.open_by_turn:  # it found the queue empty
            self.opening(line, lines)
        least = lines.open_by_turn[0] if lines.open_by_turn else line
        # A newcomer's turn counts, or a flow of newcomers would keep the level down for ever.
        self._level = least.settled + least.is_new * self._usual_charge / least.weight
        line.is_new = False
        line.provisional += _charge(ticket.cost.prompt, ticket.cost.output) / line.weight

    def leaving(self, ticket: Ticket, served: Served | None, lines: Lines, now: float) -> None:
        if served is None:
            return
        cost, line = ticket.cost, lines.of(ticket)
        prompt = cost.prompt if served.prompt_tokens is None else served.prompt_tokens
        unreported = 0 if served.ending == "failed" else cost.output
        output = unreported if served.output_tokens is None else served.output_tokens
        line.provisional -= _charge(cost.prompt, cost.output) / line.weight
        line.settled += _charge(prompt, output) / line.weight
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

    def next(self, lines: Lines) -> Ticket:
        if self.newest_first:
            return lines.open_by_newest[0].waiters.by_arrival[-1]
        return super().next(lines)

    def order_for(self, line: Line, rivals: Waiters) -> Ranking[Ticket] | None:
        return None if self.newest_first else rivals.by_rank

    def opening(self, line: Line, lines: Lines) -> None:
        if len(lines.waiters) == 1:  # the queue had emptied
            self._giving_up = 0

    def leaving(self, ticket: Ticket, served: Served | None, lines: Lines, now: float) -> None:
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
