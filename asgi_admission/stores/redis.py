"""Limits shared through Redis or Valkey. Each call is one run of `redis.lua`."""

import contextlib
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib import resources
from typing import Any

from redis import ConnectionPool, Redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry
from redis.sentinel import Sentinel, SentinelConnectionPool

from .base import (
    FORMAT,
    PLACE_SECONDS,
    Census,
    Change,
    ClassLimits,
    Decision,
    Forgotten,
    Membership,
    PoolLimits,
    Receipt,
    SharedClaim,
    Store,
    digest,
)

PREFIX = f"{{asgi-admission}}:{FORMAT}:"
_SCRIPT = resources.files(__package__).joinpath("redis.lua").read_bytes()
_PING_SECONDS = 2.0

SentinelGroup = tuple[list[tuple[str, int]], str]  # the sentinels, and the name of their service


class RedisStore(Store):
    name = "redis"

    def __init__(
        self, url: str, membership: Membership, group: SentinelGroup | None = None
    ) -> None:
        super().__init__(membership)
        self._connections, self._to_sentinels = _connections(url, membership.timeout, group)
        primary = self._connections
        # Made now, though not connected, because that is what checks the URL's options.
        self._listener: Any = primary.connection_class(**primary.connection_kwargs)
        self._script: Any = Redis(connection_pool=primary).register_script(_SCRIPT)
        self._pool_line = f"pool:{digest(membership.pool)}"
        self._epoch = 0
        self._held: set[str] = set()

    def join(self, held: Sequence[SharedClaim]) -> None:
        self._epoch += 1
        self._held = set()
        self._run("join", register=self._encoded(held))
        self._held = set(_ids(held))

    def settle(self, change: Change) -> Receipt:
        released = _ids(change.release)
        self._held.difference_update(released)
        limits = change.limits
        decided, retry_ms = self._run(
            "settle",
            refunds=[self._quota(*refund) for refund in change.refunds],
            release=released,
            register=self._encoded(change.register),
            keep=[self._line(*line) for line in change.keep],
            ask=self._encoded(change.ask, limits),
            permits=limits.permits,
            tokens=limits.tokens,
            reserved={
                self._line("class", name): each.reserved
                for name, each in limits.classes.items()
                if each.reserved
            },
        )
        replies = iter(decided)
        decisions: list[Decision] = [
            next(replies).decode() if claim.permits else "granted" for claim in change.ask
        ]
        outcomes = list(zip(change.ask, decisions, strict=True))
        self._held.update(_ids(change.register))
        self._held.update(_ids(claim for claim, decision in outcomes if decision == "granted"))
        return Receipt(decisions, None if retry_ms is None else retry_ms / 1000)

    def beat(
        self, held: Sequence[SharedClaim], note: bytes, report: bytes | None
    ) -> Sequence[bytes]:
        # A permit is lost only if it was ours before the call and still is: a `settle` beside
        # this one may register or release it meanwhile.
        ours = self._held.intersection(_ids(held))
        posts = [note] if report is None else [note, report]
        missing, notes = self._run("beat", *posts, renew=_ids(held))
        if any(id in ours and id in self._held for id in map(bytes.decode, missing)):
            raise Forgotten("the claim of a running request has expired")
        return list(notes)

    def charge(self, tenant: str, tokens: int, per_minute: int) -> tuple[bool, float]:
        granted, level = self._run("charge", quota=self._quota(tenant, tokens, per_minute))
        return bool(granted), float(level)

    def agree_on_secret(self, proposal: bytes) -> bytes:
        return bytes(self._run("secret", proposal))

    def census(self) -> Census:
        permits, tokens, reports = self._run("census")
        return Census(permits, sum(map(int, tokens)), reports)

    def _wakeups(self) -> Iterator[None]:
        listener = self._listener
        try:
            listener.connect()  # under Sentinel, only this looks for the present primary
            listener.send_command("SUBSCRIBE", f"{PREFIX}wake:{self.membership.process}")
            while (kind := listener.read_response()[0]) and not self._closed.is_set():
                if kind != b"pong":
                    yield
                # A silent network looks like an idle channel, until a ping goes unanswered.
                if not listener.can_read(_PING_SECONDS):
                    listener.send_command("PING")
        finally:
            listener.disconnect()

    def _leave(self) -> None:
        if self._epoch:
            with contextlib.suppress(Exception):
                self._run("leave")
        for connections in (self._connections, *self._to_sentinels):
            connections.disconnect()

    def _line(self, kind: str, name: str) -> str:
        if kind == "tenant":
            return f"tenant:{digest(name)}"
        return f"{self._pool_line}:class:{digest(name)}" if kind == "class" else self._pool_line

    def _quota(self, tenant: str, tokens: int, per_minute: int) -> dict[str, object]:
        return {"tenant": self._line("tenant", tenant), "tokens": tokens, "size": per_minute}

    def _encoded(
        self, claims: Iterable[SharedClaim], limits: PoolLimits | None = None
    ) -> list[dict[str, object]]:
        classes = limits.classes if limits else {}
        return [
            _without_none(
                {
                    "id": claim.id,
                    "tenant": self._line("tenant", claim.tenant),
                    "class": self._line("class", claim.request_class),
                    "permits": claim.permits,
                    "tokens": str(claim.tokens),  # as text, which Lua stores without rounding
                    "tenant_cap": claim.tenant_cap,
                    "class_cap": classes.get(claim.request_class, ClassLimits()).cap,
                }
            )
            for claim in claims
            if claim.permits
        ]

    def _run(self, name: str, *posts: bytes, **details: object) -> Any:
        call = {
            "name": name,
            "process": self.membership.process,
            "epoch": self._epoch,
            "pool": self._pool_line,
            "ttl": math.ceil(self.membership.ttl * 1000),
            "place": math.ceil(PLACE_SECONDS * 1000),
            **details,
        }
        reply = self._script([PREFIX], [json.dumps(_without_none(call)), *posts])
        if reply is None:
            raise Forgotten("Redis does not know this process")
        return reply


def _connections(
    url: str, timeout: float, group: SentinelGroup | None
) -> tuple[ConnectionPool, list[ConnectionPool]]:
    """Those to the primary, and those to each sentinel."""
    read_options: Callable[[str], Any] = parse_url
    # The URL's options cannot override these: a retry or a longer wait would break the deadline.
    fixed: dict[str, Any] = {
        "socket_timeout": timeout,
        "socket_connect_timeout": timeout,
        "retry": Retry(NoBackoff(), 0),
        "health_check_interval": 0,
        "decode_responses": False,
        "protocol": 2,
    }
    options = {**read_options(url), **fixed, "retry_on_timeout": False, "retry_on_error": []}
    if group is None:
        return ConnectionPool(**options), []
    if "ssl" in options:  # redis-py would take any text for yes, and leave the sentinels in clear
        raise ValueError("ssl")
    del options["host"]
    login = {name: options.pop(f"sentinel_{name}", None) for name in ("username", "password")}
    addresses, service = group
    sentinel = Sentinel(addresses, sentinel_kwargs={**login, **fixed})
    to_sentinels = [client.connection_pool for client in sentinel.sentinels]
    connections: Callable[..., ConnectionPool] = SentinelConnectionPool
    return connections(service, sentinel, **options), to_sentinels


def _ids(claims: Iterable[SharedClaim]) -> list[str]:
    return [claim.id for claim in claims if claim.permits]


def _without_none(fields: dict[str, Any]) -> dict[str, Any]:
    """JSON's null is true in Lua."""
    return {key: value for key, value in fields.items() if value is not None}
