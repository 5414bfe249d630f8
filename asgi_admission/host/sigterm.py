"""Hears SIGTERM before the server does: `lifespan.shutdown` comes too late to empty a queue."""

import asyncio
import contextlib
import signal
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Protocol


class Drains(Protocol):
    def drain(self) -> None: ...


_listeners: weakref.WeakKeyDictionary[Drains, asyncio.AbstractEventLoop]
_listeners = weakref.WeakKeyDictionary()


class _Chained:
    def __init__(self, previous: Callable[[int, FrameType | None], object]) -> None:
        self.previous = previous

    def __call__(self, number: int, frame: FrameType | None) -> None:
        for listener, loop in list(_listeners.items()):
            with contextlib.suppress(RuntimeError):  # its loop is closed
                loop.call_soon_threadsafe(listener.drain)
        self.previous(number, frame)


def listen(listener: Drains) -> bool:
    """Whether it will hear. With no handler to chain to, the signal ends the process at once."""
    handler = signal.getsignal(signal.SIGTERM)
    if not isinstance(handler, _Chained):
        if not callable(handler) or threading.current_thread() is not threading.main_thread():
            return False
        signal.signal(signal.SIGTERM, _Chained(handler))
    _listeners[listener] = asyncio.get_running_loop()
    return True


def stop_listening(listener: Drains) -> None:
    _listeners.pop(listener, None)
    handler = signal.getsignal(signal.SIGTERM)
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not _listeners and isinstance(handler, _Chained) and in_main_thread:
        signal.signal(signal.SIGTERM, handler.previous)
