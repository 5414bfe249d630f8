"""Asks a server for its status, and remembers enough to give its recent rate.

Only the status's first fields are required, so that the two versions can differ.
"""

import time
from collections import deque
from collections.abc import Callable
from typing import Annotated, NamedTuple

import httpx
import msgspec
from msgspec import Meta, Struct, field

from ...protocols.prompt import UNREADABLE
from ..errors import CommandError

Count = Annotated[int, Meta(ge=-(2**62), le=2**62)]


class Request(Struct):
    request_id: str
    phase: str
    method: str | None = None
    path: str | None = None
    model: str | None = None
    tenant: str | None = None
    request_class: str | None = field(default=None, name="class")
    priority: Count | None = None
    age_ms: float | None = None
    queue_ms: float | None = None
    completion_tokens: Count | None = None
    silent_ms: float | None = None
    waiting_for: str | None = None
    disconnected: bool = False
    stalled: bool = False
    worker: str | None = None


class Store(Struct):
    store: str
    pool: str
    available: bool


class Memory(Struct):
    source: str
    total_bytes: Count | None = None
    free_bytes: Count | None = None
    promised_bytes: Count | None = None
    leased_bytes: Count | None = None
    headroom_bytes: Count | None = None


class Consumer(Struct):
    kind: str | None = None
    resident_bytes: Count | None = None
    reason: str | None = None
    busy: bool | None = None
    idle_ms: float | None = None


class Lease(Struct):
    name: str | None = None
    memory_bytes: Count | None = None
    expires_in_ms: float | None = None


class Limit(Struct):
    permits: Count
    reason: str


class RequestClass(Struct):
    running: Count = 0
    waiting: Count = 0
    priority: Count = 0
    paused: bool = False
    within_target: Annotated[float, Meta(ge=0, le=1)] | None = None


class Tenant(Struct):
    running: Count = 0
    waiting: Count = 0
    paused: bool = False
    tokens_left: Count | None = None


class Status(Struct):
    in_flight: Count
    queued: Count
    max_concurrent: Count
    max_queue: Count | None = None
    tokens_in_flight: Count | None = None
    token_budget: Count | None = None
    policy: str | None = None
    draining: bool = False
    oldest_wait_ms: float | None = None
    stalled: Count = 0
    engine: str | None = None
    workers: Count = 1
    shared: Store | None = None
    outcomes: dict[str, Count] = field(default_factory=dict)
    completion_tokens: Count | None = None
    memory: Memory | None = None
    limit: Limit | None = None
    classes: dict[str, RequestClass] = field(default_factory=dict)
    # With the token only.
    tenants: dict[str, Tenant] = field(default_factory=dict)
    requests: list[Request] | None = None
    requests_omitted: Count = 0
    consumers: dict[str, Consumer] = field(default_factory=dict)
    not_reclaimable_bytes: Count | None = None
    leases: list[Lease] = field(default_factory=list)


TIMEOUT_SECONDS = 3.0
MAX_ANSWER_BYTES = 16 << 20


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


class StatusClient:
    def __init__(self, url: httpx.URL, token: str | None) -> None:
        self._url = url
        self.address = str(url.copy_with(userinfo=b"", query=None, fragment=None))
        self.has_token = token is not None
        self._http = httpx.Client(
            headers={"authorization": f"Bearer {token}"} if token else {},
            timeout=TIMEOUT_SECONDS,
            # With a transport of its own, no HTTP_PROXY is handed the token. No redirect is
            # followed, so plain HTTP can do without the slow loading of certificates.
            transport=httpx.HTTPTransport(verify=url.scheme == "https"),
        )

    def close(self) -> None:
        self._http.close()

    def fetch(self) -> Status:
        try:
            return msgspec.json.decode(self._download(), type=Status)
        except httpx.ConnectError as error:
            raise NoStatus(f"cannot connect ({error})") from None
        except httpx.TimeoutException:
            raise NoStatus(f"no answer within {TIMEOUT_SECONDS:g} s") from None
        except httpx.HTTPError as error:
            raise NoStatus(
                f"the answer broke off, or is not HTTP ({type(error).__name__})"
            ) from None
        except msgspec.ValidationError as error:
            raise NoStatus(f"the answer is not this middleware's status ({error})") from None
        except UNREADABLE:
            raise NoStatus("the answer is not JSON") from None

    def _download(self) -> bytearray:
        give_up, body = time.monotonic() + TIMEOUT_SECONDS, bytearray()
        with self._http.stream("GET", self._url) as response:
            if response.status_code != 200:
                raise NoStatus(_refusal(response.status_code))
            for piece in response.iter_bytes():
                body += piece
                if len(body) > MAX_ANSWER_BYTES or time.monotonic() > give_up:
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


# Totals move in steps, as requests end, so a rate is taken over more than one look.
_RATE_SECONDS = 10
_REMEMBERED_LOOKS = 200


class _Totals(NamedTuple):
    at: float
    requests: int
    tokens: int


class Rate(NamedTuple):
    requests_per_second: float
    tokens_per_second: float


class Watch:
    def __init__(self, client: StatusClient, clock: Callable[[], float] = time.monotonic) -> None:
        self.client = client
        self.status: Status | None = None
        self.problem: str | None = None
        self.rates: deque[Rate] = deque(maxlen=_REMEMBERED_LOOKS)
        self._clock = clock
        self._answered_at = 0.0
        self._totals: deque[_Totals] = deque()

    @property
    def status_age_ms(self) -> float:
        return (self._clock() - self._answered_at) * 1000

    def look(self) -> None:
        try:
            self.status, self.problem = self.client.fetch(), None
        except NoStatus as error:
            self.problem = str(error)
            self._start_afresh()
        else:
            self._answered_at = self._clock()
            self._note_rate(self.status)

    def _note_rate(self, status: Status) -> None:
        totals = self._totals
        now = _Totals(
            self._answered_at, sum(status.outcomes.values()), status.completion_tokens or 0
        )
        if totals and (now.requests < totals[-1].requests or now.tokens < totals[-1].tokens):
            self._start_afresh()  # it has restarted
        while len(totals) > 1 and now.at - totals[1].at >= _RATE_SECONDS:
            totals.popleft()
        if totals and (seconds := now.at - totals[0].at) > 0:
            requests, tokens = now.requests - totals[0].requests, now.tokens - totals[0].tokens
            self.rates.append(Rate(requests / seconds, tokens / seconds))
        totals.append(now)

    def _start_afresh(self) -> None:
        self._totals.clear()
        self.rates.clear()
