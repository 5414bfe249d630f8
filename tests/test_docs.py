"""The manual's snippets run, and its links lead somewhere."""

import asyncio
import contextvars
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from fastapi import FastAPI
from starlette.testclient import TestClient, WebSocketDenialResponse

from asgi_admission import AdmissionMiddleware, Settings, admit
from asgi_admission.config.warnings import without_effect
from asgi_admission.gate.ticket import Size
from asgi_admission.gpu.neighbours import load_consumers
from tests.gate.driver import Driver
from tests.harness import Call, client_of, until
from tests.recipes.page import RECIPES

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/*/*.md"))]


def snippets(language):
    found = [
        pytest.param(code, id=page.name)
        for page in PAGES
        if page.name != "recipes.md"  # run by tests/recipes, which installs their servers
        for code in re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)
    ]
    assert found
    return found


@pytest.mark.parametrize("code", snippets("python"))
def test_python(log, code):
    names = {"app": FastAPI(), "generate": lambda: "tokens"}
    exec(code, names)
    with TestClient(names["app"]) as client:
        assert client.post("/summarise").status_code == 404
    assert bool(log.all()) == ("AdmissionMiddleware" in code)


def run(function, generate=lambda: "tokens"):
    """The names that the one snippet with this function leaves behind."""
    defines = re.compile(rf"{function}\((?!self)").search
    (code,) = (each.values[0] for each in snippets("python") if defines(each.values[0]))
    names = {"app": FastAPI(), "generate": generate}
    exec(code, names)
    return names


def test_each_function_of_a_snippet_is_called_below():
    code = "".join(each.values[0] for each in snippets("python"))
    called = """answer worker submit reindex reindex_in_a_thread classify drop_prefixes
        read_memory started ended"""
    assert set(re.findall(r"def (\w+)", code)) == set(called.split())


@pytest.mark.anyio
@pytest.mark.parametrize("function", ["def answer", "def worker"])
async def test_generation_stops_for_a_client_that_left_and_only_for_that(log, function):
    stopped, endless = [], []

    def generate():
        try:
            yield from "tokens"
            while endless:
                endless[0] = "begun"
                yield ""
        finally:
            stopped.append(True)

    names = run(function, generate)
    app = names["app"]
    worker = asyncio.create_task(names.get("worker", asyncio.Event().wait)())
    try:
        async with client_of(app) as client:
            endless.append("asked")
            leaver = Call(app, "leaver", "/generate")
            await until(lambda: endless == ["begun"])
            leaver.leave()
            await leaver
            assert (await log.wait(request_id="leaver"))["outcome"] == "disconnected"
            assert stopped == [True]
            endless.clear()
            assert (await client.post("/generate")).json() == "tokens"
            assert (await client.get("/admission/status")).json()["in_flight"] == 0
    finally:
        endless.clear()
        worker.cancel()


@pytest.mark.anyio
async def test_admit(log, capsys, monkeypatch):
    names = run("def reindex")
    gated = AdmissionMiddleware(FastAPI(), max_concurrent=1, max_queue=0)
    monkeypatch.setattr("asgi_admission.middleware._started", {})  # of earlier tests
    async with client_of(gated):
        await names["reindex"]()
        line = log.only(method="CALL", path="reindex", outcome="completed")
        assert line["completion_tokens"] == len("tokens")
        assert await asyncio.to_thread(names["reindex_in_a_thread"]) == list("tokens")
        assert len(log.all(path="reindex", outcome="completed")) == 2
        outside = contextvars.copy_context()
        async with admit():
            await outside.run(asyncio.create_task, names["reindex"]())
    assert capsys.readouterr().out.startswith("queue_full 1.")


def test_a_websocket_keeps_its_permit(log, monkeypatch):
    monkeypatch.setenv("ADMISSION_MAX_QUEUE", "0")
    monkeypatch.setenv("ADMISSION_MAX_CONCURRENT", "1")
    monkeypatch.setitem(sys.modules, "model", SimpleNamespace(generate=lambda _: iter(["tokens"])))
    exec(RECIPES["A WebSocket"].code, names := {})
    with TestClient(names["app"]) as client, client.websocket_connect("/live") as socket:
        socket.send_json({})
        assert socket.receive_text() == "tokens"
        with pytest.raises(WebSocketDenialResponse) as refused, client.websocket_connect("/live"):
            pass
    assert refused.value.status_code == 503
    assert log.only(method="WS", outcome="rejected")["reason"] == "queue_full"


def test_classify(log):
    with TestClient(run("def classify")["app"]) as client:
        client.post("/summarise", content="text")
        client.post("/other")
    assert [(line["tenant"][:5], line["priority"]) for line in log.all()] == [
        ("batch", 10),
        ("anon-", 0),
    ]
    assert log.all("warning") == []


@pytest.mark.anyio
async def test_the_memory_hooks(log, monkeypatch):
    monkeypatch.setenv("ADMISSION_REQUEST_MEMORY", "12GiB")
    names = run("def drop_prefixes")
    names["prefix_cache"]["a prompt"] = "its keys and values"
    async with client_of(names["app"]) as client:
        call = Call(names["app"])
        await until(lambda: not names["prefix_cache"])
        memory = (await client.get("/admission/status")).json()["memory"]
        call.leave()
        await call
    assert (memory["total_bytes"], memory["free_bytes"]) == (24 << 30, 10 << 30)


def test_register_metrics(log, monkeypatch):
    monkeypatch.setattr("asgi_admission.middleware._started", {})
    with TestClient(run("register_metrics")["app"]) as client:
        client.post("/generate")
        metrics = client.get("/metrics").text
    assert 'admission_requests_total{outcome="failed",reason="http_error"} 1.0' in metrics


def test_a_new_limit():
    driver = Driver(8)
    driver.limits.add(run("class OneWithMedia")["OneWithMedia"]())
    first, text, second = (driver.arrive(size=Size(media=each)) for each in (1000, 0, 1000))
    assert driver.started == [first, text]
    driver.leave(first)
    assert second.is_running


def test_the_page_on_classes_begins_with_the_example_file():
    example = ROOT / "examples" / "admission.toml"
    assert f"```toml\n{example.read_text()}```" in (ROOT / "docs" / "classes.md").read_text()
    assert list(without_effect(Settings(config=example), has_classify=False)) == []


def test_the_readme_lists_every_page():
    manual = (ROOT / "README.md").read_text().partition("## Manual")[2]
    assert set(re.findall(r"docs/(\w+\.md)", manual)) == {p.name for p in ROOT.glob("docs/*.md")}


@pytest.mark.parametrize("code", snippets("toml"))
def test_a_settings_file(tmp_path, code):
    (tmp_path / "admission.toml").write_text(code)
    settings = Settings(config=tmp_path / "admission.toml")
    assert len(settings.classes) == code.count("[classes.")
    assert len(load_consumers(settings.consumers or {})) == code.count("[consumers.")


def anchors(page):
    headings = re.findall(r"^#+ (.+)", re.sub(r"\]\(.*?\)", "", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
