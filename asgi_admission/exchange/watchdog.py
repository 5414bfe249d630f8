"""A timeout that costs nothing to push back, for use on every chunk."""

import asyncio
import time
from collections.abc import Callable


class Watchdog:
    def __init__(self, limit: float, on_expiry: Callable[[], None]) -> None:
        self._limit = limit
        self._on_expiry = on_expiry
        self._since: float | None = None
        self._timer: asyncio.TimerHandle | None = None

    def restart(self, now: float) -> None:
        self._since = now
        if self._timer is None:
            self._check_in(self._limit)

    def pause(self) -> None:
        self._since = None

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _check_in(self, seconds: float) -> None:
        self._timer = asyncio.get_running_loop().call_later(max(seconds, 0.001), self._check)

    def _check(self) -> None:
        self._timer = None
        if self._since is not None:
            left = self._since + self._limit - time.monotonic()
            if left > 0:
                self._check_in(left)
            else:
                self._on_expiry()
