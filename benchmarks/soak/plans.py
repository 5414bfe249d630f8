"""The limits of the soak, and what each of its requests and their clients will do."""

import itertools
import random
from typing import NamedTuple

LIMIT = 4
TENANT_CAP = 2
TOKEN_BUDGET = 1000
MAX_BODY = 50_000
PATIENCE_MS = 100  # of the server with a silent or a deaf client
TENANTS = ("a", "b", "c")
_BURST = 80  # requests, half of which go to one policy, so that its queue fills

_COMMON = {
    "max_concurrent": LIMIT,
    "max_queue": 10,
    "queue_timeout": "250ms",
    "starvation_timeout": "100ms",
    "body_timeout": f"{PATIENCE_MS}ms",
    "send_timeout": f"{PATIENCE_MS}ms",
    "disconnect_grace": "5ms",
    "max_body": MAX_BODY,
    "max_buffered": 6 * MAX_BODY,
    "tenant_header": "x-tenant",
    "priority_header": "x-priority",
}
# One middleware for each policy.
SETTINGS = {
    "fifo": {**_COMMON, "on_disconnect": "wait"},
    "shortest_first": {**_COMMON, "token_budget": TOKEN_BUDGET},
    "priority": _COMMON,
    "fair": {**_COMMON, "tenant_max_concurrent": TENANT_CAP, "tenant_weights": "a=3"},
    "adaptive": _COMMON,
}

# With their weights. Only `floods` sends enough to be held up by its reader.
_APPS = {
    "answers": 30,
    "streams": 30,
    "streams_through_starlette": 6,
    "answers_500": 4,
    "streams_an_error": 4,
    "raises": 5,
    "truncates": 4,
    "is_cancelled": 5,
    "uses_a_thread": 5,
    "holds_on": 4,
    "floods": 3,
}
_CLIENTS = {
    "reads": 60,
    "leaves_after_a_time": 14,
    "leaves_after_some_bytes": 14,
    "leaves_while_uploading": 4,
    "stalls_while_uploading": 2,
    "sends_too_much": 2,
    "declares_a_timeout": 4,
}
_FLOODED_CLIENTS = {"reads_slowly": 1, "does_not_read": 1, "leaves_after_some_bytes": 1}


class Plan(NamedTuple):
    id: str
    policy: str
    app: str
    client: str = "reads"
    tenant: str = TENANTS[0]
    priority: int = 0
    steps: int = 1
    step_ms: int = 0
    max_tokens: int = 1
    prompt_bytes: int = 10
    point: float = 0  # from 0 to 1: when it goes wrong
    resets: bool = False  # its client leaves with an RST instead of a FIN


def plans(seed, count):
    rng, in_turn = random.Random(seed), itertools.cycle(SETTINGS)

    def one_of(weights):
        return rng.choices(list(weights), weights.values())[0]

    for number in range(count):
        if number % _BURST == 0:
            crowded = next(in_turn)
        app = one_of(_APPS)
        yield Plan(
            id=f"{seed}-{number}",
            policy=crowded if rng.random() < 0.5 else rng.choice(list(SETTINGS)),
            app=app,
            client=one_of(_FLOODED_CLIENTS if app == "floods" else _CLIENTS),
            tenant=f"guest-{rng.randrange(10)}" if rng.random() < 0.1 else rng.choice(TENANTS),
            priority=rng.randint(-2, 2),
            steps=rng.randint(1, 6),
            step_ms=rng.choice((0, 0, 1, 3)),
            max_tokens=rng.randint(1, TOKEN_BUDGET // 3),
            prompt_bytes=MAX_BODY // 2 if rng.random() < 0.01 else rng.randint(1, 300),
            point=rng.random(),
            resets=rng.random() < 0.5,
        )
