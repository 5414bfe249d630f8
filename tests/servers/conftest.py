import json
import sys

import httpx
import pytest

from tests.processes import ServerProcess, eventually

COMMANDS = {
    "uvicorn-h11": "uvicorn --http h11 --loop asyncio --port {port}",
    "uvicorn-httptools": "uvicorn --http httptools --loop uvloop --port {port}",
    "hypercorn": "hypercorn --bind 127.0.0.1:{port}",
    "granian": "granian --interface asgi --port {port}",
}
PLAIN_HTTP = {"trust_env": False, "verify": False}  # loading certificates takes longer than a test


class Server(ServerProcess):
    def __init__(self, name, folder, app="app", **environment):
        self.folder = folder
        (folder / "seen").touch()
        command = [sys.executable, "-m", *COMMANDS[name].split(), f"tests.servers.app:{app}"]
        super().__init__(command, folder, {"SEEN": str(folder), **environment})
        # Each request has a connection of its own, so none finds one that the server has closed.
        limits = httpx.Limits(max_keepalive_connections=0)
        self.http = httpx.Client(base_url=self.url, limits=limits, **PLAIN_HTTP)

    def seen(self, event):
        """What the app noted, by request id."""
        notes = map(json.loads, (self.folder / "seen").read_text().split("\n")[:-1])
        return {note["id"]: note for note in notes if note["event"] == event}

    def saw(self, event, request_id):
        return eventually(lambda: self.seen(event).get(request_id))


@pytest.fixture(scope="module", params=COMMANDS)
def running_server(request, tmp_path_factory):
    with Server(request.param, tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture
def server(running_server):
    known = len(running_server.output)
    yield running_server
    assert "Traceback" not in running_server.output[known:]
