"""What the report makes of the entries."""

import math
import random

import pytest

from asgi_admission import AdmissionMiddleware
from asgi_admission.cli.report import counters
from tests.harness import Call, HeldApp, turns

from .logs import abandoned, event, gave_up, refused, request, started

HOSTILE = "[bold]:x:\x1b[2J\x9b\u202e\n"
HOSTILE_AS_SHOWN = r"[bold]:x:\x1b"


def test_outcomes_and_waste_add_up(report):
    figures = report.json(
        [
            request(queue_ms=400.0, waited_for="memory"),
            request(finish_reason="length"),
            request(
                outcome="failed", reason="exception", error_type="KeyError", finish_reason=None
            ),
            abandoned(queue_ms=250.0),
            abandoned(prompt_tokens=None, completion_tokens=None),
            gave_up(),
            refused("too_large"),
        ]
    )
    assert figures["requests"] == 7
    assert figures["outcomes"] == {"completed": 2, "failed": 1, "disconnected": 3, "rejected": 1}
    assert figures["reasons"]["rejected"] == {"too_large": 1}
    assert figures["finish_reasons"] == {"length": 1, "stop": 1}
    assert (figures["error_types"], figures["waited_for"]) == ({"KeyError": 1}, {"memory": 1})
    assert (figures["queue_ms"]["sum"], figures["generation_ms"]["sum"]) == (650, 4350)
    assert figures["total_ms"]["count"] == 5
    assert figures["abandoned"] == {
        "before_running": 1,
        "while_running": 2,
        "generation_ms": 1750,
        "overrun_ms": 200,
        "long_overruns": 0,
        "tokens": {
            "prompt": 10,
            "completion": 20,
            "reasoning": None,
            "cached": None,
            "estimated_requests": 1,
            "unknown_requests": 1,
        },
    }


@pytest.mark.anyio
async def test_it_reads_what_the_middleware_writes(report, log):
    held = HeldApp()
    app = AdmissionMiddleware(held, max_concurrent=1, max_queue=1)
    calls = []
    for name in ("served", "leaves", "refused"):
        calls.append(Call(app, name))
        await turns()
    calls[1].leave()
    await calls[1]
    held.finish_all()
    await calls[0]
    figures = report.json(log.all("started") + log.all())
    assert figures["outcomes"] == {"completed": 1, "failed": 0, "disconnected": 1, "rejected": 1}
    assert (figures["max_concurrent"], figures["abandoned"]["before_running"]) == (1, 1)
    assert figures["input"]["lines_with_bad_fields"] == 0


def test_percentiles_are_within_half_a_percent(report):
    rng = random.Random(1)
    times = [round(rng.lognormvariate(8, 2), 1) for _ in range(1000)]
    figures = report.json([request(request_id=str(ms), total_ms=ms) for ms in times])
    times.sort()
    for percent in (50, 90, 99):
        exact = times[math.ceil(len(times) * percent / 100) - 1]
        assert figures["total_ms"][f"p{percent}"] == pytest.approx(exact, rel=0.005)
    assert figures["total_ms"]["max"] == times[-1]
    assert [slow["request_id"] for slow in figures["slowest"]] == list(map(str, times[:-6:-1]))


def test_load_is_placed_by_arrival(report):
    log = [request(10, total_ms=10_000.0), request(1), refused("draining", at=3.5, queue_depth=9)]
    load = report.json(log)["load"]
    assert (load["period_seconds"], load["periods"][0]["start"]) == (1, "2030-01-01T12:00:00Z")
    counts = [(p["requests"], p["rejected"], p["peak_queue_depth"]) for p in load["periods"]]
    assert counts == [(2, 0, 0), (0, 0, None), (0, 0, None), (1, 1, 9)]


@pytest.mark.parametrize("span", [3000, 86400 * 400])
def test_any_span_makes_a_short_chart_in_any_order(report, monkeypatch, span):
    monkeypatch.setattr(counters, "_MAX_HELD", 100)
    rng = random.Random(2)
    log = [request(rng.uniform(0, span), queue_depth=n) for n in range(300)]
    load = report.json(log)["load"]
    assert 20 < len(load["periods"]) <= counters.MAX_PERIODS
    assert sum(period["requests"] for period in load["periods"]) == 300
    assert report.json(sorted(log, key=lambda entry: entry["time"]))["load"] == load


def test_a_late_heavy_tenant_is_found_among_too_many(report, monkeypatch):
    monkeypatch.setattr(counters, "KEPT_NAMES", 10)
    log = [request(tenant=f"early-{n % 10}") for n in range(50)]
    log += [request(tenant="heavy" if n % 4 == 0 else f"once-{n}") for n in range(400)]
    figures = report.json(log)
    assert (figures["tenant_count"], figures["tenants"][0]["tenant"]) == (None, "heavy")
    assert 50 < figures["tenants"][0]["requests"] <= 100
    assert "lower bounds" in report.text(log)


def test_made_up_labels_are_bounded(report):
    reasons = report.json([request(finish_reason=str(n)) for n in range(150)])["finish_reasons"]
    assert (len(reasons), reasons["other"]) == (101, 50)


def waiter(**fields):
    return request(**{"queue_ms": 900.0, "waited_for": "permit", **fields})


@pytest.mark.parametrize(
    ("log", "codes", "words"),
    [
        ([request()] * 30, [], ""),
        ([waiter()] * 19, [], ""),
        ([waiter()] * 20, ["waiting"], "raise MAX_CONCURRENT"),
        ([waiter(waited_for="engine")] * 20, ["waiting"], "would not help"),
        ([waiter(waited_for="memory")] * 20, ["waiting"], "HEADROOM"),
        ([refused("queue_full")] * 4, [], ""),
        ([refused("queue_full")] * 5 + [request()] * 500, [], ""),
        ([refused("shared_unavailable")] * 5, ["shared_unavailable"], "100%"),
        ([started(), *[gave_up()] * 5], ["giving_up"], "POLICY=adaptive"),
        ([gave_up(phase="receiving", queue_ms=None, queue_depth=None)] * 5, [], ""),
        ([started(), waiter(tenant="b"), *[waiter()] * 19], ["waiting", "one_tenant"], "team"),
        ([started(policy="fair"), waiter(tenant="b"), *[waiter()] * 19], ["waiting"], ""),
        ([abandoned()] * 5, [], ""),
        ([abandoned(overrun_ms=6000.0)] * 5, ["overruns"], "5 requests"),
        ([request(finish_reason="length")] * 5 + [request()] * 15, ["length"], "25%"),
        ([request(outcome="failed", reason="http_error")] * 5, [], ""),
        ([request(outcome="failed", reason="exception")] * 5, ["failures"], "100%"),
        ([event("stalled", request_id="a")], ["stalled"], "1 stall"),
        ([event("warning", code="log_lines_dropped", dropped=7)], ["dropped_lines"], "7 log"),
    ],
)
def test_advice_needs_evidence(report, log, codes, words):
    advice = report.json(log)["advice"]
    assert [item["code"] for item in advice] == codes
    assert words in " ".join(item["text"] for item in advice)


def test_long_names_and_large_figures_fit_80_columns(report):
    log = [
        request(n * 60, request_id="i" * 128, tenant="語" * 200, completion_tokens=10**7)
        for n in range(56)
    ]
    text = report.text([*log, abandoned(queue_ms=500_000.0, total_ms=9e6, at=9000)])
    assert max(len(line) + line.count("語") for line in text.splitlines()) <= 80
    assert all(
        figure in text for figure in ("560,000,000", "10,000,000", "8.3 min", "disconnected")
    )


def test_logged_text_stays_text(report):
    fields = ("request_id", "tenant", "model", "path", "reason", "error_type", "finish_reason")
    log = [
        started(policy=HOSTILE),
        request(**dict.fromkeys(fields, HOSTILE), waited_for=HOSTILE),
        event("warning", code=HOSTILE, message=HOSTILE, request_id=HOSTILE),
        event("evicted", consumer=HOSTILE, result=HOSTILE),
    ]
    for options in ([], ["--request", "[bold]"]):
        text = report.text(log, options=options)
        assert HOSTILE_AS_SHOWN in text
        assert text.replace("\n", "").isprintable()
        assert report.text(log, options=["--json", *options]).replace("\n", "").isascii()
