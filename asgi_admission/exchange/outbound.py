"""Calls the server's `send()`, without letting it block for ever or swallow a cancel.

A generator that is cancelled while its chunk is being sent stays parked at `yield`, and its
`finally`, where engines abort, waits for the garbage collector. So every wait in here is shielded,
and a cancel lands in the generator's own next `await`.
"""

import asyncio
import time
from collections.abc import Callable

import anyio
from starlette.types import Message, Send

from .watchdog import Watchdog

_HOGGING_SECONDS = 0.002
_TURNS_TO_HEAR_A_DISCONNECT = 12


async def hear_disconnects() -> None:
    with anyio.CancelScope(shield=True):
        for _ in range(_TURNS_TO_HEAR_A_DISCONNECT):
            await asyncio.sleep(0)


class Outbound:
    def __init__(self, send: Send, timeout: float, on_lost: Callable[[str | None], None]) -> None:
        self._send = send
        self._on_lost = on_lost
        self._loop = asyncio.get_running_loop()
        self._blocked = Watchdog(timeout, lambda: on_lost("slow_client"))
        self._sending: set[anyio.CancelScope] = set()
        self._unyielding_since: float | None = None

    async def send(self, message: Message) -> bool:
        """Whether the server took it."""
        if not self._sending:
            self._blocked.restart(time.monotonic())
        with anyio.CancelScope(shield=True) as sending:
            self._sending.add(sending)
            try:
                await self._send(message)
            except (OSError, RuntimeError) as error:
                # uvloop reports a closed socket as a RuntimeError; any other is the app's mistake.
                if isinstance(error, RuntimeError) and "handler is closed" not in str(error):
                    raise
                self._on_lost(None)
            else:
                return True
            finally:
                self._sending.discard(sending)
                if not self._sending:
                    self._blocked.pause()
        return False

    async def let_others_run(self) -> None:
        """`send()` seldom yields. In a loop of blocking steps nothing else could turn the flag."""
        since = self._unyielding_since
        if since is not None and time.monotonic() - since > _HOGGING_SECONDS:
            await hear_disconnects()

    def returning_to_app(self) -> None:
        if self._unyielding_since is None:
            self._unyielding_since = time.monotonic()
            self._loop.call_soon(self._loop_turned)

    def abandon(self) -> None:
        """Ends the sends that are blocked."""
        for sending in self._sending:
            sending.cancel()

    def close(self) -> None:
        self._blocked.close()

    def _loop_turned(self) -> None:
        self._unyielding_since = None
