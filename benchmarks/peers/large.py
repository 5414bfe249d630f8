"""Large requests and replies: CPU, peak memory, pauses of the loop, and others' waits."""

import json
import random
import statistics
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from asgi_admission.protocols.prompt import read_prompt

from ..load import CHAT
from .client import Clients, Connection, http_request
from .contenders import BARE, OURS
from .figures import print_table
from .large_app import START_WATCH, STOP_WATCH
from .model_app import chat_body
from .server import running

NAMES = (BARE, OURS)
ROUNDS = 3
MB = 10**6
_APIS = ("chat", "Messages", "Responses")
_HASHING = f"{OURS}, hashing"


def _one_prompt(size):
    return http_request("POST", CHAT, chat_body(size, max_tokens=32))


def _many_messages(size):
    message = {"role": "user", "content": "The permit covers the work. " * 17}
    messages = [message] * (size // len(json.dumps(message)))
    return http_request("POST", CHAT, json.dumps({"model": "m", "messages": messages}).encode())


def _asking_for(reply):
    return lambda size: http_request("POST", f"{CHAT}?reply={reply}&size={size}", chat_body())


_HUGE = {
    "long-prompt": ("50 MB request, one prompt", _one_prompt, 50 * MB),
    "many-messages": ("50 MB request, 100,000 messages", _many_messages, 50 * MB),
    "whole-reply": ("100 MB reply, one send", _asking_for("whole"), 100 * MB),
    "chunked-reply": ("100 MB reply, 64 KiB sends", _asking_for("pieces"), 100 * MB),
    "long-stream": ("100,000-chunk stream", _asking_for("stream"), 100_000),
}
WORKLOADS = (*_HUGE, "agent-prompts", "hashing", "behind-huge")


def measure(names, workloads, rounds):
    plans = {name: {"contender": name, "app": "large_app"} for name in (BARE, *names)}
    if huge := [workload for workload in workloads if workload in _HUGE]:
        _measure_huge(plans, huge, rounds)
    if "agent-prompts" in workloads:
        _measure_agent_prompts(plans, rounds)
    if "hashing" in workloads:
        _measure_hashing(rounds)
    if "behind-huge" in workloads:
        _measure_wait_behind_huge(plans, rounds)


def _agent_prompt(size, api):
    """Each step calls a tool, whose result is 1 KB of source code."""
    source, messages = Path(json.decoder.__file__).read_text(), []
    for step in range(size // 1280):
        call, arguments = f"call_{step}", {"path": f"src/file_{step}.py"}
        result = source[step % 10 * 1000 :][:1000]
        function = {"name": "read", "arguments": json.dumps(arguments)}
        if api == "chat":
            calls = [{"id": call, "type": "function", "function": function}]
            messages.append({"role": "assistant", "content": None, "tool_calls": calls})
            messages.append({"role": "tool", "tool_call_id": call, "content": result})
        elif api == "Responses":
            messages.append({"type": "function_call", "call_id": call, **function})
            messages.append({"type": "function_call_output", "call_id": call, "output": result})
        else:
            use = {"type": "tool_use", "id": call, "name": "read", "input": arguments}
            block = {"type": "tool_result", "tool_use_id": call, "content": result}
            messages.append({"role": "assistant", "content": [use]})
            messages.append({"role": "user", "content": [block]})
    field = "input" if api == "Responses" else "messages"
    return json.dumps({"model": "m", field: messages}).encode()


def _measure_agent_prompts(plans, rounds):
    plans = {**plans, _HASHING: {"contender": OURS, "app": "large_app", "cache_tokens": 10**8}}
    seconds = defaultdict(list)
    for _ in range(rounds):
        with running(plans) as servers:  # afresh, since a process's page faults depend on its past
            for api in _APIS:
                request = http_request("POST", f"{CHAT}?parse=1", _agent_prompt(2 * MB, api))
                for name, spent in _in_turn(servers, request, 100).items():
                    seconds[api, name].append(spent)
            assert '"conversation":"' in servers[_HASHING].output, "no prompt was hashed"
    rows = []
    for (api, name), own in seconds.items():
        ratios = sorted(a / b for a, b in zip(own, seconds[api, BARE], strict=True))
        times = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        rows.append([api, name, f"{statistics.median(own):.2f}", times])
    title = "100 prompts of an agent, of 2 MB each, to an app that only parses them"
    print_table(title, ["", "", "CPU seconds", "Times bare"], rows)


def _in_turn(servers, request, times):
    """Each server's CPU seconds. Taking turns spreads the machine's noise over all of them."""
    with ExitStack() as stack:
        clients = [stack.enter_context(Clients(server.port, 1)) for server in servers.values()]
        before = {name: server.cpu_seconds() for name, server in servers.items()}
        for client in clients * times:
            client.repeat(request, 1)
        return {name: server.cpu_seconds() - before[name] for name, server in servers.items()}


def _measure_hashing(rounds):
    ids = random.Random(0).choices(range(128_000), k=100_000)
    bodies = {api: _agent_prompt(490_000, api) for api in _APIS}
    bodies["one text"] = chat_body(400_000)
    bodies["token ids"] = json.dumps({"prompt": ids}).encode()
    rows = []
    for name, body in bodies.items():
        calls = [partial(read_prompt, body, CHAT, hashes=hashes) for hashes in (False, True)]
        calls.append(partial(json.loads, body))
        seconds = [[_cpu_seconds(call) for call in calls] for _ in range(30 * rounds)]
        read, hashed, loaded = (statistics.median(own) * 1000 for own in zip(*seconds, strict=True))
        rows.append([name, *(f"{ms:.2f}" for ms in (read, hashed - read, loaded))])
    title = "A prompt of about 100,000 tokens: CPU ms"
    print_table(title, ["", "Estimating", "Hashing adds", "json.loads"], rows)


def _cpu_seconds(call):
    call()  # else each pays for what the one before has left in the allocator
    began = time.thread_time()
    call()
    return time.thread_time() - began


def _measure_wait_behind_huge(plans, rounds):
    huge, rows = _many_messages(100 * MB), []
    with running(plans) as servers:
        for size in (MB // 10, 5 * MB):
            for name, server in servers.items():
                waits = [_wait_behind(server, huge, _one_prompt(size)) for _ in range(rounds)]
                rows.append([f"{size / MB} MB", name, f"{statistics.median(waits) * 1000:.0f}"])
    print_table("A prompt sent just after three of 100 MB", ["", "", "Answered after, ms"], rows)


def _wait_behind(server, huge, request):
    senders = [Connection(server.port) for _ in range(3)]
    with ThreadPoolExecutor() as threads, Clients(server.port, 1) as client:
        list(threads.map(lambda sender: sender.send(huge), senders))
        began = time.perf_counter()
        client.repeat(request, 1)
        waited = time.perf_counter() - began
    for sender in senders:
        with sender.socket:
            while not sender.read():
                pass
    return waited


def _measure_huge(plans, workloads, rounds):
    rows = []
    for workload in workloads:
        title, request_of, size = _HUGE[workload]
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
