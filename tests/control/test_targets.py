import statistics

import pytest

from asgi_admission.gate.rules import ClassRules
from tests.gate.driver import Driver

from .engine import Engine

TARGETS = {"ttft_target": 1.0, "tpot_target": 0.1}
BATCH = {"classes": {"batch": ClassRules(priority=9)}}


def within(engine, tickets):
    return [t for t in tickets if engine.ttft(t) <= 1 and engine.tpot(t) <= 0.1]


@pytest.mark.parametrize("speed", [0.5, 1, 2])
def test_under_overload_what_runs_meets_both_and_uses_the_room(speed):
    engine = Engine(80, **TARGETS)
    engine.speed = speed
    tickets = engine.flow(10 * speed, 100, streams=True)
    engine.run(100)
    assert engine.gate.limit(engine.now)[1] == "target"
    engine.run(20)
    served = [t for t in tickets if t.arrived > 45 and not t.refusal]
    assert len(within(engine, served)) > 0.95 * len(served)
    assert statistics.mean(map(engine.tpot, served)) > 0.085
    assert {t.refusal for t in tickets} == {None, "deadline"}
    assert {t.waited_for for t in served} <= {"pace", None}
    assert sum(t.waited_for == "pace" for t in served) > len(served) / 2


def test_after_a_burst_the_late_are_served_behind_those_who_are_in_time():
    engine = Engine(**TARGETS)
    burst = [engine.send(streams=True) for _ in range(150)]
    later = engine.flow(1, 100, after=3, streams=True)
    engine.run(120)
    assert all(engine.work[ticket].ended_at for ticket in burst)
    assert len(within(engine, later)) > 0.9 * len(later)


def test_below_capacity_hardly_anybody_waits():
    engine = Engine(**TARGETS)
    tickets = engine.flow(1.5, 100, streams=True)
    engine.run(110)
    assert statistics.median(ticket.waited for ticket in tickets) == 0
    assert within(engine, tickets) == tickets


def test_an_engine_that_does_not_slow_down_is_not_held_back():
    engine = Engine(200, fixed=0.05, each=0, prompt=0, **TARGETS)
    tickets = engine.flow(40, 30, streams=True)
    engine.run(40)
    assert len(within(engine, tickets)) > 0.98 * len(tickets)


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_that_an_idle_engine_misses_never_stops_service(name):
    engine = Engine(**{name: 0.005})
    tickets = engine.flow(2, 100, streams=True)
    engine.run(130)
    assert all(engine.work[ticket].ended_at for ticket in tickets)
    assert engine.limits.pace.missed_when_idle() == [("default", name)]


def test_plain_requests_are_held_to_the_time_a_token_by_what_ended_ones_took():
    engine = Engine(tpot_target=0.1)
    tickets = engine.flow(8, 60)
    engine.run(120)
    served = [t for t in tickets if t.started > 40 and engine.work[t].ended_at]
    assert 0.08 < statistics.mean(map(engine.tpot, served)) < 0.1


@pytest.mark.parametrize("streams", [False, True])
def test_batch_gets_what_chat_leaves_over_and_everything_when_chat_is_away(streams):
    engine = Engine(**TARGETS, **BATCH)
    for _ in range(900):
        engine.send(request_class="batch", streams=streams)
    chats = engine.flow(0.7, 120, streams=True)
    engine.run(120)
    settled = [chat for chat in chats if 30 < chat.arrived < 110]
    assert len(within(engine, settled)) > 0.97 * len(settled)
    assert statistics.mean(map(engine.tpot, settled)) > 0.075
    engine.run(30)
    assert len(engine.running) == 40


def test_a_less_urgent_class_has_no_targets_unless_it_names_them():
    classes = {"batch": ClassRules(9), "soon": ClassRules(9, ttft_target=5), "top": ClassRules(-1)}
    rules = Engine(**TARGETS, classes=classes).gate.rules
    targets = [(rules.of_class(n).ttft_target, rules.of_class(n).tpot_target) for n in classes]
    assert targets == [(None, None), (5, None), (1, 0.1)]


@pytest.mark.parametrize("name", TARGETS)
def test_streams_that_hang_before_their_first_token_do_not_stop_the_others(name):
    driver = Driver(8, **{name: 1})
    tickets = [driver.arrive(streams=True) for _ in range(8)]
    driver.advance(15)
    assert driver.started == tickets


@pytest.mark.parametrize("hung", [1, 8])
def test_streams_that_hang_after_their_first_token_do_not_stop_the_others(hung):
    engine = Engine(tpot_target=0.1)
    for _ in range(hung):
        engine.send(10**6, streams=True)
    engine.run(3)
    assert len(engine.running) == hung
    engine.running.clear()
    tickets = engine.flow(2, 30, streams=True)
    engine.run(40)
    assert all(engine.work[ticket].ended_at for ticket in tickets)
    assert statistics.median(ticket.waited for ticket in tickets) < 0.1


def test_a_time_a_token_that_plain_requests_miss_when_idle_never_stops_service():
    engine = Engine(tpot_target=0.005)
    tickets = engine.flow(2, 60)
    engine.run(80)
    assert all(engine.work[ticket].ended_at for ticket in tickets)
    assert engine.limits.pace.missed_when_idle() == [("default", "tpot_target")]
