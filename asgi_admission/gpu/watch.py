"""Reads the device in a thread, and hands each reading to the gate."""

import asyncio
import contextlib
import math
import threading
import time
from concurrent.futures import Future, InvalidStateError, wait

import anyio

from ..controller import Controller
from ..host.concurrency import Threads, running_future
from ..telemetry.log import Log
from .device import Device
from .sample import DeviceError, Sample

HUNG_SECONDS = 5.0
_BUSY_PAUSE = 0.05
_IDLE_PAUSE = 1.0  # a newcomer asks for a reading of its own
_SHORTEST_PAUSE = 0.005
_NEWCOMERS_PATIENCE = 0.05
STARTING_PATIENCE = 0.25  # after it, only gated requests wait for the first reading


class Watch:
    """One thread reads the device, and may hang there. A second one times the first."""

    def __init__(self, device: Device, controller: Controller, log: Log, threads: Threads) -> None:
        """Without a limit on memory, the gate is told nothing, and there need not be a device."""
        self.device, self.threads = device, threads
        self.latest: Sample | None = None
        self._controller, self._memory, self._log = controller, controller.limits.memory, log
        self.is_in_use = self._memory is not None
        self._wake, self._wake_timer = threading.Event(), threading.Event()
        self._first: Future[None] = running_future()  # done once the gate has been told anything
        self._next: Future[None] = running_future()  # the reading that has yet to begin
        self._under_way, self._began = self._first, math.inf
        self._took = 0.0  # the last one
        self._last_seen = (0, False)
        controller.observers.append(self._gate_changed)

    async def start(self) -> None:
        self.threads.repeat("device", self._read, self._wake, _SHORTEST_PAUSE)
        self.threads.repeat("memory", self._time_the_reading, self._wake_timer)
        await _wait_for(self._first, STARTING_PATIENCE)

    def release_readers(self) -> None:
        _finish(self._first, self._under_way, self._next)

    def cards(self) -> frozenset[str]:
        sample = self.latest
        return frozenset(card.id for card in sample.cards) if sample else frozenset()

    async def fresh_reading(self) -> None:
        if not self._first.done():
            await _wait_for(self._first, 2 * HUNG_SECONDS)
        elif max(self._took, time.monotonic() - self._began) <= _NEWCOMERS_PATIENCE:
            await _wait_for(self._ask(), _NEWCOMERS_PATIENCE)

    def sample(self) -> Sample | None:
        """Blocks until the gate has a new reading."""
        is_hung = time.monotonic() - self._began >= HUNG_SECONDS
        return None if is_hung or not wait([self._ask()], HUNG_SECONDS).done else self.latest

    def _ask(self) -> Future[None]:
        reading = self._next
        self._wake.set()
        if self.threads.stopped.is_set():
            _finish(reading)
        return reading

    def _gate_changed(self) -> None:
        seen = (self._memory.promised if self._memory else 0, self._controller.gate.has_waiters)
        if seen != self._last_seen:
            self._last_seen = seen
            self._wake.set()

    def _read(self) -> float:
        self._under_way, self._next = self._next, running_future()
        began = self._began = time.monotonic()
        self._wake_timer.set()
        try:
            sample = self.device.sample()
            if time.monotonic() - began < HUNG_SECONDS:
                self._deliver(sample, began)
            else:  # it is too old to use
                self._failed("does not answer", None)
                self._wake.set()
        except BaseException as error:
            self._failed(f"failed ({error})" if isinstance(error, DeviceError) else "failed", error)
        self._took, self._began = time.monotonic() - began, math.inf
        _finish(self._under_way)
        busy = self._memory and (self._memory.requests or self._controller.gate.has_waiters)
        return _BUSY_PAUSE if busy else _IDLE_PAUSE

    def _time_the_reading(self) -> float | None:
        left = self._began + HUNG_SECONDS - time.monotonic()
        if left <= 0:
            self._failed("does not answer", None)
        return left if 0 < left < math.inf else None

    def _failed(self, how: str, error: BaseException | None) -> None:
        message = f"{self.device.name} {how}. Until it is read again, only the other limits hold."
        if self.is_in_use and not self.threads.stopped.is_set():
            self._log.warn("memory_unreadable", message, error)
        self._deliver(None, time.monotonic())

    def _deliver(self, sample: Sample | None, began: float) -> None:
        self.latest = sample
        self.is_in_use |= sample is not None
        if self._memory is not None:
            self._controller.read_memory(sample.reading if sample else None, began)
            if sample and not self._first.done() and self._memory.headroom >= sample.reading.total:
                message = "HEADROOM is more than the device has, so every request is too large."
                self._log.warn("memory_not_used", message)
        _finish(self._first)  # only now, or a newcomer could reach a gate that has no reading


async def _wait_for(reading: Future[None], patience: float) -> None:
    with anyio.move_on_after(patience):
        await asyncio.wrap_future(reading)


def _finish(*readings: Future[None]) -> None:
    for reading in readings:
        with contextlib.suppress(InvalidStateError):
            reading.set_result(None)
