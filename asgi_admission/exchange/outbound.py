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
    look_up_at = 0.0
    _probing = False

    def __init__(self, send: Send, loop: asyncio.AbstractEventLoop) -> None:
        self.sending_since: dict[Any, float] = {}  # by task
        self._send = send
        self._loop = loop

    async def send(self, message: Message, now: float) -> bool:
        """Whether the server took it. If not, the client is lost."""
        task: Any = asyncio.current_task(self._loop)
        self.sending_since[task] = now
        try:
            await self._send(message)
            return True
        except asyncio.CancelledError:
            if not self._take_back(task):
                raise
        except (OSError, RuntimeError) as error:
            # uvloop reports a closed socket as a RuntimeError; any other is the app's mistake.
            if isinstance(error, RuntimeError) and "handler is closed" not in str(error):
                raise
        finally:
            del self.sending_since[task]
            if self._interrupted:
                self._take_back(task)
        return False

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
