"""Which requests are gated."""

import fnmatch
import re
from collections.abc import Iterable

from starlette.types import Scope

_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "WS", "*")

EVERY_POST = ("POST /*",)
DEFAULT_EXEMPT = tuple(
    f"* */{name}"
    for name in (
        *("health", "healthz", "health_generate", "health/*", "ping", "ready", "readyz", "livez"),
        *("cancel", "abort", "abort_request", "abort_requests"),
        *("tokenize", "detokenize", "count_tokens", "input_tokens"),
    )
)
# Only the distinctive ones match under a prefix: `/api-keys/generate` is no inference.
WELL_KNOWN_INFERENCE = (
    *(f"POST */v1/{name}" for name in ("completions", "responses", "messages", "embeddings")),
    *(f"POST */v1/{name}" for name in ("rerank", "score", "audio/*", "images/generations")),
    "POST */chat/completions",
    *(f"POST /{name}" for name in ("generate", "generate_stream", "invocations")),
    *(f"POST /api/{name}" for name in ("chat", "generate", "embed", "embeddings")),
)


def normal_route(text: str) -> str:
    """`METHOD /path`."""
    match text.split():
        case [path]:
            method = "POST"
        case [method, path]:
            method = method.upper()
        case _:
            method = path = ""
    if method not in _METHODS or not path.startswith(("/", "*")):
        raise ValueError(text)
    path = re.sub(r"\{[^/]*\}", "*", path)  # as pasted from a route's decorator
    return f"{method} {path.rstrip('/') or '/'}"


def route_path(scope: Scope) -> str:
    """The path as the app's router sees it. Only some servers put `root_path` in front."""
    path: str = scope["path"]
    root: str = scope.get("root_path", "")
    for prefix in (root, root.rstrip("/")):
        if prefix and (path == prefix or path.startswith(prefix + "/")):
            return path[len(prefix) :]
    return path


class Routes:
    def __init__(self, routes: Iterable[str]) -> None:
        self._pattern = re.compile("|".join(map(_as_pattern, routes)) or "(?!)")

    def match(self, scope: Scope) -> bool:
        inner = route_path(scope)
        paths = {inner, scope.get("root_path", "").rstrip("/") + inner}
        return any(self.cover(f"{scope['method']} {path}") for path in paths)

    def cover(self, route: str) -> bool:
        """Whether they match a request's `METHOD /path`, or all requests that a route matches."""
        # A router whose pattern ends in `$` also serves the path with a newline after it.
        method, _, path = route.rstrip("/\n").partition(" ")
        return self._pattern.match(f"{method} {path or '/'}") is not None


def _as_pattern(route: str) -> str:
    method, path = route.split()
    only_stars = re.sub(r"[?\[]", r"[\g<0>]", path)
    return (r"(?!WS )\S+" if method == "*" else method) + " " + fnmatch.translate(only_stars)
