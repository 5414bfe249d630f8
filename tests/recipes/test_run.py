"""`asgi-admission run`, on the servers and frameworks that the default tests do not install."""

import pytest

from tests.processes import eventually

from .page import RECIPES, Recipe, Served

PLAIN = RECIPES["FastAPI"].code.replace("app.add_middleware(AdmissionMiddleware)", "")
GUNICORN = "gunicorn app:app -b 127.0.0.1:8000 -w 2 -k"


@pytest.mark.parametrize(
    "worker", ["uvicorn_worker.UvicornWorker", "uvicorn_worker.UvicornWorker --preload"]
)
def test_gunicorns_uvicorn_workers_are_gated(frameworks, tmp_path, worker):
    command = f"ADMISSION_SHARED={tmp_path.as_uri()}/store asgi-admission run {GUNICORN} {worker}"
    with Served(Recipe(command, PLAIN), tmp_path, frameworks) as server:
        eventually(lambda: len(server.lines("started")) == 2)
        clients = {name: server.ask(name, 4) for name in "abcdef"}
        assert [server.line(name)["outcome"] for name in clients] == ["completed"] * 6
        assert server.overlaps() == []
        assert "asgi-admission:" not in server.output


def test_a_reloaded_app_is_gated_again(frameworks, tmp_path):
    command = "asgi-admission run uvicorn app:app --port 8000 --reload"
    with Served(Recipe(command, PLAIN), tmp_path, frameworks) as server:
        (tmp_path / "app.py").write_text(PLAIN + "# changed")
        eventually(lambda: len(server.lines("started")) == 2)
        assert server.ask("a", 1).status() == 200
        assert server.line("a")


def test_another_server_is_called_out(frameworks, tmp_path):
    command = "asgi-admission run hypercorn app:app --bind 127.0.0.1:8000"
    with Served(Recipe(command, PLAIN), tmp_path, frameworks) as server:
        server.says(f"NOT GATED. The program listens on port {server.port},")


@pytest.mark.parametrize("name", ["Litestar", "Django", "Quart", "Flask"])
@pytest.mark.parametrize("has_its_own", [True, False])
def test_an_app_is_gated_once(frameworks, tmp_path, name, has_its_own):
    code = RECIPES[name].code
    if not has_its_own:
        code = code.replace("import AdmissionMiddleware", "import Demand")
        code = "AdmissionMiddleware = lambda app, **settings: app\n" + code
    app = "application" if name == "Django" else "app"
    command = f"asgi-admission run uvicorn app:{app} --port 8000"
    with Served(Recipe(command, code), tmp_path, frameworks) as server:
        server.ask("a", 1).read_until(b"[DONE]")
        assert server.line("a")["outcome"] == "completed"
        assert len(server.lines("started")) == 1
        assert ("`run` adds none" in server.output) == has_its_own
