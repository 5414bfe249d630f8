"""Tries every event in every state that can be reached, and judges by the actions returned."""

import copy
import itertools

import pytest

from asgi_admission.request.state import Action, Client, Lifecycle, State, Work

BOTH = (False, True)
EVENTS = [
    *((name,) for name in ("body_read", "classified", "granted", "stream_began", "last_chunk")),
    *((name,) for name in ("last_chunk_sent", "cancelled", "linger_over", "work_stopped")),
    *((name,) for name in ("server_returned", "shutting_down", "preempted")),
    *(("dismissed", reason) for reason in ("cancelled", "run_timeout")),
    *(("refused", code) for code in (None, "queue_full")),
    *((name, value) for name in ("connection_closed", "returned") for value in BOTH),
    *(("client_lost", *given) for given in itertools.product(BOTH, (None, "slow_client"))),
    *(("output_dropped", *given) for given in itertools.product(BOTH, BOTH)),
]
ONCE = (
    Action.LEAVE_GATE,
    Action.WRITE_LINE,
    Action.FORGET,
    Action.TELL_APP,
    Action.ANSWER_FOR_THE_APP,
)


class World:
    """What a handler would have done by now."""

    def __init__(self, mode):
        self.life, self.done, self.path = Lifecycle(mode), frozenset(), ()

    @property
    def key(self):
        return *(getattr(self.life, name) for name in Lifecycle.__slots__), self.done

    def after(self, name, *arguments):
        world = copy.copy(self)
        world.life, world.path = copy.copy(self.life), (*self.path, (name, *arguments))
        if name not in ("work_stopped", "linger_over") or Action.END_RESPONSE in self.done:
            world.apply(name, *arguments)
        return world

    def apply(self, name, *arguments):
        life, ending = self.life, (self.life.outcome, self.life.reason)
        had_left = life.client is not Client.PRESENT
        actions = getattr(life, name)(*arguments)
        self.done |= {"stopped"} if name == "work_stopped" else set()
        self.done |= {"queued"} if life.state is State.QUEUED else set()
        if (
            name == "refused"
            and life.state is State.REFUSING
            and Action.LEAVE_GATE not in self.done
        ):
            self.done -= {"queued"}  # the gate has let go of it
        self.done |= {"ran"} if life.state is State.RUNNING else set()
        if ending[0] is not None or Action.WRITE_LINE in self.done:
            assert (life.outcome, life.reason) == ending, self.path
        assert not (had_left and life.client is Client.PRESENT), self.path
        for action in actions:
            self.do(action)
        if Action.WAKE in actions and life.state is State.QUEUED:  # it starts over
            assert "stopped" in self.done, self.path
            assert life.client is Client.PRESENT, self.path
            self.done = frozenset({"queued"})

    def do(self, action):
        life, done = self.life, self.done
        assert action not in ONCE or action not in done, self.path
        is_working = "ran" in done and "stopped" not in done
        if action is Action.LEAVE_GATE and is_working:
            assert (life.mode, life.outcome) == ("release", "disconnected"), self.path
        if action is Action.WRITE_LINE and is_working and Action.TELL_APP in done:
            assert self.path[-1] == ("shutting_down",), self.path
        if action is Action.FORGET:
            assert Action.WRITE_LINE in done, self.path
            assert not is_working, self.path
        if action is Action.CANCEL_AFTER_GRACE and self.path[-1][0] not in (
            "preempted",
            "dismissed",
        ):
            assert life.mode == "cancel", self.path
        if action is Action.TELL_APP:
            assert is_working, self.path
            assert Action.END_RESPONSE not in done, self.path
        self.done |= {action}
        if action is Action.STOP_LINGERING:
            self.apply("linger_over")


def reachable(mode):
    worlds, pending = {}, [World(mode)]
    while pending:
        if (world := pending.pop()).key not in worlds:
            worlds[world.key] = world
            pending += [world.after(*event) for event in EVENTS]
    return worlds.values()


@pytest.mark.parametrize("mode", ["cancel", "wait", "release"])
def test_from_any_state_it_ends_with_one_line_and_its_permit_back(mode):
    worlds = reachable(mode)
    assert {world.life.state for world in worlds} == set(State)
    for world in worlds:
        ended = world.after("returned").after("work_stopped")
        if ended.life.state is State.QUEUED:  # it was preempted
            ended = ended.after("granted").after("returned").after("work_stopped")
        assert (ended.life.state, ended.life.work) == (State.DONE, Work.NONE), ended.path
        assert {Action.WRITE_LINE, Action.FORGET} <= ended.done, ended.path
        assert (Action.LEAVE_GATE in ended.done) == ("queued" in ended.done), ended.path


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
        ("wait", [LEAVES], "TELL_APP"),
        ("release", [LEAVES], "STOP_ENGINE TELL_APP LEAVE_GATE"),
        ("wait", [("cancelled",)], "STOP_ENGINE TELL_APP CANCEL_NOW"),
        ("release", [("cancelled",)], "STOP_ENGINE TELL_APP CANCEL_NOW"),
        ("cancel", [LEAVES_SATISFIED, ("output_dropped", True, False)], ""),
        ("wait", [LEAVES_SATISFIED, ("output_dropped", True, True)], "TELL_APP"),
        ("release", [LEAVES_SATISFIED, ("output_dropped", True, True)], "STOP_ENGINE TELL_APP"),
    ],
)
def test_how_each_mode_stops_the_work(mode, events, expected):
    done = played([*STREAMS, *events], mode).done - {"queued", "ran", Action.NOTE_DEPARTURE}
    assert done == {Action[name] for name in [*expected.split(), "HANG_UP"]}


def test_an_abandoned_apps_last_chunk_frees_the_permit_though_it_has_not_returned():
    world = played([*STREAMS, LEAVES, *SENDS_LAST, ("work_stopped",)])
    assert {Action.LEAVE_GATE, Action.START_LINGER} <= world.done
    assert Action.WRITE_LINE in world.after("linger_over").done


def test_a_task_that_is_left_behind_sends_nothing_once_the_server_has_returned():
    assert played([*STREAMS, ("returned",), ("server_returned",)]).life.client is Client.GONE
