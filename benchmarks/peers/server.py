"""A contender in a uvicorn process of its own, and that process as seen from outside."""

import contextlib
import importlib
import json
import os
import sys
import tempfile
import time
from http.client import HTTPConnection
from pathlib import Path

from fastapi import FastAPI

from tests.processes import ServerProcess, eventually

from ..load import CHAT
from .contenders import CONTENDERS

_UVICORN = "uvicorn --loop uvloop --http httptools --no-access-log --host 127.0.0.1 --port {port}"


def build_app():
    """Runs in the server."""
    plan = json.loads(os.environ["BENCHMARK_PLAN"])
    app = FastAPI()
    gated = CONTENDERS[plan["contender"]](app, [CHAT], plan["permits"], plan["queue_timeout"])
    importlib.import_module(f"{__package__}.{plan['app']}").add_routes(app, gated)
    app.get("/health")(_health)
    return app


async def _health():
    return None


class Server(ServerProcess):
    def __init__(self, folder, contender, app, permits=8, queue_timeout=600, **our_settings):
        """`permits` and `queue_timeout` are for the peers, and default to ours."""
        plan = {"contender": contender, "app": app}
        plan |= {"permits": permits, "queue_timeout": queue_timeout}
        environment = {
            "BENCHMARK_PLAN": json.dumps(plan),
            "PYTHONHASHSEED": "0",  # one cause fewer for two equal processes to differ
            "ADMISSION_LOG": "stderr",  # the default; it leads to a file
            **{f"ADMISSION_{name.upper()}": str(value) for name, value in our_settings.items()},
        }
        command = [sys.executable, "-m", *_UVICORN.split(), "--factory", f"{__name__}:build_app"]
        command += ["--backlog", 4096, "--timeout-keep-alive", 600]
        super().__init__(command, folder, environment, startup_seconds=120)

    def cpu_seconds(self):
        """Of all threads, to the nanosecond: Linux's `clock_getcpuclockid`."""
        return time.clock_gettime(~self.process.pid << 3 | 2)

    def memory(self, name="VmRSS"):
        """In bytes. `VmHWM` is the peak."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition(f"{name}:")[2].split()[0]) * 1024

    def wait_until_idle(self):
        def is_idle():
            before = self.cpu_seconds()
            self.get("/health")  # it is not merely waiting for a core
            time.sleep(0.2)
            return self.cpu_seconds() - before < 0.05

        eventually(is_idle, 120)

    def get(self, path):
        with contextlib.closing(HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            connection.request("GET", path)
            return json.load(connection.getresponse())

    def logged_requests(self):
        return self.output.count('"event":"request"')


@contextlib.contextmanager
def running(plans):
    """Servers by name, from the keywords of each. They start up at the same time."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        servers = {}
        for name, keywords in plans.items():
            servers[name] = Server(folder, **keywords)
            stack.callback(servers[name].stop)
        for server in servers.values():
            server.__enter__()
        yield servers
