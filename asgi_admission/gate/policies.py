"""Who goes next within a class, and who makes room at a full queue. Ties go in arrival order."""

from .ranking import Key, Ranking
from .rules import PolicyName
from .ticket import Cost, Line, Served, Ticket, Waiters


class Policy:
    """By arrival. Each of the others overrides what it does differently."""

    may_reorder = True  # for those who can still be served

    def rank(self, ticket: Ticket) -> Key:
        """Lower goes first."""
        return (ticket.standing.tier,)

    def rank_in_line(self, ticket: Ticket) -> Key:
        """A cold request is passed only by its own tenant's: no shape of prompt wins turns."""
        return *self.rank(ticket), ticket.is_cold

    def turn(self, line: Line) -> Key:
        """Among the lines of a class, lower goes first."""
        return line.request_class.waiters.by_rank.key_of(line.first)

    def newest_beside(self, first: Ticket) -> Ticket:
        """The newest of those that tie with the first."""
        newest = first.line.request_class.waiters.by_rank.last_with(self.rank(first))
        return newest if newest.line.tenant.is_open else self._newest_in_line(first)

    def _newest_in_line(self, first: Ticket) -> Ticket:
        return first.line.waiters.by_rank.last_with(self.rank_in_line(first))

    def displaced_by(self, arrival: Ticket) -> Ticket | None:
        return None

    def order_for(self, line: Line, rivals: Waiters) -> Ranking[Ticket]:
        """Waiters in an order that is sure to hold for those of this line."""
        return rivals.by_rank

    def opening(self, line: Line) -> None:
        """The line is about to compete again."""

    def starting(self, ticket: Ticket, cached_weight: float) -> None:
        pass

    def ending(self, ticket: Ticket, served: Served, cached_weight: float) -> None:
        pass


class StrictFifo(Policy):
    may_reorder = False

    def rank(self, ticket: Ticket) -> Key:
        return ()


class ShortestFirst(Policy):
    def rank(self, ticket: Ticket) -> Key:
        # Rounded, so that equal declared costs tie.
        return ticket.standing.tier, round(ticket.cost.uncached + ticket.cost.output, 6)


class Priority(Policy):
    def rank(self, ticket: Ticket) -> Key:
        return ticket.priority, ticket.standing.tier

    def displaced_by(self, arrival: Ticket) -> Ticket | None:
        least_urgent = arrival.line.request_class.waiters.by_rank[-1]
        return least_urgent if arrival.priority < least_urgent.priority else None


class Fair(Policy):
    """A tenant is charged its estimate at the start, and what it really took at the end."""

    def __init__(self) -> None:
        self._level = 0.0  # what the least served tenant had, at the latest start
        self._usual_charge = 0.0
        self._estimates: dict[Ticket, float] = {}  # as charged, since a weight can change

    def turn(self, line: Line) -> Key:
        return line.settled + line.provisional, line.waiters.by_arrival[0].number

    def newest_beside(self, first: Ticket) -> Ticket:
        return self._newest_in_line(first)

    def displaced_by(self, arrival: Ticket) -> Ticket | None:
        longest = arrival.line.request_class.by_backlog[-1]
        return longest.waiters.by_arrival[-1] if longest.backlog > arrival.line.backlog else None

    def order_for(self, line: Line, rivals: Waiters) -> Ranking[Ticket]:
        return line.waiters.by_rank

    def opening(self, line: Line) -> None:
        # Idleness earns no credit: a tenant comes back level with the least served one,
        # by what that one has really had, since its estimates may yet be refunded.
        level, competing = self._level, line.request_class.open_by_turn
        if competing and not competing[0].is_new:
            level = min(level, competing[0].settled)
        line.is_new = not line.running and line.settled <= level
        line.settled = max(line.settled, level - line.provisional)

    def starting(self, ticket: Ticket, cached_weight: float) -> None:
        line, competing = ticket.line, ticket.line.request_class.open_by_turn
        if line not in competing:  # it found the queue empty
            self.opening(line)
        least = competing[0] if competing else line
        # A newcomer's turn counts, or a flow of newcomers would keep the level down for ever.
        self._level = least.settled + least.is_new * self._usual_charge / least.weight
        self._estimates[ticket] = _charge(ticket.cost, cached_weight) / line.weight
        line.is_new, line.running = False, line.running + 1
        line.provisional += self._estimates[ticket]

    def ending(self, ticket: Ticket, served: Served, cached_weight: float) -> None:
        if (estimate := self._estimates.pop(ticket, None)) is None:
            return  # it started under another policy
        line, charge = ticket.line, _charge(ticket.used(served), cached_weight)
        line.running -= 1
        line.provisional -= estimate
        line.settled += charge / line.weight
        self._usual_charge += (charge - self._usual_charge) / 8


def _charge(cost: Cost, cached_weight: float) -> float:
    return cost.charged_prompt(cached_weight) + 2 * cost.output


POLICIES: dict[PolicyName, type[Policy]] = {
    "fifo": StrictFifo,
    "shortest_first": ShortestFirst,
    "priority": Priority,
    "fair": Fair,
    "adaptive": Policy,
}
