"""What the report makes of the entries."""

import math
import random

import pytest

from asgi_admission import AdmissionMiddleware
from asgi_admission.cli.report import timeline
from tests.harness import Call, HeldApp, turns

from .logs import abandoned, as_log, event, gave_up, refused, request, started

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
    monkeypatch.setattr(timeline, "MAX_SLOTS", 100)
    rng = random.Random(2)
    log = [request(rng.uniform(0, span), queue_depth=n) for n in range(300)]
    load = report.json(log)["load"]
    assert 20 < len(load["periods"]) <= timeline.MAX_PERIODS
    assert sum(period["requests"] for period in load["periods"]) == 300
    assert report.json(sorted(log, key=lambda entry: entry["time"]))["load"] == load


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
        ([started(overload="off"), *[gave_up()] * 5], ["giving_up"], "retry. OVERLOAD=auto"),
        ([waiter(waited_for="pace")] * 20, ["waiting"], "loosen the target"),
        ([waiter(waited_for="class")] * 20, ["waiting"], "class's max_concurrent"),
        ([refused("quota")] * 5, ["quota"], "tokens_per_minute"),
        ([refused("engine_unavailable")] * 5, ["engine_unavailable"], "had died"),
        ([request(outcome="failed", reason="run_timeout")] * 5, ["run_timeout"], "RUN_TIMEOUT"),
        ([request(within_target=False)] * 5, ["missed_targets"], "default, 100%"),
        ([request(within_target=False)] * 5 + [request(within_target=True)] * 100, [], ""),
        ([request(ttft_ms=900.0)] * 20, [], ""),
        ([request(ttft_ms=9000.0, total_ms=10_000.0)] * 20, ["engine_queue"], "90%"),
        (
            [waiter(queue_ms=6000.0, ttft_ms=3000.0, total_ms=10_000.0)] * 20,
            ["waiting", "engine_queue"],
            "more permits would not help",
        ),
        ([gave_up(phase="receiving", queue_ms=None, queue_depth=None)] * 5, [], ""),
        ([started(), waiter(tenant="b"), *[waiter()] * 19], ["waiting", "one_tenant"], "team"),
        ([started(policy="fair"), waiter(tenant="b"), *[waiter()] * 19], ["waiting"], ""),
        ([abandoned()] * 5, [], ""),
        ([started(observe=True), *[abandoned(), request()] * 5], ["waste"], "50% of the running"),
        ([started(observe=True), *[abandoned()] * 5, *[request()] * 50], [], ""),
        ([abandoned(overrun_ms=6000.0)] * 5, ["overruns"], "30.0 s of work"),
        ([abandoned(overrun_ms=900.0)] * 6, ["overruns"], "or set ON_DISCONNECT=cancel"),
        ([abandoned(overrun_ms=900.0)] * 6 + [request()] * 300, [], ""),
        (
            [started(on_disconnect="cancel"), *[abandoned(overrun_ms=900.0)] * 6],
            ["overruns"],
            "disconnected` as it generates: ON_DISCONNECT=cancel cannot",
        ),
        (
            [started(observe=True), *[abandoned(overrun_ms=900.0)] * 6],
            ["overruns"],
            "Without OBSERVE",
        ),
        (
            [started(policy="adaptive"), waiter(tenant="b"), *[waiter()] * 19],
            ["waiting", "one_tenant"],
            "POLICY=fair",
        ),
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
    fields += ("class", "client", "response_id")
    log = [
        started(policy=HOSTILE, tenants={HOSTILE + "idle": {}}),
        request(**dict.fromkeys(fields, HOSTILE), waited_for=HOSTILE),
        event("warning", code=HOSTILE, message=HOSTILE, request_id=HOSTILE),
        event("evicted", consumer=HOSTILE, result=HOSTILE),
    ]
    for options in ([], ["--request", "[bold]"]):
        text = report.text(log, options=options)
        assert HOSTILE_AS_SHOWN in text
        assert text.replace("\n", "").isprintable()
        assert report.text(log, options=["--json", *options]).replace("\n", "").isascii()


def test_a_server_that_handles_overload_is_not_told_to(report):
    (advice,) = report.json([started(policy="adaptive", overload="auto"), *[gave_up()] * 5])[
        "advice"
    ]
    assert advice["text"].endswith("when to retry.")


def test_time_in_the_engines_queue_is_not_called_generating(report):
    stream = request(queue_ms=100.0, ttft_ms=8000.0, total_ms=9100.0)
    figures = report.json([stream])
    assert (figures["generation_ms"]["sum"], figures["after_first_token_ms"]["sum"]) == (9000, 1000)
    assert "generating after it 1.0 s" in " ".join(report.text([stream]).split())
    assert "generating" not in report.text([request(ttft_ms=None), abandoned(ttft_ms=None)])


def steady(seconds, tenants=12):
    return [request(n, tenant=f"team-{n % tenants}") for n in range(seconds)]


def spell(at, tenant="hog"):
    """Four requests take every permit for 40 s, and others wait behind them."""
    hogs = [request(at + 40, tenant=tenant, total_ms=40_000.0, tpot_ms=50.0)] * 4
    waits = {"queue_ms": 30_000.0, "total_ms": 31_000.0}
    return [*hogs, *(waiter(at=at + 41, tenant=f"team-{n}", **waits) for n in range(6))]


def test_the_tenant_behind_a_slow_spell_is_named_however_small_its_totals(report):
    log = [*steady(3600), *spell(1000)]
    figures = report.json(log)
    (found,) = figures["slow_spells"]
    assert (found["start"], found["end"]) == ("2030-01-01T12:16:50Z", "2030-01-01T12:17:22Z")
    assert (found["tenant"], found["max_delay_ms"]) == ("hog", 30_050)
    assert found["share"] == pytest.approx(120 / 158, abs=0.001)
    assert figures["tenants"][-1]["tenant"] == "hog"
    random.Random(3).shuffle(log)
    assert report.json(log)["slow_spells"] == [found]
    assert "hog 76%" in " ".join(report.text(log, options=["--tenant", "team-1"]).split())


def crowd(at, **fields):
    """Eight more run for a minute, and nobody waits."""
    slow = {"tenant": "crowd", "total_ms": 10_000.0, "completion_tokens": 100, **fields}
    return [request(at + 10 * (n + 1), **slow) for n in range(6)] * 8


@pytest.mark.parametrize("fields", [{"tpot_ms": 101.0}, {}, {"ttft_ms": None}], ids=str)
def test_slow_tokens_alone_make_a_spell(report, fields):
    usual = [request(n, tenant="chat", tpot_ms=35.0) for n in range(600)]
    (found,) = report.json([started(observe=True), *usual, *crowd(200, **fields)])["slow_spells"]
    assert (found["start"], found["end"]) == ("2030-01-01T12:03:20Z", "2030-01-01T12:04:20Z")
    assert (found["tenant"], found["usual_tpot_ms"]) == ("crowd", 35)
    assert found["tpot_ms"] == pytest.approx(83, abs=1)  # the usual ones ran too


def test_tokens_that_stay_slow_for_most_of_the_log_make_a_spell(report):
    usual = [request(n, tenant="chat", tpot_ms=35.0) for n in range(100)]
    slow = crowd(100, tpot_ms=101.0) + crowd(160, tpot_ms=101.0)
    (found,) = report.json([*usual, *slow])["slow_spells"]
    assert (found["tenant"], found["usual_tpot_ms"], found["tpot_ms"]) == ("crowd", 35, 101)


def test_a_request_that_lasts_for_days_blurs_no_spell(report):
    log = [*steady(600), *spell(200)]
    (alone,) = report.json(log)["slow_spells"]
    (found,) = report.json([request(600, method="WS", total_ms=5e8), *log])["slow_spells"]
    assert (found["start"], found["end"]) == (alone["start"], alone["end"])


def test_noise_and_one_slow_stream_make_no_spell(report):
    rng = random.Random(4)
    log = [request(n / 4, tpot_ms=rng.uniform(25, 50)) for n in range(1000)]
    assert report.json([*log, request(400, tpot_ms=500.0)])["slow_spells"] == []


def test_a_log_that_only_observed_says_so_until_that_is_changed(report):
    log = [started(observe=True), request(1)]
    assert "only observed" in report.text(log)
    assert not report.json([*log, event("reloaded", 2, changed=["observe"])])["observe"]


def test_each_spell_has_its_own_cause_and_a_steady_wait_is_none(report):
    log = [*steady(400), *spell(50, "first"), *spell(300, "second")]
    assert [found["tenant"] for found in report.json(log)["slow_spells"]] == ["first", "second"]
    assert len(report.json([*steady(400), *spell(50), *spell(90)])["slow_spells"]) == 1
    always = [waiter(at=n, queue_ms=5000.0, total_ms=6000.0) for n in range(100)]
    assert report.json(always)["slow_spells"] == []


@pytest.mark.parametrize(
    "heavy",
    [
        request(tenant="heavy", total_ms=9e6),
        request(tenant="heavy", prompt_tokens=10**6),
        request(tenant="heavy", completion_tokens=10**6),
        refused("quota", tenant="heavy"),
    ],
)
def test_a_heavy_tenant_with_one_request_is_shown(report, heavy):
    text = " ".join(report.text([heavy, *steady(200, tenants=100)]).split())
    assert "heavy 1 " in text
    assert "of 101. --usage lists them all" in text


def test_named_tenants_are_listed_beside_the_busiest(report):
    start = started(tenants={"search": {"weight": 4}, "unused": {}, "default": {}})
    log = [start, request(tenant="search"), *steady(200, tenants=100)]
    listed = {tenant["tenant"]: tenant["requests"] for tenant in report.json(log)["tenants"]}
    assert (listed["search"], listed["unused"], "default" in listed) == (1, 0, False)
    assert "No request from unused." in report.text(log)


@pytest.mark.parametrize("log_format", ["json", "text"])
def test_each_class_has_its_figures(report, log_format):
    chat, batch = {"class": "chat"}, {"class": "batch"}
    log = [request(within_target=n > 0, **chat) for n in range(4)]
    log += [waiter(preemptions=2, **batch), refused("quota", **batch)]
    log = as_log([*log, event("reloaded", changed=["classes"])], log_format)
    figures = report.json(log)
    assert [(c["class"], c["within_target"], c["with_target"]) for c in figures["classes"]] == [
        ("chat", 3, 4),
        ("batch", 0, 0),
    ]
    assert figures["events"] == {"reloaded": 1}
    text = " ".join(report.text(log).split())
    assert "chat 4 0 0 ms 0 ms 75% 0 batch 2 1 900 ms 900 ms - 2" in text
    assert "Classes" not in report.text([request()])


def test_time_per_token_is_shown_by_requests_in_flight(report):
    log = [
        request(peak_in_flight=1, completion_tokens=96),  # 950 ms for 95 tokens
        request(peak_in_flight=9, tpot_ms=30.0),
        request(peak_in_flight=12, tpot_ms=40.0),
        request(peak_in_flight=13, tpot_ms=80.0),
        # Of these it cannot be worked out.
        request(ttft_ms=None),
        request(completion_tokens=1),
        request(sequences=8),
        abandoned(),
    ]
    bands = [
        (
            band["min_in_flight"],
            band["max_in_flight"],
            band["tpot_ms"]["count"],
            band["tpot_ms"]["max"],
        )
        for band in report.json(log)["time_per_token"]
    ]
    assert bands == [(1, 1, 1, 10), (9, 12, 2, 40), (13, 16, 1, 80)]
    assert "9-12 in flight 2 30 ms 40 ms" in " ".join(report.text(log).split())


def test_a_long_websocket_is_not_among_the_slowest(report):
    log = [request(method="WS", total_ms=9e6), request(request_id="job", method="CALL")]
    assert [slow["request_id"] for slow in report.json(log)["slowest"]] == ["job"]
