"""All that the gate knows of a limit: what it tells one, and what it asks."""

import enum
import math
from collections.abc import Iterable

from .rules import Rules
from .ticket import Blocker, GateRefusal, Served, Ticket


class Answer(enum.Enum):
    """To the question whether a request may start."""

    GO = enum.auto()
    WAIT = enum.auto()  # and so do those behind it, or a large one would never see enough room
    SKIP_TENANT = enum.auto()  # the waiters of other tenants may go
    SKIP_CLASS = enum.auto()
    STEP_ASIDE = enum.auto()  # all others may go, until the limit calls it back
    TOO_LATE = enum.auto()


# A waiter, and why it is refused. With None, it is called back from aside.
Verdict = tuple[Ticket, GateRefusal | None]


class Listener:
    """It hears of each request's arrival, and then of its start and end, or that it was dropped.

    One that comes into use later may hear of an end whose start it missed.
    """

    is_in_use = True  # else it hears nothing, until the rules change
    is_for_waiters = False  # then it hears of no arrival or end, nor of a start without a wait

    def resize(self, rules: Rules) -> None:
        """What already runs goes on, even if it no longer fits."""

    def arrived(self, ticket: Ticket, now: float) -> None:
        pass

    def started(self, ticket: Ticket, now: float) -> None:
        pass

    def first_token(self, ticket: Ticket, now: float) -> None:
        """Of a stream."""

    def ended(self, ticket: Ticket, served: Served, now: float) -> None:
        pass

    def dropped(self, ticket: Ticket, now: float) -> None:
        """It has left, or was refused, without having run."""


class Limit(Listener):
    """A request starts when every limit answers GO."""

    name: Blocker = "permit"  # what those whom it holds back are said to wait for
    shortage: GateRefusal | None = None  # and their refusal if they can wait no longer, if its own
    look_at = math.inf  # when it needs a pass, even if nothing happens
    goes_by_class = False  # its WAIT says nothing about a waiter of another class

    def answer(self, ticket: Ticket, now: float) -> Answer:
        return Answer.GO

    def refusal(self, ticket: Ticket, now: float) -> GateRefusal | None:
        """Why no wait could help. It is asked on arrival, and again if the request has to wait."""
        return None

    def bound(self, now: float) -> tuple[int, str] | None:
        """How many it lets run now, if it sets such a number, and the reason for the status."""
        return None

    def freed_by_preemption(self, waiter: Ticket) -> int | None:
        """None if stopping others would not help the waiter; else the permits already free."""
        return 0

    # While requests wait

    def waiting(self, ticket: Ticket, now: float) -> None:
        """It has been given a place in the queue."""

    def review(self, now: float) -> Iterable[Verdict]:
        """Before each pass."""
        return ()

    def stepped_aside(self, ticket: Ticket, now: float) -> None:
        """At this limit's own answer."""

    def next_is_held(self, ticket: Ticket, by: "Limit") -> None:
        """The pass has stopped at this waiter."""

    def takes_over(self, newcomer: Ticket) -> bool:
        """Whether it is too soon to say that it has to wait. The limit then asks elsewhere, and
        the newcomer is in no queue until `Gate.reconsider`."""
        return False


def in_the_way(limits: Iterable[Limit], ticket: Ticket, now: float) -> tuple[Limit, Answer] | None:
    for limit in limits:
        if (answer := limit.answer(ticket, now)) is not Answer.GO:
            return limit, answer
    return None


def go_if(fits: bool) -> Answer:
    return Answer.GO if fits else Answer.WAIT


def has_room(taken: int, wanted: int, size: float) -> bool:
    """A claim takes at most the whole of a limit, so one that is larger runs alone."""
    return size > 0 and taken + min(wanted, size) <= size
