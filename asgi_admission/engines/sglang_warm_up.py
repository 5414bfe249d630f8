"""Lets SGLang's warm-up pass the gate: any answer but 200 would make it kill the server.

One worker's warm-up may reach another that is already busy, so the request carries a secret
that the launcher's processes share.
"""

import functools
import hmac
import os
import secrets
from types import SimpleNamespace
from typing import Any

from starlette.types import Scope

_SECRET_VARIABLE = "ASGI_ADMISSION_WARM_UP_SECRET"
_HEADER = "x-admission-warm-up"


def mark_warm_up(server: Any) -> bool:
    """Whether this version's warm-up could be marked."""
    mark = {_HEADER: os.environ.setdefault(_SECRET_VARIABLE, secrets.token_hex(16))}

    def marking(send: Any) -> Any:
        @functools.wraps(send)
        def marked(*args: Any, **kwargs: Any) -> Any:
            return send(*args, **{**kwargs, "headers": {**(kwargs.get("headers") or {}), **mark}})

        return marked

    if not hasattr(getattr(server, "requests", None), "post"):
        return False
    # A copy of the `requests` module, which only the server's module sees.
    server.requests = SimpleNamespace(**vars(server.requests))
    server.requests.post = marking(server.requests.post)
    if send := getattr(server, "_send_disaggregation_warmup_requests", None):
        server._send_disaggregation_warmup_requests = marking(send)
    return True


def is_warm_up(scope: Scope) -> bool:
    secret = os.environ.get(_SECRET_VARIABLE, "").encode()
    shown = (value for name, value in scope["headers"] if name == _HEADER.encode())
    return bool(secret) and hmac.compare_digest(next(shown, b""), secret)
