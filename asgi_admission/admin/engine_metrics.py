"""Adds our metrics to the page that vLLM or SGLang serves.

Their registries cannot be joined: with several processes, each is made afresh from files.
"""

from collections.abc import Awaitable, Callable

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..telemetry.log import Log


def with_our_metrics(app: ASGIApp, ours: Callable[[], Awaitable[bytes]], log: Log) -> ASGIApp:
    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        is_plain_text = False

        async def adding_send(message: Message) -> None:
            nonlocal is_plain_text
            if message["type"] == "http.response.start" and message["status"] == 200:
                headers = MutableHeaders(raw=[(k.lower(), v) for k, v in message["headers"]])
                is_plain_text = headers.get("content-type", "").startswith("text/plain")
                if is_plain_text:
                    del headers["content-length"]
                    message = {**message, "headers": headers.raw}
            elif is_plain_text and not message.get("more_body"):
                try:
                    message = {**message, "body": message.get("body", b"") + await ours()}
                except Exception as error:
                    log.warn("status_failed", "Our metrics are not on the engine's page.", error)
            await send(message)

        # Without these the page is uncompressed and has no end marker, so it can be added to.
        headers = [h for h in scope["headers"] if h[0] not in (b"accept", b"accept-encoding")]
        await app({**scope, "headers": headers}, receive, adding_send)

    return serve
