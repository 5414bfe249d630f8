"""The life of one request: every state, and every transition. No I/O, and no clock.

                                .------- PREEMPTED <- PREEMPTING
                                v                         ^
    RECEIVING -> CLASSIFYING -> QUEUED --------------> RUNNING -> STREAMING
        |             |           |                       '----+-----'
        '-------> REFUSING <------'                            |---------> STOPPING
                      |                                        v              |
                      '----------------------------------> FINISHING          v
                                                               v         OVERRUNNING
                                              HOLDING <--- LINGERING          |
                                                 '---------> DONE <-----------'

Each event is a method, which returns what the handler has to do, in order. An event that means
nothing in the present state returns nothing. Whatever the order of events:

- the request leaves the gate once, and only after its work has stopped (but for `release`);
- its line is written once, and the first ending stands;
- once its client has gone, nothing more is sent.

A request can also go straight to DONE from any state in which it has no permit.
"""

import enum
from typing import Literal

from ..telemetry.record import Outcome, Phase

# What a disconnect does to the app. `auto` leaves it to end as its framework and server would;
# `observe` also passes on whatever it still sends.
OnDisconnect = Literal["auto", "cancel", "wait", "release", "observe"]


class State(enum.Enum):
    RECEIVING = enum.auto()
    CLASSIFYING = enum.auto()
    QUEUED = enum.auto()
    REFUSING = enum.auto()  # we answer in the app's place
    RUNNING = enum.auto()
    STREAMING = enum.auto()  # a response of no declared length has begun
    FINISHING = enum.auto()  # the last chunk is on its way
    LINGERING = enum.auto()  # it has gone; the line waits a moment, for an exception behind it
    HOLDING = enum.auto()  # the line is written, and a hold or a thread keeps the permit
    STOPPING = enum.auto()  # the app has been told to stop
    OVERRUNNING = enum.auto()  # it has, but not its threads; the line waits to say for how long
    PREEMPTING = enum.auto()  # the app has been told to stop, to be called again later
    PREEMPTED = enum.auto()  # it has, but not its threads
    DONE = enum.auto()


class Client(enum.Enum):
    PRESENT = enum.auto()
    SATISFIED = enum.auto()  # it left with all that it waited for, before the last chunk
    GONE = enum.auto()


class Work(enum.Enum):
    """The app's response, its holds and its threads. It can end before the response has gone out,
    or long after."""

    NONE = enum.auto()  # not yet, or no longer
    WITH_PERMIT = enum.auto()
    WITHOUT_PERMIT = enum.auto()  # `release` has given it back


class Action(enum.Enum):
    NOTE_DEPARTURE = enum.auto()
    HANG_UP = enum.auto()  # on the app: its sends are dropped, and it receives the disconnect
    LET_GO = enum.auto()  # the same for good: nothing that it sends or receives is an event
    STOP_CLASSIFYING = enum.auto()
    STOP_ENGINE = enum.auto()
    TELL_APP = enum.auto()  # turn the flag, and call its callbacks
    CANCEL_AFTER_GRACE = enum.auto()
    CANCEL_NOW = enum.auto()
    ANSWER_FOR_THE_APP = enum.auto()  # it is being stopped, but its client is still there
    END_HOLDS = enum.auto()
    WAKE = enum.auto()  # the server's task, which waits for a preempted request's threads
    END_RESPONSE = enum.auto()  # the app's own part of the work is over
    START_LINGER = enum.auto()
    STOP_LINGERING = enum.auto()  # `linger_over` at once
    LEAVE_GATE = enum.auto()
    WRITE_LINE = enum.auto()
    FORGET = enum.auto()


Actions = tuple[Action, ...]
_BEFORE_THE_APP = (State.RECEIVING, State.CLASSIFYING, State.QUEUED)
_PRODUCING = (State.RUNNING, State.STREAMING)
_YIELDING = (State.PREEMPTING, State.PREEMPTED)
_ANSWERING = (*_PRODUCING, State.REFUSING)
_AT_WORK = (*_PRODUCING, State.PREEMPTING)
_LOGGED = (State.DONE, State.HOLDING)
_PAST_LINGERING = (*_LOGGED, State.OVERRUNNING)
_AFTER_THE_RESPONSE = (*_PAST_LINGERING, State.LINGERING)
_STOP_THE_APP = (
    *(Action.STOP_ENGINE, Action.TELL_APP),
    *(Action.CANCEL_AFTER_GRACE, Action.HANG_UP),
)


class Lifecycle:
    __slots__ = ("client", "on_disconnect", "outcome", "phase", "reason", "state", "work")

    def __init__(self, on_disconnect: OnDisconnect) -> None:
        self.on_disconnect: OnDisconnect = on_disconnect
        self.state = State.RECEIVING
        self.client = Client.PRESENT
        self.work = Work.NONE
        # For the line. With no outcome, the response says whether it completed or failed.
        self.phase: Phase = "receiving"
        self.outcome: Outcome | None = None
        self.reason: str | None = None

    @property
    def has_response_to_give(self) -> bool:
        return self.state not in _AFTER_THE_RESPONSE and self.state is not State.FINISHING

    @property
    def _stops_engine(self) -> bool:
        return self.on_disconnect in ("cancel", "release")

    def observe(self) -> None:
        """It stops nothing from now on. What is being stopped already is not brought back."""
        if self.client is Client.PRESENT and self.outcome is None:
            self.on_disconnect = "observe"
        elif self.on_disconnect != "observe":  # some of its sends may have been dropped
            self.on_disconnect = "wait"

    # On the way to the app

    def body_read(self) -> None:
        if self.state is State.RECEIVING:
            self.state = State.CLASSIFYING

    def classified(self) -> None:
        if self.state is State.CLASSIFYING:
            self.state, self.phase = State.QUEUED, "queued"

    def granted(self) -> None:
        if self.state is State.QUEUED:
            self.state, self.phase, self.work = State.RUNNING, "running", Work.WITH_PERMIT

    def refused(self, code: str | None) -> None:
        """With no code, the refusal is the engine's own, and is logged as its response."""
        if self.state in _BEFORE_THE_APP:
            self.state = State.REFUSING
            if code is not None:
                self._end_as("rejected", code)

    def crowded_out(self) -> Actions:
        """Its body has to make room for another."""
        return self._turn_away("rejected", "queue_full") if self.state in _BEFORE_THE_APP else ()

    # The response

    def stream_began(self) -> None:
        if self.state is State.RUNNING:
            self.state, self.phase = State.STREAMING, "streaming"

    def last_chunk(self) -> Actions:
        """Before it is sent, since servers report a finished response as a disconnect too."""
        if self.state in _ANSWERING:
            self.state = State.FINISHING
        elif self.state is not State.STOPPING:
            return ()
        return (Action.END_RESPONSE,)

    def last_chunk_sent(self) -> Actions:
        if self.state is State.FINISHING:
            self.state = State.LINGERING
        elif self.state is not State.STOPPING:
            return ()
        return (Action.START_LINGER,)

    # The client. It `has_all` once the end marker, or the whole declared length, has gone out.

    def connection_closed(self, has_all: bool) -> Actions:
        return self.client_lost(has_all) if self.has_response_to_give else ()

    def client_lost(self, has_all: bool, reason: str | None = None) -> Actions:
        """It disconnected, or a send failed, or (with a reason) it stopped reading."""
        if self.client is not Client.PRESENT or self.state in _AFTER_THE_RESPONSE:
            return ()
        if has_all and reason is None and self.state not in (*_BEFORE_THE_APP, *_YIELDING):
            self.client = Client.SATISFIED
            return (Action.NOTE_DEPARTURE, Action.HANG_UP)
        self.client = Client.GONE
        self._end_as("disconnected", reason)
        return (Action.NOTE_DEPARTURE, *self._stop(self._stops_engine), Action.HANG_UP)

    def output_dropped(self, has_all: bool, grace_is_over: bool) -> Actions:
        """The app has sent more, to a client that has left."""
        if self.client is not Client.SATISFIED or self.state not in _PRODUCING:
            return ()
        if not has_all:  # its end marker was of one turn only, as in an agent's loop
            self.client = Client.GONE
            self._end_as("disconnected")
        elif not grace_is_over:  # else it would send keep-alives for ever
            return ()
        return self._stop(self._stops_engine)

    def cancelled(self) -> Actions:
        """By the server."""
        if self.state not in _AFTER_THE_RESPONSE:
            self._end_as("failed", "cancelled")
        self.client = Client.GONE
        return (*self._stop(self.on_disconnect != "observe"), Action.HANG_UP, Action.CANCEL_NOW)

    # Stopping it though its client is still there

    def preempted(self) -> Actions:
        """It has sent nothing yet."""
        if self.state is not State.RUNNING or self.client is not Client.PRESENT:
            return ()
        self.state = State.PREEMPTING
        return _STOP_THE_APP

    def dismissed(self, reason: str) -> Actions:
        """By an operator, for having run for too long, or for a quota that it has used up."""
        if self.state in _BEFORE_THE_APP and reason == "cancelled":
            return self._turn_away("failed", reason)
        if self.work is Work.NONE:
            return ()
        if self.state in (*_PRODUCING, *_YIELDING):
            self._end_as("failed", reason)
            answer = (Action.ANSWER_FOR_THE_APP,) if self.client is Client.PRESENT else ()
            if self.state in _YIELDING:
                return (*answer, *self._stop(stops_engine=False), Action.END_HOLDS)
            self.state = State.STOPPING
            return (*_STOP_THE_APP, *answer, Action.END_HOLDS)
        if self.state is State.STOPPING:  # its client had left, and it was allowed to go on
            return (Action.STOP_ENGINE, Action.CANCEL_AFTER_GRACE, Action.END_HOLDS)
        return (Action.END_HOLDS,)

    # The end

    def returned(self, raised: bool = False) -> Actions:
        """The app has, or our own answer in its place."""
        if self.state in _LOGGED:
            return ()
        if self.state in _YIELDING:  # what it raised is our doing
            self.state = State.PREEMPTED
            return (Action.END_RESPONSE,)
        if raised:
            self._end_as("failed", "exception")
        elif self.state in _PRODUCING and self.client is Client.PRESENT:
            self._end_as("failed", "truncated")
        if self.state is State.LINGERING and self.work is Work.NONE:
            return self._await_work()
        if self.state in _BEFORE_THE_APP:
            return self._end_without_running()
        if self.state is not State.STOPPING and self.state not in _AFTER_THE_RESPONSE:
            self.state = State.LINGERING
        return (Action.END_RESPONSE, Action.STOP_LINGERING)

    def linger_over(self) -> Actions:
        return self._await_work() if self.state in (State.LINGERING, State.STOPPING) else ()

    def work_stopped(self) -> Actions:
        if self.work is Work.NONE or self.state in _AT_WORK:
            return ()
        if self.state is State.PREEMPTED:  # the gate takes its permit as it queues again
            self.state, self.phase, self.work = State.QUEUED, "queued", Work.NONE
            return (Action.WAKE,)
        leave = (Action.LEAVE_GATE,) if self.work is Work.WITH_PERMIT else ()
        self.work = Work.NONE
        if self.state is State.HOLDING:
            self.state = State.DONE
            return (*leave, Action.FORGET)
        return (*leave, *self._await_work()) if self.state is State.OVERRUNNING else leave

    def server_returned(self) -> Actions:
        """From now on, the server takes nothing that a task left behind may send."""
        if self.state not in _PAST_LINGERING:
            return (Action.HANG_UP,)
        self.client = Client.GONE
        return (Action.LET_GO,)

    def shutting_down(self) -> Actions:
        """No server waits for a thread that is left over, so its line cannot either."""
        if self.state is not State.OVERRUNNING:
            return ()
        self.state = State.HOLDING
        return (Action.WRITE_LINE,)

    # Steps that several events share

    def _end_as(self, outcome: Outcome, reason: str | None = None) -> None:
        if self.outcome is None:
            self.outcome, self.reason = outcome, reason

    def _turn_away(self, outcome: Outcome, reason: str) -> Actions:
        action = Action.LEAVE_GATE if self.state is State.QUEUED else Action.STOP_CLASSIFYING
        self.state = State.REFUSING
        self._end_as(outcome, reason)
        return (action,)

    def _stop(self, stops_engine: bool) -> Actions:
        if self.state in _BEFORE_THE_APP:
            return self._end_without_running()
        if self.state in _YIELDING:  # it has been told already
            self.state = State.STOPPING if self.state is State.PREEMPTING else State.OVERRUNNING
            return (Action.WAKE,)
        if self.state not in _PRODUCING:
            return ()
        self.state = State.STOPPING
        actions = (Action.STOP_ENGINE, Action.TELL_APP) if stops_engine else (Action.TELL_APP,)
        if self.on_disconnect == "release" and self.outcome == "disconnected":
            self.work = Work.WITHOUT_PERMIT
            return (*actions, Action.LEAVE_GATE)
        return (*actions, Action.CANCEL_AFTER_GRACE) if self.on_disconnect == "cancel" else actions

    def _end_without_running(self) -> Actions:
        first = {State.CLASSIFYING: Action.STOP_CLASSIFYING, State.QUEUED: Action.LEAVE_GATE}
        action, self.state = first.get(self.state), State.DONE
        return (*filter(None, [action]), Action.WRITE_LINE, Action.FORGET)

    def _await_work(self) -> Actions:
        """The line is due, unless it has to say how long the work went on."""
        if self.work is Work.NONE:
            self.state = State.DONE
            return (Action.WRITE_LINE, Action.FORGET)
        if self.state is State.STOPPING:
            self.state = State.OVERRUNNING
            return ()
        self.state = State.HOLDING
        return (Action.WRITE_LINE,)
