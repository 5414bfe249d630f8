"""Adds our waiters to the engine's own figures of its load, in place.

Routers and autoscalers read those, and each treats a second series of the same name in its own
way. So a new series or label would not reach them all.
"""

import re
from collections.abc import Awaitable, Callable, Iterable
from typing import NamedTuple

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..gate.ticket import Ticket
from ..telemetry.log import Log
from .server_state import Waiting

_LABEL = re.compile(rb'(\w+)="((?:[^"\\]|\\.)*)"')


class Gauge(NamedTuple):
    """One that counts the engine's waiting requests."""

    name: bytes
    rank_label: bytes  # tells the data-parallel engines apart
    only_where: tuple[bytes, bytes] = (b"", b"")  # a label and its value; an absent one is empty


def waiting_of(tickets: Iterable[Ticket]) -> Waiting:
    sequences = prompt_tokens = 0.0
    for ticket in tickets:
        sequences += max(1, ticket.size.choices, ticket.size.prompts)
        prompt_tokens += ticket.cost.prompt
    # A client may ask for any number of choices, and the engine has yet to refuse it.
    return Waiting(round(min(sequences, 2**40)), round(min(prompt_tokens, 2**40)))


def part_of(total: int, rank: int, ranks: int) -> int:
    """A waiter has no data-parallel engine yet, so each gets an even part."""
    return total // ranks + (rank < total % ranks)


def add_to_gauge(page: bytes, gauge: Gauge, waiting: int) -> bytes:
    series = re.compile(rb"^(%b(?:\{.*\})? )(\S+)" % re.escape(gauge.name), re.MULTILINE)

    def rank_of(found: re.Match[bytes]) -> bytes | None:
        labels, (label, value) = dict(_LABEL.findall(found[1])), gauge.only_where
        return labels.get(gauge.rank_label, b"") if labels.get(label, b"") == value else None

    ranks = sorted({rank for rank in map(rank_of, series.finditer(page)) if rank is not None})

    def added(found: re.Match[bytes]) -> bytes:
        if (rank := rank_of(found)) is None:
            return found[0]
        value = float(found[2]) + part_of(waiting, ranks.index(rank), len(ranks))
        return b"%b%a" % (found[1], value)

    return series.sub(added, page)


def rewriting(
    app: ASGIApp, media_type: str, change: Callable[[bytes], Awaitable[bytes]]
) -> ASGIApp:
    """The app, with the whole body of a 200 of that type passed through `change`."""

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        start: Message | None = None
        chunks: list[bytes] = []

        async def gathering_send(message: Message) -> None:
            nonlocal start
            if message["type"] == "http.response.start":
                message = {**message, "headers": [(k.lower(), v) for k, v in message["headers"]]}
                kind = Headers(scope=message).get("content-type", "")
                if message["status"] == 200 and kind.startswith(media_type):
                    start = message
            if start is None:
                await send(message)
            elif message is not start:
                chunks.append(message.get("body", b""))
                if not message.get("more_body"):
                    body = await change(b"".join(chunks))
                    MutableHeaders(scope=start)["content-length"] = str(len(body))
                    await send(start)
                    await send({**message, "body": body})

        # Without these a page is uncompressed and has no end marker, so it can be added to.
        headers = [h for h in scope["headers"] if h[0] not in (b"accept", b"accept-encoding")]
        await app({**scope, "headers": headers}, receive, gathering_send)

    return serve


def with_our_metrics(app: ASGIApp, ours: Callable[[], Awaitable[bytes]], log: Log) -> ASGIApp:
    """The registries cannot be joined: with several processes, each is made afresh from files."""

    async def add_ours(page: bytes) -> bytes:
        try:
            return page + await ours()
        except Exception as error:
            log.warn("status_failed", "Our metrics are not on the engine's page.", error)
            return page

    return rewriting(app, "text/plain", add_ours)
