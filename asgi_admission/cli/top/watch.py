"""What is known of a server after each look: its last status, and its recent pace."""

import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from .client import NoStatus, StatusClient
from .status import Status

# Totals move in steps, as requests end, so a pace is taken over more than one look.
_PACE_SECONDS = 10
_REMEMBERED_LOOKS = 200


class _Totals(NamedTuple):
    at: float
    requests: int
    tokens: int


class Pace(NamedTuple):
    requests_per_second: float
    tokens_per_second: float


class Watch:
    def __init__(self, client: StatusClient, clock: Callable[[], float] = time.monotonic) -> None:
        self.client = client
        self.status: Status | None = None
        self.problem: str | None = None
        self.paces: deque[Pace] = deque(maxlen=_REMEMBERED_LOOKS)
        self._clock = clock
        self._answered_at = 0.0
        self._totals: deque[_Totals] = deque()

    @property
    def status_age_ms(self) -> float:
        return (self._clock() - self._answered_at) * 1000

    def look(self) -> None:
        try:
            self.status, self.problem = self.client.fetch(), None
        except NoStatus as error:
            self.problem = str(error)
            self._start_afresh()
        else:
            self._answered_at = self._clock()
            self._note_pace(self.status)

    def _note_pace(self, status: Status) -> None:
        totals = self._totals
        now = _Totals(
            self._answered_at, sum(status.outcomes.values()), status.completion_tokens or 0
        )
        if totals and (now.requests < totals[-1].requests or now.tokens < totals[-1].tokens):
            self._start_afresh()  # it has restarted
        while len(totals) > 1 and now.at - totals[1].at >= _PACE_SECONDS:
            totals.popleft()
        if totals and (seconds := now.at - totals[0].at) > 0:
            requests, tokens = now.requests - totals[0].requests, now.tokens - totals[0].tokens
            self.paces.append(Pace(requests / seconds, tokens / seconds))
        totals.append(now)

    def _start_afresh(self) -> None:
        self._totals.clear()
        self.paces.clear()
