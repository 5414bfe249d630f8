"""The routes. Those that change anything exist only with `ADMIN_TOKEN`."""

import asyncio
import functools
import hashlib
import hmac
import importlib
import math
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import anyio
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..config.routes import route_path
from ..config.settings import Settings
from ..gate.rules import DEFAULT
from ..gate.ticket import Ticket
from ..host.concurrency import off_the_loop
from ..protocols.refusal import refusal
from ..telemetry.record import MAX_TEXT
from .commands import Commands
from .leases import LeaseBody, NewLease, Renewal, read_body
from .status import StatusReader, as_json

Endpoint = Callable[[Request], Awaitable[Response]]

_MAX_BODY = 4096
_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class _Problem(Exception):
    def __init__(self, status: int, code: str, message: str, headers: Mapping[str, str] = {}):
        body = {"error": {"type": "invalid_request_error", "code": code, "message": message}}
        self.response = _json(body, status, headers)


class Admin:
    def __init__(self, status: StatusReader, commands: Commands) -> None:
        settings = status.services.settings
        self._status, self._commands = status, commands
        self._engine_progress, self._engine_progressed_at = 0, -math.inf
        self._inner: Callable[[], list[Admin]] = list
        self._token = settings.admin_token and _digest(settings.admin_token.get_secret_value())
        self._open: dict[str, Endpoint] = {
            "/status": self._show_status,
            "/ready": self._show_readiness,
            "/live": self._show_liveness,
            "/metrics": self._show_metrics,
        }
        self._guarded: dict[str, dict[str, Endpoint]] = {
            "/drain": {"POST": self._drain, "DELETE": self._drain},
            "/pause": {"POST": self._pause, "DELETE": self._pause},
            "/requests": {"DELETE": self._cancel_tenant},
            "/requests/{id}": {"DELETE": self._cancel_request},
            "/leases": {"POST": self._take_lease},
            "/leases/{id}": {"PUT": self._renew_lease, "DELETE": self._release_lease},
        }
        self._prefix = settings.admin_prefix.rstrip("/")
        self._metrics: Any = None

    def include(self, inner: "Callable[[], list[Admin]]") -> None:
        """Those of other middlewares on the same app, whose routes ours would hide."""
        self._inner = inner
        self._status.inner = lambda: [admin._status for admin in inner()]

    @property
    def _all(self) -> "list[Admin]":
        return [self, *self._inner()]

    @property
    def _settings(self) -> Settings:
        return self._status.services.settings

    def route_of(self, scope: Scope) -> str | None:
        """Any other path under the prefix is the app's."""
        path = route_path(scope)
        if not path.startswith(self._prefix + "/"):
            return None
        route = re.sub(
            r"^/(leases(?=/[^/]+$)|requests)/.+", r"/\1/{id}", path[len(self._prefix) :].rstrip("/")
        )
        return route if route in self._open or route in self._guarded else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            response = await self._handler(self.route_of(scope) or "", request)(request)
        except _Problem as problem:
            response = problem.response
        except ClientDisconnect:
            response = Response(status_code=499)
        await response(scope, receive, send)

    async def metrics(self) -> bytes:
        if self._metrics is None:  # the import takes tens of milliseconds
            load = functools.partial(importlib.import_module, ".metrics", __package__)
            self._metrics = await off_the_loop("import", load)
        text: bytes = self._metrics.Scrape(self._status, await self._status.pool()).text()
        return text

    def _handler(self, route: str, request: Request) -> Endpoint:
        if route in self._open:
            handlers = dict.fromkeys(("GET", "HEAD"), self._open[route])
        elif self._token is None:
            raise _Problem(404, "not_found", "This route is off without ADMISSION_ADMIN_TOKEN.")
        elif self._is_authorized(request):
            handlers = self._guarded[route]
        else:
            challenge = {"www-authenticate": "Bearer"}
            raise _Problem(401, "unauthorized", "This route needs the admin token.", challenge)
        if request.method not in handlers:
            allowed = ", ".join(handlers)
            raise _Problem(405, "method_not_allowed", f"It takes {allowed}.", {"allow": allowed})
        return handlers[request.method]

    def _is_authorized(self, request: Request) -> bool:
        scheme, _, token = request.headers.get("authorization", "").strip().partition(" ")
        # Digests are of one length, so the time taken does not give the token's away either.
        matches = hmac.compare_digest(_digest(token.strip()), self._token or b"")
        return matches and scheme.lower() == "bearer"

    async def _show_status(self, request: Request) -> Response:
        if self._is_authorized(request):
            return _json(self._status.details(await self._status.pool(with_details=True)))
        return _json(self._status.summary(await self._status.pool()))

    async def _show_readiness(self, request: Request) -> Response:
        is_ready = not (self._status.is_draining or self._status.services.engine.is_dead)
        return _json({"ready": is_ready}, 200 if is_ready else 503)

    async def _show_liveness(self, request: Request) -> Response:
        reason = next(filter(None, (each._why_not_live() for each in self._all)), None)
        return _json({"live": reason is None, "reason": reason}, 503 if reason else 200)

    def _why_not_live(self) -> str | None:
        services, now = self._status.services, self._status.services.now()
        if services.engine.is_dead and not services.engine.engine.is_apart:
            return "engine_dead"
        progress = services.engine.progress()
        is_resting = services.engine.is_asleep or services.engine.engine.is_paused()
        if progress != self._engine_progress or is_resting:
            self._engine_progress, self._engine_progressed_at = progress, now
        requests, past = list(services.live.requests), services.live.progress
        times = (past.last_at, self._engine_progressed_at, *(r.progressed_at for r in requests))
        if now - max(times) < (limit := services.settings.stall_warning):
            return None
        is_stuck = past.has_been_silent(limit, now) or any(r.is_stuck(now) for r in requests)
        return "stalled" if is_stuck else None

    async def _show_metrics(self, request: Request) -> Response:
        return Response(await self.metrics(), headers={"content-type": _METRICS_TYPE})

    async def _drain(self, request: Request) -> Response:
        for each in self._all:
            await each._commands.set_draining(request.method == "POST")
        return _json(self._status.summary(await self._status.pool()))

    async def _pause(self, request: Request) -> Response:
        kind, name = self._named(request, "class", "tenant")
        gates = [each for each in self._all if name in (DEFAULT, *each._settings.classes)]
        if kind == "class" and not gates and request.method == "POST":
            raise _Problem(404, "not_found", "No class has that name.")
        for each in gates if kind == "class" and request.method == "POST" else self._all:
            await each._commands.set_paused((kind, name), request.method == "POST")
        return _json({kind: name, "paused": request.method == "POST"})

    async def _cancel_tenant(self, request: Request) -> Response:
        return await self._cancel(None, self._named(request, "tenant")[1])

    async def _cancel_request(self, request: Request) -> Response:
        request_id = route_path(request.scope).removeprefix(f"{self._prefix}/requests/")
        return await self._cancel(request_id, None)

    async def _cancel(self, request_id: str | None, tenant: str | None) -> Response:
        count = sum([await each._commands.cancel(request_id, tenant) for each in self._all])
        link = self._status.link
        # Other workers do theirs within a moment, and do not say how many those were.
        is_passed_on = link is not None and link.processes > 1 and not (request_id and count)
        if request_id and not (count or is_passed_on):
            raise _Problem(404, "not_found", "No such request is under way.")
        return _json({"cancelled": count}, 202 if is_passed_on else 200)

    def _named(self, request: Request, *kinds: str) -> tuple[str, str]:
        given = [(kind, name.strip()) for kind, name in request.query_params.multi_items()]
        if len(given) != 1 or given[0][0] not in kinds or not 0 < len(given[0][1]) <= MAX_TEXT:
            wanted = " or ".join(f"?{kind}=NAME" for kind in kinds)
            raise _Problem(400, "bad_request", f"It takes {wanted}, once.")
        kind, name = given[0][0], given[0][1].lower()
        return kind, self._status.services.classifier.tenant_of(name) if kind == "tenant" else name

    async def _take_lease(self, request: Request) -> Response:
        leases = self._status.leases
        asked = await self._body(request, NewLease)
        if leases is None:
            raise _Problem(409, "memory_off", "A lease needs ADMISSION_MEMORY or a memory_monitor.")
        ticket = Ticket(declared_memory=asked.memory, lease=asked.name)
        taking = asyncio.ensure_future(leases.take(ticket, asked.ttl, asked.wait))
        leaving = asyncio.ensure_future(_disconnect(request.receive))
        try:
            await asyncio.wait([taking, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            gave_up = taking.cancel()
        if gave_up:
            raise ClientDisconnect
        if (lease := taking.result()) is None:
            refused = refusal(ticket.refusal or "", "", self._settings.reject_status, 0)
            return Response(refused.body, refused.status, refused.headers)
        await self._commands.swap_notes()
        return _json(lease, 201)

    async def _renew_lease(self, request: Request) -> Response:
        asked = await self._body(request, Renewal)
        if lease := await self._commands.renew(_lease_id(request), asked.ttl):
            return _json(lease)
        raise _no_such_lease()

    async def _release_lease(self, request: Request) -> Response:
        if await self._commands.release(_lease_id(request)):
            return Response(status_code=204)
        raise _no_such_lease()

    async def _body(self, request: Request, shape: type[LeaseBody]) -> LeaseBody:
        body = b""
        with anyio.move_on_after(self._settings.body_timeout) as reading:
            async for chunk in request.stream():
                if len(body := body + chunk) > _MAX_BODY:
                    raise _Problem(413, "body_too_large", f"The body is over {_MAX_BODY} bytes.")
        if reading.cancelled_caught:
            raise _Problem(408, "body_timeout", "The body stopped arriving.")
        try:
            return read_body(body, shape)
        except ValueError as error:
            raise _Problem(400, "bad_request", str(error)) from None


async def _disconnect(receive: Receive) -> None:
    if (await receive())["type"] != "http.disconnect":
        await asyncio.Event().wait()  # a test double that repeats the body


def _lease_id(request: Request) -> str:
    return str(request.scope["path"].rstrip("/").rpartition("/")[2])


def _no_such_lease() -> _Problem:
    return _Problem(404, "not_found", "No such lease: it was released, or it has expired.")


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()


def _json(value: object, status: int = 200, headers: Mapping[str, str] = {}) -> Response:
    headers = {"cache-control": "no-store", **headers}
    return Response(as_json(value), status, headers, "application/json")
