"""Whether a need fits on the device, beside what is used and what is promised."""

import math
from collections.abc import Callable

from .promises import Promises
from .reading import Reading
from .ticket import Ticket


class Memory:
    """Without a reading, nothing is missing and nothing is too large: other limits decide."""

    def __init__(
        self, headroom: int, need_of: Callable[[Ticket], int | None], app_can_shed: bool = False
    ) -> None:
        self.headroom = headroom
        self.need_of = need_of
        self.reading: Reading | None = None
        self.read_at = self.taken_at = -math.inf
        self.requests, self.leases = Promises(), Promises()
        self.promised_elsewhere = self.untaken_elsewhere = 0  # by other workers on the card
        self._app_can_shed = app_can_shed
        self._model: int | None = None  # the least that this process has been seen to hold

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
        # A lease's memory may be taken by any process.
        self.leases.observe(reading.total - reading.free - self.requests.taken, at)
        if self.untaken < untaken:
            self.taken_at = at
        if self._model is None and not self._app_can_shed:
            self.note_model()
        elif self._model is not None and reading.own_is_exact:
            self._model = min(self._model, reading.own)

    def note_model(self) -> None:
        """The app holds nothing now that it could give back."""
        if self.reading and self.reading.own_is_exact and not self.requests:
            self._model = self.reading.own

    def promises_for(self, ticket: Ticket) -> Promises:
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
        returning = max(returning, self._growth_of_cache(ticket))
        room = self._free() + returning - self.headroom - self.leases.untaken
        return max(0, ticket.memory - room)

    def can_never_fit(self, ticket: Ticket) -> bool:
        if self.reading is None or ticket.memory is None:
            return False
        return ticket.memory > self.reading.total - self.headroom - (self._model or 0)

    def _free(self) -> int:
        return self.reading.free if self.reading else 0

    def hidden_cache(self, ticket: Ticket) -> int:
        return 0 if self.requests else self._growth_of_cache(ticket)

    def _growth_of_cache(self, ticket: Ticket) -> int:
        """An allocator that we cannot ask may keep what requests have used, for the next one.
        No wait would free that, so a request that needs it runs alone."""
        reading = self.reading
        if reading is None or not reading.own_may_be_cache or self._model is None:
            return 0
        return 0 if self._app_can_shed or ticket.lease else max(0, reading.own - self._model)
