"""`report --html`."""

import json
import sys
from html.parser import HTMLParser

import pytest

from .logs import abandoned, event, refused, request, started

HOSTILE = "</script><script>'\"<a href=x>"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.charts, self.text = [], set(), {}, ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.append(tag)
        self.attributes |= attributes.keys()
        if "data-figure" in attributes:
            traces = json.loads(attributes["data-figure"])["data"]
            self.charts[attributes["aria-label"]] = {trace["name"]: trace["y"] for trace in traces}

    def handle_data(self, data):
        if self.lasttag not in ("script", "style"):
            self.text += data


@pytest.fixture
def page(report, tmp_path):
    def write(log):
        assert report.text(log, options=["--html", str(tmp_path / "page.html")]) == ""
        return Page(tmp_path / "page.html")

    return write


def test_the_charts_show_the_log_over_time(page):
    turn = {"conversation": "c", "prompt_tokens": 1000, "cached_tokens": 100}
    charts = page(
        [
            request(1, **turn),
            request(3, queue_ms=500.0, **turn, **{"class": "batch"}),
            abandoned(at=3, tenant="other"),
            refused("quota", at=2.5),
        ]
    ).charts
    assert charts["Requests"] == {
        "completed": [1, None, 1, None],
        "disconnected": [None, None, 1, None],
        "rejected": [None, None, 1, None],
    }
    assert charts["Wait"] == {"batch": [None, None, 0.5, None]}
    assert charts["Work by tenant"] == {
        "team": [1, None, 0.5, None],
        "other": [None, None, 1, None],
    }
    assert charts["Prefix cache"]["recomputed history"] == [None, None, 900, None]


def test_logged_text_stays_text_and_nothing_is_loaded(page):
    fields = dict.fromkeys(("tenant", "model", "class", "request_id", "reason"), HOSTILE)
    log = [request(within_target=False, **fields)] * 5
    shown = page([started(policy=HOSTILE), event("warning", code=HOSTILE), *log])
    assert (shown.tags.count("script"), shown.attributes & {"href", "src"}) == (2, set())
    assert f"In the class {HOSTILE}, 100%" in shown.text
    assert list(shown.charts["Work by tenant"]) == ["&lt;/script&gt;&lt;script&gt;'\"&lt;a h…"]


def test_an_empty_log_gets_a_page_that_says_so(page):
    shown = page("")
    assert (shown.charts, "no request to show" in shown.text) == ({}, True)


def test_a_page_that_cannot_be_written_costs_no_log(report, tmp_path):
    for path, cause in (("0.log", "would overwrite the log"), ("absent/a.html", "No such file")):
        status, _, err = report.run([request()], options=["--html", str(tmp_path / path)])
        assert (status, cause in err) == (2, True)
        assert json.loads((tmp_path / "0.log").read_text()) == request()


@pytest.mark.parametrize("package", ["jinja2", "plotly"])
def test_a_missing_extra_is_named(report, monkeypatch, tmp_path, package):
    for name in list(sys.modules):
        if name.startswith((package, "asgi_admission.cli.page")):
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, package, None)
    status, _, err = report.run([request()], options=["--html", str(tmp_path / "page.html")])
    assert (status, f"needs {package}" in err, "[html]" in err) == (2, True, True)
