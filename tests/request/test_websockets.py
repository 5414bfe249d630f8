"""WebSockets on real servers."""

import itertools
import socket
import sys

import httpx
import pytest
from wsproto import ConnectionType, WSConnection, events

from asgi_admission import AdmissionMiddleware
from tests.harness import Call
from tests.processes import ServerProcess, eventually

COMMANDS = {
    "uvicorn": "uvicorn --ws wsproto --port {port}",
    "hypercorn": "hypercorn --bind 127.0.0.1:{port}",
}
_numbers = itertools.count()


class Talker:
    def __init__(self, server, path="/talk"):
        self.id, self._protocol = f"ws{next(_numbers)}", WSConnection(ConnectionType.CLIENT)
        self.socket = socket.create_connection(("127.0.0.1", server.port), 20)
        self.send(events.Request("test", path, extra_headers=[(b"x-request-id", self.id.encode())]))

    def send(self, event):
        self.socket.sendall(self._protocol.send(event))

    def next(self):
        while (event := next(self._protocol.events(), None)) is None:
            self._protocol.receive_data(self.socket.recv(65536) or None)
        return event

    def accepted(self):
        assert isinstance(self.next(), events.AcceptConnection)
        return self

    def say(self, text):
        self.send(events.TextMessage(text))
        return self.next()

    def close(self):
        self.send(events.CloseConnection(1000))
        self.next()
        self.socket.close()


@pytest.fixture(scope="module", params=COMMANDS)
def running_server(request, tmp_path_factory):
    command = [sys.executable, "-m", *COMMANDS[request.param].split()]
    folder = tmp_path_factory.mktemp("server")
    with (
        ServerProcess([*command, "tests.request.websocket_app:app"], folder) as server,
        httpx.Client(base_url=server.url + "/admission", trust_env=False) as server.admin,
    ):
        server.admin.headers["authorization"] = "Bearer token"
        yield server


@pytest.fixture
def server(running_server):
    known = len(running_server.output)
    yield running_server
    until_it_has(running_server, 0, 0)
    output = running_server.output[known:]
    assert "KeyError" in output or not ("Traceback" in output or "ERROR" in output), output


def until_it_has(server, running, waiting):
    def counts():
        status = server.admin.get("/status").json()
        return status["in_flight"], status["queued"]

    eventually(lambda: counts() == (running, waiting))


def ending(server, talker):
    line = server.line(talker.id)
    assert line["method"] == "WS"
    return line["outcome"], line["reason"]


def test_it_has_a_permit_for_its_life_and_the_rest_wait_or_are_refused(server):
    first = Talker(server).accepted()
    assert first.say("hello").data == f"hello {first.id}"
    second = Talker(server)
    until_it_has(server, 1, 1)

    refused, bare = Talker(server), Talker(server, "/bare")
    answer = refused.next()
    assert (answer.status_code, b"retry-after" in dict(answer.headers)) == (503, True)
    assert b"queue_full" in refused.next().data
    closed = bare.accepted().next()
    assert (closed.code, closed.reason) == (1013, "queue_full")
    Talker(server, "/star").accepted().close()  # the method `*` is no WebSocket's

    first.close()
    assert second.accepted().say("bye").code == 1000
    assert [ending(server, each) for each in (first, second)] == [("completed", None)] * 2
    assert [ending(server, each) for each in (refused, bare)] == [("rejected", "queue_full")] * 2


def test_a_lost_connection_leaves_the_queue_or_turns_the_flag(server):
    first, second = Talker(server).accepted(), Talker(server)
    until_it_has(server, 1, 1)
    for talker, outcome in ((second, "disconnected"), (first, "completed")):
        talker.socket.close()
        assert ending(server, talker) == (outcome, None)
    assert f"flag of {first.id} True" in server.output


def test_an_operator_can_end_one_that_waits_or_runs(server):
    first, second = Talker(server).accepted(), Talker(server)
    until_it_has(server, 1, 1)
    server.admin.delete(f"/requests/{second.id}")
    assert second.next().status_code == 503
    server.admin.delete(f"/requests/{first.id}")
    closed = first.next()
    assert (closed.code, closed.reason) == (1013, "cancelled")
    assert [ending(server, each) for each in (first, second)] == [("failed", "cancelled")] * 2


def test_an_app_that_raises_gives_its_permit_back(server):
    talker = Talker(server).accepted()
    assert isinstance(talker.say("raise"), events.CloseConnection)
    assert ending(server, talker) == ("failed", "exception")
    eventually(lambda: "KeyError" in server.output)


def test_a_draining_server_refuses_it(server):
    server.admin.post("/drain")
    try:
        assert Talker(server).next().status_code == 503
    finally:
        server.admin.delete("/drain")


def test_a_disconnect_is_heard_behind_messages_that_the_app_has_not_read(server):
    talker = Talker(server).accepted()
    for text in ["work", *["unread"] * 200]:
        talker.send(events.TextMessage(text))
    talker.socket.close()
    assert ending(server, talker) == ("completed", None)


def test_a_client_that_stops_reading_loses_its_permit(server):
    talker = Talker(server).accepted()
    talker.send(events.TextMessage("flood"))
    assert ending(server, talker) == ("disconnected", "slow_client")
    talker.socket.close()


def test_a_handshake_that_the_app_denies_is_a_failure(server):
    talker = Talker(server, "/talk?deny")
    assert talker.next().status_code == 403
    assert ending(server, talker) == ("failed", "http_error")


@pytest.mark.anyio
async def test_the_server_gets_its_own_error_back_when_the_client_has_gone(log):
    class Gone(OSError):
        pass

    async def accepts(scope, receive, send):
        await send({"type": "websocket.accept"})

    call = Call(AdmissionMiddleware(accepts, routes=["WS /*"]), type="websocket")
    call.send_error = Gone()
    with pytest.raises(Gone):
        await call
