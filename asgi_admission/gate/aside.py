"""Waiters that only a stranger's memory holds up. Out of the lanes, they block nobody."""

from collections import Counter

from .ranking import Ranking
from .ticket import Ticket


class Aside:
    def __init__(self) -> None:
        self.by_arrival: Ranking[Ticket] = Ranking()
        self.by_need: Ranking[Ticket] = Ranking()
        self.of_tenant: Counter[str] = Counter()

    def add(self, ticket: Ticket) -> None:
        self.by_arrival.put(ticket, (0, ticket.number))
        self.by_need.put(ticket, (ticket.memory or 0, ticket.number))
        self.of_tenant[ticket.tenant] += 1

    def remove(self, ticket: Ticket) -> None:
        self.by_arrival.discard(ticket)
        self.by_need.discard(ticket)
        self.of_tenant[ticket.tenant] -= 1
        if not self.of_tenant[ticket.tenant]:
            del self.of_tenant[ticket.tenant]
