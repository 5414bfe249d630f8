"""The proxy under uvicorn, between a client and an upstream that are bare sockets on loopback."""

import asyncio
import contextlib
import json
import socket

import httptools
import httpx
import uvicorn

from asgi_admission import AdmissionMiddleware
from asgi_admission.cli.proxy.forward import Forwarder
from asgi_admission.cli.proxy.server import server_config, upstream_url
from tests.harness import CHAT, QUESTION, until

STREAM = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
PATIENCE = 10  # pytest's own timeout cannot end a wait inside an async fixture
QUESTIONS = (b"/props", b"/metrics", b"/v1/loads", b"/api/version")


def chunked(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def whole(body=b"{}", status=200, *headers):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    lines = (b"HTTP/1.1 %d X" % status, b"content-length: %d" % len(body), *headers)
    return b"\r\n".join((*lines, b"", body))


class End:
    """One end of a connection, and the one message that it has read so far."""

    def __init__(self, reader, writer, parser):
        self._reader, self._writer, self.parser = reader, writer, parser(self)
        self.write, self.close = writer.write, writer.close
        self.target, self.headers, self.body = b"", [], b""
        self.has_head = self.is_whole = self.is_closed = False

    def on_url(self, url):
        self.target += url

    def on_header(self, name, value):
        self.headers.append((name.lower(), value))

    def on_headers_complete(self):
        self.has_head = True

    def on_body(self, body):
        self.body += body

    def on_message_complete(self):
        self.is_whole = True

    async def read(self, is_enough=lambda end: end.is_whole):
        """Until that is so, or the connection is closed."""
        while not (is_enough(self) or self.is_closed):
            try:
                data = await asyncio.wait_for(self._reader.read(1 << 20), PATIENCE)
            except ConnectionResetError:
                data = b""
            self.is_closed = not data
            self.parser.feed_data(data)
        return self

    async def closed(self):
        await self.read(lambda end: False)

    @property
    def status(self):
        return self.parser.get_status_code()

    def header(self, name):
        return dict(self.headers).get(name)


class FakeUpstream:
    """It answers the proxy's own questions from `pages`, and leaves all else to the test."""

    def __init__(self):
        self.pages, self.asked, self.requests = {}, [], []
        self._arrivals, self._ends = asyncio.Queue(), []
        # While it is down, this keeps its port from others.
        self._reserved = socket.socket()
        self._reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        self._reserved.bind(("127.0.0.1", 0))
        self.port = self._reserved.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"

    async def __aenter__(self):
        await self.start()
        return self

    async def __aexit__(self, *exception):
        self.stop()
        self._reserved.close()

    async def start(self, ssl=None):
        self._server = await asyncio.start_server(
            self._serve, "127.0.0.1", self.port, reuse_port=True, backlog=1024, ssl=ssl
        )

    def stop(self):
        self._server.close()
        for end in self._ends:
            end.close()

    async def next(self):
        return await asyncio.wait_for(self._arrivals.get(), PATIENCE)

    async def _serve(self, reader, writer):
        self._ends.append(end := End(reader, writer, httptools.HttpRequestParser))
        if not (await end.read(lambda end: end.has_head)).has_head:
            end.close()
        elif end.target.endswith(QUESTIONS):
            self.asked.append(end)
            page = self.pages.get(end.target.decode(), whole(b"Not found", 404))
            end.write(page(end) if callable(page) else page)
            end.close()
        else:
            self.requests.append(end)
            self._arrivals.put_nowait(end)


class Proxy:
    def __init__(self, port):
        self.port, self.ends = port, []

    async def send(self, target=CHAT, *headers, method="POST", body=QUESTION):
        """With `body=None`, the test writes the body and declares its length."""
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        lines = (f"{method} {target} HTTP/1.1".encode(), *headers)
        if not any(each.startswith(b"host:") for each in headers):
            lines += (b"host: proxy.test",)
        if body:
            lines += (b"content-length: %d" % len(body),)
        connection = await asyncio.open_connection("127.0.0.1", self.port)
        self.ends.append(end := End(*connection, httptools.HttpResponseParser))
        end.write(b"\r\n".join((*lines, b"", body or b"")))
        return end

    async def get(self, target):
        end = await (await self.send(target, method="GET", body=None)).read()
        return httpx.Response(end.status, content=end.body)

    async def status(self):
        return (await self.get("/admission/status")).json()

    async def has(self, **figures):
        async def look():
            return figures.items() <= (await self.status()).items()

        await until(look)


@contextlib.asynccontextmanager
async def proxy_to(url, **settings):
    config = server_config(AdmissionMiddleware(Forwarder(upstream_url(url)), **settings))
    config.load()
    server = uvicorn.Server(config)
    server.lifespan = config.lifespan_class(config)
    listener = socket.create_server(("127.0.0.1", 0))
    await server.startup([listener])  # `serve` would poll, and take the signals
    proxy = Proxy(listener.getsockname()[1])
    try:
        yield proxy
    finally:
        server.servers[0].close()
        for end in proxy.ends:
            end.close()
        if tasks := server.server_state.tasks:
            await asyncio.wait(tasks, timeout=5)
        assert not tasks
        await server.lifespan.shutdown()
