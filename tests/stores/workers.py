"""Real uvicorn processes that run `app.py`, and what their apps wrote down."""

import contextlib
import http.client
import itertools
import json
import sys

from tests.processes import RawClient, ServerProcess, eventually

PATH = "/v1/completions"
ADMIN_TOKEN = "admin-token"
_numbers = itertools.count()


class Stream(RawClient):
    def __init__(self, worker, seconds=None, **demand):
        self.id, self._folder = f"r{next(_numbers)}", worker.folder
        body = {"demand": demand} | ({} if seconds is None else {"seconds": seconds})
        super().__init__(worker.port, PATH, body, self.id)

    def started(self):
        assert self.status() == 200, self.received
        return self.read_until(b"token")

    def ended(self):
        """It fails if the stream was cut."""
        self.started().read_until(b"[DONE]").leave()
        return self

    def finish(self):
        (self._folder / self.id).touch()
        return self.ended()


class Worker(ServerProcess):
    def __init__(self, folder, app="gates", arguments=(), **settings):
        self.folder = folder
        (folder / "seen").touch()
        command = [sys.executable, "-m", "uvicorn", "--port", "{port}", "--no-access-log"]
        environment = {f"ADMISSION_{name.upper()}": str(value) for name, value in settings.items()}
        command += [*arguments, f"tests.stores.app:{app}"]
        super().__init__(command, folder, {"SEEN": str(folder), **environment})
        self._warnings_before = 0

    def connection(self):
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, 30))

    def call(self, method, path, body=None):
        with self.connection() as client:
            content = None if body is None else json.dumps(body)
            client.request(method, path, content, {"authorization": f"Bearer {ADMIN_TOKEN}"})
            response = client.getresponse()
            return response.status, response.read()

    def open_gate(self, **settings):
        self._warnings_before = len(self.lines("warning"))
        settings["admin_token"] = ADMIN_TOKEN
        assert self.call("PUT", "/gate", settings)[0] == 200, self.output[-5000:]

    def close_gate(self):
        assert self.call("DELETE", "/gate")[0] == 200, self.output[-5000:]

    def warnings(self):
        """The codes of those of the present gate."""
        return [line["code"] for line in self.lines("warning")[self._warnings_before :]]

    def all_it_wrote(self):
        return self._log.read_text() + self.output

    def status(self):
        return json.loads(self.call("GET", "/admission/status")[1])

    def waiter(self, **request):
        """A request that has been seen to wait."""
        stream = Stream(self, **request)

        def waits():
            assert not notes(self.folder, [stream]), "it was admitted"
            rows = self.status()["requests"]
            return any(row["request_id"] == stream.id and row["waiting_for"] for row in rows)

        eventually(waits)
        return stream


def share(workers, url, **settings):
    """Gives each a gate, and returns once each has heard from all."""
    for worker in workers:
        worker.open_gate(shared=url, **settings)
    for worker in workers:
        worker.call("DELETE", "/admission/drain")  # it swaps notes now, not at the next beat
    return workers


def notes(folder, streams):
    wanted = {stream.id for stream in streams}
    entries = map(json.loads, (folder / "seen").read_text().split("\n")[:-1])
    return sorted((entry for entry in entries if entry["id"] in wanted), key=lambda e: e["at"])


def most_at_once(folder, streams):
    steps = (1 if note["event"] == "start" else -1 for note in notes(folder, streams))
    return max(itertools.accumulate(steps))


def start_order(folder, streams):
    by_id = {stream.id: stream for stream in streams}
    return [by_id[note["id"]] for note in notes(folder, streams) if note["event"] == "start"]
