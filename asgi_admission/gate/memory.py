"""Whether a need fits on the device, beside what is used and what is promised."""

import math
from collections.abc import Callable

from .leased import UNATTRIBUTED, Leased
from .promises import Promises
from .reading import Reading
from .ticket import Ticket

_THIS_PROCESS = 0


class Memory:
    """Without a reading, nothing is missing and nothing is too large: other limits decide."""

    def __init__(
        self, headroom: int, need_of: Callable[[Ticket], int | None], app_can_shed: bool = False
    ) -> None:
        self.headroom = headroom
        self.need_of = need_of
        self.reading: Reading | None = None
        self.read_at = self.taken_at = -math.inf
        self.requests, self.leases = Promises(), Leased()
        self.promised_elsewhere = self.untaken_elsewhere = 0  # by other workers on the card
        self.may_shed_more = app_can_shed
        self._app_can_shed = app_can_shed
        self._model = math.inf  # the least that this process has been known to hold

    @property
    def promised(self) -> int:
        return self.requests.promised + self.leases.promised

    @property
    def untaken(self) -> int:
        return self.requests.untaken + self.leases.untaken

    @property
    def available(self) -> int:
        """Before what other workers have yet to take."""
        return self._free() - self.headroom - self.untaken

    def read(self, reading: Reading | None, at: float) -> None:
        self.reading = reading
        if reading is None:
            return
        untaken, self.read_at = self.untaken, at
        self.requests.observe(reading.own, at)
        ours = reading.own if reading.own_is_exact else self.requests.taken
        rest = reading.total - reading.free - ours - sum(reading.strangers.values())
        mine = ours - self.requests.taken
        self.leases.observe({**reading.strangers, _THIS_PROCESS: mine, UNATTRIBUTED: rest})
        if self.untaken < untaken:
            self.taken_at = at
        self._model = min(self._model, reading.own if reading.own_is_exact else 0)

    def promises_for(self, ticket: Ticket) -> Promises | Leased:
        return self.requests if ticket.lease is None else self.leases

    def missing(self, ticket: Ticket, spoken_for: int = 0) -> int:
        if self.reading is None or ticket.memory is None:
            return 0
        available = self.available - self.untaken_elsewhere + self.hidden_cache(ticket)
        return max(0, ticket.memory + spoken_for - available)

    def missing_alone(self, ticket: Ticket) -> int:
        """What would still be missing if every running request ended."""
        if self.reading is None or ticket.memory is None:
            return 0
        returning = self.requests.above_rest + self.promised_elsewhere - self.untaken_elsewhere
        returning = max(returning, self._kept_for_reuse(ticket))
        room = self._free() + returning - self.headroom - self.leases.untaken
        return max(0, ticket.memory - room)

    def can_never_fit(self, ticket: Ticket) -> bool:
        return not self.fits_an_empty_card(ticket, beside=0 if self.may_shed_more else self._model)

    def fits_an_empty_card(self, ticket: Ticket, beside: float = 0) -> bool:
        if self.reading is None or ticket.memory is None:
            return True
        return ticket.memory <= self.reading.total - self.headroom - beside

    def hidden_cache(self, ticket: Ticket) -> int:
        return 0 if self.requests else self._kept_for_reuse(ticket)

    def _free(self) -> int:
        return self.reading.free if self.reading else 0

    def _kept_for_reuse(self, ticket: Ticket) -> int:
        """An allocator that we cannot ask may keep what requests have used, for the next one.
        No wait would free that, so a request that needs it runs alone."""
        if self.reading is None or not self.reading.own_may_be_cache:
            return 0
        return 0 if self._app_can_shed or ticket.lease else self.requests.left_behind
