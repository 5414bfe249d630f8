"""The `send` that the app is given. Our own answers go through it too.

A generator that is cancelled while its chunk is being sent stays parked at `yield`, and its
`finally`, where engines abort, waits for the garbage collector. So when the client is lost, a
blocked send returns first, and the app's cancel lands in the generator's own next `await`.
"""

import asyncio
import math
from collections.abc import Callable
from typing import Any

import anyio
from msgspec import Struct, field
from starlette.requests import ClientDisconnect
from starlette.types import Message, Send

from ..host.app_run import AppRun
from ..host.concurrency import Clock, Interrupts, cancels_of, ignore
from ..host.frames import generator_being_sent
from .account import Account
from .closing import annotate_span
from .context import current
from .headers import read_headers
from .live import Beat, Live
from .response import Response, is_last
from .state import Actions, Lifecycle

_DROPS_BEFORE_A_CANCEL = 3  # a clean-up may send a last word or two
_LONG_SILENCE = 0.02
_HOGGING_SECONDS = 0.01
_TURNS_TO_HEAR_A_DISCONNECT = 12


class ClientGone(ConnectionResetError):
    """What our `send` raises to an app whose client has left, or has stopped reading."""


def is_client_gone(error: BaseException | None) -> bool:
    """Also as Starlette and task groups pass it on."""
    if isinstance(error, ClientDisconnect):
        return is_client_gone(error.__context__)
    inner = getattr(error, "exceptions", None)
    return all(map(is_client_gone, inner)) if inner else isinstance(error, ClientGone)


class Sender(Struct, eq=False):
    server_send: Send
    _loop: asyncio.AbstractEventLoop
    _now: Clock
    _live: Live
    _beat: Beat
    _life: Lifecycle
    _account: Account
    _response: Response
    act: Callable[[Actions], None]
    on_start: Callable[[Message], None]
    run: AppRun | None = None
    server_raises: bool = False  # for a client that has left, as from ASGI 2.4 on
    is_muted: bool = False
    has_begun: bool = False  # the response's start has been passed on
    has_begun_for_nobody: bool = False  # the same under OBSERVE, after its client had left
    sending_since: dict[Any, float] = {}  # by task, in the client's time
    _interrupts: Interrupts = field(default_factory=Interrupts)
    _look_up_at: float = 0
    _turn: int = -1
    _overdue_drops: int = 0

    async def send(self, message: Message) -> None:
        now, response = self._now(), self._response
        if (body := message.get("body")) is not None and message.get("more_body"):
            response.note_chunk(body, now)
        elif message["type"] == "http.response.start":
            return await self._send_start(message, now)
        elif is_last(message):
            return await self._send_last(message, now)
        if self.is_muted:
            await self._drop(message, now)
        else:
            response.silent_since = response.silent_since and now
            if not await self.forward(message, now):
                await self._lose_client(message)
            elif body:
                response.bytes_sent += len(body)
        if now > self._look_up_at:
            await self._let_others_run()
        return None

    async def forward(self, message: Message, now: float) -> bool:
        """Whether the server took it."""
        task = asyncio.current_task(self._loop)
        self.sending_since[task] = now - self._live.blocked
        try:
            await self.server_send(message)
        except BaseException as error:
            was_ours = self._interrupts.take_back(task)
            if _means_closed(error) or (was_ours and isinstance(error, asyncio.CancelledError)):
                return False
            raise
        finally:
            del self.sending_since[task]
        if self._interrupts:
            self._interrupts.take_back(task)
        return True

    def let_go(self) -> None:
        self.mute()
        self.act = self.on_start = ignore

    def mute(self) -> None:
        self.is_muted = True
        if self._life.on_disconnect != "observe":
            for task in self.sending_since:
                self._interrupts.interrupt(task, cancels_of(task))

    async def _send_start(self, message: Message, now: float) -> None:
        account, life, response = self._account, self._life, self._response
        # If it has blocked the loop, clients may have left unheard.
        if now - (response.silent_since or now) > _LONG_SILENCE and self._beat.is_late(now):
            await _hear_disconnects()
        message = {**message, "headers": list(message.get("headers", ()))}
        given = read_headers(message["headers"])
        response.note_start(message["status"], given, account.ticket.size.choices, now)
        if self.is_muted:
            await self._drop(message, now)
            return
        message["headers"] = account.with_own_headers(message["headers"], given)
        self.has_begun = True
        self.on_start(message)
        if life.state == "RUNNING":
            response.silent_since = now
            if response.length is None:
                life.stream_began()
        if await self.forward(message, now):
            account.status = message["status"]
        else:
            await self._lose_client(message)

    async def _send_last(self, message: Message, now: float) -> None:
        account, life, response = self._account, self._life, self._response
        had_all = response.has_ended()
        size = response.note_last(message, now)
        if response is not account.response:
            return  # of a call that was preempted
        self.act(life.last_chunk())
        if account.span is not None:
            annotate_span(account)
        if was_sent := not self.is_muted and await self._forward_last(message, now):
            response.bytes_sent += size
        elif not self.is_muted:
            self.act(life.client_lost(had_all))
        if life.state == "FINISHING":
            account.ended_at = self._now()
        self.act(life.last_chunk_sent())
        if not was_sent:
            await self._do_as_the_server(message)

    async def _forward_last(self, message: Message, now: float) -> bool:
        # From within this send, uvicorn starts the connection's next request, in this context.
        request = self._account.request
        token = current.set(request.outer if request else current.get())
        try:
            if self._life.phase == "streaming":
                # Servers report the end as a disconnect, and Starlette takes that for a real one.
                with anyio.CancelScope(shield=True):
                    return await self.forward(message, now)
            return await self.forward(message, now)
        finally:
            current.reset(token)

    # With nobody to read it

    async def _lose_client(self, message: Message) -> None:
        self.act(self._life.client_lost(self._response.has_ended()))
        await self._do_as_the_server(message)

    async def _drop(self, message: Message, now: float) -> None:
        account, life, response = self._account, self._life, self._response
        grace = account.services.settings.disconnect_grace
        grace_is_over = now - (account.left_at or now) > grace
        self.act(life.output_dropped(response.has_ended(), grace_is_over))
        await self._do_as_the_server(message)
        if self.run is None or life.on_disconnect == "observe":
            return
        # Starlette cancels a stream by itself, also where we would not.
        is_cancelled = grace_is_over and anyio.current_effective_deadline() == -math.inf
        if self.run.is_overdue or is_cancelled:
            await self._let_the_cancel_land(self.run)
        elif grace_is_over and life.on_disconnect == "auto":
            # A reply that only begins now has its grace too: a background task may follow it.
            goes_on = now - (response.started_at or now) > grace and not response.is_whole
            if goes_on and message.get("more_body"):
                self._raise_to_the_app()

    async def _do_as_the_server(self, message: Message) -> None:
        if self.run is not None and self._account.left_at is not None:
            if self._life.on_disconnect == "observe":
                await self.server_send(message)
                self.has_begun_for_nobody = True
            elif self.server_raises:
                self._raise_to_the_app()

    def _raise_to_the_app(self) -> None:
        # A WSGI thread would block for ever, with its permit, once nobody takes its output.
        if (request := self._account.request) and not request.holds.has_wsgi_thread:
            raise ClientGone

    async def _let_the_cancel_land(self, run: AppRun) -> None:
        """A generator that never awaits gives it nowhere to land but here, outside of it."""
        self._overdue_drops += 1
        if self._overdue_drops % _DROPS_BEFORE_A_CANCEL:
            return
        may_close = run.is_overdue or self._life.on_disconnect != "auto"
        if may_close and (generator := generator_being_sent()):
            with anyio.CancelScope(shield=True):
                await generator.aclose()
        else:
            if run.is_overdue:
                run.cancel()
            await anyio.lowlevel.checkpoint()

    async def _let_others_run(self) -> None:
        """If the loop has not turned since the last look. `send()` seldom yields, and in a loop
        of blocking steps nothing else could turn the flag."""
        turns = self._live.turns
        if self._turn == turns.current(self._loop):
            await _hear_disconnects()
        # From now, or the time that others have just taken would count as this stream's.
        self._look_up_at = self._now() + _HOGGING_SECONDS
        self._turn = turns.current(self._loop)


async def _hear_disconnects() -> None:
    with anyio.CancelScope(shield=True):
        for _ in range(_TURNS_TO_HEAR_A_DISCONNECT):
            await asyncio.sleep(0)


def _means_closed(error: BaseException) -> bool:
    # The second is how uvloop reports a closed socket.
    return isinstance(error, OSError) or (
        isinstance(error, RuntimeError) and "handler is closed" in str(error)
    )
