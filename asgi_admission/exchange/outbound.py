"""Calls the server's `send()`, without letting it block for ever.

A generator that is cancelled while its chunk is being sent stays parked at `yield`, and its
`finally`, where engines abort, waits for the garbage collector. So when the client is lost, a
blocked send returns first, and the app's cancel lands in the generator's own next `await`.
"""

import asyncio
import time
from typing import Any

import anyio
from starlette.types import Message, Send

from .interrupt import Interrupts

_HOGGING_SECONDS = 0.004
_TURNS_TO_HEAR_A_DISCONNECT = 12


async def hear_disconnects() -> None:
    with anyio.CancelScope(shield=True):
        for _ in range(_TURNS_TO_HEAR_A_DISCONNECT):
            await asyncio.sleep(0)


class Outbound(Interrupts):
    server_send: Send
    _loop: asyncio.AbstractEventLoop
    sending_since: dict[Any, float] = {}  # by task
    look_up_at: float = 0
    _probing: bool = False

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
            self.call_off(task)
        return True

    def means_lost(self, error: BaseException, task: Any) -> bool:
        """Of what a send raised. Anything else is the app's to see."""
        if self._take_back(task) and isinstance(error, asyncio.CancelledError):
            return True
        # That is how uvloop reports a closed socket.
        is_closed = isinstance(error, RuntimeError) and "handler is closed" in str(error)
        return is_closed or isinstance(error, OSError)

    def call_off(self, task: Any) -> None:
        """For a send that returned although we had interrupted it."""
        self._take_back(task)

    async def look_up(self) -> None:
        """`send()` seldom yields. In a loop of blocking steps nothing else could turn the flag,
        so this yields if the loop has not turned since the last look."""
        if self._probing:
            await hear_disconnects()
        self._probing, self.look_up_at = True, time.monotonic() + _HOGGING_SECONDS
        self._loop.call_soon(self._loop_turned)

    def abandon(self) -> None:
        """Ends the sends that are blocked."""
        for task in self.sending_since:
            self._interrupt(task)

    def _loop_turned(self) -> None:
        self._probing = False
