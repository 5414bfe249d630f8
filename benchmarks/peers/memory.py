"""Resident memory for each of 10,000 waiters.

The floor is a request parked where a middleware would stand, with its body read: the server's own
cost and the body. The bare app's requests wait in its endpoint, which costs more.
"""

import contextlib
import selectors
import socket
import statistics

from tests.processes import eventually

from ..load import CHAT
from .client import http_request
from .contenders import BALANCER, BARE, LIMITER, OURS
from .figures import print_table
from .model_app import chat_body
from .parking_app import ARRIVED, PARK
from .server import running

NAMES = (BARE, OURS, BALANCER, LIMITER)
WORKLOADS = ("waiters",)
ROUNDS = 1  # it hardly varies
WAITERS = 10_000
AT_ONCE = 250
FLOOR = "the server and the body"


def measure(names, workloads, rounds):
    plans = {FLOOR: (BARE, f"{CHAT}?{PARK}")} | {name: (name, CHAT) for name in names}
    costs = {
        name: statistics.median(_bytes_per_waiter(*plan) for _ in range(rounds)) / 1024
        for name, plan in plans.items()
    }
    print_table(
        f"Memory for each of {WAITERS:,} waiters with a 2 KB prompt",
        ["", "KiB", f"Beyond {FLOOR}"],
        [[name, f"{cost:.1f}", f"{cost - costs[FLOOR]:.1f}"] for name, cost in costs.items()],
    )


def _bytes_per_waiter(contender, path):
    request = http_request("POST", path, chat_body(max_tokens=32))
    plan = {"contender": contender, "app": "parking_app", "max_queue": 2 * WAITERS}
    with contextlib.ExitStack() as stack, running({contender: plan}) as servers:
        server, clients = servers[contender], stack.enter_context(selectors.DefaultSelector())

        def memory_with_more(count):
            for _ in range(count // AT_ONCE):
                for _ in range(AT_ONCE):
                    address = ("127.0.0.1", server.port)
                    client = stack.enter_context(socket.create_connection(address))
                    client.sendall(request)
                    clients.register(client, selectors.EVENT_READ)
                eventually(lambda: server.get(ARRIVED) == len(clients.get_map()), 60)
            server.wait_until_idle()
            assert not clients.select(0), "a request was answered, so it is not waiting"
            return server.memory()

        before = memory_with_more(AT_ONCE)  # takes the permits, and pays the costs of a first use
        return (memory_with_more(WAITERS) - before) / WAITERS
