"""Two ways to reach the soak's server: over sockets, or in this process in virtual time."""

import asyncio
import contextlib
import itertools
import socket
import struct
import sys
from contextvars import Context
from pathlib import Path

import httpx
from uvicorn.server import ServerState

from tests.processes import ServerProcess

from .server import ARRIVALS, Front

_LATENCY = 0.0005
_HIGH_WATER = 1 << 16
_REQUESTS_BETWEEN_FLUSHES = 5000  # a log drops what it cannot write in time


class OverSockets:
    def __init__(self, port, client):
        self._port, self._client = port, client

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, folder, faults):
        command = [sys.executable, "-m", f"{__package__}.server", "{port}", folder, *faults]
        with (
            ServerProcess(command, folder) as server,
            # With one connection throughout, the census always counts the same for itself.
            httpx.Client(base_url=server.url, timeout=60, trust_env=False) as client,
        ):
            yield cls(server.port, client)

    async def get(self, path):
        return self._client.get(path).json()

    def connect(self, plan):
        return _Socket(self._port, plan)


class _Socket:
    def __init__(self, port, plan):
        self._socket, self._loop = socket.socket(), asyncio.get_running_loop()
        if plan.app == "floods":
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)
        if plan.resets:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._socket.connect(("127.0.0.1", port))  # on loopback it does not wait
        self._socket.setblocking(False)

    async def send(self, data):
        await self._loop.sock_sendall(self._socket, data)

    async def read(self, most):
        return await self._loop.sock_recv(self._socket, most)

    def close(self):
        self._socket.close()


class InVirtualTime:
    """uvicorn still speaks the HTTP, so clients and app are the same as over sockets."""

    def __init__(self, front):
        self._front, self._state, self._numbers = front, ServerState(), itertools.count(1)
        front.config.load()
        front.connections = self._state.connections
        self.get = front.look

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, folder, faults):
        with Path(folder, ARRIVALS).open("w") as arrivals:
            front = Front(folder, arrivals, faults, is_virtual=True)
            await front.start()
            yield cls(front)
            for gate in front.gates.values():  # or it would miss its file, once that is removed
                await gate.runtime.stop()

    def connect(self, plan):
        if not next(self._numbers) % _REQUESTS_BETWEEN_FLUSHES:
            self._front.flush_logs()
        config = self._front.config
        return _Pipe(config.http_protocol_class(config, self._state, {}), plan)


class _Pipe:
    """The client's end."""

    def __init__(self, protocol, plan):
        self._protocol, self._plan = protocol, plan
        self._transport = _Transport(protocol)
        protocol.connection_made(self._transport)

    async def send(self, data):
        await asyncio.sleep(_LATENCY)
        Context().run(self._protocol.data_received, data)

    async def read(self, most):
        transport = self._transport
        while not transport.unread and not transport.is_closing():
            transport.has_news.clear()
            await transport.has_news.wait()
        return transport.take(most)

    def close(self):
        self._transport.close(ConnectionResetError() if self._plan.resets else None)


class _Transport(asyncio.Transport):
    """The server's end."""

    def __init__(self, protocol):
        super().__init__({"peername": ("127.0.0.1", 1), "sockname": ("127.0.0.1", 2)})
        self.unread, self.has_news = bytearray(), asyncio.Event()
        self._protocol = protocol

    def write(self, data):
        if not self.is_closing():
            self.unread += data
            self.has_news.set()
            if len(self.unread) > _HIGH_WATER:
                self._protocol.pause_writing()

    def take(self, most):
        data, self.unread = bytes(self.unread[:most]), self.unread[most:]
        if len(self.unread) <= _HIGH_WATER // 4 and not self.is_closing():
            self._protocol.resume_writing()
        return data

    def is_closing(self):
        return self._protocol is None

    def close(self, error=None):
        if not self.is_closing():
            asyncio.get_running_loop().call_soon(self._protocol.connection_lost, error)
            self._protocol = None
            self.has_news.set()

    def pause_reading(self):
        """A request comes in one piece, so there is nothing to hold back."""

    resume_reading = pause_reading
