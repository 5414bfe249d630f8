"""Reads the device in a thread, and hands each reading to the gate."""

import asyncio
import concurrent.futures
import threading
import time
import weakref
from collections.abc import Callable

from ..controller import Controller
from ..gate.memory import Memory
from ..host.concurrency import in_background, resolve, running_future
from ..telemetry.log import Log
from .device import Device
from .sample import DeviceError, Sample

HUNG_SECONDS = 5.0
_BUSY_PAUSE = 0.05
_IDLE_PAUSE = 1.0  # a newcomer asks for a reading of its own
_SHORTEST_PAUSE = 0.005
_NEWCOMERS_PATIENCE = 0.05
STARTING_PATIENCE = 0.25  # after it, only gated requests wait for the first reading

_Reader = concurrent.futures.Future[None] | asyncio.Future[None]


class Threads:
    """Repeats steps in the background until `stop`.

    A step's object is held only while the step runs. It leads to the app's hooks and so to the
    app, which must be free to be collected: without a lifespan, that is what calls `stop`.
    """

    def __init__(self) -> None:
        self.stopped = threading.Event()
        self._wakeups: list[threading.Event] = []

    def repeat(
        self, name: str, step: Callable[[], float | None], wakeup: threading.Event, gap: float = 0
    ) -> None:
        """`step` is a method that returns the longest pause. `wakeup` shortens that to `gap`."""
        self._wakeups.append(wakeup)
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


class Watch:
    """One thread calls the device, and may hang there. A second one times the first."""

    def __init__(
        self,
        device: Device,
        controller: Controller,
        memory: Memory | None,
        log: Log,
        threads: Threads,
    ) -> None:
        """Without `memory`, the gate is told nothing, and there need not be a device."""
        self.device = device
        self.latest: Sample | None = None
        self.is_in_use = memory is not None
        self._controller, self._memory, self._log, self._threads = controller, memory, log, threads
        self._wake, self._wake_device = threading.Event(), threading.Event()
        self._call: concurrent.futures.Future[Sample] | None = None
        self._lock = threading.Lock()
        self._readers: list[_Reader] = []  # of the next reading to begin
        self._is_slow = self._has_tried = False
        self._last_seen = (0, False)
        controller.observers.append(self._gate_changed)

    async def start(self) -> None:
        self._threads.repeat("device", self._call_device, self._wake_device)
        self._threads.repeat("memory", self._step, self._wake, _SHORTEST_PAUSE)
        await self._next_reading(STARTING_PATIENCE)

    def release_readers(self) -> None:
        self._release(self._take_readers())

    def cards(self) -> frozenset[str]:
        sample = self.latest
        return frozenset(card.id for card in sample.cards) if sample else frozenset()

    async def fresh_reading(self) -> None:
        if not self._has_tried:
            await self._next_reading(2 * HUNG_SECONDS)
        elif not self._is_slow:
            await self._next_reading(_NEWCOMERS_PATIENCE)

    def sample(self) -> Sample | None:
        """Blocks until the gate has a new reading."""
        reader: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._add(reader)
        done, _ = concurrent.futures.wait([reader], HUNG_SECONDS)
        return self.latest if done else None

    async def _next_reading(self, patience: float) -> None:
        loop = asyncio.get_running_loop()
        self._add(reader := loop.create_future())
        timer = loop.call_later(patience, resolve, reader)
        try:
            await reader
        finally:
            timer.cancel()

    def _add(self, reader: _Reader) -> None:
        with self._lock:
            self._readers.append(reader)
        self._wake.set()
        if self._threads.stopped.is_set():
            self.release_readers()

    def _gate_changed(self) -> None:
        seen = (self._memory.promised if self._memory else 0, self._controller.gate.has_waiters)
        if seen != self._last_seen:
            self._last_seen = seen
            self._wake.set()

    def _call_device(self) -> None:
        if (call := self._call) is not None and not call.done():
            try:
                call.set_result(self.device.sample())
            except BaseException as error:
                call.set_exception(error)

    def _step(self) -> float:
        try:
            self._read()
        except Exception as error:
            self._failed("gave a reading that cannot be used", error)
        busy = self._memory and (self._memory.requests or self._controller.gate.has_waiters)
        return _BUSY_PAUSE if busy else _IDLE_PAUSE

    def _read(self) -> None:
        readers, began, is_first = self._take_readers(), time.monotonic(), not self._has_tried
        call = self._call = running_future()
        self._wake_device.set()
        try:
            self._is_slow |= not concurrent.futures.wait([call], _NEWCOMERS_PATIENCE)[0]
            while time.monotonic() < began + HUNG_SECONDS and self._still_waits_for(call):
                pass
            if self._threads.stopped.is_set():
                return
            if not call.done():
                self._failed("does not answer", None)
            elif (error := call.exception()) is None:
                self._deliver(call.result(), began)
            else:
                how = f"failed ({error})" if isinstance(error, DeviceError) else "failed"
                self._failed(how, error)
            self._is_slow = time.monotonic() - began > _NEWCOMERS_PATIENCE
        finally:
            self._release(readers + self._take_readers() if is_first and self._is_slow else readers)
        # No second call is made beside a hung one, and its answer will be too old to use.
        while self._still_waits_for(call):
            self.release_readers()

    def _still_waits_for(self, call: concurrent.futures.Future[Sample]) -> bool:
        done, _ = concurrent.futures.wait([call], _BUSY_PAUSE)
        return not done and not self._threads.stopped.is_set()

    def _failed(self, how: str, error: BaseException | None) -> None:
        message = f"{self.device.name} {how}. Until it is read again, only the other limits hold."
        if self.is_in_use:
            self._log.warn("memory_unreadable", message, error)
        self._deliver(None, time.monotonic())

    def _deliver(self, sample: Sample | None, began: float) -> None:
        self.latest = sample
        self.is_in_use |= sample is not None
        if self._memory is not None:
            self._controller.read_memory(sample.reading if sample else None, began)
        if not self._has_tried:
            self._has_tried = True  # only now, or a newcomer could reach a gate that has no reading
            self._check_headroom(sample)

    def _check_headroom(self, sample: Sample | None) -> None:
        if sample and self._memory and self._memory.headroom >= sample.reading.total:
            message = "HEADROOM is more than the device has, so every request is too large."
            self._log.warn("memory_not_used", message)

    def _take_readers(self) -> list[_Reader]:
        with self._lock:
            readers, self._readers = self._readers, []
        return readers

    def _release(self, readers: list[_Reader]) -> None:
        for reader in readers:
            if isinstance(reader, asyncio.Future):
                resolve(reader)
            else:
                reader.set_result(None)
