"""Calls the server's `send()`, without letting it block for ever.

A generator that is cancelled while its chunk is being sent stays parked at `yield`, and its
`finally`, where engines abort, waits for the garbage collector. So when the client is lost, a
blocked send returns first, and the app's cancel lands in the generator's own next `await`.
"""

import asyncio
from typing import Any

import anyio
from starlette.types import Message, Send

from .interrupt import Interrupts, cancels_of

_HOGGING_SECONDS = 0.01
_TURNS_TO_HEAR_A_DISCONNECT = 12


async def hear_disconnects() -> None:
    with anyio.CancelScope(shield=True):
        for _ in range(_TURNS_TO_HEAR_A_DISCONNECT):
            await asyncio.sleep(0)


class Turns:
    """Counts the loop's turns while anybody asks, with one callback for all streams."""

    def __init__(self) -> None:
        self._count = 0
        self._counting_on: object = None

    def current(self, loop: asyncio.AbstractEventLoop) -> int:
        if self._counting_on is not loop:
            self._counting_on = loop
            loop.call_soon(self._turned)
        return self._count

    def _turned(self) -> None:
        self._count, self._counting_on = self._count + 1, None


class Outbound(Interrupts):
    server_send: Send
    _loop: asyncio.AbstractEventLoop
    _turns: Turns
    sending_since: dict[Any, float] = {}  # by task
    look_up_at: float = 0
    _turn: int = -1

    async def send(self, message: Message, now: float) -> bool:
        """Whether the server took it. If not, the client is lost."""
        task = asyncio.current_task(self._loop)
        self.sending_since[task] = now
        try:
            await self.server_send(message)
        except BaseException as error:
            if self.means_lost(error, task):
                return False
            raise
        finally:
            del self.sending_since[task]
        if self._interrupted:
            self.take_back(task)
        return True

    def means_lost(self, error: BaseException, task: Any) -> bool:
        """Of what a send raised. Anything else is the app's to see."""
        if self.take_back(task) and isinstance(error, asyncio.CancelledError):
            return True
        # That is how uvloop reports a closed socket.
        is_closed = isinstance(error, RuntimeError) and "handler is closed" in str(error)
        return is_closed or isinstance(error, OSError)

    def is_hogging(self, now: float) -> bool:
        """Whether the loop has not turned since the last look. `send()` seldom yields, and in a
        loop of blocking steps nothing else could turn the flag."""
        self.look_up_at = now + _HOGGING_SECONDS
        seen, self._turn = self._turn, self._turns.current(self._loop)
        return seen == self._turn

    def abandon(self) -> None:
        """Ends the sends that are blocked."""
        for task in self.sending_since:
            self._interrupt(task, cancels_of(task))
