"""Asks a server for its status, and remembers enough to give its recent rate."""

from collections import deque
from time import monotonic
from typing import Any, NamedTuple

import httpx
import msgspec

from ...protocols.prompt import UNREADABLE
from ...telemetry.status import DetailedStatus, ServerStatus
from ..errors import CommandError

TIMEOUT_SECONDS = 3.0
MAX_ANSWER_BYTES = 16 << 20
# Totals move in steps, as requests end, so a rate is taken over more than one look.
_RATE_SECONDS = 10
_REMEMBERED_LOOKS = 200


class NoStatus(Exception):
    """Its message says why. It quotes nothing of the answer, which could echo the token."""


def status_url(given: str, admin_prefix: str) -> httpx.URL:
    given = given.strip()
    if given.removeprefix(":").isdigit():
        given = f"127.0.0.1:{given.removeprefix(':')}"
    try:
        url = httpx.URL(given if "://" in given else f"http://{given}")
        url.host.encode("idna")
    except (httpx.InvalidURL, UnicodeError):
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or not 0 <= (url.port or 0) < 65536:
        raise CommandError("that is no server's address. Give host:port, or an http(s):// URL.")
    path = url.path.rstrip("/")
    if path.endswith("/status"):
        return url.copy_with(path=path)
    if admin_prefix == "off":
        raise CommandError("ADMISSION_ADMIN_PREFIX is off. Give the status route's whole URL.")
    prefix = admin_prefix.rstrip("/")
    root = path.removesuffix("/v1").removesuffix(prefix)  # an OpenAI client's base URL has /v1
    return url.copy_with(path=f"{root}{prefix}/status")


class Rate(NamedTuple):
    requests_per_second: float
    tokens_per_second: float


class _Look(NamedTuple):
    at: float
    requests: int
    tokens: int


class Poller:
    def __init__(self, url: httpx.URL, token: str | None) -> None:
        self._url = url
        self.address = str(url.copy_with(userinfo=b"", query=None, fragment=None))
        self.has_token = token is not None
        self.status: ServerStatus | None = None
        self.answered_at = 0.0
        self.problem: str | None = None
        self.rates: deque[Rate] = deque(maxlen=_REMEMBERED_LOOKS)
        self._looks: deque[_Look] = deque()
        self._http = httpx.Client(
            headers={"authorization": f"Bearer {token}"} if token else {},
            timeout=TIMEOUT_SECONDS,
            # With a transport of its own, no HTTP_PROXY is handed the token. No redirect is
            # followed, so plain HTTP can do without the slow loading of certificates.
            transport=httpx.HTTPTransport(verify=url.scheme == "https"),
        )

    def close(self) -> None:
        self._http.close()

    def look(self) -> None:
        try:
            self.status, self.problem = self._fetch(), None
        except NoStatus as error:
            self.problem = str(error)
            self._start_afresh()
        else:
            self.answered_at = monotonic()
            self._note_rate(self.status)

    def _note_rate(self, status: ServerStatus) -> None:
        looks = self._looks
        now = _Look(self.answered_at, sum(status.outcomes.values()), status.completion_tokens)
        if looks and (now.requests < looks[-1].requests or now.tokens < looks[-1].tokens):
            self._start_afresh()  # it has restarted
        while len(looks) > 1 and now.at - looks[1].at >= _RATE_SECONDS:
            looks.popleft()
        if looks and (seconds := now.at - looks[0].at) > 0:
            requests, tokens = now.requests - looks[0].requests, now.tokens - looks[0].tokens
            self.rates.append(Rate(requests / seconds, tokens / seconds))
        looks.append(now)

    def _start_afresh(self) -> None:
        self._looks.clear()
        self.rates.clear()

    def _fetch(self) -> ServerStatus:
        try:
            fields = msgspec.json.decode(self._download(), type=dict[str, Any])
            return msgspec.convert(fields, DetailedStatus if "requests" in fields else ServerStatus)
        except httpx.ConnectError as error:
            raise NoStatus(f"cannot connect ({error})") from None
        except httpx.TimeoutException:
            raise NoStatus(f"no answer within {TIMEOUT_SECONDS:g} s") from None
        except httpx.HTTPError as error:
            raise NoStatus(
                f"the answer broke off, or is not HTTP ({type(error).__name__})"
            ) from None
        except msgspec.ValidationError as error:
            raise NoStatus(
                f"the answer is not this middleware's status, or is of another release ({error})"
            ) from None
        except UNREADABLE:
            raise NoStatus("the answer is not JSON") from None

    def _download(self) -> bytearray:
        give_up, body = monotonic() + TIMEOUT_SECONDS, bytearray()
        with self._http.stream("GET", self._url) as response:
            if response.status_code != 200:
                raise NoStatus(_refusal(response.status_code))
            for piece in response.iter_bytes():
                body += piece
                if len(body) > MAX_ANSWER_BYTES or monotonic() > give_up:
                    raise NoStatus("the answer does not end")
        return body


def _refusal(status: int) -> str:
    hint = ""
    if status in (404, 405):
        hint = ". Is the middleware installed there, and with this ADMISSION_ADMIN_PREFIX?"
    elif status in (401, 403):
        hint = ". Something in front of the middleware wants a credential of its own."
    elif 300 <= status < 400:
        hint = ". Redirects are not followed: give the final URL."
    return f"it answers {status} {httpx.codes.get_reason_phrase(status)}".rstrip() + hint
