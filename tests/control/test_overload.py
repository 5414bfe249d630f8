import math
from dataclasses import replace

import pytest

from asgi_admission.gate.policies import POLICIES
from asgi_admission.gate.rules import ClassRules
from asgi_admission.gate.ticket import Served, Size, TicketState
from tests.gate.driver import Driver

from .engine import Engine

# With 40 running, a usual reply takes 10 s. The most that it can make:
CAPACITY = 40 / (0.02 + 40 * 0.004 + 0.02 * 40 / 50)
FULL_RATE = CAPACITY / 50


def overloaded(load=2, patience=8, flow=(), **rules):
    engine = Engine(**rules)
    engine.flow(load * FULL_RATE, 200, patience=patience, **dict(flow))
    engine.run(200)
    return engine


def share(engine):
    return engine.delivered(60, 200) / CAPACITY


@pytest.mark.parametrize(
    ("policy", "declares"),
    [*((each, False) for each in sorted(POLICIES.keys() - {"fifo"})), ("adaptive", True)],
)
def test_only_as_much_runs_as_ends_in_time(policy, declares):
    engine = overloaded(flow={"declares": declares}, policy=policy)
    assert share(engine) > 0.82
    permits, reason = engine.gate.limit(engine.now)
    assert (10 <= permits <= 25, reason) == (True, "overload")


def test_off_means_never():
    engine = overloaded(handles_overload=False)
    assert share(engine) < 0.1
    assert engine.gate.limit(engine.now) == (40, "max_concurrent")


def test_a_fifo_that_was_set_keeps_strict_order():
    engine = overloaded(policy="fifo")
    started = sorted((t for t in engine.work if t.started), key=lambda t: (t.started, t.number))
    assert [t.number for t in started] == sorted(t.number for t in started)


def test_a_learnt_patience_never_refuses():
    assert not any(ticket.refusal for ticket in overloaded(load=4).work)


def test_clients_may_differ_in_patience():
    engine = Engine()
    engine.flow(2 * FULL_RATE, 200, patience=lambda: engine.random.uniform(6, 20))
    engine.run(200)
    assert share(engine) > 0.8


def test_streams_with_a_timeout_for_the_whole_reply():
    assert share(overloaded(flow={"streams": True})) > 0.8


def test_workers_that_share_an_engine_find_its_limit_between_them():
    def delivered(gates):
        engine = Engine(160 // gates, each=0.001, gates=gates)
        engine.flow(28, 150, patience=10)
        engine.run(150)
        return engine.delivered(50, 150)

    assert delivered(gates=4) > 0.93 * delivered(gates=1)


def test_an_app_that_does_not_slow_down_keeps_its_permits():
    engine = Engine(fixed=0.1, each=0, prompt=0)  # a quarter of the replies can never be in time
    engine.flow(16, 300, patience=6.5)
    engine.run(300)
    assert engine.gate.limit(engine.now)[0] == 40


@pytest.mark.parametrize(("speed", "low", "high"), [(0.5, 4, 11), (2, 30, 40)])
def test_it_follows_the_engines_speed_within_a_minute(speed, low, high):
    engine = Engine()
    engine.flow(4 * FULL_RATE, 240, patience=8)
    engine.run(100)
    engine.speed = speed
    engine.run(60)
    for _ in range(8):
        engine.run(10)
        assert low <= engine.gate.limit(engine.now)[0] <= high


def test_when_it_is_over_all_permits_are_used_in_order_again():
    engine = overloaded()
    engine.run(40)
    burst = [engine.send() for _ in range(80)]
    engine.run(1)
    assert list(engine.running) == burst[:40]
    engine.run(30)
    assert [t.started for t in burst] == sorted(t.started for t in burst)


@pytest.mark.parametrize(
    ("streams", "leaving", "after"),
    [(False, 0.03, (0, 3)), (True, 0.4, (0.3, 4)), (True, 0.4, (1, 1))],
)
def test_a_few_that_leave_or_users_who_press_stop_hold_nobody_back(streams, leaving, after):
    engine = Engine()

    def patience():
        return engine.random.uniform(*after) if engine.random.random() < leaving else math.inf

    waits = engine.flow(0.7 * FULL_RATE, 300, patience=patience, streams=streams)
    engine.run(300)
    assert sum(ticket.waited for ticket in waits) / len(waits) < 0.05


@pytest.mark.parametrize("policy", ["adaptive", "fifo", "priority", "fair"])
def test_patient_waiters_keep_their_turn_beside_clients_that_leave(policy):
    engine = Engine(4, each=0, prompt=0, policy=policy)
    patient = [engine.send(50) for _ in range(400)]
    engine.flow(0.7 * 4, 240, (50, 50), patience=10)
    engine.run(240)
    assert all(engine.work[ticket].ended_at for ticket in patient)


@pytest.mark.parametrize("idle", [0, 86_400])
def test_one_client_that_waited_for_long_does_not_raise_the_bar_for_the_patient(idle):
    driver = Driver(4)
    driver.arrive(patience=600)
    driver.advance(600 + idle)
    patient = [driver.arrive(1) for _ in range(200)]
    for _ in range(200):
        driver.arrive(1, patience=10)
        driver.advance(0.35)
    assert set(patient) <= set(driver.completed)


def test_once_the_queue_has_emptied_the_next_one_is_in_arrival_order():
    driver = Driver()
    for _ in range(20):
        driver.arrive(patience=5)
    driver.advance(6)
    tickets = [driver.arrive() for _ in range(4)]
    assert driver.serve_all() == tickets[1:]


def test_clients_that_leave_a_paused_class_are_no_overload():
    driver = Driver(classes={"paused": ClassRules(max_concurrent=0)})
    for _ in range(20):
        driver.arrive(patience=1, request_class="paused")
    driver.advance(2)
    assert not driver.limits.overload.is_on


@pytest.mark.parametrize("chats_every", [10, 200])
def test_one_impatient_tenant_is_no_overload_also_beside_a_stray_loss(chats_every):
    driver = Driver(320)
    for step in range(1000):
        driver.arrive(patience=10, tenant="impatient")
        if step % chats_every == 0:
            driver.arrive(5, tenant="chat")
        if step == 500 and chats_every == 10:
            driver.arrive(patience=1, tenant="stray")
        driver.advance(0.1)
        assert not driver.limits.overload.is_on


def test_it_can_be_switched_on_while_requests_wait():
    driver = Driver(handles_overload=False)
    for _ in range(20):
        driver.arrive(patience=5)
    driver.limits.resize(replace(driver.gate.rules, handles_overload=True))
    driver.advance(6)
    assert driver.limits.overload.is_on


# A wrong forecast must not refuse or starve anyone.


@pytest.mark.parametrize("giants", [1, 3])
@pytest.mark.parametrize("place", [0, 50])
def test_a_few_giants_in_the_queue_refuse_nobody(giants, place):
    driver = Driver(4)
    driver.learn(1)
    giant = Size(text=10, prompts=1, max_tokens=1_000_000, runs_to_cap=True)
    tickets = [driver.arrive(1, timeout=600) for _ in range(4 + place)]
    for _ in range(giants):
        driver.arrive(size=giant)
    tickets += [driver.arrive(1, timeout=600) for _ in range(100)]
    driver.advance(200)
    assert set(tickets) <= set(driver.completed)


@pytest.mark.parametrize("permits", [1, 4])
@pytest.mark.parametrize("others_first", [False, True])
def test_nor_does_a_giant_for_each_permit(permits, others_first):
    driver = Driver(permits)
    driver.learn(1)
    giant = Size(text=10, prompts=1, max_tokens=1_000_000, runs_to_cap=True)
    for _ in range(permits * others_first):
        driver.arrive(1)
    for _ in range(permits):
        driver.arrive(1, size=giant)
    tickets = [driver.arrive(1, timeout=600) for _ in range(50)]
    driver.advance(60)
    assert set(tickets) <= set(driver.completed)


@pytest.mark.parametrize(("prompt", "refusal"), [(10, None), (15_000, "deadline")])
def test_slow_first_bytes_of_long_prompts_say_nothing_of_short_ones(prompt, refusal):
    driver = Driver()
    for _ in range(5):
        ticket = driver.arrive(size=Size(text=15_000, prompts=1))
        driver.advance(7)
        driver.leave(ticket, Served("completed", 15_000, 20, first_bytes_after=6))
    driver.arrive()
    driver.advance(7)
    waiter = driver.arrive(size=Size(text=prompt, prompts=1), answer_by=driver.now + 5)
    assert waiter.refusal == refusal


@pytest.mark.parametrize(("quick", "pause"), [(0, 3600), (3, 0), (30, 0)])
@pytest.mark.parametrize(("slow", "seconds"), [(4, 40), (200, 40), (4, 600)])
def test_a_slow_past_is_forgotten_in_time_or_by_three_quick_runs(slow, seconds, quick, pause):
    driver = Driver()
    driver.learn(seconds, times=slow)
    for _ in range(quick):
        ticket = driver.arrive()
        driver.advance(0.2)
        driver.leave(ticket, Served("completed", 10, 2000))
    driver.advance(pause)
    tickets = [driver.arrive(0.2, timeout=30) for _ in range(20)]
    driver.advance(30)
    assert set(tickets) <= set(driver.completed)


def test_one_slow_run_does_not_cut_a_burst_short():
    driver = Driver(4)
    driver.learn(1)
    ticket = driver.arrive()
    driver.advance(60)
    driver.leave(ticket, Served("completed", 10, 50))
    tickets = [driver.arrive(1, timeout=30) for _ in range(100)]
    driver.advance(30)
    assert set(tickets) <= set(driver.completed)


@pytest.mark.parametrize(
    ("rules", "batch", "urgent"),
    [
        ({"policy": "priority"}, {"priority": 9}, {}),
        ({"policy": "shortest_first"}, {"tokens": 900}, {"tokens": 9}),
        ({"classes": {"batch": ClassRules(priority=9)}}, {"request_class": "batch"}, {}),
    ],
)
@pytest.mark.parametrize(("limit", "tenth"), [(4, 1), (30, 3)])
def test_the_starved_hold_at_most_a_tenth(rules, batch, urgent, limit, tenth):
    driver = Driver(limit, starvation_timeout=5, queue_timeout=9999, **rules)
    for _ in range(limit):
        driver.arrive(6)
    backlog = [driver.arrive(40, **batch) for _ in range(50)]
    driver.advance(5.5)
    for _ in range(20):
        for _ in range(2 * limit):
            driver.arrive(1, **urgent)
        driver.advance(1)
    assert sum(ticket.state is TicketState.RUNNING for ticket in backlog) == tenth


@pytest.mark.parametrize("policy", sorted(POLICIES))
def test_waiters_that_will_leave_get_no_patient_one_refused(policy):
    driver = Driver(2, policy=policy)
    driver.learn(1)
    patient = []
    for step in range(600):
        driver.arrive(1, patience=5)
        if step > 200 and step % 100 == 0:
            patient.append(driver.arrive(1, timeout=20))
        driver.advance(0.05)
    driver.advance(20)
    assert set(patient) <= set(driver.completed)


def test_three_quick_runs_that_end_together_count_on_a_well_known_route():
    driver = Driver(4)
    driver.learn(40, times=300)
    tickets = [driver.arrive() for _ in range(3)]
    driver.advance(0.2)
    for ticket in tickets:
        driver.leave(ticket, Served("completed", 10, 2000))
    assert not any(driver.arrive(0.2, timeout=30).refusal for _ in range(20))


def test_a_client_that_left_long_ago_says_nothing_of_todays_patience():
    driver = Driver()
    driver.arrive(patience=500)
    driver.advance(500)
    driver.learn(1, times=100)
    patient = []
    for step in range(80):
        driver.arrive(1, patience=3)
        if step == 30:
            patient.append(driver.arrive(1))
            driver.arrive(1, patience=3)
        driver.advance(0.5)
    assert patient[0].state is TicketState.GONE


def test_the_limit_is_lifted_in_time_although_nothing_ends_or_arrives():
    engine = overloaded()
    driver = Driver()
    driver.gate, driver.now = engine.gate, engine.now
    driver.note = lambda decided: None
    last = driver.arrive()
    for ticket in list(engine.gate.queue.requests):
        if ticket is not last:
            driver.leave(ticket, Served("abandoned"))
    assert last.state is TicketState.WAITING
    driver.advance(30)
    assert last.state is TicketState.RUNNING
