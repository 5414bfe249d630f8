"""Calling another program without depending on it to answer."""

import base64
import contextlib
import functools
import json
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

import httpx

from ...host.concurrency import in_background

_T = TypeVar("_T")


class CallFailed(Exception):
    """Its message is fit for a log: it holds no address, and no part of an HTTP reply."""


class TimedOut(CallFailed):
    def __init__(self) -> None:
        super().__init__("it did not answer in time")


class NotListening(CallFailed):
    def __init__(self) -> None:
        super().__init__("nothing listens on its port")


class Deadline:
    def __init__(self, seconds: float) -> None:
        self._at = time.monotonic() + seconds

    @property
    def passed(self) -> bool:
        return time.monotonic() >= self._at

    @property
    def left(self) -> float:
        """Never 0, which a socket takes to mean non-blocking."""
        return max(self._at - time.monotonic(), 0.001)


def ask_in_background(work: Callable[[], _T]) -> Future[_T]:
    """It fails only as CallFailed."""

    def ask() -> _T:
        try:
            return work()
        except CallFailed:
            raise
        except Exception as error:
            raise CallFailed(f"asking it raised {type(error).__name__}") from None

    return in_background("neighbour", ask)


MAX_REPLY = 16 * 2**20  # ComfyUI's queue holds whole workflows


class BadReply(CallFailed):
    """It answered, but not as it should."""


def get(url: str, deadline: Deadline) -> bytes:
    return _request("GET", url, None, deadline, {})


def get_json(url: str, deadline: Deadline) -> Any:
    try:
        return json.loads(get(url, deadline))
    except (ValueError, RecursionError):
        raise BadReply("its answer is not JSON") from None


def post(
    url: str, body: Mapping[str, object], deadline: Deadline, headers: Mapping[str, str] = {}
) -> None:
    _request("POST", url, body, deadline, headers)


@functools.cache
def _transport() -> httpx.HTTPTransport:
    # Not a Client, which would log every URL. A bare transport also knows no proxy or redirect.
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    return httpx.HTTPTransport(trust_env=False, limits=limits)


def _request(
    method: str, address: str, body: object, deadline: Deadline, extra: Mapping[str, str]
) -> bytes:
    url, headers = httpx.URL(address), {"connection": "close", **extra}
    if url.userinfo:
        secret = base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
        headers["authorization"] = f"Basic {secret}"
    try:
        with contextlib.ExitStack() as cleanup:

            def trace(event: str, info: Mapping[str, Any]) -> None:
                if event == "connection.connect_tcp.complete":
                    connection = info["return_value"].get_extra_info("socket")
                    cleanup.enter_context(_cut_off_at(deadline, connection))

            extensions = {"timeout": httpx.Timeout(deadline.left).as_dict(), "trace": trace}
            request = httpx.Request(method, url, headers=headers, json=body, extensions=extensions)
            response = _transport().handle_request(request)
            cleanup.callback(response.close)
            content = _content(response)
    except httpx.HTTPError as error:
        if deadline.passed or isinstance(error, httpx.TimeoutException):
            raise TimedOut from None
        if _was_refused(error):
            raise NotListening from None
        raise CallFailed(f"it cannot be reached ({type(error).__name__})") from None
    if deadline.passed:  # a reply without a length looks whole when it is cut off
        raise TimedOut
    return content


def _content(response: httpx.Response) -> bytes:
    if not response.is_success:
        raise BadReply(f"it answered with status {response.status_code}")
    content = bytearray()
    for chunk in response.iter_raw():
        content += chunk
        if len(content) > MAX_REPLY:
            raise BadReply("its answer is too long")
    return bytes(content)


@contextlib.contextmanager
def _cut_off_at(deadline: Deadline, connection: socket.socket) -> Iterator[None]:
    """httpx's timeouts are for each read, so a peer that drips bytes never meets them."""
    with connection.dup() as handle:  # TLS takes over the original

        def cut() -> None:
            with contextlib.suppress(OSError):
                handle.shutdown(socket.SHUT_RDWR)

        timer = threading.Timer(deadline.left, cut)
        timer.name, timer.daemon = "admission-neighbour-deadline", True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()


def _was_refused(error: BaseException | None) -> bool:
    while error is not None and not isinstance(error, ConnectionRefusedError):
        error = error.__cause__ or error.__context__
    return error is not None
