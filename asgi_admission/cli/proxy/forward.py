"""The ASGI app that forwards each request to the upstream, once, on a connection of its own."""

import asyncio
import re
from collections.abc import AsyncIterator, Iterable

import aiohttp
import anyio
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send
from yarl import URL

from ...engines.upstream import Upstream
from ...protocols.refusal import refusal
from ...protocols.reply import ReplyReader

Headers = list[tuple[bytes, bytes]]

_OF_ONE_HOP = {
    *(b"connection", b"keep-alive", b"te", b"trailer", b"transfer-encoding", b"upgrade"),
    *(b"proxy-connection", b"proxy-authenticate", b"proxy-authorization"),
}
# Servers read these in different ways, so the gate could see one route and the upstream another.
_AMBIGUOUS_ESCAPE = re.compile(rb"%(?![0-9a-fA-F]{2})|#")
_AMBIGUOUS_PATH = re.compile(r"^(?!/)|[/\\]\.\.?([/\\]|$)|\x00")


class Forwarder:
    def __init__(self, url: URL) -> None:
        self.admission_engine = self._upstream = Upstream(url)
        self._not_passed_on = {b"host", b"expect"}
        if url.user or url.password:
            self._not_passed_on.add(b"authorization")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await receive()
            async with self._upstream.opened():
                await send({"type": "lifespan.startup.complete"})
                await receive()
            await send({"type": "lifespan.shutdown.complete"})
        elif _AMBIGUOUS_ESCAPE.search(scope["raw_path"]) or _AMBIGUOUS_PATH.search(scope["path"]):
            await _refuse("bad_path", scope, receive, send)
        elif (first := await receive())["type"] == "http.request":
            with anyio.CancelScope() as exchange:
                client = _Client(first, receive, exchange)
                try:
                    await self._exchange(scope, client, receive, send)
                finally:
                    client.listening.cancel()

    async def _exchange(
        self, scope: Scope, client: "_Client", receive: Receive, send: Send
    ) -> None:
        headers = [
            (name.decode("latin-1"), value.decode(errors="replace"))
            for name, value in _end_to_end(scope["headers"])
            if name not in self._not_passed_on
        ]
        target = self._upstream.url_of(scope["raw_path"], scope["query_string"])
        try:
            reply = await self._upstream.session.request(
                scope["method"], target, headers=headers, data=client.body(), allow_redirects=False
            )
        except aiohttp.ClientError:
            await self._upstream.check()  # readiness must know it by the time that the client does
            return await _refuse("upstream_unavailable", scope, receive, send)
        try:
            headers_back = [self._relocated(*each) for each in _end_to_end(reply.raw_headers)]
            await send(
                {"type": "http.response.start", "status": reply.status, "headers": headers_back}
            )
            if not await _relay(reply, send) or reply.status == 503:
                self._upstream.check()
        finally:
            reply.close()

    def _relocated(self, name: bytes, value: bytes) -> tuple[bytes, bytes]:
        """A redirect to the upstream's own address would lead the client around the gate."""
        if name == b"location" and value.startswith(base := self._upstream.address.encode() + b"/"):
            return name, b"/" + value.removeprefix(base).lstrip(b"/\\")
        return name, value


class _Client:
    """The one reader of `receive`. It hands on the body, and ends the exchange at a disconnect."""

    def __init__(self, first: Message, receive: Receive, exchange: anyio.CancelScope) -> None:
        self._first = first
        self._later: asyncio.Queue[Message] = asyncio.Queue(1)
        self.listening = asyncio.create_task(self._listen(receive, exchange))

    def body(self) -> bytes | AsyncIterator[bytes] | None:
        return self._pieces() if self._first.get("more_body") else self._first.get("body") or None

    async def _pieces(self) -> AsyncIterator[bytes]:
        message = self._first
        yield message.get("body", b"")
        while message.get("more_body"):
            message = await self._later.get()
            yield message.get("body", b"")

    async def _listen(self, receive: Receive, exchange: anyio.CancelScope) -> None:
        while (message := await receive())["type"] == "http.request":
            await self._later.put(message)
        exchange.cancel()


async def _relay(reply: aiohttp.ClientResponse, send: Send) -> bool:
    """Whether the body was whole. If not, it gets no last chunk, and the server breaks it off."""
    content, header = reply.content, reply.headers.get
    # With neither of these, a crash looks like the end, and only the API's end marker can tell.
    is_framed = header("content-length") or header("transfer-encoding")
    reader = None if is_framed else ReplyReader(reply.content_type, header("content-encoding", ""))
    _end_body_with_connection(reply)
    while True:
        try:
            body = await content.readany()
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError):
            return False
        is_last, is_cut = content.at_eof(), False
        if reader is not None and reader.is_stream:
            reader.feed(body)
            if is_last:
                reader.close()
                is_cut = reader.facts.recognised and not (reader.facts.ended or reader.facts.failed)
        await send({"type": "http.response.body", "body": body, "more_body": is_cut or not is_last})
        if is_last:
            return not is_cut


def _end_body_with_connection(reply: aiohttp.ClientResponse) -> None:
    """At a malformed chunk aiohttp closes the connection, but leaves the body's reader waiting."""
    content, protocol = reply.content, reply.connection and reply.connection.protocol

    def end(closed: "asyncio.Future[None] | None") -> None:
        cause = closed and not closed.cancelled() and closed.exception()
        if not content.is_eof():
            content.set_exception(aiohttp.ClientPayloadError(cause))

    if protocol is not None and (closed := protocol.closed) is not None:
        closed.add_done_callback(end)
    else:
        end(None)


def _end_to_end(headers: Iterable[tuple[bytes, bytes]]) -> Headers:
    lowered = [(name.lower(), value) for name, value in headers]
    listed = b",".join(value for name, value in lowered if name == b"connection")
    dropped = _OF_ONE_HOP.union(each.strip() for each in listed.lower().split(b","))
    if any(name == b"transfer-encoding" for name, _ in lowered):
        dropped.add(b"content-length")  # the chunks decide
    return [each for each in lowered if each[0] not in dropped]


async def _refuse(code: str, scope: Scope, receive: Receive, send: Send) -> None:
    refused = refusal(code, scope["path"], 502, predicted_wait=0)
    await Response(refused.body, refused.status, refused.headers)(scope, receive, send)
