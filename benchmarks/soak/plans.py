"""What each of the soak's requests, its client and the operator will do."""

import itertools
import random
from typing import NamedTuple

from .settings import MAX_BODY, METERED, POLICIES, TENANTS, TOKEN_BUDGET

_BURST = 80  # requests, half of which go to one policy, so that its queue fills
_METERED_PROMPT_BYTES = 1000  # so that most of what it is charged stays charged

# With their weights. Only `floods` sends enough to be held up by its reader.
_APPS = {
    "answers": 30,
    "streams": 30,
    "streams_through_starlette": 6,
    "answers_500": 4,
    "streams_an_error": 4,
    "raises": 5,
    "truncates": 4,
    "uses_a_thread": 5,
    "holds_on": 4,
    "floods": 3,
    "hangs": 1,
    "admits_within": 2,
    "calls": 3,
    "calls_from_a_thread": 1,
}
CALLS = ("calls", "calls_from_a_thread")  # not gated as requests: they use `admit()`
_CLASSES = {"default": 5, "batch": 3, "urgent": 2}
_TENANTS = {**dict.fromkeys(TENANTS, 27), "guest": 10, METERED: 9}
_CANCELS = {None: 910, "server": 50, "request": 37, "tenant": 3}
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
    request_class: str = "default"
    priority: int = 0
    steps: int = 1
    step_ms: int = 0
    max_tokens: int = 1
    prompt_bytes: int = 10
    point: float = 0  # from 0 to 1: when it goes wrong
    resets: bool = False  # its client leaves with an RST instead of a FIN
    cancel: str | None = None  # by the server; or by the operator, of it or of its whole tenant


def plans(seed, count):
    rng, in_turn = random.Random(seed), itertools.cycle(POLICIES)

    def one_of(weights):
        return rng.choices(list(weights), weights.values())[0]

    for number in range(count):
        if number % _BURST == 0:
            crowded = next(in_turn)
        app, tenant = one_of(_APPS), one_of(_TENANTS)
        policy = crowded if rng.random() < 0.5 else rng.choice(POLICIES)
        clients = _FLOODED_CLIENTS if app == "floods" else _CLIENTS
        prompt_bytes = MAX_BODY // 2 if rng.random() < 0.01 else rng.randint(1, 300)
        yield Plan(
            id=f"{seed}-{number}",
            policy=POLICIES[0] if app in CALLS else policy,  # `admit()` takes the first gate
            app=app,
            client="reads" if app in CALLS else one_of(clients),
            tenant=f"guest-{rng.randrange(10)}" if tenant == "guest" else tenant,
            request_class=one_of(_CLASSES),
            priority=rng.randint(-2, 2),
            steps=rng.randint(1, 6),
            step_ms=rng.choice((0, 0, 1, 3)),
            max_tokens=rng.randint(1, TOKEN_BUDGET // 3),
            prompt_bytes=_METERED_PROMPT_BYTES if tenant == METERED else prompt_bytes,
            point=rng.random(),
            resets=rng.random() < 0.5,
            cancel=one_of(_CANCELS),
        )
