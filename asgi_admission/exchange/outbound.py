"""Calls the server's `send()`, without letting it block for ever.

A generator that is cancelled while its chunk is being sent stays parked at `yield`, and its
`finally`, where engines abort, waits for the garbage collector. So when the client is lost, a
blocked send returns first, and the app's cancel lands in the generator's own next `await`.
"""

import asyncio
import time
from collections.abc import Callable
from typing import Any

import anyio
from starlette.types import Message, Send

from .interrupt import Interrupts

_HOGGING_SECONDS = 0.002
_TURNS_TO_HEAR_A_DISCONNECT = 12


async def hear_disconnects() -> None:
    with anyio.CancelScope(shield=True):
        for _ in range(_TURNS_TO_HEAR_A_DISCONNECT):
            await asyncio.sleep(0)


class Outbound(Interrupts):
    __slots__ = ("_loop", "_probing", "_send", "look_up_at", "sending_since")

    def __init__(self, send: Send, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__()
        self.sending_since: dict[Any, float] = {}  # by task
        self.look_up_at = 0.0
        self._send = send
        self._loop = loop
        self._probing = False

    async def send(self, message: Message, now: float, on_lost: Callable[[], None]) -> bool:
        """Whether the server took it."""
        task: Any = asyncio.current_task(self._loop)
        self.sending_since[task] = now
        try:
            await self._send(message)
            return True
        except asyncio.CancelledError:
            if not self.take_back(task):
                raise
            return False
        except (OSError, RuntimeError) as error:
            # uvloop reports a closed socket as a RuntimeError; any other is the app's mistake.
            if isinstance(error, RuntimeError) and "handler is closed" not in str(error):
                raise
        finally:
            del self.sending_since[task]
            if self._tasks:
                self.take_back(task)
        on_lost()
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
            self.send_to(task)

    def _loop_turned(self) -> None:
        self._probing = False
