"""HAProxy as a queue in front of one server."""

import shutil
from pathlib import Path

from tests.processes import ServerProcess

_CONFIGURATION = """
global
    maxconn 4000
    nbthread 1
defaults
    mode http
    option abortonclose
    timeout connect 5s
    timeout client 600s
    timeout server 600s
    timeout queue {queue_ms}ms
listen engine
    bind "127.0.0.1:$PORT"
    server engine 127.0.0.1:{backend_port} maxconn {permits}
"""


def haproxy(folder, backend_port, permits, queue_timeout):
    program = shutil.which("haproxy") or shutil.which("haproxy", path="/usr/sbin")
    assert program, "HAProxy is not installed. Leave it out with --contenders."
    configuration = Path(folder, f"haproxy-{backend_port}.cfg")
    configuration.write_text(
        _CONFIGURATION.format(
            queue_ms=round(queue_timeout * 1000), backend_port=backend_port, permits=permits
        )
    )
    return ServerProcess(["env", "PORT={port}", program, "-db", "-f", configuration], folder)
