"""`report --request`."""

import pytest

from .logs import abandoned, event, gave_up, refused, request


def told(report, log, wanted="a"):
    return " ".join(report.text(log, options=["--request", wanted]).split())


@pytest.mark.parametrize(
    ("entry", "phrases"),
    [
        (request(), ["a permit at once", "finished by itself", "95% went on generating"]),
        (request(ttft_ms=900.0), ["90% went on the engine's own queue and the prompt"]),
        (request(ttft_ms=None), ["100% went on running, which includes any wait"]),
        (
            request(queue_ms=5.0, waited_for="class", **{"class": "batch"}),
            ["class batch", "its class"],
        ),
        (request(preemptions=2, within_target=False), ["2 times", "missed its latency target"]),
        (
            request(tpot_ms=31.0, response_id="cmpl-1", client="::1"),
            ["31 ms", "cmpl-1", "client ::1"],
        ),
        (request(outcome="failed", reason="run_timeout"), ["longer than RUN_TIMEOUT"]),
        (request(finish_reason="length"), ["hit its length cap", "10 prompt, 20 completion"]),
        (request(queue_ms=800.0, waited_for="memory"), ["for GPU memory", "80% went on waiting"]),
        (refused("queue_timeout", queue_ms=9000.0), ["refused with queue_timeout", "9.0 s"]),
        (gave_up(), ["left after waiting 1.0 s for a permit", "never ran"]),
        (gave_up(phase="receiving", queue_ms=None), ["during the upload"]),
        (abandoned(), ["its client left", "stopped 100 ms later", "(estimated)"]),
        (abandoned(reason="slow_client", overrun_ms=None), ["stopped reading", "is not known"]),
        (request(outcome="failed", reason="exception", error_type="KeyError"), ["KeyError"]),
    ],
)
def test_each_ending_is_told(report, entry, phrases):
    story = told(report, [request(request_id="other"), entry])
    assert [phrase for phrase in phrases if phrase not in story] == []


def test_its_events_take_their_place_in_time(report):
    log = [
        request(10, total_ms=10_000.0, queue_ms=2000.0, ttft_ms=7000.0),
        event("stalled", 5, request_id="a", silent_ms=3000.0),
        event("stalled", 6, request_id="other"),
        event("warning", 1, request_id="a", code="classify_failed", message="It raised."),
    ]
    story = report.json(log, options=["--request", "a"])
    assert [(step["time"][17:19], step["text"][:10]) for step in story["steps"]] == [
        ("00", "It arrived"),
        ("01", "Warning cl"),
        ("02", "It started"),
        ("05", "It stalled"),
        ("09", "Its first "),
        ("10", "It finishe"),
    ]
    assert [entry["event"] for entry in story["entries"]] == ["warning", "stalled", "request"]


def test_one_that_only_stalled_may_still_be_running(report):
    assert "may still be running" in told(report, [event("stalled", request_id="a")])


def test_an_ids_start_is_enough_unless_it_is_ambiguous(report):
    log = [request(request_id=name) for name in ("abc", "abd", "a", "axy")]
    assert "Request axy," in told(report, log, "ax")
    assert "Request a," in told(report, log, "a")
    status, _, err = report.run(log, options=["--request", "ab"])
    assert (status, "abc and abd" in err) == (2, True)
    status, _, err = report.run(log, options=["--request", "z"])
    assert (status, "no request 'z' in 4 lines" in err) == (1, True)


@pytest.mark.parametrize("wanted", ["chatcmpl-77", "chatcmpl-7", "0af7651916cd"])
def test_it_is_found_by_its_responses_id_or_its_trace(report, wanted):
    log = [
        event("stalled", request_id="a"),
        event("stalled", request_id="b"),
        request(1, response_id="chatcmpl-77", trace_id="0af7651916cd43dd8448eb211c80319c"),
        request(request_id="b", response_id="chatcmpl-88"),
    ]
    story = report.json(log, options=["--request", wanted])
    assert (story["request_id"], story["requests"]) == ("a", 1)
    assert [entry["event"] for entry in story["entries"]] == ["stalled", "request"]
    assert story["entries"][1].keys() <= {"class", *log[2]}


def test_a_reused_id_is_counted_and_bounded(report):
    story = report.json([request(n) for n in range(120)], options=["--request", "a"])
    assert (story["requests"], len(story["entries"]), story["entries_omitted"]) == (120, 100, 20)
