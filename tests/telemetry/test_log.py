import errno
import json
import os
import re
import subprocess
import sys
import threading

import pytest

from asgi_admission.telemetry import log as log_module
from asgi_admission.telemetry.log import Log
from asgi_admission.telemetry.sinks import open_sink

HOSTILE = 'x"}\n{"event":"forged"}\r\x1b[2J\x7f\x85\u2028\ud800 outcome=completed'


def entries(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def emit(log, *numbers):
    for number in numbers:
        log.emit("request", {"n": number})


def test_lines_show_on_stderr_with_no_set_up_and_are_flushed_at_exit():
    program = """
import logging
from starlette.responses import Response
from starlette.testclient import TestClient
from asgi_admission import AdmissionMiddleware
logging.disable()
TestClient(AdmissionMiddleware(Response())).post("/x")
"""
    run = subprocess.run(
        [sys.executable, "-Wignore", "-c", program], capture_output=True, check=True
    )
    started, request = map(json.loads, run.stderr.splitlines())
    assert (started["event"], request["outcome"]) == ("started", "completed")
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z", request["time"])


@pytest.mark.parametrize("log_format", ["json", "text"])
def test_a_clients_text_stays_text(tmp_path, log_format):
    log = Log(open_sink(str(tmp_path / "log")), log_format)
    log.emit("request", {"model": HOSTILE, "status": 200, "reason": None})
    assert log.flush()
    (line,) = (tmp_path / "log").read_text().splitlines()
    assert line.isascii()
    assert line.isprintable()
    if log_format == "json":
        assert json.loads(line)["model"] == HOSTILE
    else:
        assert line.split(" ", 1)[1] == f"request model={json.dumps(HOSTILE)} status=200"


def test_a_blocked_pipe_stalls_nobody_and_every_line_is_written_or_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(log_module, "MAX_WAITING", 50)
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    sink = open_sink(str(tmp_path / "pipe"))
    log = Log(sink)
    for _ in range(500):
        log.emit("request", {"padding": "x" * 3000})
    assert not log.flush(0)

    os.set_blocking(reader, True)
    closer = threading.Thread(target=lambda: (log.flush(30), sink.close()))
    closer.start()
    with os.fdopen(reader) as pipe:
        lines = list(map(json.loads, pipe))
    closer.join()
    dropped = sum(line.get("dropped", 0) for line in lines)
    assert dropped > 0
    assert dropped + sum(line["event"] == "request" for line in lines) == 500


def test_a_full_disk_is_reported_and_its_torn_line_spoils_no_other(tmp_path, monkeypatch, capfd):
    path, real_write, room = tmp_path / "log", os.write, [10]

    def write_to_small_disk(descriptor, data):
        if not os.path.samestat(os.fstat(descriptor), path.stat()):
            return real_write(descriptor, data)
        if not room[0]:
            raise OSError(errno.ENOSPC, "No space left on device")
        written = real_write(descriptor, data[: room[0]])
        room[0] -= written
        return written

    log = Log(open_sink(str(path)))
    monkeypatch.setattr(os, "write", write_to_small_disk)
    emit(log, 1, 2, 3)
    assert log.flush()
    assert capfd.readouterr().err.count("No space left") == 1
    room[0] = 10_000
    emit(log, 4)
    assert log.flush()
    _, line, warning = path.read_text().splitlines()
    assert (json.loads(line)["n"], json.loads(warning)["dropped"]) == (4, 3)


@pytest.mark.parametrize("rotation", ["rename", "rename and create", "truncate"])
def test_a_file_survives_rotation(tmp_path, rotation):
    path = tmp_path / "log"
    log = Log(open_sink(str(path)))
    emit(log, 1)
    assert log.flush()
    if "rename" in rotation:
        path.rename(tmp_path / "log.1")
    if rotation != "rename":
        path.write_text("")
    emit(log, 2)
    assert log.flush()
    assert [entry["n"] for entry in entries(path)] == [2]


def test_forked_workers_share_a_file_and_keep_their_lines_whole(tmp_path):
    program = """
import os, sys
from asgi_admission.telemetry.log import Log
from asgi_admission.telemetry.sinks import open_sink
log = Log(open_sink(sys.argv[1]))
log.emit("started", {})
log.flush()
children = [pid for pid in (os.fork(), os.fork()) if pid]
for n in range(300):
    log.emit("request", {"worker": os.getpid(), "n": n, "padding": "x" * 5000})
log.flush(30)
"""
    path = tmp_path / "log"
    # Capturing the output waits for the children too.
    subprocess.run([sys.executable, "-c", program, path], check=True, capture_output=True)
    assert len({(entry["worker"], entry["n"]) for entry in entries(path)[1:]}) == 4 * 300


def test_a_warning_is_given_once_and_without_the_errors_text(tmp_path):
    log = Log(open_sink(str(tmp_path / "log")))
    for _ in range(3):
        log.warn("hook", "It failed.", ValueError("a prompt"))
    assert log.flush()
    (entry,) = entries(tmp_path / "log")
    assert entry["error_type"] == "ValueError"
    assert "a prompt" not in str(entry)
