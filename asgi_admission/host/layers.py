"""The app's other middleware and its routes, found by walking what wraps what."""

import copy
import sys
from collections.abc import Callable, Iterator
from typing import Any

from starlette.applications import Starlette
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.routing import Match, Route, Router, WebSocketRoute
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Receive, Scope

Wrapper = Callable[[ASGIApp], ASGIApp]
_MAX_DEPTH = 64


def inner_layer(app: Any, is_wanted: Callable[[type], bool]) -> Wrapper | None:
    """Finds a middleware between us and the routes, to be put around some other app."""
    for _ in range(_MAX_DEPTH):
        if is_wanted(type(app)):
            return _copier(app)
        if isinstance(app, Starlette):
            return declared_layer(app, is_wanted)
        app = getattr(app, "app", None)
    return None


def layer_on_the_way(app: Any, scope: Scope, is_wanted: Callable[[type], bool]) -> Wrapper | None:
    """The same, on the way that this request would take through routers and mounts."""
    scope = {**scope, "type": "http"}
    for _ in range(_MAX_DEPTH):
        if is_wanted(type(app)):
            return _copier(app)
        if isinstance(app, Starlette) and (layer := declared_layer(app, is_wanted)):
            return layer
        if isinstance(app, Starlette | Router):
            matches = ((route, *route.matches(scope)) for route in app.routes)
            app, _, inner = next((m for m in matches if m[1] is Match.FULL), (None, None, {}))
            scope = {**scope, **inner}
        elif (app := getattr(app, "app", None)) is None:
            break
    return None


def layers_of(app: Any) -> Iterator[Any]:
    """It, and all that it wraps, down to the routes."""
    for _ in range(_MAX_DEPTH):
        yield app
        if isinstance(app, Router):
            return
        inner = app.middleware_stack or app.router if isinstance(app, Starlette) else None
        if (app := inner or getattr(app, "app", None)) is None:
            return


def declared_layer(app: object, is_wanted: Callable[[type], bool]) -> Wrapper | None:
    """The same, among all the middleware of a Starlette app, outside us too."""
    declared: Any = app.user_middleware if isinstance(app, Starlette) else ()
    found = next((m for m in declared if isinstance(m.cls, type) and is_wanted(m.cls)), None)
    return None if found is None else lambda inner: found.cls(inner, *found.args, **found.kwargs)


def is_behind_base_http(scope: Scope, receive: Receive) -> bool:
    # One on a parent app shows only in the `receive` that it hands down.
    if getattr(receive, "__qualname__", "").startswith("BaseHTTPMiddleware."):
        return True
    return bool(
        declared_layer(scope.get("app"), lambda layer: issubclass(layer, BaseHTTPMiddleware))
    )


def _copier(layer: Any) -> Wrapper:
    def around(inner: ASGIApp) -> ASGIApp:
        twin = copy.copy(layer)
        twin.app = inner
        wrapped: ASGIApp = twin
        return wrapped

    return around


def routes_of(app: Any, prefix: str = "") -> list[tuple[str, str]]:
    """The methods and paths that it serves. An app that does not say serves `* /{path}`."""
    *_, router = layers_of(app)
    if isinstance(router, StaticFiles):
        return [("GET", prefix + "/{path}")]
    if not isinstance(router, Router):
        return [("*", prefix + "/{path}")]
    # FastAPI keeps included routers nested, and has a function that unfolds them.
    unfold = getattr(sys.modules.get("fastapi.routing"), "iter_route_contexts", iter)
    found = []
    for each in unfold(router.routes):
        route = getattr(each, "original_route", each)
        path = prefix + (getattr(each, "path", None) or getattr(route, "path", ""))
        if isinstance(route, WebSocketRoute):
            found.append(("WS", path))
        elif isinstance(route, Route):
            found += [(method, path) for method in sorted(route.methods or ("GET", "POST"))]
        else:
            found += routes_of(getattr(route, "app", None), path)
    return found
