"""Listens on one Redis channel from a thread, and comes back by itself after any fault."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

_RECONNECT_SECONDS = 0.25
_PING_SECONDS = 2.0


class Subscription:
    def __init__(self, connection: Any, channel: str, wake: Callable[[], None]) -> None:
        self._connection = connection
        self._channel = channel
        self._wake = wake
        self._closed = threading.Event()
        threading.Thread(target=self._run, name="admission-wake", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _run(self) -> None:
        while not self._closed.is_set():
            # Reporting a store that is down is left to the calls that fail on it.
            with contextlib.suppress(Exception):
                self._relay()
            with contextlib.suppress(Exception):
                self._connection.disconnect()
            self._closed.wait(_RECONNECT_SECONDS)

    def _relay(self) -> None:
        self._connection.send_command("SUBSCRIBE", self._channel)
        while True:
            kind = self._connection.read_response()[0]
            if self._closed.is_set():
                return
            # Also on `subscribe`, for what was published while nobody listened.
            if kind != b"pong":
                with contextlib.suppress(Exception):
                    self._wake()
            # A silent network looks like an idle channel, until a ping goes unanswered.
            if not self._connection.can_read(_PING_SECONDS):
                self._connection.send_command("PING")
