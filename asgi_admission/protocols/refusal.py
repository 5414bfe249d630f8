"""A refusal as HTTP, in the error shape of the route's API."""

import json
import math
import random
from dataclasses import dataclass

from starlette.responses import Response
from starlette.types import Message, Receive, Scope

from .layers import Wrapper

_EXPOSED = (b"access-control-expose-headers", b"retry-after, retry-after-ms, x-request-id")
_MESSAGES = {
    "queue_full": "The server is at capacity and its queue is full.",
    "queue_timeout": "The request waited too long for its turn.",
    "insufficient_memory": "The server did not have enough free GPU memory in time.",
    "too_large": "The request needs more GPU memory than this server can ever have free.",
    "shared_unavailable": "The store that holds this server's limits cannot be reached.",
    "engine_unavailable": "The server's inference engine has stopped working.",
    "deadline": "The request could not be served within the timeout that it declared.",
    "displaced": "The request lost its place in a full queue.",
    "draining": "The server is draining, and takes no new requests.",
    "tenant_limit": "You have too many requests running and waiting.",
    "body_too_large": "The request's body is larger than this server accepts.",
    "body_timeout": "The request's body stopped arriving.",
}
_FIXED_STATUS = {"tenant_limit": 429, "body_too_large": 413, "too_large": 413, "body_timeout": 408}
# OpenAI's name for the error, and Anthropic's.
_ERROR_TYPES = {
    408: ("timeout_error", "timeout_error"),
    413: ("invalid_request_error", "request_too_large"),
    429: ("rate_limit_error", "rate_limit_error"),
    503: ("server_error", "overloaded_error"),
}


@dataclass(frozen=True, slots=True)
class Refusal:
    status: int
    headers: dict[str, str]
    body: bytes


def refusal(code: str, path: str, reject_status: int, predicted_wait: float) -> Refusal:
    status = _FIXED_STATUS.get(code, reject_status)
    openai_type, anthropic_type = _ERROR_TYPES[status]
    error = {"message": _MESSAGES[code], "code": code}
    body: dict[str, object]
    if path.rstrip("/").endswith("/v1/messages"):
        body = {"type": "error", "error": {"type": anthropic_type, **error}}
    else:
        body = {"error": {"type": openai_type, "param": None, **error}}
    headers = {"content-type": "application/json"}
    if status != 413:
        # The clients add no jitter to a hint. Clamping comes first, so both ends keep some.
        seconds = min(max(predicted_wait, 1.25), 48) * random.uniform(0.8, 1.25)
        headers["retry-after"] = str(math.ceil(seconds))
        headers["retry-after-ms"] = str(round(seconds * 1000))
    return Refusal(status, headers, json.dumps(body).encode())


async def refusal_messages(
    refusal: Refusal, scope: Scope, receive: Receive, cors: Wrapper | None
) -> list[Message]:
    """With the headers that the app's CORS middleware, inside us, would have added."""
    messages: list[Message] = []

    async def keep(message: Message) -> None:
        messages.append(message)

    response = Response(refusal.body, refusal.status, refusal.headers)
    await (cors(response) if cors else response)(scope, receive, keep)
    if any(name == b"origin" for name, _ in scope["headers"]):
        messages[0]["headers"] = [*messages[0]["headers"], _EXPOSED]
    return messages
