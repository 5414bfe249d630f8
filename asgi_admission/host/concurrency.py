"""Between the event loop, its tasks and threads."""

import asyncio
import contextlib
import sys
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from operator import methodcaller
from typing import Any, TypeVar

T = TypeVar("T")
Clock = Callable[[], float]
COUNTS_CANCELS = sys.version_info >= (3, 11)  # else ours cannot be told from another at once
cancels_of: Callable[[Any], int] = methodcaller("cancelling") if COUNTS_CANCELS else lambda _: 0


def ignore(*_: object) -> None:
    """Takes the place of a callback whose owner would otherwise wait for the garbage collector."""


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


def weakly(method: Callable[..., T], otherwise: T) -> Callable[..., T]:
    """For a thread to call, without keeping the method's object, and so the app, alive."""
    weak = weakref.WeakMethod(method)
    return lambda *arguments: alive(*arguments) if (alive := weak()) else otherwise


class Threads:
    """Repeats steps in the background until `stop`.

    A step's object is held only while the step runs. It leads to the app's hooks and so to the
    app, which must be free to be collected: without a lifespan, that is what calls `stop`.
    """

    def __init__(self) -> None:
        self.stopped = threading.Event()
        self._wakeups: list[threading.Event] = []

    def repeat(
        self,
        name: str,
        step: Callable[[], float | None],
        wakeup: threading.Event | None = None,
        gap: float = 0,
    ) -> None:
        """`step` is a method that returns the longest pause. `wakeup` shortens that to `gap`."""
        self._wakeups.append(wakeup := wakeup or threading.Event())
        weak_step = weakref.WeakMethod(step)

        def run() -> None:
            wakeup.clear()
            while not self.stopped.is_set() and (method := weak_step()):
                pause = method()
                del method
                wakeup.wait(pause)
                self.stopped.wait(gap)
                wakeup.clear()

        in_background(name, run)

    def stop(self) -> None:
        self.stopped.set()
        for wakeup in self._wakeups:
            wakeup.set()


def clock_of(loop: asyncio.AbstractEventLoop) -> Clock:
    """uvloop's own is the same clock, but in whole milliseconds and stopped within a callback."""
    return loop.time if isinstance(loop, asyncio.BaseEventLoop) else time.monotonic


class Interrupts(dict[Any, int]):
    """Ends one `await` of a task, and no more. A cancel scope does the same, but has to be entered
    beforehand, which would cost more than all else that we do for a chunk.

    It maps each interrupted task to the cancels that it had had before that `await`.
    """

    def interrupt(self, task: asyncio.Task[Any], earlier_cancels: int) -> None:
        if task not in self and task.cancel():
            self[task] = earlier_cancels

    def take_back(self, task: Any) -> bool:
        """After the `await`, however it ended: whether we, and only we, had cancelled it."""
        earlier_cancels = self.pop(task, None)
        if earlier_cancels is None:
            return False
        return not COUNTS_CANCELS or task.uncancel() <= earlier_cancels
