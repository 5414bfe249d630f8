"""Who serves a request: the gate, the admin routes or the app."""

from collections.abc import Sequence

from starlette.types import ASGIApp

from .admin.routes import Admin
from .config.routes import Routes, route_path
from .engines.load import with_our_metrics
from .host.workers import litserve_index
from .protocols.refusal import id_headers
from .request.services import Route, Services
from .telemetry.record import MAX_TEXT

_REMEMBERED_PATHS = 1024
_LONGEST_REMEMBERED_PATH = 256


class Destinations(dict[tuple[str, str, str], Route | ASGIApp]):
    """By method, path and root path."""

    def __init__(self, services: Services, admin: Admin, gated: Sequence[str]) -> None:
        self._services, self._admin = services, admin
        self._gated, self._exempt = Routes(gated), Routes(services.settings.exempt_routes)

    def __missing__(self, key: tuple[str, str, str]) -> Route | ASGIApp:
        destination = self._find(*key)
        # The admin routes have ids in their paths, which would push the others out.
        if destination is not self._admin and sum(map(len, key)) <= _LONGEST_REMEMBERED_PATH:
            if len(self) >= _REMEMBERED_PATHS:
                self.clear()
            self[key] = destination
        return destination

    def _find(self, method: str, path: str, root_path: str) -> Route | ASGIApp:
        services, engine = self._services, self._services.engine
        scope = {"method": method, "path": path, "root_path": root_path}
        settings, inner_path = services.settings, route_path(scope)
        if method != "WS" and settings.admin_prefix != "off" and self._admin.route_of(scope):
            return self._admin
        app = engine.around(method, inner_path, services.app)
        if not engine.is_generic and (method, inner_path.rstrip("/")) == ("GET", "/metrics"):
            return with_our_metrics(app, self._admin.metrics, services.log)
        if not self._gated.match(scope) or self._exempt.match(scope):
            is_preflight = method == "OPTIONS" and self._gated.match({**scope, "method": "POST"})
            return services.cors.pass_preflight if is_preflight else app
        on_disconnect = settings.on_disconnect
        is_litserve = litserve_index() is not None  # nothing stops its workers
        if on_disconnect == "auto" and not engine.is_generic:
            on_disconnect = "cancel"
        elif on_disconnect == "auto" and is_litserve:
            on_disconnect = "wait"
        return Route(
            inner_path[:MAX_TEXT],
            on_disconnect,
            reads_to_the_end=is_litserve and on_disconnect == "wait",
            id_headers=id_headers(path),
        )
