"""Between the event loop and threads."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def call_on(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> None:
    """From any thread. Once the loop is closed, nothing else can race with the callback."""
    if running_loop() is not loop:
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(callback)
            return
    callback()


def resolve(future: asyncio.Future[None]) -> None:
    """From any thread, any number of times."""

    def set_result() -> None:
        if not future.done() and not future.get_loop().is_closed():
            future.set_result(None)

    call_on(future.get_loop(), set_result)


def running_future() -> Future[Any]:
    """One that cannot be cancelled, so that any number of tasks can await it."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


def in_background(name: str, call: Callable[[], T]) -> Future[T]:
    """In a thread that, unlike a pool's, cannot keep the process from ending if it hangs."""
    future: Future[T] = running_future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=f"admission-{name}", daemon=True).start()
    return future


async def off_the_loop(name: str, call: Callable[[], T]) -> T:
    return await asyncio.wrap_future(in_background(name, call))
