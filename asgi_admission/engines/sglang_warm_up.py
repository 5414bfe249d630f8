"""Lets SGLang's warm-up pass the gate: any answer but 200 would make it kill the server.

One worker's warm-up may reach another that is already busy, so the request carries a secret
that the launcher's processes share.
"""

import functools
import hmac
import os
import secrets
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
    server.requests = _WithPost(server.requests, marking(server.requests.post))
    if send := getattr(server, "_send_disaggregation_warmup_requests", None):
        server._send_disaggregation_warmup_requests = marking(send)
    return True


def is_warm_up(scope: Scope) -> bool:
    secret = os.environ.get(_SECRET_VARIABLE, "").encode()
    shown = (value for name, value in scope["headers"] if name == _HEADER.encode())
    return bool(secret) and hmac.compare_digest(next(shown, b""), secret)


class _WithPost:
    """The `requests` module as the server's module alone sees it."""

    def __init__(self, module: Any, post: Any) -> None:
        self._module = module
        self.post = post

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)
