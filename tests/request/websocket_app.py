"""Echoes on a gated WebSocket. On `/bare`, the server seems to have no extensions."""

from starlette.applications import Starlette
from starlette.routing import WebSocketRoute

from asgi_admission import AdmissionMiddleware, current_request


async def echo(socket):
    await socket.accept()
    async for text in socket.iter_text():
        if text == "bye":
            return await socket.close()
        if text == "raise":
            raise KeyError
        await socket.send_text(f"{text} {socket.state.admission.id}")
    print("flag of", current_request().id, current_request().disconnected, flush=True)
    return None


gated = AdmissionMiddleware(
    Starlette(routes=[WebSocketRoute("/{path}", echo)]),
    routes=["WS /talk", "WS /bare", "* /star"],
    exempt_routes=[],
    max_concurrent=1,
    max_queue=1,
    admin_token="token",
)


async def app(scope, receive, send):
    if scope.get("path") == "/health":
        scope["path"] = "/admission/ready"
    await gated(
        scope | {"extensions": {}} if scope.get("path") == "/bare" else scope, receive, send
    )
