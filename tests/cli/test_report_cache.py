"""What the report says of the prefix cache."""

import tracemalloc

import pytest

from asgi_admission import AdmissionMiddleware
from asgi_admission.cli.report.cache import REMEMBERED_CONVERSATIONS, History
from asgi_admission.simulation.batch import Batch
from asgi_admission.simulation.engine import SimulatedEngine
from asgi_admission.simulation.traffic import Turn, agent
from asgi_admission.telemetry.entries import LoggedRequest
from benchmarks.playback import converse, in_virtual_time

from .logs import event, gave_up, refused, request, started


def turn(at, prompt, cached, conversation="c", **fields):
    return request(
        at, conversation=conversation, prompt_tokens=prompt, cached_tokens=cached, **fields
    )


@pytest.mark.parametrize(
    ("later", "recomputed"),
    [
        ([turn(9, 11_000, 10_000)], 0),
        ([turn(9, 11_000, 9984)], 0),  # whole blocks
        ([turn(9, 11_000, 0)], 10_000),
        ([turn(9, 11_000, 4000)], 6000),
        ([turn(9, 11_000, None, expected_cached_tokens=3000)], 7000),
        ([turn(9, 11_000, 10_000, expected_cached_tokens=0)], 0),
        ([turn(9, 11_000, None)], 0),
        ([turn(9, 11_000, 0, conversation="another")], 0),
        ([turn(9, 3000, 500), turn(19, 4000, 0)], 3000),  # its client cut the history short
        (
            [refused("quota", at=5, conversation="c", prompt_tokens=10_500), turn(9, 11_000, 0)],
            10_000,
        ),
        ([turn(-9, 11_000, 0)], 0),  # from an earlier file
    ],
)
def test_only_history_that_was_sent_before_is_recomputed(report, later, recomputed):
    assert report.json([turn(0, 10_000, 0), *later])["cache"]["recomputed_tokens"] == recomputed


def agents(cached_share, **fields):
    return [
        turn(step * 60, 10_000 * step, int(10_000 * (step - 1) * cached_share), name, **fields)
        for step in (1, 2, 3)
        for name in "abc"
    ]


def test_a_cache_that_is_too_small_gets_figures_and_advice(report):
    log = [started(cache_tokens=60_000, observe=True), *agents(0.25)]
    figures = report.json(log)
    expected = {"prompt_tokens": 180_000, "cached_tokens": 22_500, "recomputed_tokens": 67_500}
    expected |= {"conversation_tokens": 25_020, "conversations_that_fit": 2}
    assert figures["cache"].items() >= expected.items()
    (advice,) = figures["advice"]
    assert advice["text"].startswith("43% of prefill")
    assert all(word in advice["text"] for word in ("--kv-offloading-size", "Without OBSERVE"))
    text = " ".join(report.text(log).split())
    assert "12% of prompt tokens were cached" in text
    assert "about 2 fit in the cache's 60,000" in text


def test_an_engine_that_offloads_already_is_told_to_offload_more(report):
    start = started(cache_tokens="off")
    start["engine"] = {"kv_cache_tokens": 30_000, "prefix_cache_tokens": 60_000}
    figures = report.json([start, *agents(0.25)])
    assert figures["cache"]["conversations_that_fit"] == 2
    assert "already offloads" in figures["advice"][0]["text"]
    start["engine"]["kv_cache_tokens"] = 60_000
    assert "let the engine offload" in report.json([start, *agents(0.25)])["advice"][0]["text"]


def test_offloading_is_not_advised_where_the_prefix_is_rewritten(report):
    (advice,) = report.json([event("warning", code="cache_misses"), *agents(0)])["advice"]
    assert ("offload" in advice["text"], "chat template" in advice["text"]) == (False, True)


def test_an_observing_server_logs_what_its_cache_lost(report, log):
    """Each of four conversations evicts the one that is needed next."""
    sizes = (8192, 9216, 10_240)
    turns = [Turn(0, 1, size, kept, 2) for size, kept in zip(sizes, (0, *sizes), strict=False)]
    engine = SimulatedEngine(Batch(seats=1, cache_tokens=12_000, keeps_tokens=12_000))
    app = AdmissionMiddleware(engine, observe=True, cache_tokens=12_000)
    in_virtual_time(converse(app, [agent({n: turns}) for n in range(1, 5)], until=600))
    cache = report.json(log.all("started") + log.all())["cache"]
    assert (cache["recomputed_requests"], cache["conversations_that_fit"]) == (8, 1)
    assert cache["recomputed_tokens"] == 4 * (8192 + 9216) - cache["cached_tokens"]


def test_a_cache_that_holds_all_gets_no_advice(report):
    figures = report.json([started(cache_tokens="off"), *agents(1), event("reloaded", changed=[])])
    assert (figures["advice"], figures["cache"]["conversations_that_fit"]) == ([], None)


def test_holds_are_counted_with_the_clients_that_left(report):
    held = {"waited_for": "cache", "queue_ms": 40_000.0, "total_ms": 41_000.0}
    log = [*agents(1, **held), gave_up(waited_for="cache", queue_ms=90_000.0), request()]
    figures = report.json(log)
    assert (figures["cache"]["held_ms"]["count"], figures["cache"]["left_while_held"]) == (10, 1)
    assert "offload" in figures["advice"][0]["text"]
    text = " ".join(report.text(log).split())
    assert "10 requests, for 40.0 s (p50) and up to 90.0 s; 1 client left" in text


def test_a_flood_of_conversations_takes_bounded_memory_and_loses_no_busy_one():
    def sent(conversation):
        fields = {"outcome": "completed", "conversation": conversation, "prompt_tokens": 1000}
        return history.recomputed(LoggedRequest(event="request", **fields), cached=0)

    history = History()
    sent("busy")
    tracemalloc.start()
    try:
        for number in range(10 * REMEMBERED_CONVERSATIONS):
            sent(str(number))
            if number % 1000 == 0:
                assert sent("busy") == 1000
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 500 * REMEMBERED_CONVERSATIONS
