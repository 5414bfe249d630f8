"""Adds our waiters to the engine's own figures of its load, in place.

Routers and autoscalers read those, and each treats a second series of the same name in its own
way. So a new series or label would not reach them all.
"""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..gate.ticket import Ticket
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


def rewriting(app: ASGIApp, change: Callable[[bytes], bytes]) -> ASGIApp:
    """The app, with the whole body of a 200 passed through `change`."""

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        start: Message | None = None
        chunks: list[bytes] = []

        async def gathering_send(message: Message) -> None:
            nonlocal start
            if message["type"] == "http.response.start" and message["status"] == 200:
                start = message
            elif start is None:
                await send(message)
            else:
                chunks.append(message.get("body", b""))
                if not message.get("more_body"):
                    body = change(b"".join(chunks))
                    headers = MutableHeaders(raw=[(k.lower(), v) for k, v in start["headers"]])
                    headers["content-length"] = str(len(body))
                    await send({**start, "headers": headers.raw})
                    await send({**message, "body": body})

        await app(scope, receive, gathering_send)

    return serve
