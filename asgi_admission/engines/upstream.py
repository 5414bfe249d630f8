"""The server behind the proxy, as an engine: the way to it, what it is, and whether it is up."""

import asyncio
import contextlib
import errno
import math
import os
from collections.abc import AsyncIterator, Callable
from contextvars import Context
from typing import Annotated, NamedTuple

import aiohttp
import msgspec
from prometheus_client.parser import text_string_to_metric_families
from starlette.types import Message, Scope
from yarl import URL

from ..config.routes import WELL_KNOWN_INFERENCE
from ..telemetry.log import Log
from . import sglang
from .base import Capacity, Engine
from .hooks import Faults, now
from .load import Gauge
from .vllm import VLLM

LOOK_EVERY = 1.0
_ASK_EVERY = 60.0  # a restart can fit between two looks
_ASK_AGAIN = 5.0  # after no answer
_PATIENCE = 5.0
_LONGEST_HEADER = 1 << 20
_OF_LLAMA_CPP = (
    *("/completion", "/completions", "/responses", "/infill", "/predict"),
    *("/embedding", "/embeddings", "/reranking", "/v1/reranking"),
)
_NEEDS_A_KEY = "llama.cpp tells its slots only for a key. Give the proxy LLAMA_API_KEY too."
_NOT_THAT_KIND = (msgspec.DecodeError, ValueError, LookupError, TypeError, RecursionError)


class _Told(NamedTuple):
    name: str
    version: str | None = None
    capacity: Capacity | None = None
    warning: str | None = None

    def summary(self) -> str:
        capacity = self.capacity or Capacity(0)
        facts = (
            self.name != Upstream.name and f"is {self.name}",
            capacity.share and f"runs {capacity.share} requests at once",
            capacity.prefix_cache_tokens and f"caches {capacity.prefix_cache_tokens} tokens",
        )
        return f"It {', '.join(map(str, filter(None, facts))) or 'tells no size'}."


class Upstream(Engine):
    name = "upstream"
    is_apart = True
    # Of all kinds, since it may not be up yet to say which it is.
    routes = tuple(
        dict.fromkeys(
            (
                *WELL_KNOWN_INFERENCE,
                *VLLM.routes,
                *sglang.inference_routes({}),
                *(f"POST {path}" for path in _OF_LLAMA_CPP),
            )
        )
    )
    waiting_gauges = (
        *VLLM.waiting_gauges,
        *sglang.SGLang.waiting_gauges,
        Gauge(b"llamacpp:requests_deferred", b""),
    )
    session: aiohttp.ClientSession
    _log: Log

    def __init__(self, url: URL) -> None:
        super().__init__()
        self.address = str(url.with_user(None)).rstrip("/")  # as it may be shown
        self._url = url
        self._told = _Told(self.name)
        self._is_down = False
        self._ask_at = -math.inf
        self._looking: asyncio.Task[None] | None = None
        self._on_change: Callable[[Capacity | None], None] | None = None

    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        # A server can close a kept connection just as a request goes out, and none is sent twice.
        self._connector = aiohttp.TCPConnector(limit=0, force_close=True)
        self.session = aiohttp.ClientSession(
            connector=self._connector,
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=None),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("accept", "accept-encoding", "content-type", "user-agent"),
            max_field_size=_LONGEST_HEADER,
            middlewares=(_only_once,),
        )
        watching = asyncio.create_task(self._keep_looking())
        async with self.session:
            try:
                yield
            finally:
                tasks = [task for task in (watching, self._looking) if task and task.cancel()]
                await asyncio.gather(*tasks, return_exceptions=True)

    def url_of(self, raw_path: bytes, query: bytes = b"") -> URL:
        """Built from parts, so that no path can name another host."""
        return URL.build(
            scheme=self._url.scheme,
            authority=self._url.raw_authority,
            path=self._url.raw_path.rstrip("/") + raw_path.decode(errors="replace"),
            query_string=query.decode(errors="replace"),
            encoded=True,
        )

    def check(self) -> "asyncio.Future[None]":
        """After a failure: it may be down, or have come back as another."""
        self._ask_at = min(self._ask_at, now() + LOOK_EVERY)
        return self._look_now()

    # As an engine

    def hook_jobs(self, faults: Faults) -> None:
        """It has none: to close a request's connection is all that can be done to stop it."""
        self._log = faults.log

    async def capacity(self) -> Capacity | None:
        await self._look_now()
        return self._told.capacity

    def hook_restarts(self, note: Callable[[Capacity | None], None]) -> None:
        self._on_change = note

    def is_dead(self) -> bool:
        return self._is_down

    async def own_refusal(self, scope: Scope) -> list[Message]:
        """None is known, but nobody is to be refused for an outage that is over."""
        if self._is_down:
            await self._look_now()
        return []

    # Looking

    async def _keep_looking(self) -> None:
        while True:
            await asyncio.sleep(LOOK_EVERY)
            if self._on_change is not None:
                await self._look_now()

    def _look_now(self) -> "asyncio.Future[None]":
        if self._looking is None or self._looking.done():
            self._looking = Context().run(asyncio.create_task, self._look())
        return asyncio.shield(self._looking)

    async def _look(self) -> None:
        """It is up if it takes a connection. A busy server may be slow to answer a request, and
        would log each."""
        told = self._told
        try:
            connecting = asyncio.open_connection(self._url.raw_host, self._url.port)
            _, writer = await asyncio.wait_for(connecting, _PATIENCE)
            writer.close()
            if self._is_down or now() >= self._ask_at:
                self._ask_at = now() + _ASK_AGAIN
                with contextlib.suppress(_NoAnswer):
                    told = await self._identify()
                    self._ask_at = now() + _ASK_EVERY
        except (OSError, asyncio.TimeoutError) as error:
            if getattr(error, "errno", None) != errno.EMFILE:  # that is our own trouble
                self._went_down(error)
            return
        was_down, has_changed = self._is_down, told != self._told
        self._is_down, self._told = False, told
        self.name, self.version = told.name, told.version
        if told.warning:
            self._log.warn("engine_hook_missing", told.warning)
        if self._on_change is not None and (was_down or has_changed):
            self._on_change(told.capacity)
            self._log.warn_again("upstream_recovered", f"{self.address} is up. {told.summary()}")

    def _went_down(self, error: Exception) -> None:
        self._connector.clear_dns_cache()  # a container comes back with another address
        if not self._is_down:
            self._is_down = True
            message = f"{self.address} is not up ({_cause(error)}), so requests are refused."
            self._log.warn_again("upstream_unavailable", message)

    # Asking what it is, and how much it can run and cache

    async def _identify(self) -> _Told:
        for ask in (self._as_llama_cpp, self._as_vllm, self._as_sglang, self._as_ollama):
            with contextlib.suppress(*_NOT_THAT_KIND):
                return await ask()
        return _Told(Upstream.name)

    async def _as_llama_cpp(self) -> _Told:
        status, server, body = await self._get("/props")
        if server == "llama.cpp":
            keys = os.environ.get("LLAMA_API_KEY")  # the server's own variable
            if status == 401 and keys:
                status, _, body = await self._get("/props", keys.split(",")[0].strip())
            if status == 503:
                raise OSError("it is loading its model")
            if status == 401:
                return _Told("llama.cpp", warning=_NEEDS_A_KEY)
        props = msgspec.json.decode(body)
        # It does not tell whether the slots share one context, nor what it keeps in host memory.
        # The mirror learns that from the cached tokens in its replies.
        slots = _count(props["total_slots"])
        tokens = slots * _count(props["default_generation_settings"]["n_ctx"])
        version = msgspec.convert(props.get("build_info"), str | None)
        return _Told("llama.cpp", version, Capacity(slots, prefix_cache_tokens=tokens))

    async def _as_vllm(self) -> _Told:
        """Its metrics have the cache, with a series for each engine, but not the batch's size."""
        lines = (await self._get("/metrics"))[2].decode().splitlines()
        series = [line for line in lines if line.startswith("vllm:cache_config_info{")]
        labels = list(text_string_to_metric_families(series[0]))[-1].samples[0].labels
        try:
            tokens, block = _count(labels["kv_cache_size_tokens"]), _count(labels["block_size"])
            cached = tokens if labels["enable_prefix_caching"].lower() == "true" else None
        except _NOT_THAT_KIND:
            return _Told("vllm")
        capacity = Capacity(
            0, len(series), kv_cache_tokens=tokens, prefix_cache_tokens=cached, cache_block=block
        )
        return _Told("vllm", capacity=capacity)

    async def _as_sglang(self) -> _Told:
        ranks = msgspec.json.decode((await self._get("/v1/loads"))[2])["loads"]
        seats = _count(ranks[0]["max_running_requests"])
        tokens = _count(ranks[0]["max_total_num_tokens"])
        capacity = Capacity(seats, len(ranks), kv_cache_tokens=tokens, prefix_cache_tokens=tokens)
        return _Told("sglang", capacity=capacity)

    async def _as_ollama(self) -> _Told:
        """It tells no size: that depends on which models are loaded."""
        version = msgspec.json.decode((await self._get("/api/version"))[2])["version"]
        return _Told("ollama", msgspec.convert(version, str))

    async def _get(self, path: str, key: str | None = None) -> tuple[int, str, bytes]:
        """The status, the `Server` header and the body."""
        has_login = self._url.user or self._url.password
        try:
            async with self.session.get(
                self.url_of(path.encode()),
                headers={"authorization": f"Bearer {key}"} if key and not has_login else None,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(total=_PATIENCE),
            ) as reply:
                if reply.status in (502, 504):  # of something between us and it
                    raise _NoAnswer
                return reply.status, reply.headers.get("server", ""), await reply.read()
        except aiohttp.ClientConnectorError as error:  # as for a certificate that is not trusted
            raise OSError(error.errno, str(error)) from error
        except (aiohttp.ClientError, asyncio.TimeoutError) as error:
            raise _NoAnswer from error


class _NoAnswer(Exception):
    pass


async def _only_once(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """After these errors aiohttp would send a GET, PUT or DELETE again."""
    try:
        return await send(request)
    except aiohttp.ClientConnectorError:
        raise
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
        raise aiohttp.ClientConnectionError from error


def _count(value: object) -> int:
    count: int = msgspec.convert(value, Annotated[int, msgspec.Meta(gt=0, lt=2**40)], strict=False)
    return count


def _cause(error: Exception) -> str:
    if isinstance(error, ConnectionRefusedError):  # asyncio's words for it do not say so
        return "connection refused"
    return getattr(error, "strerror", None) or str(error) or "no answer"
