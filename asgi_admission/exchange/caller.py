"""What a request's headers say: its ids, who is asking, how urgently and for how long."""

import hashlib
import math
import re
import uuid
from collections.abc import Iterable

from starlette.types import Scope

from ..observe.record import clipped

_SANE_ID = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)
_TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}")
_KEY_HEADERS = ("authorization", "x-api-key", "api-key")
_CREDENTIAL = re.compile("auth|key|token|secret|passw|cookie|session|jwt|credential|signature")
_INTEGER = re.compile(r"[+-]?\d{1,15}", re.ASCII)


def read_headers(pairs: Iterable[tuple[bytes, bytes]]) -> dict[str, str]:
    """By lower-case name; the first of each."""
    headers: dict[str, str] = {}
    for name, value in pairs:
        headers.setdefault(name.decode("latin-1").lower(), value.decode(errors="replace").strip())
    return headers


def whole_number(text: str | None) -> int | None:
    return int(text) if text and _INTEGER.fullmatch(text) else None


def sane_id(text: str | None) -> str | None:
    return text if text and _SANE_ID.fullmatch(text) else None


class Caller:
    def __init__(self, scope: Scope) -> None:
        self.headers = read_headers(scope["headers"])
        self._client = scope.get("client")

    def request_id(self) -> str:
        return sane_id(self.headers.get("x-request-id")) or uuid.uuid4().hex

    def trace_id(self) -> str | None:
        found = _TRACEPARENT.match(self.headers.get("traceparent", "").lower())
        return found[1] if found else None

    def priority(self, header: str | None) -> int:
        return whole_number(self._configured(header)) or 0

    def tenant(self, header: str | None) -> str | None:
        if header and (named := self._configured(header)):
            return _digest(named) if _CREDENTIAL.search(header) else clipped(named)
        for name in _KEY_HEADERS:
            if key := self.headers.get(name):
                return _digest(key)
        return clipped(str(self._client[0])) if self._client else None

    def patience(self, stream: bool) -> tuple[float, float]:
        """Seconds that the client waits for the first bytes, and for the last."""
        silence = self._seconds("x-stainless-read-timeout")
        whole = min(
            self._seconds("x-request-timeout"),
            self._seconds("x-envoy-expected-rq-timeout-ms") / 1000,
        )
        return (silence, whole) if stream else (math.inf, min(silence, whole))

    def _configured(self, header: str | None) -> str | None:
        if header is None:
            return None
        # The setting cannot tell `-` from `_`. The usual spelling wins.
        spellings = (v for name, v in self.headers.items() if name.replace("_", "-") == header)
        return self.headers.get(header) or next(spellings, None)

    def _seconds(self, name: str) -> float:
        try:
            seconds = float(self.headers.get(name, "inf").lower().removesuffix("s"))
        except ValueError:
            return math.inf
        return seconds if seconds > 0 else math.inf  # Envoy's 0 means no timeout


def _digest(credential: str) -> str:
    scheme, _, key = credential.partition(" ")
    key = key.strip() if scheme.lower() == "bearer" else credential
    return "key-" + hashlib.sha256(key.encode()).hexdigest()[:12]
