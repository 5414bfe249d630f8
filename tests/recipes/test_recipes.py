"""Each recipe of the page, on the real server.

A new recipe that streams `generate()` on /v1/chat/completions needs only its heading in `STREAMS`,
and its packages in install.sh. Any other needs a test of its own, and its heading in `OTHERS`.
"""

import subprocess

import pytest

from tests.processes import ROOT, eventually

from .page import RECIPES, Served, installed

FIRST = "Put it in front of your server"
STREAMS = ["FastAPI", "Starlette", "Litestar", "Django", "Quart", "Flask", "LitServe"]
OTHERS = [FIRST, "transformers serve", "llama-cpp-python"]


def test_each_recipe_is_run():
    assert sorted(RECIPES) == sorted(STREAMS + OTHERS)


def assert_one_runs_at_a_time(server, **body):
    clients = {name: server.ask(name, 8, **body) for name in "abcd"}
    for name, client in clients.items():
        assert client.status() == 200
        client.read_until(b"\r\n0\r\n\r\n").leave()
        line = server.line(name)
        assert (line["outcome"], line["peak_in_flight"]) == ("completed", 1)


def assert_a_leavers_permit_comes_back(server, tokens, **body):
    leaver = server.ask("leaver", tokens, **body).read_until(b"data:", times=3)
    waiters = [server.ask(f"next-{number}", 2, **body) for number in range(4)]
    leaver.leave()
    assert server.line("leaver")["outcome"] == "disconnected"
    for waiter in waiters:
        assert waiter.status() == 200
        waiter.read_until(b"\r\n0\r\n\r\n").leave()


@pytest.mark.parametrize("name", STREAMS)
def test_a_framework(frameworks, tmp_path, name):
    with Served(RECIPES[name], tmp_path, frameworks) as server:
        assert_one_runs_at_a_time(server)
        assert_a_leavers_permit_comes_back(server, 60)
        assert server.overlaps() == []
        assert (len(server.steps("leaver")) == 60) == (name == "LitServe")  # the others stop
        assert server.status()
        assert server.lines("warning") == []
        assert "asgi-admission:" not in server.output


def test_the_first_command(frameworks, tmp_path):
    plain = RECIPES["FastAPI"].code.replace("app.add_middleware(AdmissionMiddleware)", "")
    with Served(RECIPES[FIRST]._replace(code=plain), tmp_path, frameworks) as server:
        assert_one_runs_at_a_time(server)
        assert server.overlaps() == []
        assert "asgi-admission:" not in server.output


@pytest.fixture
def transformers(tmp_path):
    with Served(RECIPES["transformers serve"], tmp_path, installed("transformers")) as server:
        yield server, {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"}


@pytest.fixture
def llama_cpp(tmp_path):
    environment = installed("llama-cpp")
    write = """
import pathlib, sys
from tests.engines.test_ollama import write_model
write_model(pathlib.Path(sys.argv[1]), seed=0)
"""
    python, model = environment / "bin/python", tmp_path / "model.gguf"
    subprocess.run([python, "-c", write, model], cwd=ROOT, check=True)
    with Served(RECIPES["llama-cpp-python"], tmp_path, environment) as server:
        yield server, {"logit_bias": {"100": 100}}  # the model is random; this makes it say "aaa"


@pytest.mark.parametrize("name", ["transformers", "llama_cpp"])
def test_a_packaged_server(request, name):
    server, body = request.getfixturevalue(name)
    assert_one_runs_at_a_time(server, **body)
    assert any(line["waited_for"] for line in server.lines())
    assert_a_leavers_permit_comes_back(server, 1500, **body)
    assert server.line("leaver")["completion_tokens"] < 1500
    assert server.lines("warning") == []
    assert "asgi-admission:" not in server.output


def test_a_flask_stream_that_ignores_the_flag_runs_to_its_end(frameworks, tmp_path):
    flask = RECIPES["Flask"]
    stubborn = flask._replace(code=flask.code.replace("not current_request().disconnected", "True"))
    with Served(stubborn, tmp_path, frameworks) as server:
        assert_a_leavers_permit_comes_back(server, 60)
        assert (len(server.steps("leaver")), server.overlaps()) == (60, [])


def test_litserve_with_no_store_gets_a_warning(frameworks, tmp_path):
    unshared = RECIPES["LitServe"]._replace(command="asgi-admission run python app.py")
    with Served(unshared, tmp_path, frameworks) as server:
        (warning,) = eventually(lambda: server.lines("warning"))
        assert warning["code"] == "limits_not_shared"


def test_litestars_own_list_of_middleware_gets_a_warning(frameworks, tmp_path):
    recipe = RECIPES["Litestar"]
    code = recipe.code + "app = Litestar([chat], middleware=[AdmissionMiddleware])"
    with Served(recipe._replace(code=code), tmp_path, frameworks) as server:
        assert server.output.count("app = AdmissionMiddleware(Litestar(...))") == 1
