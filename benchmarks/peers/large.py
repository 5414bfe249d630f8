"""Huge requests and replies, beside a tenth of each: time, peak memory and pauses of the loop."""

import json
import statistics
from collections import defaultdict

from ..load import CHAT
from .client import Clients, http_request
from .contenders import BARE, OURS
from .figures import print_table
from .large_app import START_WATCH, STOP_WATCH
from .model_app import chat_body
from .server import running

NAMES = (BARE, OURS)
ROUNDS = 3
MB = 10**6


def _one_prompt(size):
    return http_request("POST", CHAT, chat_body(size, max_tokens=32))


def _many_messages(size):
    message = {"role": "user", "content": "The permit covers the work. " * 17}
    messages = [message] * (size // len(json.dumps(message)))
    return http_request("POST", CHAT, json.dumps({"model": "m", "messages": messages}).encode())


def _asking_for(reply):
    return lambda size: http_request("POST", f"{CHAT}?reply={reply}&size={size}", chat_body())


WORKLOADS = {
    "long-prompt": ("50 MB request, one prompt", _one_prompt, 50 * MB),
    "many-messages": ("50 MB request, 100,000 messages", _many_messages, 50 * MB),
    "whole-reply": ("100 MB reply, one send", _asking_for("whole"), 100 * MB),
    "chunked-reply": ("100 MB reply, 64 KiB sends", _asking_for("pieces"), 100 * MB),
    "long-stream": ("100,000-chunk stream", _asking_for("stream"), 100_000),
}


def measure(names, workloads, rounds):
    plans = {name: {"contender": name, "app": "large_app"} for name in (BARE, *names)}
    rows = []
    for workload in workloads:
        title, request_of, size = WORKLOADS[workload]
        with running(plans) as servers:  # afresh, since a process has only one peak
            rows += ([title, *row] for row in _compare(servers, request_of, size, rounds))
    print_table(
        f"Large bodies: medians of {rounds} rounds. Linear time is 10 times a tenth's, or less",
        ["", "", "CPU ms", "Times a tenth's", "Peak MiB (a tenth's)", "Longest pause, ms"],
        rows,
    )


def _compare(servers, request_of, size, rounds):
    requests = {"tenth": request_of(size // 10), "full": request_of(size)}
    seconds, pauses, peaks, at_rest = defaultdict(list), defaultdict(list), {}, {}
    for name, server in servers.items():
        _serve(server, request_of(size // 1000))
        at_rest[name] = server.memory()
    for _ in range(rounds):
        for name, server in servers.items():
            for scale, request in requests.items():
                cpu_seconds, pause = _serve(server, request)
                seconds[name, scale].append(cpu_seconds)
                pauses[name, scale].append(pause)
                peaks.setdefault((name, scale), (server.memory("VmHWM") - at_rest[name]) / 2**20)
    for name in servers:
        pairs = zip(seconds[name, "full"], seconds[name, "tenth"], strict=True)
        yield [
            name,
            f"{statistics.median(seconds[name, 'full']) * 1000:,.0f}",
            f"{statistics.median(full / tenth for full, tenth in pairs):.1f}",
            f"{peaks[name, 'full']:.1f} ({peaks[name, 'tenth']:.1f})",
            f"{statistics.median(pauses[name, 'full']) * 1000:.0f}",
        ]


def _serve(server, request):
    """The CPU seconds that it took, and the loop's longest pause."""
    with Clients(server.port, 1) as client:
        server.get(START_WATCH)
        before = server.cpu_seconds()
        client.repeat(request, 1)
        pause = server.get(STOP_WATCH)  # behind what was left to do after the last byte
        return server.cpu_seconds() - before, pause
