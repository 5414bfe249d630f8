"""What a process can tell about the other workers of its server."""

import multiprocessing
import os
import re
import socket
import sys
from typing import NamedTuple

_WORKERS_FLAG = re.compile(r"(?:^| )(?:--workers[ =]|-w ?)(\d{1,5})(?: |$)")
_SERVERS = re.compile("uvicorn|gunicorn|hypercorn|granian|fastapi")
_declared = 1


class Identity(NamedTuple):
    worker: str
    server: str


def identity() -> Identity:
    host = socket.gethostname()
    under_gunicorn = os.environ.get("SERVER_SOFTWARE", "").startswith("gunicorn")
    is_worker = under_gunicorn or multiprocessing.parent_process() is not None
    return Identity(f"{host}:{os.getpid()}", f"{host}:{os.getppid() if is_worker else os.getpid()}")


def litserve_index() -> int | None:
    """Which of LitServe's API servers this is. It does not say how many there are."""
    index = os.environ.get("LITSERVE_WORKER_ID", "")
    return int(index) if index.isdecimal() else None


def declare(workers: int) -> None:
    """By one who has seen the server's own configuration."""
    global _declared
    _declared = workers


def declared_workers() -> int:
    """1 where it cannot be told. A worker inherits its server's arguments."""
    if _declared > 1:
        return _declared
    is_a_server = bool(sys.argv and _SERVERS.search(sys.argv[0]))
    if is_a_server and (flag := _WORKERS_FLAG.search(" ".join(sys.argv[1:]))):
        return max(1, int(flag[1]))
    for name in ("UVICORN_WORKERS", "GRANIAN_WORKERS", "WEB_CONCURRENCY"):
        if re.fullmatch(r"\d{1,5}", value := os.environ.get(name, "").strip()):
            return max(1, int(value))
    return 1
