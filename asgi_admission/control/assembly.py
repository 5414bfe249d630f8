"""Builds a gate's limits and estimators, and puts them in order."""

from ..gate.core import Gate
from ..gate.limit import Limit
from ..gate.limits import Caps, EngineBacklog, Reservations, TokenBudget
from ..gate.memory import Memory, Reading
from ..gate.quotas import Quotas
from ..gate.rules import Rules
from ..gate.sharing import Decider, Sharing
from ..gate.ticket import Blocker, Ticket
from .cache.conversations import Conversations
from .cache.holds import CacheLimit
from .cache.room import Room
from .deadlines import Deadlines
from .lateness import Lateness
from .overload import Overload
from .pace import Pace
from .progress import Progress
from .search import Search
from .service import Service
from .standstill import Standstill


class Limits:
    """The gate knows none of them by name. Whoever feeds or shows one finds it here."""

    def __init__(
        self, rules: Rules, memory: Memory | None = None, sharing: Sharing | None = None
    ) -> None:
        self.memory, self.sharing = memory, sharing
        self.gate = gate = Gate(limits_on_leases=[each for each in (memory, sharing) if each])
        permits, lines = gate.permits, gate.lines
        self.service, self.progress = Service(), Progress()
        self.quotas, self.tokens = Quotas(), TokenBudget(permits)
        self.backlog = EngineBacklog(permits)
        self.overload = Overload(permits, lines)
        self.pace = Pace(permits, lines, self.progress)
        self.conversations = Conversations(self.service.chains)
        self.room = Room(self.conversations, permits, lines)
        self.holds = CacheLimit(self.conversations, self.room, lines, gate.queue)
        in_order = (
            Caps(),
            permits,
            # These two give a request its cost, for those below.
            self.service,
            self.conversations,
            Search(permits, lines, self.progress),
            Reservations(permits, lines),
            self.tokens,
            self.overload,
            self.backlog,
            memory,
            self.pace,
            Lateness(lines, self.pace.last_start),
            self.room,
            self.holds,
            Deadlines(self.service, permits, lines, self.overload),
            Standstill(gate.queue, permits, self.progress),
            self.quotas,
            sharing,  # the last limit, since asking the store takes time
            gate.preemption,
        )
        gate.listeners = [each for each in in_order if each is not None]
        self.resize(rules)

    def add(self, limit: Limit) -> None:
        """Before any request. It is asked first."""
        self.gate.listeners.insert(0, limit)
        self.resize(self.gate.rules)

    def resize(self, rules: Rules) -> None:
        self.gate.resize(rules, self.sharing.share_of(rules) if self.sharing else rules)

    def read_memory(self, reading: Reading | None, began: float) -> None:
        assert self.memory is not None
        self.memory.read(reading, began)
        if self.sharing is not None and self.sharing.lacks_memory:
            self.sharing.refused.clear()

    def price(self, ticket: Ticket) -> float:
        """What its quota is charged, before it has arrived at the gate."""
        self.service.arrived(ticket, 0)
        outlook = self.conversations.outlook(self.service.chains.pieces_of(ticket))
        return self.quotas.price(self.conversations.cost_of(ticket, outlook))

    def limit(self, now: float) -> tuple[int, str]:
        return self.gate.limit(now)

    # The store. Like the gate's own methods, these return what they have decided.

    def hear_store(self, answers: list[tuple[Ticket, Blocker | None]], now: float) -> list[Ticket]:
        assert self.sharing is not None
        for ticket, blocker in answers:
            self.sharing.hear(ticket, blocker, self.gate.lines)
        decided = self.gate.reconsider([ticket for ticket, _ in answers], now)
        self.sharing.release_unused_grants()
        return decided

    def ask_store_again(self, now: float) -> list[Ticket]:
        """Something has changed, so its last answers no longer hold."""
        if self.sharing is not None:
            self.sharing.refused.clear()
            self.gate.lines.lift_holds()
        return self.gate.decide(now)

    def fall_back(self, decider: Decider, processes: int, now: float) -> list[Ticket]:
        """From the store, or back to it."""
        gate, sharing = self.gate, self.sharing
        assert sharing is not None
        sharing.mode, sharing.processes = decider, processes
        self.resize(gate.rules)
        if self.memory is not None:
            self.memory.promised_elsewhere = self.memory.untaken_elsewhere = 0
        refused = gate.refuse_waiters("shared_unavailable", now) if decider == "reject" else []
        unanswered = () if decider == "store" else sharing.take_newcomers()
        return refused + gate.reconsider(unanswered, now) + self.ask_store_again(now)
