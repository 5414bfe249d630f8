"""What a request's headers say: its ids, who is asking, how urgently and for how long."""

import functools
import math
import os
import random
import re
from collections.abc import Iterable

from starlette.types import Scope

from ..config.keys import is_credential_header, key_digest
from ..telemetry.record import MAX_TEXT

_SANE_ID = re.compile(rb"[\w.:/+=@-]{1,128}")
_TRACEPARENT = re.compile(rb"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}")
_INTEGER = re.compile(rb"\s*[+-]?\d{1,15}\s*")
_SCHEMES_OF_PASSWORDS = (b"basic", b"digest")
_SCHEMES = (b"bearer", *_SCHEMES_OF_PASSWORDS)
_CREDENTIALS = (b"authorization", b"x-api-key", b"api-key")
_TIMEOUTS = (
    b"x-stainless-read-timeout",  # of Python's SDKs
    b"x-stainless-timeout",  # of Node's
    b"x-request-timeout",
    b"x-envoy-expected-rq-timeout-ms",
)
# Node's `fetch` leaves after this much silence, whatever its SDK declares.
_NODE_PATIENCE = 300
_CLAUDE_CODE_PATIENCE = 600  # however many keep-alives it gets

_ids = random.Random()  # our own, since an app may seed the global one alike in every worker
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_ids.seed)


def read_headers(pairs: Iterable[tuple[bytes, bytes]]) -> dict[bytes, bytes]:
    """By lower-case name; the first of each."""
    listed = list(pairs)
    headers = dict(reversed(listed))
    if b"".join(headers).islower():  # as nearly always
        return headers
    return {name.lower(): value for name, value in reversed(listed)}


def whole_number(value: bytes | None) -> int | None:
    if value and ((len(value) < 16 and value.isdigit()) or _INTEGER.fullmatch(value)):
        return int(value)
    return None


def sane_id(value: bytes | None) -> str | None:
    return found[0].decode() if value and (found := _SANE_ID.fullmatch(value.strip())) else None


class Caller:
    def __init__(self, scope: Scope) -> None:
        self._headers = read_headers(scope["headers"])
        self.header = self._headers.get
        client = scope.get("client")
        self.address = str(client[0])[:MAX_TEXT] if client else None
        # As declared, in seconds: on silence, and on the whole request.
        self.timeouts = _timeouts(*map(self.header, _TIMEOUTS))

    def request_id(self) -> str:
        given = self._headers.get(b"x-request-id")
        return (given and sane_id(given)) or _ids.getrandbits(128).to_bytes(16, "big").hex()

    def trace_id(self) -> str | None:
        parent = self._headers.get(b"traceparent")
        found = parent and _TRACEPARENT.match(parent.strip().lower())
        return found[1].decode() if found else None

    def body_length(self, http_version: str) -> int | None:
        """None for a stream of unknown length."""
        if (stated := self.header(b"content-length")) is not None:
            return whole_number(stated)
        return 0 if http_version < "2" and b"transfer-encoding" not in self._headers else None

    def body_encoding(self) -> str:
        return (
            self.header(b"content-encoding") or self.header(b"x-body-compressed") or b""
        ).decode("latin-1")  # the latter is SGLang's

    def waits_to_upload(self) -> bool:
        return self._headers.get(b"expect", b"").strip().lower() == b"100-continue"

    def priority(self, header: str | None) -> int:
        return 0 if header is None else whole_number(self._configured(header)) or 0

    def tenant(self, header: str | None) -> tuple[str | None, bool]:
        """Who is asking, and whether that name is private: an address, or a password's digest."""
        if header and (named := self._configured(header)):
            if not is_credential_header(header):
                return named.decode(errors="replace")[:MAX_TEXT], False
            if _has_key(named):
                return key_digest(named), "passw" in header or _is_login(named)
        return _holder_of(*map(self.header, _CREDENTIALS)) or (self.address, True)

    def patience(self, stream: bool) -> tuple[float, float]:
        """Seconds that the client really waits for the first bytes, and for the last."""
        silence, whole = self.timeouts
        if _NODE_PATIENCE < silence < math.inf and not self._headers.get(_TIMEOUTS[0]):
            silence = _NODE_PATIENCE
        return (silence, whole) if stream else (math.inf, min(silence, whole))

    def patience_when_kept_alive(self) -> float:
        return _CLAUDE_CODE_PATIENCE if b"x-claude-code-session-id" in self._headers else math.inf

    def ignores_comments(self) -> bool:
        """Codex waits for headers without a limit, but then only 300 s for each event."""
        names = self._headers.get(b"originator", b"") + self._headers.get(b"user-agent", b"")
        return b"codex" in names.lower() or {b"session-id", b"thread-id"} <= self._headers.keys()

    def _configured(self, header: str) -> bytes:
        # The setting cannot tell `-` from `_`. The usual spelling wins.
        wanted = header.encode()
        spellings = (v for name, v in self._headers.items() if name.replace(b"_", b"-") == wanted)
        return (self._headers.get(wanted) or next(spellings, b"")).strip()


@functools.lru_cache(256)
def _holder_of(*credentials: bytes | None) -> tuple[str, bool] | None:
    keys = filter(_has_key, (each.strip() for each in credentials if each))
    return next(((key_digest(key), _is_login(key)) for key in keys), None)


def _has_key(credential: bytes) -> bool:
    """A client with no key may still send the scheme."""
    return bool(credential) and credential.lower() not in _SCHEMES


def _is_login(credential: bytes) -> bool:
    return credential.split()[0].lower() in _SCHEMES_OF_PASSWORDS


@functools.lru_cache(256)
def _timeouts(*declared: bytes | None) -> tuple[float, float]:
    python, node, whole, envoy = declared
    return _seconds(python or node), min(_seconds(whole), _seconds(envoy) / 1000)


def _seconds(value: bytes | None) -> float:
    if value is None:
        return math.inf
    try:
        seconds = float(value.strip().lower().removesuffix(b"s"))
    except ValueError:
        return math.inf
    return seconds if 0 < seconds < 1e12 else math.inf  # Envoy's 0 means no timeout
