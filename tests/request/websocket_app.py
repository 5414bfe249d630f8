"""Echoes on a gated WebSocket. On `/bare`, the server seems to have no extensions."""

import contextlib
import os

from starlette.applications import Starlette
from starlette.routing import WebSocketRoute
from starlette.websockets import WebSocketDisconnect

from asgi_admission import AdmissionMiddleware, current_request


async def echo(socket):
    if "deny" in socket.query_params:
        return await socket.close()
    await socket.accept()
    async for text in socket.iter_text():
        if text == "bye":
            return await socket.close()
        if text == "raise":
            raise KeyError
        if text == "work":
            return await current_request().wait_disconnected()
        with contextlib.suppress(WebSocketDisconnect):
            while text == "flood":
                await socket.send_bytes(os.urandom(1 << 16))
        if text == "flood":
            return None
        await socket.send_text(f"{text} {socket.state.admission.id}")
    print("flag of", current_request().id, current_request().disconnected, flush=True)
    return None


gated = AdmissionMiddleware(
    Starlette(routes=[WebSocketRoute("/{path}", echo)]),
    routes=["WS /talk", "WS /bare", "* /star"],
    exempt_routes=[],
    max_concurrent=1,
    max_queue=1,
    send_timeout=0.5,
    admin_token="token",
)


async def app(scope, receive, send):
    if scope.get("path") == "/health":
        scope["path"] = "/admission/ready"
    await gated(
        scope | {"extensions": {}} if scope.get("path") == "/bare" else scope, receive, send
    )
