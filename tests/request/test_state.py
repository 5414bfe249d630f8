"""Tries every event in every state that can be reached, and judges by the actions returned."""

import itertools
from operator import attrgetter
from typing import get_args

import pytest

from asgi_admission.request.state import Lifecycle, State

FIELDS = attrgetter(*Lifecycle.__slots__)
BOTH = (False, True)
EVENTS = [
    *((name,) for name in ("body_read", "classified", "granted", "stream_began", "last_chunk")),
    *((name,) for name in ("last_chunk_sent", "cancelled", "linger_over", "work_stopped")),
    *((name,) for name in ("server_returned", "shutting_down", "preempted", "crowded_out")),
    *(("dismissed", reason) for reason in ("cancelled", "run_timeout")),
    *(("refused", code) for code in (None, "queue_full")),
    *((name, value) for name in ("connection_closed", "returned") for value in BOTH),
    *(("client_lost", *given) for given in itertools.product(BOTH, (None, "slow_client"))),
    *(("output_dropped", *given) for given in itertools.product(BOTH, BOTH)),
]
ONCE = (
    "LEAVE_GATE",
    "WRITE_LINE",
    "FORGET",
    "TELL_APP",
    "ANSWER_FOR_THE_APP",
)


class World:
    """What a handler would have done by now."""

    def __init__(self, mode):
        self.life, self.done, self.path = Lifecycle(mode), frozenset(), ()

    @property
    def key(self):
        return FIELDS(self.life), self.done

    def after(self, name, *arguments):
        world, old = World(self.life.on_disconnect), self.life
        world.done, world.path = self.done, (*self.path, (name, *arguments))
        for field in Lifecycle.__slots__:
            setattr(world.life, field, getattr(old, field))
        if name not in ("work_stopped", "linger_over") or "END_RESPONSE" in self.done:
            world.apply(name, *arguments)
        return world

    def apply(self, name, *arguments):
        life, ending = self.life, (self.life.outcome, self.life.reason)
        had_left = life.client != "PRESENT"
        actions = getattr(life, name)(*arguments) or ()
        self.done |= {"stopped"} if name == "work_stopped" else set()
        self.done |= {"queued"} if life.state == "QUEUED" else set()
        if name == "refused" and life.state == "REFUSING" and "LEAVE_GATE" not in self.done:
            self.done -= {"queued"}  # the gate has let go of it
        self.done |= {"ran"} if life.state == "RUNNING" else set()
        if ending[0] is not None or "WRITE_LINE" in self.done:
            assert (life.outcome, life.reason) == ending, self.path
        assert not (had_left and life.client == "PRESENT"), self.path
        for action in actions:
            self.do(action)
        if "WAKE" in actions and life.state == "QUEUED":  # it starts over
            assert "stopped" in self.done, self.path
            assert life.client == "PRESENT", self.path
            self.done = frozenset({"queued"})

    def do(self, action):
        life, done = self.life, self.done
        assert action not in ONCE or action not in done, self.path
        is_working = "ran" in done and "stopped" not in done
        if action == "LEAVE_GATE" and is_working:
            assert (life.on_disconnect, life.outcome) == ("release", "disconnected"), self.path
        if action == "WRITE_LINE" and is_working and "TELL_APP" in done:
            assert self.path[-1] == ("shutting_down",), self.path
        if action == "FORGET":
            assert "WRITE_LINE" in done, self.path
            assert not is_working, self.path
        if action == "CANCEL_AFTER_GRACE" and self.path[-1][0] not in (
            "preempted",
            "dismissed",
        ):
            assert life.on_disconnect == "cancel", self.path
        if action == "TELL_APP":
            assert is_working, self.path
            assert "END_RESPONSE" not in done, self.path
        self.done |= {action}
        if action == "STOP_LINGERING":
            self.apply("linger_over")


def reachable(mode):
    worlds, pending = {}, [World(mode)]
    while pending:
        if (world := pending.pop()).key not in worlds:
            worlds[world.key] = world
            pending += [world.after(*event) for event in EVENTS]
    return worlds.values()


@pytest.mark.parametrize("mode", ["auto", "cancel", "wait", "release", "observe"])
def test_from_any_state_it_ends_with_one_line_and_its_permit_back(mode):
    worlds = reachable(mode)
    assert {world.life.state for world in worlds} == set(get_args(State))
    for world in worlds:
        ended = world.after("returned").after("work_stopped")
        if ended.life.state == "QUEUED":  # it was preempted
            ended = ended.after("granted").after("returned").after("work_stopped")
        assert (ended.life.state, ended.life.work) == ("DONE", "NONE"), ended.path
        assert {"WRITE_LINE", "FORGET"} <= ended.done, ended.path
        assert ("LEAVE_GATE" in ended.done) == ("queued" in ended.done), ended.path


RUNS = [("body_read",), ("classified",), ("granted",)]
STREAMS = [*RUNS, ("stream_began",)]
LEAVES, LEAVES_SATISFIED = ("connection_closed", False), ("connection_closed", True)
SENDS_LAST = [("last_chunk",), ("last_chunk_sent",)]


def played(events, mode="cancel"):
    world = World(mode)
    for event in events:
        world = world.after(*event)
    return world


@pytest.mark.parametrize(
    ("events", "ending"),
    [
        ([LEAVES], "disconnected None receiving"),
        ([*RUNS[:2], LEAVES, RUNS[2]], "disconnected None queued"),
        ([*RUNS[:2], ("refused", "deadline"), LEAVES], "rejected deadline queued"),
        ([("refused", None), *SENDS_LAST], "None None receiving"),
        ([("returned", True)], "failed exception receiving"),
        (RUNS, "failed truncated running"),
        ([*RUNS[:2], ("dismissed", "cancelled")], "failed cancelled queued"),
        ([*RUNS, ("dismissed", "run_timeout"), LEAVES], "failed run_timeout running"),
        ([*RUNS, ("preempted",), ("returned", True), LEAVES], "disconnected None running"),
        ([*STREAMS, ("last_chunk",), LEAVES], "None None streaming"),
        ([*STREAMS, ("last_chunk",), ("client_lost", False)], "disconnected None streaming"),
        ([*STREAMS, ("client_lost", True, "slow_client")], "disconnected slow_client streaming"),
        ([*STREAMS, ("last_chunk",), ("cancelled",)], "failed cancelled streaming"),
        ([*STREAMS, *SENDS_LAST, ("cancelled",), ("client_lost", False)], "None None streaming"),
        ([*STREAMS, *SENDS_LAST, ("returned", True)], "failed exception streaming"),
        ([*STREAMS, *SENDS_LAST, ("linger_over",), ("returned", True)], "None None streaming"),
        ([*STREAMS, LEAVES_SATISFIED], "None None streaming"),
        ([*STREAMS, LEAVES_SATISFIED, ("output_dropped", True, True)], "None None streaming"),
        (
            [*STREAMS, LEAVES_SATISFIED, ("output_dropped", False, False)],
            "disconnected None streaming",
        ),
    ],
)
def test_what_the_line_says(events, ending):
    life = played([*events, ("returned",)]).life
    assert f"{life.outcome} {life.reason} {life.phase}" == ending


@pytest.mark.parametrize(
    ("mode", "events", "expected"),
    [
        ("cancel", [LEAVES], "STOP_ENGINE TELL_APP CANCEL_AFTER_GRACE"),
        ("auto", [LEAVES], "TELL_APP"),
        ("wait", [LEAVES], "TELL_APP"),
        ("observe", [("cancelled",)], "TELL_APP CANCEL_NOW"),
        ("release", [LEAVES], "STOP_ENGINE TELL_APP LEAVE_GATE"),
        ("wait", [("cancelled",)], "STOP_ENGINE TELL_APP CANCEL_NOW"),
        ("release", [("cancelled",)], "STOP_ENGINE TELL_APP CANCEL_NOW"),
        ("cancel", [LEAVES_SATISFIED, ("output_dropped", True, False)], ""),
        ("wait", [LEAVES_SATISFIED, ("output_dropped", True, True)], "TELL_APP"),
        ("release", [LEAVES_SATISFIED, ("output_dropped", True, True)], "STOP_ENGINE TELL_APP"),
    ],
)
def test_how_each_mode_stops_the_work(mode, events, expected):
    done = played([*STREAMS, *events], mode).done - {"queued", "ran", "NOTE_DEPARTURE"}
    assert done == {*expected.split(), "HANG_UP"}


def test_an_abandoned_apps_last_chunk_frees_the_permit_though_it_has_not_returned():
    world = played([*STREAMS, LEAVES, *SENDS_LAST, ("work_stopped",)])
    assert {"LEAVE_GATE", "START_LINGER"} <= world.done
    assert "WRITE_LINE" in world.after("linger_over").done


def test_a_task_that_is_left_behind_sends_nothing_once_the_server_has_returned():
    assert played([*STREAMS, ("returned",), ("server_returned",)]).life.client == "GONE"


QUEUES, RETURNS, STOPS, LINGERED = RUNS[:2], ("returned",), ("work_stopped",), ("linger_over",)
OPERATOR, TOO_LONG, PREEMPT = (
    ("dismissed", "cancelled"),
    ("dismissed", "run_timeout"),
    ("preempted",),
)
LOST, LOST_SATISFIED = ("client_lost", False), ("client_lost", True)
STOP = "STOP_ENGINE TELL_APP CANCEL_AFTER_GRACE HANG_UP"
LINE = "WRITE_LINE FORGET"
HOLDS = [*STREAMS, *SENDS_LAST, LINGERED]
OVERRUNS = [*STREAMS, LEAVES, RETURNS]


# The last event's result: the state, the client, and then the actions in order.
@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([LOST_SATISFIED], f"DONE GONE NOTE_DEPARTURE {LINE} HANG_UP"),
        ([RUNS[0], LEAVES], f"DONE GONE NOTE_DEPARTURE STOP_CLASSIFYING {LINE} HANG_UP"),
        ([*QUEUES, LEAVES_SATISFIED], f"DONE GONE NOTE_DEPARTURE LEAVE_GATE {LINE} HANG_UP"),
        ([("refused", "draining")], "REFUSING PRESENT"),
        ([("refused", "draining"), SENDS_LAST[0]], "FINISHING PRESENT END_RESPONSE"),
        ([("refused", "draining"), LEAVES], "REFUSING GONE NOTE_DEPARTURE HANG_UP"),
        ([*RUNS, ("refused", "deadline")], "RUNNING PRESENT"),
        ([*STREAMS, LEAVES], f"STOPPING GONE NOTE_DEPARTURE {STOP}"),
        ([*STREAMS, LEAVES, LEAVES], "STOPPING GONE"),
        ([*STREAMS, LEAVES_SATISFIED], "STREAMING SATISFIED NOTE_DEPARTURE HANG_UP"),
        ([*STREAMS, LEAVES_SATISFIED, LOST], "STREAMING SATISFIED"),
        (
            [*STREAMS, LEAVES_SATISFIED, ("output_dropped", False, False)],
            "STOPPING GONE STOP_ENGINE TELL_APP CANCEL_AFTER_GRACE",
        ),
        (
            [*STREAMS, LEAVES_SATISFIED, SENDS_LAST[0], ("output_dropped", False, False)],
            "FINISHING SATISFIED",
        ),
        ([*STREAMS, LEAVES_SATISFIED, RETURNS], "LINGERING SATISFIED END_RESPONSE STOP_LINGERING"),
        ([*STREAMS, ("output_dropped", False, True)], "STREAMING PRESENT"),
        ([*STREAMS, ("cancelled",)], f"STOPPING GONE {STOP} CANCEL_NOW"),
        ([*STREAMS, SENDS_LAST[1]], "STREAMING PRESENT"),
        ([*STREAMS, *SENDS_LAST], "LINGERING PRESENT START_LINGER"),
        ([*STREAMS, *SENDS_LAST, LEAVES], "LINGERING PRESENT"),
        ([*STREAMS, *SENDS_LAST, SENDS_LAST[0]], "LINGERING PRESENT"),
        ([*STREAMS, *SENDS_LAST, STOPS], "LINGERING PRESENT LEAVE_GATE"),
        ([*STREAMS, STOPS], "STREAMING PRESENT"),
        ([*STREAMS, ("server_returned",)], "STREAMING PRESENT HANG_UP"),
        (HOLDS, "HOLDING PRESENT WRITE_LINE"),
        ([*HOLDS, LOST], "HOLDING PRESENT"),
        ([*HOLDS, RETURNS], "HOLDING PRESENT"),
        ([*HOLDS, TOO_LONG], "HOLDING PRESENT END_HOLDS"),
        ([*HOLDS, ("server_returned",)], "HOLDING GONE LET_GO"),
        ([*HOLDS, STOPS], "DONE PRESENT LEAVE_GATE FORGET"),
        ([*HOLDS, STOPS, OPERATOR], "DONE PRESENT"),
        ([*HOLDS, STOPS, RETURNS], "DONE PRESENT"),
        ([*HOLDS, STOPS, ("server_returned",)], "DONE GONE LET_GO"),
        ([*OVERRUNS, STOPS], f"DONE GONE LEAVE_GATE {LINE}"),
        ([*OVERRUNS, RETURNS], "OVERRUNNING GONE END_RESPONSE STOP_LINGERING"),
        ([*OVERRUNS, ("shutting_down",)], "HOLDING GONE WRITE_LINE"),
        ([*RUNS, PREEMPT], f"PREEMPTING PRESENT {STOP}"),
        ([*STREAMS, PREEMPT], "STREAMING PRESENT"),
        ([*RUNS, LEAVES_SATISFIED, PREEMPT], "RUNNING SATISFIED"),
        ([*RUNS, PREEMPT, STOPS], "PREEMPTING PRESENT"),
        ([*RUNS, PREEMPT, LEAVES_SATISFIED], "STOPPING GONE NOTE_DEPARTURE WAKE HANG_UP"),
        ([*RUNS, PREEMPT, RETURNS], "PREEMPTED PRESENT END_RESPONSE"),
        ([*RUNS, PREEMPT, RETURNS, LEAVES], "OVERRUNNING GONE NOTE_DEPARTURE WAKE HANG_UP"),
        ([*RUNS, PREEMPT, RETURNS, STOPS], "QUEUED PRESENT WAKE"),
        ([*RUNS, PREEMPT, OPERATOR], "STOPPING PRESENT ANSWER_FOR_THE_APP WAKE END_HOLDS"),
        ([OPERATOR], "REFUSING PRESENT STOP_CLASSIFYING"),
        ([RUNS[0], OPERATOR], "REFUSING PRESENT STOP_CLASSIFYING"),
        ([*QUEUES, OPERATOR], "REFUSING PRESENT LEAVE_GATE"),
        ([*QUEUES, TOO_LONG], "QUEUED PRESENT"),
        ([*RUNS, OPERATOR], f"STOPPING PRESENT {STOP} ANSWER_FOR_THE_APP END_HOLDS"),
        ([*STREAMS, LEAVES_SATISFIED, TOO_LONG], f"STOPPING SATISFIED {STOP} END_HOLDS"),
        ([*STREAMS, LEAVES, TOO_LONG], "STOPPING GONE STOP_ENGINE CANCEL_AFTER_GRACE END_HOLDS"),
        ([*RUNS, OPERATOR, RETURNS, ("server_returned",)], "OVERRUNNING GONE LET_GO"),
    ],
)
def test_what_an_event_does(events, expected):
    *earlier, (name, *arguments) = events
    life = played(earlier).life
    actions = getattr(life, name)(*arguments) or ()
    assert " ".join((life.state, life.client, *actions)) == expected


def test_there_is_no_response_to_give_once_its_last_chunk_is_on_its_way():
    events = [*STREAMS, *SENDS_LAST, LINGERED, STOPS]
    lives = (played(events[:count]).life for count in range(len(STREAMS), len(events) + 1))
    assert [life.has_response_to_give for life in lives] == [True, False, False, False, False]
