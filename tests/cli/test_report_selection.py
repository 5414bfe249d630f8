"""`report --since`, `--until`, `--tenant` and `--class`."""

from datetime import datetime, timezone

import pytest

from asgi_admission.cli.report.selection import moment

from .logs import NOON, event, request, started

LOG = [
    started(-60, policy="fair"),
    request(1, request_id="first", tenant="a"),
    event("stalled", 30, request_id="second", tenant="b"),
    request(61, request_id="second", tenant="b", **{"class": "batch"}),
    request(121, request_id="third", tenant=None, **{"class": "default"}),
    started(600),
]


@pytest.mark.parametrize(
    ("options", "ids"),
    [
        (["--since", "2030-01-01 12:01"], {"second", "third"}),
        (["--until", "2030-01-01 12:01"], {"first"}),
        (["--since", "2030-01-01 12:00:30", "--until", "2030-01-01 12:01:30"], {"second"}),
        (["--tenant", "a", "--tenant", "b"], {"first", "second"}),
        (["--class", "default"], {"first", "third"}),
        (["--class", "default", "--tenant", "a"], {"first"}),
    ],
)
def test_only_the_selected_requests_count(report, options, ids):
    figures = report.json(LOG, options=options)
    assert {slow["request_id"] for slow in figures["slowest"]} == ids
    assert (figures["requests"], figures["selection"]["requests_left_out"]) == (
        len(ids),
        3 - len(ids),
    )
    assert "left out" in " ".join(report.text(LOG, options=options).split())


def test_events_are_selected_but_an_earlier_start_still_counts(report):
    figures = report.json(
        LOG, options=["--since", "2030-01-01T12:00", "--until", "2030-01-01T12:05"]
    )
    assert (figures["events"], figures["policy"]) == ({"stalled": 1}, "fair")
    assert report.json(LOG, options=["--tenant", "a"])["events"] == {"started": 2}


def test_it_tells_requests_with_one_id_apart(report):
    log = [request(tenant="a"), request(tenant="b")]
    assert report.json(log, options=["--request", "a", "--tenant", "b"])["requests"] == 1


def test_selecting_nothing_is_said(report):
    status, _, err = report.run(LOG, options=["--tenant", "c"])
    assert (status, "of 3 requests, there is none of the tenant c" in err) == (1, True)
    status, _, err = report.run(LOG, options=["--since", "1h", "--until", "2h"])
    assert (status, "earlier than" in err) == (2, True)


@pytest.mark.parametrize(
    "text",
    [
        "2030-01-01 12:00",
        "2030-01-01t12:00:00.000z",
        "2030-01-01T13:00+01:00",
        " 2030-01-01 12:00:00 UTC",
    ],
)
def test_a_time_has_many_forms(text):
    assert moment(text) == NOON


def test_a_date_is_its_start_and_a_duration_is_so_long_ago():
    assert moment("2030-01-01") == NOON.replace(hour=0)
    for text, hours in (
        ("90m", 1.5),
        ("2h ago", 2),
        ("2d", 48),
        ("1 day", 24),
        ("3600 seconds", 1),
    ):
        ago = datetime.now(timezone.utc) - moment(text)
        assert ago.total_seconds() / 3600 == pytest.approx(hours, abs=0.1)


@pytest.mark.parametrize("text", ["", "14:05", "2030", "01/02/2030", "2030-13-01", "1e99h", "noon"])
def test_an_unclear_time_is_refused_with_an_example(report, capfd, text):
    with pytest.raises(SystemExit):
        report.run(LOG, options=["--since", text])
    assert "2030-01-31 14:05" in capfd.readouterr().err
