"""A server in a process of its own, on loopback, with its log in a file."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import httpx

ROOT = Path(__file__).parent.parent


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def eventually(look, timeout=20):
    """Polls what another process does, which has no event to wait on."""
    give_up = time.monotonic() + timeout
    while not (seen := look()):
        assert time.monotonic() < give_up, f"still not so after {timeout} s"
        time.sleep(0.005)
    return seen


class ServerProcess:
    health_path = "/health"

    def __init__(self, command, folder, environment=(), startup_seconds=30):
        """`{port}` in the command stands for a free port."""
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._log = Path(folder, f"{self.port}.jsonl")
        self._output = Path(folder, f"{self.port}.out")
        self._startup_seconds = startup_seconds
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("ADMISSION_")}
        with self._output.open("wb") as output:
            self.process = subprocess.Popen(
                [str(word).replace("{port}", str(self.port)) for word in command],
                env={**inherited, "ADMISSION_LOG": str(self._log), **dict(environment)},
                cwd=ROOT,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def __enter__(self):
        try:
            eventually(self._is_healthy, self._startup_seconds)
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *exception):
        self.stop()

    def stop(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)  # the group that we started
        self.process.wait()

    @property
    def output(self):
        return self._output.read_text(errors="replace")

    def lines(self, event="request"):
        text = self._log.read_text() if self._log.exists() else ""
        entries = map(json.loads, text.split("\n")[:-1])
        return [entry for entry in entries if entry["event"] == event]

    def line(self, request_id, timeout=20):
        found = eventually(
            lambda: [line for line in self.lines() if line["request_id"] == request_id], timeout
        )
        assert len(found) == 1
        return found[0]

    def _is_healthy(self):
        assert self.process.poll() is None, self.output[-5000:]
        try:
            socket.create_connection(("127.0.0.1", self.port)).close()
            return httpx.get(self.url + self.health_path, timeout=60, trust_env=False).is_success
        except (OSError, httpx.TransportError):
            time.sleep(0.05)
            return False


class RawClient:
    """A request over a bare socket, so that a test decides when it reads and when it leaves."""

    def __init__(self, port, path, body=b"", request_id="raw", length=None, small_window=False):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.received = b""
        self.socket = socket.socket()
        self.socket.settimeout(60)
        if small_window:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
        self.socket.connect(("127.0.0.1", port))
        head = (
            f"POST {path} HTTP/1.1\r\nhost: test\r\nx-request-id: {request_id}\r\n"
            f"authorization: Bearer test-key\r\ncontent-type: application/json\r\n"
            f"content-length: {len(body) if length is None else length}\r\n\r\n"
        )
        self.socket.sendall(head.encode() + body)

    def read_until(self, marker, times=1):
        while self.received.count(marker) < times:
            data = self.socket.recv(65536)
            assert data, f"closed after {self.received[-500:]!r}"
            self.received += data
        return self

    def status(self):
        return int(self.read_until(b"\r\n\r\n").received.split()[1])

    def leave(self):
        self.socket.close()
