"""The manual's snippets run, and its links lead somewhere."""

import re
import subprocess
from pathlib import Path

import pytest
from fastapi import FastAPI
from starlette.testclient import TestClient

from asgi_admission import Settings
from asgi_admission.gpu.neighbours import load_consumers
from tests.programs import needs_program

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


@pytest.mark.parametrize("code", snippets("toml"))
def test_a_settings_file(tmp_path, code):
    (tmp_path / "admission.toml").write_text(code)
    settings = Settings(config=tmp_path / "admission.toml")
    assert len(settings.classes) == code.count("[classes.")
    assert len(load_consumers(settings.consumers or {})) == code.count("[consumers.")


@pytest.mark.parametrize("code", snippets("yaml") + snippets("promql"))
def test_prometheus_rules_and_queries(tmp_path, code):
    if not code.startswith("groups:"):
        code = f"groups: [{{name: g, rules: [{{record: r, expr: '{' '.join(code.split())}'}}]}}]"
    (tmp_path / "rules.yaml").write_text(code)
    subprocess.run(
        [needs_program("promtool"), "check", "rules", tmp_path / "rules.yaml"], check=True
    )


def anchors(page):
    headings = re.findall(r"^#+ (.+)", re.sub(r"\]\(.*?\)", "", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
