"""Calling another program without depending on it to answer."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from ...process.concurrency import in_background

_T = TypeVar("_T")


class CallFailed(Exception):
    """Its message is fit for a log: it holds no address, and no part of an HTTP reply."""


class TimedOut(CallFailed):
    def __init__(self) -> None:
        super().__init__("it did not answer in time")


class NotListening(CallFailed):
    def __init__(self) -> None:
        super().__init__("nothing listens on its port")


class Deadline:
    def __init__(self, seconds: float) -> None:
        self._at = time.monotonic() + seconds

    @property
    def passed(self) -> bool:
        return time.monotonic() >= self._at

    @property
    def left(self) -> float:
        """Never 0, which a socket takes to mean non-blocking."""
        return max(self._at - time.monotonic(), 0.001)


def ask_in_background(work: Callable[[], _T]) -> Future[_T]:
    """It fails only as CallFailed."""

    def ask() -> _T:
        try:
            return work()
        except CallFailed:
            raise
        except Exception as error:
            raise CallFailed(f"asking it raised {type(error).__name__}") from None

    return in_background("neighbour", ask)
