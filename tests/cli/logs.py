"""Lines as the middleware writes them, and `report` run on them in process."""

import json
from datetime import datetime, timedelta, timezone

import msgspec

from asgi_admission.cli import main
from asgi_admission.telemetry.log import FORMATS
from asgi_admission.telemetry.record import Record

NOON = datetime(2030, 1, 1, 12, tzinfo=timezone.utc)
SERVED = msgspec.structs.asdict(
    Record(
        request_id="a",
        trace_id=None,
        method="POST",
        path="/v1/chat/completions",
        tenant="team",
        priority=0,
        status=200,
        outcome="completed",
        phase="streaming",
        finish_reason="stop",
        prompt_tokens=10,
        completion_tokens=20,
        tokens_exact=True,
        queue_ms=0.0,
        ttft_ms=50.0,
        total_ms=1000.0,
        queue_depth=0,
        peak_in_flight=1,
        bytes_sent=900,
    )
)
NEVER_RAN = {
    "phase": "queued",
    "tokens_exact": False,
    **dict.fromkeys(("status", "finish_reason", "prompt_tokens", "completion_tokens")),
    **dict.fromkeys(("ttft_ms", "peak_in_flight")),
}


def event(name, /, at=0, **fields):
    time = (NOON + timedelta(seconds=at)).isoformat(timespec="milliseconds")
    return {"time": time.replace("+00:00", "Z"), "event": name, **fields}


def request(at=0, **fields):
    return event("request", at, **(SERVED | fields))


def refused(reason, **fields):
    ending = {"outcome": "rejected", "reason": reason, "status": 503, "total_ms": 1.0}
    return request(**(NEVER_RAN | ending | fields))


def gave_up(**fields):
    wait = {"queue_ms": 1000.0, "queue_depth": 3, "waited_for": "permit"}
    return request(**(NEVER_RAN | wait | fields), outcome="disconnected")


def abandoned(**fields):
    ending = {"outcome": "disconnected", "finish_reason": None, "tokens_exact": False}
    return request(**(ending | {"overrun_ms": 100.0} | fields))


def started(at=0, **settings):
    settings = {"max_concurrent": 8, "policy": "fifo", "routes": ["POST /*"], **settings}
    return event("started", at, version="1", settings=settings)


def as_log(entries, log_format="json"):
    def as_line(time, event, **fields):
        return FORMATS[log_format](time, event, fields) + "\n"

    return "".join(as_line(**entry) for entry in entries)


class Reporter:
    """Each log is a list of entries, a text or bytes."""

    def __init__(self, folder, capture):
        self._folder, self._capture = folder, capture

    def run(self, *logs, options=()):
        paths = []
        for index, log in enumerate(logs):
            log = as_log(log) if isinstance(log, list) else log
            paths.append(self._folder / f"{index}.log")
            paths[-1].write_bytes(log.encode() if isinstance(log, str) else log)
        return main(["report", *map(str, paths), *options]), *self._capture.readouterr()

    def text(self, *logs, options=()):
        status, out, err = self.run(*logs, options=options)
        assert (status, err) == (0, "")
        return out

    def json(self, *logs, options=()):
        return json.loads(self.text(*logs, options=(*options, "--json")))
