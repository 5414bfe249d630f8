import functools
import json
import os
import signal
import subprocess
import sys
import venv

import httpx
import pytest
import uvicorn
from fastapi import FastAPI
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.routing import Mount
from starlette.testclient import TestClient

from asgi_admission import AdmissionMiddleware
from asgi_admission.cli import main, run
from asgi_admission.cli.run_app import gate, has_middleware
from tests.processes import ServerProcess, eventually

RUN = [sys.executable, "-m", "asgi_admission", "run"]
HOOKED = {**os.environ, "PYTHONPATH": str(run._SITE)}
APP = """
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

app = Starlette(routes=[Route("/{path}", lambda request: Response(), methods=["GET", "POST"])])
"""


def test_the_program_has_its_arguments_its_own_sitecustomize_and_its_exit_status(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("mine = True")
    program = """
import json, os, sitecustomize, sys
ours = [name for name in sys.modules if name.startswith(("asgi_admission", "uvicorn"))]
print(json.dumps([sys.argv[1:], sitecustomize.mine, ours, os.getpid()]))
sys.exit(7)
"""
    arguments = ["--help", "two words", "", "--", "$HOME"]
    hook = {"ADMISSION_CLASSIFY": "only_the_program_has_it:classify"}  # `run` must not import it
    process = subprocess.Popen(
        [*RUN, "--", sys.executable, "-c", program, *arguments],
        env={**os.environ, **hook, "PYTHONPATH": str(tmp_path), "TMPDIR": str(tmp_path)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    output, errors = process.communicate()  # it waits for the watcher too, which has stderr
    assert json.loads(output) == [arguments, True, [], process.pid]
    assert (process.returncode, errors) == (7, b"")
    assert list(tmp_path.glob("asgi-admission-*")) == []


@pytest.mark.parametrize("workers_by", ["flag", "call"])
def test_each_worker_is_gated_and_sigterm_reaches_the_server(tmp_path, workers_by):
    (tmp_path / "plain.py").write_text(APP)
    start = "uvicorn.run('plain:app', app_dir=sys.argv[1], port=int(sys.argv[2]), workers=2)"
    flags = ["--app-dir", tmp_path, "--port", "{port}", "--workers", "2"]
    serve = {
        "flag": ["-m", "uvicorn", "plain:app", *flags],
        "call": ["-c", f"import sys, uvicorn; {start}", tmp_path, "{port}"],
    }[workers_by]
    with ServerProcess([*RUN, sys.executable, *serve], tmp_path) as server:
        eventually(lambda: len(server.lines("started")) == 2)
        eventually(lambda: "limits_not_shared" in {w["code"] for w in server.lines("warning")})
        reply = httpx.post(server.url + "/generate", trust_env=False)
        assert server.line(reply.headers["x-request-id"])["outcome"] == "completed"
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait() == 0
    assert server.output.count("Application shutdown complete") == 2
    assert "NOT GATED" not in server.output


def test_a_program_that_serves_without_uvicorn_is_called_out(tmp_path):
    (tmp_path / "health").touch()
    serve = [sys.executable, "-I", "-m", "http.server", "-b", "127.0.0.1", "-d", tmp_path, "{port}"]
    with ServerProcess([*RUN, *serve], tmp_path) as server:
        warning = f"NOT GATED. The program listens on port {server.port},"
        eventually(lambda: warning in server.output)


def test_a_python_without_this_package_works_and_says_so_only_if_it_serves(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    (tmp_path / "uvicorn").mkdir()
    (tmp_path / "uvicorn/config.py").write_text("class Config:\n def load(self): print('loaded')")

    def outputs(program):
        command = [tmp_path / "bare/bin/python", "-c", program]
        done = subprocess.run(
            command, env=HOOKED, cwd=tmp_path, capture_output=True, text=True, check=True
        )
        return done.stdout, done.stderr

    assert outputs("import uvicorn.config; print('fine')") == ("fine\n", "")
    output, errors = outputs("import uvicorn.config; uvicorn.config.Config().load()")
    assert output == "loaded\n"
    assert "NOT GATED" in errors
    assert "No module named 'asgi_admission'" in errors


def test_a_command_that_is_not_there_ends_as_in_a_shell(tmp_path):
    # With neither of the [cli] extra's packages to be had.
    program = """
import sys
sys.modules.update(rich=None, uvicorn=None)
from asgi_admission.cli import main
sys.exit(main())
"""
    command = [sys.executable, "-c", program, "run", tmp_path / "absent"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 127
    assert done.stderr == f"asgi-admission: cannot run {command[-1]}: No such file or directory\n"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ([], "run needs a command"),
        (["--port", "80"], "run needs a command"),
        (["false"], "ADMISSION_MAX_CONCURRENT"),
    ],
)
def test_bad_input_starts_nothing(monkeypatch, capfd, command, message):
    monkeypatch.setenv("ADMISSION_MAX_CONCURRENT", "many")
    monkeypatch.delattr(os, "fork")
    assert main(["run", *command]) == 2
    assert message in capfd.readouterr().err


def added(cls=AdmissionMiddleware):
    app = FastAPI()
    app.add_middleware(cls)
    return app


def in_a_closure(inner):
    async def app(scope, receive, send):
        await inner(scope, receive, send)

    return app


def in_a_global(inner):
    names = {"inner": inner}
    exec("async def app(scope, receive, send): await inner(scope, receive, send)", names)
    return names["app"]


class Slotted:
    __slots__ = ("_next",)

    def __init__(self, inner):
        self._next = inner

    async def __call__(self, scope, receive, send):
        await self._next(scope, receive, send)


class Subclass(AdmissionMiddleware):
    pass


@pytest.mark.parametrize(
    "wrap",
    [
        lambda app: app,
        GZipMiddleware,
        Slotted,
        in_a_closure,
        in_a_global,
        lambda app: in_a_global({"http": app}),
        functools.partial,
        lambda app: Starlette(routes=[Mount("/v1", app)]),
    ],
)
def test_the_apps_own_middleware_is_found_wherever_it_is(wrap):
    assert has_middleware(wrap(added()))
    assert has_middleware(wrap(added(Subclass)))
    assert has_middleware(wrap(added(functools.partial(AdmissionMiddleware, max_concurrent=1))))
    assert has_middleware(wrap(Starlette(middleware=[Middleware(AdmissionMiddleware)])))
    assert has_middleware(wrap(AdmissionMiddleware(FastAPI())))
    assert not has_middleware(wrap(added(GZipMiddleware)))


@pytest.mark.parametrize("proxy_headers", [True, False])
@pytest.mark.parametrize("make_app", [FastAPI, added])
def test_a_request_is_gated_once(log, make_app, proxy_headers):
    config = uvicorn.Config(make_app, factory=True, proxy_headers=proxy_headers, log_config=None)
    config.load()
    gate(config)
    with TestClient(config.loaded_app) as client:
        client.post("/generate")
    assert (len(log.all("started")), len(log.all())) == (1, 1)
