"""An upstream that costs little: `python -m benchmarks.proxy.upstream PORT`.

It streams `max_tokens` tokens, the first at once and then 50 a second. Each carries its time.
"""

import asyncio
import json
import sys
import time

import httptools
import uvloop

TOKENS_A_SECOND = 50
_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
_TOKEN = (
    b'data: {"choices":[{"finish_reason":null,"index":0,"delta":{"content":"<%d>"}}],'
    b'"created":1798705641,"id":"chatcmpl-L6Q1PaodBvhHA6lb2AtDIX9hYKXSTijz","model":"model.gguf",'
    b'"system_fingerprint":"b1-3c585b3","object":"chat.completion.chunk"}\n\n'
)
_PROPS = json.dumps({"total_slots": 256, "default_generation_settings": {"n_ctx": 8192}}).encode()


def _chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


class Connection(asyncio.Protocol):
    def connection_made(self, transport):
        self._transport, self._body = transport, b""
        self._parser = httptools.HttpRequestParser(self)

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_body(self, body):
        self._body += body

    def on_message_complete(self):
        body, self._body = self._body, b""
        if body:
            self._send(_HEAD, json.loads(body)["max_tokens"], asyncio.get_running_loop().time())
        else:
            self._transport.write(
                b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(_PROPS), _PROPS)
            )

    def _send(self, head, left, due):
        if self._transport.is_closing():
            return
        end = b"" if left > 1 else _chunk(b"data: [DONE]\n\n") + _chunk(b"")
        self._transport.write(head + _chunk(_TOKEN % time.monotonic_ns()) + end)
        if left > 1:
            due += 1 / TOKENS_A_SECOND
            asyncio.get_running_loop().call_at(due, self._send, b"", left - 1, due)


async def main():
    loop, port = asyncio.get_running_loop(), int(sys.argv[1])
    await (await loop.create_server(Connection, "127.0.0.1", port, backlog=1024)).serve_forever()


if __name__ == "__main__":
    uvloop.run(main())
