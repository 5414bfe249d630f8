"""The `send` that the app is given. Our own answers go through it too.

A generator that is cancelled while its chunk is being sent stays parked at `yield`, and its
`finally`, where engines abort, waits for the garbage collector. So when the client is lost, a
blocked send returns first, and the app's cancel lands in the generator's own next `await`.
"""

import asyncio
import inspect
import math
from collections.abc import Callable
from typing import Any

import anyio
from msgspec import Struct, field
from starlette.types import Message, Send

from ..host.concurrency import Interrupts, cancels_of
from ..protocols.layers import generator_of, is_parked
from ..protocols.refusal import quota_headers
from .context import current
from .headers import sane_id
from .record import Account
from .response import Response, is_last
from .services import Services
from .state import Actions, Lifecycle, State
from .work import AppRun, current_holds

_DROPS_BEFORE_A_CANCEL = 3  # a clean-up may send a last word or two
_LONG_SILENCE = 0.02
_HOGGING_SECONDS = 0.01
_TURNS_TO_HEAR_A_DISCONNECT = 12


class Sender(Struct, eq=False):
    server_send: Send
    _loop: asyncio.AbstractEventLoop
    _services: Services
    _life: Lifecycle
    _account: Account
    _response: Response
    _act: Callable[[Actions], None]
    _on_start: Callable[[Message], None]
    run: AppRun | None = None
    is_muted: bool = False
    has_begun: bool = False  # the response's start has been passed on
    sending_since: dict[Any, float] = {}  # by task
    _interrupts: Interrupts = field(default_factory=Interrupts)
    _look_up_at: float = 0
    _turn: int = -1
    _overdue_drops: int = 0

    async def send(self, message: Message) -> None:
        now, account = self._services.now(), self._account
        if message["type"] == "http.response.start":
            await self._send_start(message, now)
            if self._life.phase != "streaming":
                return
        elif not message.get("more_body") and is_last(message):
            await self._send_last(message, now)
            return
        else:
            size = self._response.note(message, False, now)
            if self.is_muted:
                await self._drop(now)
            else:
                account.silent_since = account.silent_since and now
                if await self.forward(message, now):
                    account.record.bytes_sent += size
                else:
                    self._lost(account.response.has_ended())
        if now > self._look_up_at:
            await self._let_others_run()

    async def forward(self, message: Message, now: float) -> bool:
        """Whether the server took it."""
        task = asyncio.current_task(self._loop)
        self.sending_since[task] = now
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

    def mute(self) -> None:
        self.is_muted = True
        for task in self.sending_since:
            self._interrupts.interrupt(task, cancels_of(task))

    async def _send_start(self, message: Message, now: float) -> None:
        account, life = self._account, self._life
        record, response = account.record, self._response
        # If it has blocked the loop, clients may have left unheard. An engine never blocks.
        if now - (account.silent_since or now) > _LONG_SILENCE and not account.job:
            await _hear_disconnects()
        message = {**message, "headers": list(message.get("headers", ()))}
        response.note_start(message, account.ticket.size.choices, now)
        if self.is_muted:
            await self._drop(now)
            return
        if account.ticket.quota is not None:
            message["headers"] += quota_headers(record.path, account.ticket.quota)
        if response.own_id is None:
            message["headers"].append((b"x-request-id", record.request_id.encode()))
        else:  # the log must have the id that the client sees
            record.request_id = sane_id(response.own_id) or record.request_id
        self.has_begun = True
        self._on_start(message)
        if life.state is State.RUNNING:
            account.silent_since = now
            if response.length is None:
                self._act(life.stream_began())
        if await self.forward(message, now):
            record.status = message["status"]
        else:
            self._lost(response.has_ended())

    async def _send_last(self, message: Message, now: float) -> None:
        account, life = self._account, self._life
        had_all = self._response.has_ended()
        size = self._response.note(message, True, now)
        if self._response is not account.response:
            return  # of a call that was preempted
        self._act(life.last_chunk())
        if account.span is not None:
            account.annotate_span()
        if not self.is_muted:
            if await self._forward_last(message, now):
                account.record.bytes_sent += size
            else:
                self._lost(had_all)
        if life.state is State.FINISHING:
            account.ended_at = self._services.now()
        self._act(life.last_chunk_sent())

    async def _forward_last(self, message: Message, now: float) -> bool:
        # From within this send, uvicorn starts the connection's next request, in this context.
        request = self._account.request
        request_token = current.set(request.outer if request else current.get())
        holds_token = current_holds.set(None)
        try:
            if self._life.phase == "streaming":
                # Servers report the end as a disconnect, and Starlette takes that for a real one.
                with anyio.CancelScope(shield=True):
                    return await self.forward(message, now)
            return await self.forward(message, now)
        finally:
            current.reset(request_token)
            current_holds.reset(holds_token)

    def _lost(self, has_all: bool) -> None:
        self._act(self._life.client_lost(has_all))

    async def _drop(self, now: float) -> None:
        account = self._account
        grace_is_over = now - (account.left_at or now) > self._services.settings.disconnect_grace
        self._act(self._life.output_dropped(account.response.has_ended(), grace_is_over))
        if self.run is None:
            return
        # Starlette cancels a stream by itself, also where we would not.
        is_cancelled = grace_is_over and anyio.current_effective_deadline() == -math.inf
        if not (self.run.is_overdue or is_cancelled):
            return
        self._overdue_drops += 1
        if self._overdue_drops % _DROPS_BEFORE_A_CANCEL:
            return
        # A generator that never awaits gives a cancel nowhere to land but here, outside of it.
        if generator := _generator_being_sent():
            with anyio.CancelScope(shield=True):
                await generator.aclose()
        else:
            if self.run.is_overdue:
                self.run.cancel()
            await anyio.lowlevel.checkpoint()

    async def _let_others_run(self) -> None:
        """If the loop has not turned since the last look. `send()` seldom yields, and in a loop
        of blocking steps nothing else could turn the flag."""
        turns = self._services.turns
        if self._turn == turns.current(self._loop):
            await _hear_disconnects()
        # From now, or the time that others have just taken would count as this stream's.
        self._look_up_at = self._services.now() + _HOGGING_SECONDS
        self._turn = turns.current(self._loop)


async def _hear_disconnects() -> None:
    with anyio.CancelScope(shield=True):
        for _ in range(_TURNS_TO_HEAR_A_DISCONNECT):
            await asyncio.sleep(0)


def _generator_being_sent() -> Any:
    """By the Starlette response that has called us. It is parked at its `yield`."""
    frame = inspect.currentframe()
    while frame is not None:
        if is_parked(generator := generator_of(frame)):
            return generator
        frame = frame.f_back
    return None


def _means_closed(error: BaseException) -> bool:
    # The second is how uvloop reports a closed socket.
    return isinstance(error, OSError) or (
        isinstance(error, RuntimeError) and "handler is closed" in str(error)
    )
