"""Every tenant's totals: `report --usage`, and `tenants` in `--json`."""

import csv
import gzip
import io
import random

import pytest

from asgi_admission.cli.report import counters

from .logs import abandoned, as_log, refused, request, started


def usage(report, log, *options):
    return list(csv.DictReader(io.StringIO(report.text(log, options=["--usage", *options]))))


def test_a_row_for_each_day_tenant_and_model(report):
    log = [
        started(),
        request(86400, model="m", cached_tokens=8, reasoning_tokens=5),
        request(model="m", cached_tokens=4),
        abandoned(model="m"),
        refused("quota", model="m"),
        request(tenant=None),
    ]
    assert report.text(log, options=["--usage"]).splitlines() == [
        "day,tenant,model,requests,refused,prompt_tokens,cached_tokens,completion_tokens,"
        "reasoning_tokens,estimated_requests",
        "2030-01-01,,,1,0,10,0,20,0,0",
        "2030-01-01,team,m,3,1,20,4,40,0,1",
        "2030-01-02,team,m,1,0,10,8,20,5,0",
    ]
    assert [row["day"] for row in usage(report, log, "--since", "2030-01-02")] == ["2030-01-02"]


def test_every_tenant_is_exact_however_many_there_are(report, monkeypatch):
    monkeypatch.setattr(counters, "MAX_ROWS_IN_MEMORY", 10)
    rng = random.Random(1)
    log = [
        request(tenant=f"é{rng.randrange(600)}", cached_tokens=n % 7, queue_ms=float(n % 500))
        for n in range(1600)
    ]
    expected = {}
    for entry in log:
        requests, cached, wait = expected.get(entry["tenant"], (0, 0, 0))
        cached += entry["cached_tokens"]
        expected[entry["tenant"]] = requests + 1, cached, max(wait, entry["queue_ms"])
    figures = report.json(log)
    assert figures["tenant_count"] == len(figures["tenants"]) > 500
    assert expected == {
        t["tenant"]: (t["requests"], t["cached_tokens"], t["max_queue_ms"])
        for t in figures["tenants"]
    }
    assert {name: totals[:2] for name, totals in expected.items()} == {
        row["tenant"]: (int(row["requests"]), int(row["cached_tokens"]))
        for row in usage(report, log)
    }


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("=1+1", "'=1+1"),
        ("+1", "'+1"),
        ("-1", "'-1"),
        ("@SUM(A1)", "'@SUM(A1)"),
        (" =1", "' =1"),
        ("\t=1", r"'\t=1"),
        ('a,"b"\r\n=1', r'a,"b"\r\n=1'),
        ("\x1b[2J", r"\x1b[2J"),
        ("語-1", "語-1"),
    ],
)
def test_a_name_stays_text_in_a_spreadsheet_and_on_a_terminal(report, name, cell):
    (row,) = usage(report, [request(tenant=name, model=name)])
    assert (row["tenant"], row["model"]) == (cell, cell)


def test_skipped_lines_are_counted_beside_clean_csv(report):
    status, out, err = report.run(as_log([request()] * 2)[:-20], options=["--usage"])
    assert (status, len(out.splitlines()), "2 lines, skipped 1" in err) == (0, 2, True)


def test_a_damaged_file_is_named_beside_clean_csv(report):
    status, out, err = report.run(
        gzip.compress(as_log([request()]).encode())[:-4], options=["--usage"]
    )
    assert (status, len(out.splitlines()), "0.log is cut short" in err) == (0, 2, True)
