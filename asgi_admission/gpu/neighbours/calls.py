"""Calling another program without depending on it to answer."""

import asyncio
import functools
import json
import time
from collections.abc import Callable, Mapping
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


class BadReply(CallFailed):
    """It answered, but not as it should."""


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


def get_json(url: str, deadline: Deadline) -> Any:
    try:  # not msgspec: ComfyUI's workflows hold NaN
        return json.loads(call("GET", url, deadline))
    except (ValueError, RecursionError):
        raise BadReply("its answer is not JSON") from None


def call(
    method: str, to: str, deadline: Deadline, body: object = None, extra: Mapping[str, str] = {}
) -> bytes:
    url = httpx.URL(to)
    request = httpx.Request(method, url, headers={"connection": "close", **extra}, json=body)
    if url.userinfo:
        request = next(httpx.BasicAuth(url.username, url.password).auth_flow(request))
    try:
        # httpx's own timeouts are for each read, so a peer that drips bytes never meets them.
        return asyncio.run(asyncio.wait_for(_send(request), deadline.left))
    except asyncio.TimeoutError:
        raise TimedOut from None
    except httpx.HTTPError as error:
        raise CallFailed(f"it cannot be reached ({type(error).__name__})") from None


_certificates = functools.cache(lambda: httpx.create_ssl_context(trust_env=False))


async def _send(request: httpx.Request) -> bytes:
    # Not a Client, which would log every URL. A bare transport also knows no proxy or redirect.
    async with httpx.AsyncHTTPTransport(verify=_certificates()) as transport:
        response, content = await transport.handle_async_request(request), bytearray()
        if not response.is_success:
            raise BadReply(f"it answered with status {response.status_code}")
        async for chunk in response.aiter_raw():
            content += chunk
            if len(content) > MAX_REPLY:
                raise BadReply("its answer is too long")
        return bytes(content)
