"""The CORS headers that the app would have given a response that we send in its place."""

from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..host.layers import layer_on_the_way

Headers = list[tuple[bytes, bytes]]

_EXPOSED = (b"access-control-expose-headers", b"retry-after, retry-after-ms, x-request-id")
_GRANTS = (b"access-control-allow-origin", b"access-control-allow-credentials")
_REMEMBERED = 256
_LONGEST_KEY = 512


class Cors:
    """The first of Starlette's on the way is asked. Of any other, what it last told the same origin
    about the same path is repeated: a browser asks before it posts JSON."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._granted: dict[tuple[bytes, str], Headers] = {}

    async def start_of(self, scope: Scope, status: int, headers: Headers) -> Message:
        start = {"type": "http.response.start", "status": status, "headers": headers}
        if (origin := _origin(scope)) is None:
            return start

        async def keep(message: Message) -> None:
            if message["type"] == start["type"]:
                given = {name for name, _ in message["headers"]}
                known = (
                    () if _GRANTS[0] in given else self._granted.get((origin, scope["path"]), ())
                )
                added = (each for each in known if each[0] not in given)
                start["headers"] = [*message["headers"], *added, _EXPOSED]

        response = Response(status_code=status)
        response.raw_headers = headers
        layer = layer_on_the_way(self._app, scope, lambda kind: issubclass(kind, CORSMiddleware))
        await (layer(response) if layer else response)({**scope, "type": "http"}, _no_body, keep)
        return start

    def note(self, scope: Scope, start: Message) -> None:
        origin, path = _origin(scope), scope["path"]
        if origin is not None and len(origin) + len(path) <= _LONGEST_KEY:
            granted = [(k.lower(), v) for k, v in start.get("headers", ()) if k.lower() in _GRANTS]
            self._granted.pop((origin, path), None)
            if granted:
                self._granted[origin, path] = [*granted, (b"vary", b"origin")]
            if len(self._granted) > _REMEMBERED:
                self._granted.pop(next(iter(self._granted)), None)

    async def pass_preflight(self, scope: Scope, receive: Receive, send: Send) -> None:
        asked = dict(scope)  # a mount changes it

        async def noting_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                self.note(asked, message)
            await send(message)

        await self._app(scope, receive, noting_send)


def _origin(scope: Scope) -> bytes | None:
    return next((value for name, value in scope["headers"] if name == b"origin"), None)


async def _no_body() -> Message:
    return {"type": "http.disconnect"}
