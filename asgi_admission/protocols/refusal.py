"""A refusal as HTTP, in the error shape of the route's API."""

import json
import math
import random
import re
import time
from dataclasses import dataclass

from ..gate.ticket import Quota

_MESSAGES = {
    "queue_full": "The server is at capacity and its queue is full.",
    "queue_timeout": "The request waited too long for its turn.",
    "insufficient_memory": "The server did not have enough free GPU memory in time.",
    "too_large": "The request needs more GPU memory than this server can ever have free.",
    "shared_unavailable": "The store that holds this server's limits cannot be reached.",
    "engine_unavailable": "The server's inference engine has stopped working.",
    "upstream_unavailable": "The inference server behind this proxy is not answering.",
    "bad_path": "The request's path has a dot segment or a broken escape.",
    "deadline": "The request could not be served within its own timeout, or this server's target.",
    "displaced": "The request lost its place in a full queue.",
    "draining": "The server is draining, and takes no new requests.",
    "tenant_limit": "You have too many requests running and waiting.",
    "quota": "You have used your tokens for this minute.",
    "run_timeout": "The request ran for longer than this server allows.",
    "cancelled": "The server's operator has cancelled the request.",
    "exception": "The server failed.",
    "body_too_large": "The request's body is larger than this server accepts.",
    "body_timeout": "The request's body stopped arriving.",
}
_FIXED_STATUS = {
    "tenant_limit": 429,
    "body_too_large": 413,
    "too_large": 413,
    "body_timeout": 408,
    "quota": 429,
    "run_timeout": 504,
    "exception": 500,
    "upstream_unavailable": 502,
    "bad_path": 400,
}
# OpenAI's name for the error, and Anthropic's.
_ERROR_TYPES = {
    408: ("timeout_error", "timeout_error"),
    413: ("invalid_request_error", "request_too_large"),
    429: ("rate_limit_error", "rate_limit_error"),
    500: ("server_error", "api_error"),
    504: ("timeout_error", "timeout_error"),
    503: ("server_error", "overloaded_error"),
}
_SEQUENCE_NUMBER = re.compile(rb'"sequence_number":\s*(\d{1,15})')

Headers = list[tuple[bytes, bytes]]


@dataclass(frozen=True, slots=True)
class Refusal:
    status: int
    headers: dict[str, str]
    body: bytes
    retry_after: float | None


def status_of(code: str, reject_status: int) -> int:
    return _FIXED_STATUS.get(code, reject_status)


def refusal(code: str, path: str, reject_status: int, predicted_wait: float) -> Refusal:
    status, headers = status_of(code, reject_status), {"content-type": "application/json"}
    seconds = None
    if code == "quota":
        seconds = predicted_wait + 0.001
    elif code == "cancelled":
        headers["x-should-retry"] = "false"  # OpenAI's and Anthropic's clients obey it
    elif status not in (400, 413, 500, 504):
        # The clients add no jitter to a hint. Clamping comes first, so both ends keep some.
        seconds = min(max(predicted_wait, 1.25), 48) * random.uniform(0.8, 1.25)
    error: dict[str, object] = {"message": _MESSAGES[code], "code": code}
    if seconds is not None:
        # In the body too, for an error event, and for a browser that is not shown the headers.
        error["retry_after_ms"] = milliseconds = math.ceil(seconds * 1000)
        headers |= {"retry-after": str(math.ceil(seconds)), "retry-after-ms": str(milliseconds)}
    return Refusal(status, headers, json.dumps(_error(path, status, error)).encode(), seconds)


def _is_anthropics(path: str) -> bool:
    return path.rstrip("/").endswith("/v1/messages")


def _error(path: str, status: int, error: dict[str, object]) -> dict[str, object]:
    other = _ERROR_TYPES[500] if status >= 500 else ("invalid_request_error",) * 2
    openai_type, anthropic_type = _ERROR_TYPES.get(status, other)
    if _is_anthropics(path):
        return {"type": "error", "error": {"type": anthropic_type, **error}}
    return {"error": {"type": openai_type, "param": None, **error}}


def closing_events(path: str, status: int, body: bytes, response_id: str, after: bytes) -> bytes:
    """A whole response, as the end of a stream that has begun. `after` is its latest chunk."""
    try:
        value = json.loads(body)
    except (ValueError, RecursionError):
        value = body.decode(errors="replace")
    path = path.rstrip("/")
    marker = b"data: [DONE]\n\n" if path.endswith("/completions") else b""
    if status < 300:
        return _event(value) + marker
    error = value.get("error", value) if isinstance(value, dict) else value
    if not (isinstance(error, dict) and isinstance(error.get("message"), str)):
        error = {"message": error if isinstance(error, str) else json.dumps(error), "code": status}
    if path.endswith("/responses"):
        numbers = map(int, _SEQUENCE_NUMBER.findall(after))
        return _failed_response(path, status, error, response_id, max(numbers, default=-1) + 1)
    return _event(_error(path, status, error), "error" if _is_anthropics(path) else None) + marker


def _failed_response(
    path: str, status: int, error: dict[str, object], response_id: str, number: int
) -> bytes:
    """Some clients heed only the first of these events, and some only the second."""
    error = {**error, "code": str(error.get("code") or status)}
    first = {"param": None, **error, "type": "error", **_error(path, status, error)}
    response = {
        "id": response_id,
        "object": "response",
        "created_at": int(time.time()),
        "status": "failed",
        "error": {"code": error["code"], "message": error["message"]},
        "output": [],
    }
    second = {"type": "response.failed", "response": response, "sequence_number": number + 1}
    return _event({**first, "sequence_number": number}, "error") + _event(second, "response.failed")


def _event(data: object, name: str | None = None) -> bytes:
    opening = f"event: {name}\n" if name else ""
    return f"{opening}data: {json.dumps(data)}\n\n".encode()


def id_headers(path: str) -> tuple[bytes, ...]:
    """Where the clients of this API look for a request's id."""
    return (b"x-request-id", b"request-id") if _is_anthropics(path) else (b"x-request-id",)


def with_quota(headers: Headers, path: str, quota: Quota) -> Headers:
    """Where the app tells of a limit of its own, the one with fewer tokens left stands."""
    ours = _quota_headers(path, quota)
    theirs = {name.lower(): value for name, value in headers if name.lower() in ours}
    remaining = next(name for name in ours if b"remaining" in name)
    left = theirs.get(remaining, b"").strip()
    if left.isdigit() and float(left) < quota.level:
        ours |= theirs
    return [*(each for each in headers if each[0].lower() not in ours), *ours.items()]


def _quota_headers(path: str, quota: Quota) -> dict[bytes, bytes]:
    full_in, name = quota.seconds_until(quota.size), "x-ratelimit-{}-tokens"
    minutes, seconds = divmod(math.ceil(full_in * 1000) / 1000, 60)
    reset = (f"{minutes:.0f}m" if minutes else "") + f"{seconds:g}s"
    if _is_anthropics(path):
        name = "anthropic-ratelimit-tokens-{}"
        reset = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(math.ceil(time.time() + full_in)))
    values = {"limit": quota.size, "remaining": max(0, int(quota.level)), "reset": reset}
    return {name.format(kind).encode(): str(value).encode() for kind, value in values.items()}
