"""`uvicorn --workers 4`, set up through the environment as a user would.

It is on files. test_workers.py and test_classes_together.py have several workers on Redis too.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.processes import eventually

from .workers import ADMIN_TOKEN, Stream, Worker, most_at_once, notes


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    url = (folder / "store").as_uri()
    settings = {"shared": url, "pool": "server", "max_concurrent": 3, "admin_token": ADMIN_TOKEN}
    with Worker(folder, "app", ["--factory", "--workers", "4"], **settings) as server:
        eventually(lambda: len(server.lines("started")) == 4, timeout=50)
        yield server
    assert "Traceback" not in server.output


def test_four_workers_reach_a_limit_of_three_and_never_pass_it(server):
    streams = []

    def every_worker_has_served():
        batch = [Stream(server, seconds=0.01) for _ in range(16)]
        streams.extend(stream.ended() for stream in batch)
        return len({note["pid"] for note in notes(server.folder, streams)}) == 4

    eventually(every_worker_has_served, timeout=50)
    held = [Stream(server).started() for _ in range(3)]
    streams += [*held, server.waiter(seconds=0)]
    for stream in streams[-4:]:
        stream.finish()
    assert most_at_once(server.folder, streams) == 3
    assert server.warnings() == []


def test_the_started_line_says_that_the_limit_is_shared(server):
    assert [line["limits"] for line in server.lines("started")] == 4 * [
        {"max_concurrent": "shared"}
    ]


def test_status_and_metrics_cover_all_workers(server):
    running = [Stream(server).started() for _ in range(3)]
    waiters = [Stream(server, seconds=0) for _ in range(5)]
    ids = {stream.id for stream in running + waiters}

    def status_is_whole():
        status = server.status()
        totals = (status["workers"], status["in_flight"], status["queued"])
        return totals == (4, 3, 5) and {row["request_id"] for row in status["requests"]} == ids

    eventually(status_is_whole)
    for stream in running + waiters:
        stream.finish()
    for stream in running + waiters:
        server.line(stream.id)

    def counted():
        families = text_string_to_metric_families(
            server.call("GET", "/admission/metrics")[1].decode()
        )
        samples = [s for f in families for s in f.samples if s.name == "admission_requests_total"]
        return len({s.labels["worker"] for s in samples}), sum(s.value for s in samples)

    eventually(lambda: counted() == (4, len(server.lines())))


def test_one_call_drains_all_workers_and_one_resumes_them(server):
    answers = {}

    def readiness():
        """A worker's PID and its readiness, over one connection."""
        with server.connection() as client:
            client.request("GET", "/pid")
            pid = client.getresponse().read()
            client.request("GET", "/admission/ready")
            return pid, client.getresponse().status

    def all_answer(status):
        with ThreadPoolExecutor(8) as threads:
            answers.update(threads.map(lambda _: readiness(), range(8)))
        return list(answers.values()) == 4 * [status]

    running = Stream(server).started()
    assert server.call("POST", "/admission/drain")[0] == 200
    eventually(lambda: all_answer(503))
    refused = Stream(server)
    assert server.line(refused.id)["reason"] == "draining"
    refused.leave()
    running.finish()
    assert server.call("DELETE", "/admission/drain")[0] == 200
    eventually(lambda: all_answer(200))
    Stream(server, seconds=0).ended()
