"""Calling another program without depending on it to answer."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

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


def in_background(work: Callable[[], _T]) -> Future[_T]:
    """In a daemon thread: a pool's would keep the process from ending. It fails as CallFailed."""
    outcome: Future[_T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except CallFailed as error:
            outcome.set_exception(error)
        except Exception as error:
            outcome.set_exception(CallFailed(f"asking it raised {type(error).__name__}"))

    threading.Thread(target=run, name="admission-neighbour", daemon=True).start()
    return outcome
