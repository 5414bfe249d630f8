"""What the proxy adds, beside nginx: time to the first byte, and CPU for many streams."""

import argparse
import contextlib
import json
import os
import re
import selectors
import statistics
import sys
import tempfile
import time
from pathlib import Path

from tests.engines.upstreams import ProxyProcess
from tests.processes import ServerProcess
from tests.programs import needs_program

from ..load import CHAT
from ..peers.client import Connection, http_request
from ..peers.figures import print_table
from .upstream import TOKENS_A_SECOND

_NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{ worker_connections 4096; }}
http {{
    access_log access.log;
    client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp;
    uwsgi_temp_path tmp; scgi_temp_path tmp;
    server {{
        listen 127.0.0.1:PORT;
        location / {{ proxy_pass {url}; proxy_http_version 1.1; proxy_buffering off; }}
    }}
}}
"""


def nginx_before(url, folder):
    (folder / "template").write_text(_NGINX.format(url=url))
    start = 'sed s/PORT/{port}/ "$1/template" > "$1/conf" && exec "$0" -e stderr -p "$1" -c conf'
    return ServerProcess(["sh", "-c", start, needs_program("nginx"), folder], folder)


def chat(tokens):
    messages = [{"role": "user", "content": "A prompt of some two kilobytes. " * 64}]
    body = {"model": "m", "messages": messages, "stream": True, "max_tokens": tokens}
    return http_request("POST", CHAT, json.dumps(body).encode())


class Stream(Connection):
    """It notes how long each token was on its way."""

    def __init__(self, port):
        self.delays, self.first_token_at = [], None
        super().__init__(port)

    def on_body(self, body):
        now = time.monotonic_ns()
        self.first_token_at = self.first_token_at or now
        self.delays += [(now - int(sent)) / 1e6 for sent in re.findall(rb"<(\d+)>", body)]


def first_bytes(servers, rounds):
    """In ms, to the first byte of the body. The servers take turns, so drift hits all alike."""
    streams = {name: Stream(server.port) for name, server in servers.items()}
    request, taken = chat(2), {name: [] for name in servers}
    for _ in range(rounds):
        for name, stream in streams.items():
            stream.first_token_at, began = None, time.monotonic_ns()
            stream.send(request)
            while not stream.read():
                pass
            taken[name].append((stream.first_token_at - began) / 1e6)
    return {name: each[rounds // 10 :] for name, each in taken.items()}


def many_streams(server, count, seconds):
    """The share of a core that the server took, the tokens a second, and their delays in ms."""
    streams, tokens = [Stream(server.port) for _ in range(count)], seconds * TOKENS_A_SECOND
    clock = ~server.process.pid << 3 | 2  # Linux's `clock_getcpuclockid`
    cpu, began, unsent = time.clock_gettime(clock), time.monotonic(), list(streams)
    with selectors.DefaultSelector() as selector:
        while unsent or selector.get_map():
            # Within one second, so that their tokens do not all come at the same instant.
            if unsent and time.monotonic() >= began + 1.013 * (1 - len(unsent) / count):
                (stream := unsent.pop()).send(chat(tokens))
                selector.register(stream.socket, selectors.EVENT_READ, stream)
            for key, _ in selector.select(0.001 if unsent else 60):
                if key.data.read():
                    selector.unregister(key.fileobj).fileobj.close()
    delays = [delay for stream in streams for delay in stream.delays]
    assert len(delays) == count * tokens
    rate = len(delays) / (time.monotonic() - began - 1.013)
    return (time.clock_gettime(clock) - cpu) / seconds, rate, delays


def percentiles(values, *wanted):
    cuts = statistics.quantiles(values, n=100)
    return [f"{cuts[each - 1]:.2f}" for each in wanted]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=400)
    parser.add_argument("--streams", type=int, default=200)
    parser.add_argument("--seconds", type=int, default=15)
    options = parser.parse_args()
    *others, own_core = sorted(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        command = [sys.executable, "-m", f"{__package__}.upstream", "{port}"]
        upstream = stack.enter_context(ServerProcess(command, folder))
        servers = {
            "No proxy": upstream,
            "nginx": stack.enter_context(nginx_before(upstream.url, Path(folder))),
            "This proxy": stack.enter_context(ProxyProcess(upstream.url, folder)),
        }
        taken, rows = first_bytes(servers, options.rounds), []
        os.sched_setaffinity(0, others or {own_core})
        for name, server in servers.items():
            os.sched_setaffinity(
                server.process.pid, others if others and server is upstream else {own_core}
            )
            cores, rate, delays = many_streams(server, options.streams, options.seconds)
            streaming = "" if server is upstream else f"{cores:.0%}", f"{rate:,.0f}"
            firsts = percentiles(taken[name], 50, 90)
            rows.append([name, *firsts, *streaming, *percentiles(delays, 50, 99)])
    heading = [
        "",
        "First byte, ms",
        "p90",
        "Of a core",
        "Tokens a second",
        "Their delay, ms",
        "p99",
    ]
    print_table(f"One request at a time, then {options.streams} streams", heading, rows)


if __name__ == "__main__":
    main()
