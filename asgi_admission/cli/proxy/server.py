"""Checks the proxy's two addresses, and serves."""

import contextlib
import gc
import socket
import sys

import uvicorn
from starlette.types import ASGIApp
from yarl import URL

from ...middleware import AdmissionMiddleware
from ...telemetry.log import tell_operator
from ..errors import CommandError
from .forward import Forwarder

_THIS_MACHINE = {"localhost", "127.0.0.1", "::1", "0.0.0.0", "::"}
_IDLE_SECONDS = 75  # beyond a balancer's usual 60, so that it never sends on a closing connection
_MOST_FILES = 1 << 16


def serve(text: str, host: str, port: int) -> int:
    url = upstream_url(text)
    if url.port == port and (url.host == host or {url.host, host} <= _THIS_MACHINE):
        raise CommandError("the URL is the proxy's own address. Give the proxy another --port.")
    config = server_config(AdmissionMiddleware(Forwarder(url)))
    _allow_many_sockets()
    with _listen(host, port) as listener:
        shown = URL.build(scheme="http", host=host, port=listener.getsockname()[1])
        tell_operator(f"forwarding {shown} to {url.with_user(None)}")
        server = uvicorn.Server(config)
        gc.freeze()  # else each full collection walks all modules, while every stream stands still
        server.run([listener])
    return 0 if server.started else 2


def server_config(app: ASGIApp) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        http="h11",  # httptools drops the body of a request that offers HTTP/2, as Java's do
        ws="none",
        lifespan="on",
        log_level="warning",
        access_log=False,
        server_header=False,  # the upstream's own are passed on
        date_header=False,
        timeout_keep_alive=_IDLE_SECONDS,
    )


def upstream_url(text: str) -> URL:
    """No error repeats any of the text, which may hold a password."""
    try:
        url = URL(text)
        (url.raw_host or "").encode("idna")  # as a look-up does
    except ValueError:
        raise CommandError("the URL's host or port is not valid.") from None
    if url.scheme not in ("http", "https"):
        raise CommandError("the URL must begin with http:// or https://.")
    if url.query_string or url.fragment or "@" in url.path:
        raise CommandError(
            "the URL can have no ?, # or @ after its host. Percent-encode a password."
        )
    if not url.host or " " in url.host or url.port == 0:
        raise CommandError("the URL's host or port is not valid.")
    login = url.user or "", url.password or ""
    if ":" in login[0] or max("".join(login), default="") > "\xff":
        raise CommandError("the URL's login must be Latin-1 text, with no colon in its name.")
    if url.path.rstrip("/").endswith("/v1"):
        tell_operator("WARNING: the URL ends in /v1, so clients must leave it out of their own.")
    return url if any(login) else url.with_user(None)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise CommandError(f"cannot listen on {host}, port {port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def _allow_many_sockets() -> None:
    """Each waiter has one, and the usual limit of 1,024 is far below MAX_QUEUE."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        most = _MOST_FILES if hard == resource.RLIM_INFINITY else hard
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))
