"""Agents before the real gate and a modelled engine, of which eight fit its prefix cache."""

import functools
import math
import random
import statistics

import pytest

from asgi_admission.control.assembly import Limits
from asgi_admission.gate.rules import ClassRules, Rules
from asgi_admission.simulation.batch import Batch, StepCosts
from asgi_admission.simulation.replay import Replay
from asgi_admission.simulation.traffic import Request, Turn, agent, ended_between

CACHE, SECONDS = 100_000, 600
CARD = StepCosts((40, 1, 0), (10, 0.3, 0))  # a history takes 3 s to read, and a reply 4 s to make


def agents(count, first=0, turns=40, **fields):
    def conversation(rng):
        sizes = [9000 + 50 * turn + rng.randrange(50) for turn in range(turns)]
        for kept, size in zip([0, *sizes], sizes, strict=False):
            yield Turn(0, rng.uniform(0, 4), size, kept, rng.randint(60, 100))

    for number in range(first, first + count):
        own = {1000 * number + n: conversation(random.Random(number + n)) for n in range(1, 50)}
        yield agent(own, **{"stream": True} | fields)


def play(clients, keeps=1, reports=True, seconds=SECONDS, **rules):
    rules = {"max_queue": 1000, "queue_timeout": None, "cache_tokens": CACHE} | rules
    limits = Limits(Rules(64, starvation_timeout=120, **rules))
    replay = Replay(Batch(CARD, 64, CACHE, round(keeps * CACHE)), limits, reports)
    for client in clients:
        replay.add(client)
    return replay.run(seconds)


def turns(sent):
    return len(ended_between(sent, SECONDS / 4, SECONDS))


@functools.cache
def without_a_mirror(keeps=1):
    return turns(play(agents(14), keeps, cache_tokens=None))


def held(sent):
    return [each for each in sent if each.waited_for == "cache"]


def lost(sent):
    return [each for each in sent if not each.was_served and each.at < SECONDS - 300]


@pytest.mark.parametrize(("stream", "reports"), [(True, True), (False, True), (True, False)])
def test_more_than_fit_take_turns_and_get_much_more_done(stream, reports):
    sent = play(agents(14, stream=stream), reports=reports)
    assert turns(sent) > 2 * without_a_mirror()
    assert max(each.first_token_at - each.at for each in sent if each.was_served) < 300


@pytest.mark.parametrize(
    ("clients", "rules"),
    [
        (agents(6), {}),
        (agents(14, turns=1), {}),
        (agents(14), {"policy": "fifo"}),
        (agents(14), {"max_queue": 0}),
        (agents(14), {"why_cache_holds_nothing": "Two ranks."}),
        (agents(14), {"observes": True, "never_waits": True}),
    ],
    ids=["they fit", "read once", "fifo", "no queue", "several ranks", "observing"],
)
def test_nobody_is_held_or_refused(clients, rules):
    sent = play(clients, seconds=100, **rules)
    assert len(sent) > 30
    assert not [each for each in sent if each.waited or each.refusal]


def test_a_quiet_engine_is_no_slower_although_the_conversations_do_not_fit():
    def slow(client):
        for request in client:
            request.pause *= 50
            yield request

    def p90(**rules):
        sent = ended_between(play(map(slow, agents(20)), **rules), 0, SECONDS)
        return statistics.quantiles((each.ended_at - each.at for each in sent), n=10)[-1]

    assert p90() < 1.15 * p90(cache_tokens=None)


def test_a_small_request_is_never_held():
    chats = [
        Request(at, 600, 20, stream=True, blocks=range(at << 40, (at << 40) + 9))
        for at in range(60, 120, 5)
    ]
    assert held(play([*agents(14), *([each] for each in chats)], seconds=150))
    assert all(each.was_served and not each.waited for each in chats)


@pytest.mark.parametrize(
    ("fields", "rules"),
    [
        ({"declares": 40, "silence": 40}, {}),
        ({"declares": 60, "patience": 60, "stream": False}, {}),
        ({}, {"cache_wait": 37}),
        ({}, {"queue_timeout": 40}),
        ({"ticket": {"request_class": "a"}}, {"classes": {"a": ClassRules(cache_wait=37)}}),
    ],
)
def test_a_hold_ends_in_time(fields, rules):
    sent = play(agents(11, **fields), seconds=360, **rules)
    assert 25 < max(each.waited for each in sent) < fields.get("patience", 40) - 2
    assert not [each for each in sent[:-11] if not each.was_served and each.at < 300]


@pytest.mark.parametrize("tenants", [1, 14])
def test_an_undeclared_timeout_loses_no_client_twice(tenants):
    clients = [
        next(agents(1, number, silence=45, ticket={"tenant": str(number % tenants)}))
        for number in range(14)
    ]
    sent = play(clients)
    assert 0 < len(lost(sent)) <= 6
    assert len({each.blocks[0] for each in lost(sent)}) == len(lost(sent))
    assert max(each.at for each in lost(sent)) < 100
    assert turns(sent) > 1.5 * without_a_mirror()


def stopped(at, after, number=0):
    blocks = range(first := 1 << 60 | number << 40, first + 140)
    return Request(at, 9000, 20, True, silence=after, blocks=blocks)


@pytest.mark.parametrize(
    "others",
    [
        [[stopped(100, 15)]],
        [[stopped(100, 15), stopped(0, math.inf)]],
        [[stopped(100, 20)], [stopped(100.2, 19.8, 1)]],
        [[stopped(100, 2)], [stopped(110, 2, 1)]],
    ],
    ids=["once", "and asks again", "a whole job", "twice at once"],
)
def test_a_user_who_presses_stop_shortens_nobodys_hold(others):
    sent = play([*agents(14), *others], seconds=300)
    assert not others[0][0].was_served
    assert max(each.waited for each in sent) > 200


@pytest.mark.parametrize(
    ("ticket", "rules"),
    [
        ({"tenant": "other"}, {}),
        ({"request_class": "urgent"}, {"classes": {"urgent": ClassRules(priority=-1)}}),
        ({"priority": -1}, {"policy": "priority"}),
    ],
)
def test_a_tenant_gets_its_share_and_a_higher_class_its_room(ticket, rules):
    sent = play([*agents(14), *agents(2, 14, ticket=ticket)], seconds=300, **rules)
    assert max(each.waited for each in sent if each.ticket) < 3
    assert max(each.waited for each in sent if not each.ticket) > 30


@pytest.mark.parametrize(("keeps", "least"), [(0.6, 1.5), (4, 0.97)])
def test_an_engine_that_keeps_more_or_less_than_it_says(keeps, least):
    sent = play(agents(14), keeps)
    assert turns(sent) > least * without_a_mirror(keeps)
    assert bool(held([each for each in sent if each.at > SECONDS / 2])) == (keeps < 1)


@pytest.mark.parametrize("cache_tokens", [CACHE, CACHE // 2])
def test_holding_stops_for_an_engine_that_keeps_nothing(cache_tokens):
    sent = play(agents(14), keeps=0, seconds=1500, cache_tokens=cache_tokens)
    assert 0 < max(each.at for each in held(sent)) < 400


def test_switching_the_mirror_off_lets_everybody_go():
    limits = Limits(rules := Rules(64, 1000, None, 120, cache_tokens=CACHE))
    replay = Replay(Batch(CARD, 64, CACHE), limits)
    for client in agents(14):
        replay.add(client)
    replay.run(100)
    assert limits.holds.held
    limits.resize(Rules(**vars(rules) | {"cache_tokens": None}))
    limits.gate.decide(replay.now)
    assert (limits.gate.queued, limits.gate.next_tick()) == (0, math.inf)
