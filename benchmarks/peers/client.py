"""Keep-alive clients on bare sockets, which leave the CPU to the server."""

import selectors
import socket

import httptools

# As the `openai` package sends them.
_HEADERS = {
    "host": "127.0.0.1",
    "accept-encoding": "gzip, deflate",
    "connection": "keep-alive",
    "accept": "application/json",
    "content-type": "application/json",
    "user-agent": "OpenAI/Python 3.76.0",
    "x-stainless-lang": "python",
    "x-stainless-package-version": "3.76.0",
    "x-stainless-os": "Linux",
    "x-stainless-arch": "x64",
    "x-stainless-runtime": "CPython",
    "x-stainless-runtime-version": "3.12.1",
    "authorization": "Bearer test-key",
    "x-stainless-async": "false",
    "x-stainless-retry-count": "0",
    "x-stainless-read-timeout": "600",
}
_PATIENCE_SECONDS = 120


def http_request(method, path, body=b"", **headers):
    headers = _HEADERS | headers | ({"content-length": len(body)} if body else {})
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"{method} {path} HTTP/1.1\r\n{head}\r\n".encode() + body


class Connection:
    def __init__(self, port):
        self.socket = socket.create_connection(("127.0.0.1", port), _PATIENCE_SECONDS)
        self._parser = httptools.HttpResponseParser(self)
        self._complete = False
        self.received_bytes = 0

    def send(self, request):
        self._complete, self.received_bytes = False, 0
        self.socket.sendall(request)

    def read(self):
        """Reads once, and says whether the response is now complete."""
        data = self.socket.recv(1 << 18)
        assert data, "the server closed the connection"
        self.received_bytes += len(data)
        self._parser.feed_data(data)
        status = self._parser.get_status_code()
        assert not self._complete or status == 200, f"the server answered {status}"
        return self._complete

    def on_message_complete(self):
        self._complete = True


class Clients:
    """A closed loop: each client sends its next request once it has the reply to its last."""

    def __init__(self, port, count):
        self._connections = [Connection(port) for _ in range(count)]
        self._selector = selectors.DefaultSelector()
        for connection in self._connections:
            self._selector.register(connection.socket, selectors.EVENT_READ, connection)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._selector.close()
        for connection in self._connections:
            connection.socket.close()

    def repeat(self, request, times):
        """Returns the bytes received."""
        for connection in self._connections[:times]:
            connection.send(request)
        unsent, unanswered, received = times - len(self._connections), times, 0
        while unanswered:
            ready = self._selector.select(_PATIENCE_SECONDS)
            assert ready, "the server has stopped answering"
            for key, _ in ready:
                if key.data.read():
                    unanswered -= 1
                    received += key.data.received_bytes
                    if unsent > 0:
                        unsent -= 1
                        key.data.send(request)
        return received
