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

from typing import Literal

from ..telemetry.record import Outcome, Phase

# What a disconnect does to the app. `auto` leaves it to end as its framework and server would;
# `observe` also passes on whatever it still sends.
OnDisconnect = Literal["auto", "cancel", "wait", "release", "observe"]


# No enums: before Python 3.12, looking up their members was a tenth of a request's cost.
State = Literal[
    "RECEIVING",
    "CLASSIFYING",
    "QUEUED",
    "REFUSING",  # we answer in the app's place
    "RUNNING",
    "STREAMING",  # a response of no declared length has begun
    "FINISHING",  # the last chunk is on its way
    "LINGERING",  # it has gone; the line waits a moment, for an exception behind it
    "HOLDING",  # the line is written, and a hold or a thread keeps the permit
    "STOPPING",  # the app has been told to stop
    "OVERRUNNING",  # it has, but not its threads; the line waits to say for how long
    "PREEMPTING",  # the app has been told to stop, to be called again later
    "PREEMPTED",  # it has, but not its threads
    "DONE",
]
# One that is SATISFIED has left with all that it waited for, before the last chunk.
Client = Literal["PRESENT", "SATISFIED", "GONE"]
# The app's response, its holds and its threads. It can end before the response has gone out, or
# long after. It is WITHOUT_PERMIT once `release` has given that back.
Work = Literal["NONE", "WITH_PERMIT", "WITHOUT_PERMIT"]
Action = Literal[
    "NOTE_DEPARTURE",
    "HANG_UP",  # on the app: its sends are dropped, and it receives the disconnect
    "LET_GO",  # the same for good: nothing that it sends or receives is an event
    "STOP_CLASSIFYING",
    "STOP_ENGINE",
    "TELL_APP",  # turn the flag, and call its callbacks
    "CANCEL_AFTER_GRACE",
    "CANCEL_NOW",
    "ANSWER_FOR_THE_APP",  # it is being stopped, but its client is still there
    "END_HOLDS",
    "WAKE",  # the server's task, which waits for a preempted request's threads
    "END_RESPONSE",  # the app's own part of the work is over
    "START_LINGER",
    "STOP_LINGERING",  # `linger_over` at once
    "LEAVE_GATE",
    "WRITE_LINE",
    "FORGET",
]
Actions = tuple[Action, ...]
_BEFORE_THE_APP = ("RECEIVING", "CLASSIFYING", "QUEUED")
_PRODUCING = ("RUNNING", "STREAMING")
_YIELDING = ("PREEMPTING", "PREEMPTED")
_ANSWERING = (*_PRODUCING, "REFUSING")
_AT_WORK = (*_PRODUCING, "PREEMPTING")
_LOGGED = ("DONE", "HOLDING")
_PAST_LINGERING = (*_LOGGED, "OVERRUNNING")
_AFTER_THE_RESPONSE = (*_PAST_LINGERING, "LINGERING")
_STOP_THE_APP: Actions = ("STOP_ENGINE", "TELL_APP", "CANCEL_AFTER_GRACE", "HANG_UP")


class Lifecycle:
    __slots__ = ("client", "on_disconnect", "outcome", "phase", "reason", "state", "work")

    def __init__(self, on_disconnect: OnDisconnect) -> None:
        self.on_disconnect: OnDisconnect = on_disconnect
        self.state: State = "RECEIVING"
        self.client: Client = "PRESENT"
        self.work: Work = "NONE"
        # For the line. With no outcome, the response says whether it completed or failed.
        self.phase: Phase = "receiving"
        self.outcome: Outcome | None = None
        self.reason: str | None = None

    @property
    def has_response_to_give(self) -> bool:
        return self.state not in _AFTER_THE_RESPONSE and self.state != "FINISHING"

    @property
    def _stops_engine(self) -> bool:
        return self.on_disconnect in ("cancel", "release")

    def observe(self) -> None:
        """It stops nothing from now on. What is being stopped already is not brought back."""
        if self.client == "PRESENT" and self.outcome is None:
            self.on_disconnect = "observe"
        elif self.on_disconnect != "observe":  # some of its sends may have been dropped
            self.on_disconnect = "wait"

    # On the way to the app

    def body_read(self) -> None:
        if self.state == "RECEIVING":
            self.state = "CLASSIFYING"

    def classified(self) -> None:
        if self.state == "CLASSIFYING":
            self.state, self.phase = "QUEUED", "queued"

    def granted(self) -> None:
        if self.state == "QUEUED":
            self.state, self.phase, self.work = "RUNNING", "running", "WITH_PERMIT"

    def refused(self, code: str | None) -> None:
        """With no code, the refusal is the engine's own, and is logged as its response."""
        if self.state in _BEFORE_THE_APP:
            self.state = "REFUSING"
            if code is not None:
                self._end_as("rejected", code)

    def crowded_out(self) -> Actions:
        """Its body has to make room for another."""
        return self._turn_away("rejected", "queue_full") if self.state in _BEFORE_THE_APP else ()

    # The response

    def stream_began(self) -> None:
        if self.state == "RUNNING":
            self.state, self.phase = "STREAMING", "streaming"

    def last_chunk(self) -> Actions:
        """Before it is sent, since servers report a finished response as a disconnect too."""
        if self.state in _ANSWERING:
            self.state = "FINISHING"
        elif self.state != "STOPPING":
            return ()
        return ("END_RESPONSE",)

    def last_chunk_sent(self) -> Actions:
        if self.state == "FINISHING":
            self.state = "LINGERING"
        elif self.state != "STOPPING":
            return ()
        return ("START_LINGER",)

    # The client. It `has_all` once the end marker, or the whole declared length, has gone out.

    def connection_closed(self, has_all: bool) -> Actions:
        return self.client_lost(has_all) if self.has_response_to_give else ()

    def client_lost(self, has_all: bool, reason: str | None = None) -> Actions:
        """It disconnected, or a send failed, or (with a reason) it stopped reading."""
        if self.client != "PRESENT" or self.state in _AFTER_THE_RESPONSE:
            return ()
        if has_all and reason is None and self.state not in (*_BEFORE_THE_APP, *_YIELDING):
            self.client = "SATISFIED"
            return ("NOTE_DEPARTURE", "HANG_UP")
        self.client = "GONE"
        self._end_as("disconnected", reason)
        return ("NOTE_DEPARTURE", *self._stop(self._stops_engine), "HANG_UP")

    def output_dropped(self, has_all: bool, grace_is_over: bool) -> Actions:
        """The app has sent more, to a client that has left."""
        if self.client != "SATISFIED" or self.state not in _PRODUCING:
            return ()
        if not has_all:  # its end marker was of one turn only, as in an agent's loop
            self.client = "GONE"
            self._end_as("disconnected")
        elif not grace_is_over:  # else it would send keep-alives for ever
            return ()
        return self._stop(self._stops_engine)

    def cancelled(self) -> Actions:
        """By the server."""
        if self.state not in _AFTER_THE_RESPONSE:
            self._end_as("failed", "cancelled")
        self.client = "GONE"
        return (*self._stop(self.on_disconnect != "observe"), "HANG_UP", "CANCEL_NOW")

    # Stopping it though its client is still there

    def preempted(self) -> Actions:
        """It has sent nothing yet."""
        if self.state != "RUNNING" or self.client != "PRESENT":
            return ()
        self.state = "PREEMPTING"
        return _STOP_THE_APP

    def dismissed(self, reason: str) -> Actions:
        """By an operator, for having run for too long, or for a quota that it has used up."""
        if self.state in _BEFORE_THE_APP and reason == "cancelled":
            return self._turn_away("failed", reason)
        if self.work == "NONE":
            return ()
        if self.state in (*_PRODUCING, *_YIELDING):
            self._end_as("failed", reason)
            answer: Actions = ("ANSWER_FOR_THE_APP",) if self.client == "PRESENT" else ()
            if self.state in _YIELDING:
                return (*answer, *self._stop(stops_engine=False), "END_HOLDS")
            self.state = "STOPPING"
            return (*_STOP_THE_APP, *answer, "END_HOLDS")
        if self.state == "STOPPING":  # its client had left, and it was allowed to go on
            return ("STOP_ENGINE", "CANCEL_AFTER_GRACE", "END_HOLDS")
        return ("END_HOLDS",)

    # The end

    def returned(self, raised: bool = False) -> Actions:
        """The app has, or our own answer in its place."""
        if self.state in _LOGGED:
            return ()
        if self.state in _YIELDING:  # what it raised is our doing
            self.state = "PREEMPTED"
            return ("END_RESPONSE",)
        if raised:
            self._end_as("failed", "exception")
        elif self.state in _PRODUCING and self.client == "PRESENT":
            self._end_as("failed", "truncated")
        if self.state == "LINGERING" and self.work == "NONE":
            return self._await_work()
        if self.state in _BEFORE_THE_APP:
            return self._end_without_running()
        if self.state != "STOPPING" and self.state not in _AFTER_THE_RESPONSE:
            self.state = "LINGERING"
        return ("END_RESPONSE", "STOP_LINGERING")

    def linger_over(self) -> Actions:
        return self._await_work() if self.state in ("LINGERING", "STOPPING") else ()

    def work_stopped(self) -> Actions:
        if self.work == "NONE" or self.state in _AT_WORK:
            return ()
        if self.state == "PREEMPTED":  # the gate takes its permit as it queues again
            self.state, self.phase, self.work = "QUEUED", "queued", "NONE"
            return ("WAKE",)
        leave: Actions = ("LEAVE_GATE",) if self.work == "WITH_PERMIT" else ()
        self.work = "NONE"
        if self.state == "HOLDING":
            self.state = "DONE"
            return (*leave, "FORGET")
        return (*leave, *self._await_work()) if self.state == "OVERRUNNING" else leave

    def server_returned(self) -> Actions:
        """From now on, the server takes nothing that a task left behind may send."""
        if self.state not in _PAST_LINGERING:
            return ("HANG_UP",)
        self.client = "GONE"
        return ("LET_GO",)

    def shutting_down(self) -> Actions:
        """No server waits for a thread that is left over, so its line cannot either."""
        if self.state != "OVERRUNNING":
            return ()
        self.state = "HOLDING"
        return ("WRITE_LINE",)

    # Steps that several events share

    def _end_as(self, outcome: Outcome, reason: str | None = None) -> None:
        if self.outcome is None:
            self.outcome, self.reason = outcome, reason

    def _turn_away(self, outcome: Outcome, reason: str) -> Actions:
        action: Action = "LEAVE_GATE" if self.state == "QUEUED" else "STOP_CLASSIFYING"
        self.state = "REFUSING"
        self._end_as(outcome, reason)
        return (action,)

    def _stop(self, stops_engine: bool) -> Actions:
        if self.state in _BEFORE_THE_APP:
            return self._end_without_running()
        if self.state in _YIELDING:  # it has been told already
            self.state = "STOPPING" if self.state == "PREEMPTING" else "OVERRUNNING"
            return ("WAKE",)
        if self.state not in _PRODUCING:
            return ()
        self.state = "STOPPING"
        actions: Actions = ("STOP_ENGINE", "TELL_APP") if stops_engine else ("TELL_APP",)
        if self.on_disconnect == "release" and self.outcome == "disconnected":
            self.work = "WITHOUT_PERMIT"
            return (*actions, "LEAVE_GATE")
        return (*actions, "CANCEL_AFTER_GRACE") if self.on_disconnect == "cancel" else actions

    def _end_without_running(self) -> Actions:
        first: dict[State, Action] = {"CLASSIFYING": "STOP_CLASSIFYING", "QUEUED": "LEAVE_GATE"}
        action, self.state = first.get(self.state), "DONE"
        return (*filter(None, [action]), "WRITE_LINE", "FORGET")

    def _await_work(self) -> Actions:
        """The line is due, unless it has to say how long the work went on."""
        if self.work == "NONE":
            self.state = "DONE"
            return ("WRITE_LINE", "FORGET")
        if self.state == "STOPPING":
            self.state = "OVERRUNNING"
            return ()
        self.state = "HOLDING"
        return ("WRITE_LINE",)
