"""Each recipe of the page, on the real server.

A new recipe that streams `generate()` on /v1/chat/completions needs only its heading in `STREAMS`,
and its packages in install.sh. Any other needs a test of its own, and its heading in `OTHERS`.
"""

import json
import subprocess

import httpx
import pytest
from wsproto.events import TextMessage

from tests.processes import ROOT, eventually
from tests.request.test_websockets import Talker

from .page import RECIPES, Served, installed

FIRST = "Put it in front of your server"
STREAMS = ["FastAPI", "Starlette", "Litestar", "Django", "Quart", "Flask", "LitServe"]
OTHERS = [FIRST, "transformers serve", "llama-cpp-python"]
OTHERS += ["Gradio", "A job behind a 202", "A WebSocket"]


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


@pytest.mark.parametrize(
    ("name", "no_inference"),
    [("transformers", "/load_model"), ("llama_cpp", "/extras/tokenize/count")],
)
def test_a_packaged_server(request, name, no_inference):
    server, body = request.getfixturevalue(name)
    assert_one_runs_at_a_time(server, **body)
    assert any(line["waited_for"] for line in server.lines())
    assert_a_leavers_permit_comes_back(server, 1500, **body)
    assert server.line("leaver")["completion_tokens"] < 1500
    (warning,) = server.lines("warning")
    assert (warning["code"], no_inference in warning["message"]) == ("routes_gated", True)
    assert "asgi-admission:" not in server.output.replace("asgi-admission: Every POST", "")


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


def job(name):
    return {"user": name, "max_tokens": 6}


def assert_ran_one_at_a_time(server, method, names):
    lines = eventually(lambda: len(found := server.lines()) == len(names) and found)
    assert {(each["method"], each["outcome"]) for each in lines} == {(method, "completed")}
    assert any(each["waited_for"] for each in lines)
    assert (server.overlaps(), {len(server.steps(name)) for name in names}) == ([], {6})


def test_gradio(frameworks, tmp_path):
    with Served(RECIPES["Gradio"], tmp_path, frameworks) as server:
        url, options = server.url + "/demo/gradio_api/call/chat", {"trust_env": False}
        events = [httpx.post(url, json={"data": [job(name)]}, **options).json() for name in "abcd"]
        for event in events:
            assert "[DONE]" in httpx.get(f"{url}/{event['event_id']}", timeout=60, **options).text
        assert_ran_one_at_a_time(server, "CALL", "abcd")


def test_a_job(frameworks, tmp_path):
    with Served(RECIPES["A job behind a 202"], tmp_path, frameworks) as server:
        url = server.url + "/jobs"
        answers = [httpx.post(url, json=job(name), trust_env=False) for name in "abcd"]
        assert {answer.status_code for answer in answers} == {202}
        assert_ran_one_at_a_time(server, "CALL", "abcd")
        assert "[DONE]" in httpx.get(f"{url}/{answers[0].json()}", trust_env=False).json()["result"]


@pytest.mark.parametrize(("path", "method"), [("/live", "WS"), ("/turns", "CALL")])
def test_a_websocket(frameworks, tmp_path, path, method):
    with Served(RECIPES["A WebSocket"], tmp_path, frameworks) as server:
        first = Talker(server, path).accepted()
        second = Talker(server, path)
        first.send(TextMessage(json.dumps(job("a"))))
        if path == "/turns":
            second.accepted().send(TextMessage(json.dumps(job("b"))))
        for talker in (first, second):
            if talker is second and path == "/live":
                second.accepted().send(TextMessage(json.dumps(job("b"))))
            while "[DONE]" not in talker.next().data:
                pass
            talker.close()
        assert_ran_one_at_a_time(server, method, "ab")
