import json
import os
import re
import socket
import statistics
import subprocess
import sys

import httpx
import pytest

from asgi_admission.cli import main
from tests.processes import ServerProcess, eventually

COMMAND = [sys.executable, "-m", "asgi_admission"]
FAKE_SGLANG = {
    "__init__.py": "",
    "launch_server.py": """
import os
from sglang.srt.entrypoints.http_server import app
def run_server(arguments):
    print(arguments.rest, *(layer.cls.__name__ for layer in app.user_middleware))
    print(os.environ["SGLANG_HTTP_SERVER_APP_PATH"])
""",
    "srt/server_args.py": """
from types import SimpleNamespace
def prepare_server_args(argv):
    return SimpleNamespace(rest=argv, grpc_mode="--grpc-mode" in argv)
""",
    "srt/entrypoints/http_server.py": """
import httpx as requests
from starlette.applications import Starlette
app = Starlette()
app.add_middleware(type("_ApiKeyASGIMiddleware", (), {}))
""",
}


def run(*arguments, **environment):
    environment = {**os.environ, **environment}
    return subprocess.run([*COMMAND, *arguments], env=environment, capture_output=True, text=True)


@pytest.fixture
def with_sglang(tmp_path):
    for name, source in FAKE_SGLANG.items():
        path = tmp_path / "sglang" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
    return {"PYTHONPATH": str(tmp_path)}


@pytest.fixture(scope="module")
def demo():
    environment = {"max_concurrent": "9", "log_format": "text", "overload": "off"}
    return run("demo", **{f"ADMISSION_{k.upper()}": value for k, value in environment.items()})


def test_the_demo_shows_a_server_that_collapses_and_one_that_holds(demo):
    rows = [re.findall(r"(\d+)%", line) for line in demo.stdout.splitlines() if "%" in line]
    bare, gated = (statistics.mean(map(int, row[-3:])) for row in rows)
    assert bare < 10
    assert gated > 70


def test_the_demo_shows_agents_that_fall_off_a_cliff_and_agents_that_do_not(demo):
    rows = re.findall(r"^  \w[a-z ]+((?: +\d+){4})$", demo.stdout, re.M)
    bare, gated = (list(map(int, row.split())) for row in rows)
    assert gated[0] == bare[0]
    assert bare[-1] < max(bare) / 2 < gated[-1]


def test_the_demo_shows_each_ending_whatever_the_environment_says(demo):
    assert (demo.returncode, demo.stderr) == (0, "")
    gists = (line for line in demo.stdout.splitlines() if "outcome=" in line)
    lines = [dict(re.findall(r"(\w+)=(\S+)", gist)) for gist in gists]
    (whole,) = (json.loads(line) for line in demo.stdout.splitlines() if line.startswith("{"))
    assert whole["waited_for"] == "permit"
    names = ("outcome", "phase", "finish_reason", "waited_for")
    assert [tuple(map(line.get, names)) for line in lines] == [
        ("completed", "streaming", "stop", None),
        ("completed", "streaming", "length", None),
        ("disconnected", "queued", None, "permit"),
        ("rejected", "queued", None, None),
        ("disconnected", "streaming", None, None),
        ("completed", "streaming", "stop", "permit"),
    ]


def test_the_demo_can_stay_up(tmp_path):
    with ServerProcess([*COMMAND, "demo", "--serve", "--port", "{port}"], tmp_path) as demo:
        eventually(lambda: "curl" in demo.output)
        url, body = demo.url + "/v1/chat/completions", {"messages": [], "max_tokens": 2}
        reply = httpx.post(url, json=body, trust_env=False)
        assert reply.json()["choices"][0]["message"]["content"] == " The permit"
        eventually(lambda: reply.headers["x-request-id"] in demo.output)
        assert httpx.post(url, content="?", trust_env=False).status_code == 400


def test_a_port_in_use_gets_a_clear_error(capfd):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["demo", "--port", str(taken.getsockname()[1])]) == 2
    assert "cannot listen on port" in capfd.readouterr().err


def test_the_launcher_passes_sglangs_arguments_through(with_sglang):
    launched = run("sglang", "MODEL", "--help", **with_sglang)
    assert launched.stdout.splitlines() == [
        "['--model-path', 'MODEL', '--help'] _ApiKeyASGIMiddleware AdmissionMiddleware",
        "asgi_admission.cli.sglang_app:app",
    ]


@pytest.mark.parametrize(
    ("arguments", "environment", "cause"),
    [
        (["--grpc-mode"], {}, "--grpc-mode"),
        ([], {"SGLANG_RUST_SERVER": "1"}, "SGLANG_RUST_SERVER"),
        ([], {"ADMISSION_POLICY": "lifo"}, "ADMISSION_POLICY"),
    ],
)
def test_the_launcher_refuses_to_start(
    with_sglang, monkeypatch, capfd, arguments, environment, cause
):
    monkeypatch.syspath_prepend(with_sglang["PYTHONPATH"])
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    try:
        assert main(["sglang", *arguments]) == 2
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "sglang"]:
            del sys.modules[name]
    out, err = capfd.readouterr()
    assert (out, cause in err) == ("", True)
