"""Knows when vLLM is asleep, and wakes it after a neighbour's eviction.

The engine's own methods are wrapped, not its routes, so a call that it turns down changes nothing.
"""

import asyncio
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import anyio
from starlette.types import ASGIApp, Receive, Scope, Send

from ..gate.memory import Reading
from ..host.concurrency import off_the_loop
from ..telemetry.log import Log
from .hooks import after_each_call, now
from .server_state import ServerState, Sleep

# The memory is free from the moment of the eviction, and the evictor has yet to take it.
SHORTEST_EVICTION = 5.0
# What vLLM leaves free, at the least, when it sizes its cache to fill the card.
_MARGIN_OF_A_FULL_CARD = 1 << 30
LONG_WAIT_FOR_MEMORY = 60.0
_READING_TIMEOUT = 5.0
_NO_ROOM_TO_WAKE = (
    "Requests wait for vllm, which was evicted and has no room to wake. If a neighbour keeps some "
    "GPU memory while it is idle, leave room for that with --gpu-memory-utilization."
)
_EVICTED = (b"x-admission-evicted", b"1")
_is_eviction: ContextVar[bool] = ContextVar("admission_eviction", default=False)

ReadMemory = Callable[[], Reading]  # it may block, and it may raise


def noting_eviction(app: ASGIApp) -> ASGIApp:
    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        token = _is_eviction.set(_EVICTED in scope["headers"])
        try:
            await app(scope, receive, send)
        finally:
            _is_eviction.reset(token)

    return serve


class Sleeper:
    def __init__(
        self, client: Any, config: Any, server: ServerState, read: ReadMemory, log: Log
    ) -> None:
        self._client, self._server, self._read, self._log = client, server, read, log
        self._looking: asyncio.Task[None] | None = None
        self._engines_sleep, self._engines_wake_up = client.sleep, client.wake_up
        client.sleep, client.wake_up = self._sleep, self._wake_up
        if hasattr(client, "pause_generation"):
            self._engines_pause, client.pause_generation = client.pause_generation, self._pause
        if hasattr(client, "checkpoint_state"):
            after_each_call(client, "checkpoint_prepare", self._note_checkpoint)
        if getattr(getattr(config, "model_config", None), "checkpoint_prepare_on_startup", False):
            server.set_sleep(Sleep.ASLEEP)
        fills_card = getattr(getattr(config, "cache_config", None), "enable_extensible_kv_cache", 0)
        self._margin = _MARGIN_OF_A_FULL_CARD if fills_card else 0

    def look_soon(self, is_needed: bool) -> None:
        """In a task of its own, since the engine may take long to answer, or never do."""
        if self._looking is None or self._looking.done():
            self._looking = asyncio.create_task(self.look(is_needed))

    def stop(self) -> None:
        if self._looking is not None:
            self._looking.cancel()

    async def look(self, is_needed: bool) -> None:
        try:
            await self._see_if_awake()  # it can be woken in other ways, such as by `/resume`
            if is_needed:
                await self._end_eviction()
        except Exception as error:
            if not self._client.errored:
                self._log.warn("engine_failed", "vllm did not answer, or did not wake.", error)

    async def _end_eviction(self) -> None:
        server = self._server
        seen = server.sleep, server.sleep_since
        if seen[0] != Sleep.EVICTED or now() - seen[1] < SHORTEST_EVICTION:
            return
        if server.memory_to_wake:  # waking into a full card would kill it
            reading = await self._reading()
            if reading is None or reading.free < server.memory_to_wake:
                if now() - seen[1] > LONG_WAIT_FOR_MEMORY:
                    self._log.warn("engine_unavailable", _NO_ROOM_TO_WAKE)
                return
        if seen != (server.sleep, server.sleep_since):
            return
        server.set_sleep(Sleep.EVICTED)  # nobody tries again for a while
        await self._wake_up()

    async def _sleep(self, level: int = 1, *args: Any, **kwargs: Any) -> Any:
        server, was = self._server, self._server.sleep
        # Level 2 throws the weights away: woken without new ones, it would answer with nonsense.
        if _is_eviction.get() and level < 2 and was not in (Sleep.FALLING_ASLEEP, Sleep.ASLEEP):
            during, after = Sleep.BEING_EVICTED, Sleep.EVICTED
        else:
            during, after = Sleep.FALLING_ASLEEP, Sleep.ASLEEP
        measures = after is Sleep.EVICTED and was == Sleep.AWAKE
        server.set_sleep(during)
        try:
            before = await self._reading() if measures else None
            result = await self._engines_sleep(level, *args, **kwargs)
            if measures:
                server.memory_to_wake = _to_wake(before, await self._reading(), self._margin)
            return result
        finally:  # if it failed and is awake, the next look finds that
            if server.sleep == during:  # else an operator has overruled the eviction meanwhile
                server.set_sleep(after)

    async def _pause(self, *args: Any, **kwargs: Any) -> Any:
        """vLLM itself counts a pause as a sleep."""
        self._server.set_sleep(Sleep.FALLING_ASLEEP)
        try:
            return await self._engines_pause(*args, **kwargs)
        finally:
            self._server.set_sleep(Sleep.ASLEEP)

    def _note_checkpoint(self, call: dict[str, Any], refusal: str | None) -> None:
        """It stays paused until it is restored."""
        if refusal is None:
            self._server.set_sleep(Sleep.ASLEEP)

    async def _wake_up(self, *args: Any, **kwargs: Any) -> Any:
        result = await self._engines_wake_up(*args, **kwargs)
        await self._see_if_awake()  # it may have been told to wake only a part
        return result

    async def _see_if_awake(self) -> None:
        server = self._server
        seen = server.sleep, server.sleep_since
        if seen[0] not in (Sleep.ASLEEP, Sleep.EVICTED) or await self._client.is_sleeping():
            return
        if seen == (server.sleep, server.sleep_since):
            server.set_sleep(Sleep.AWAKE)

    async def _reading(self) -> Reading | None:
        try:
            with anyio.fail_after(_READING_TIMEOUT):
                return await off_the_loop("device", self._read)
        except Exception as error:
            message = "The GPU's free memory cannot be read for waking vllm after an eviction."
            self._log.warn("memory_unreadable", message, error)
            return None


def _to_wake(before: Reading | None, after: Reading | None, margin: int) -> int:
    if before is None or after is None:
        return 0
    # The evictor may already have taken some of what came free.
    freed = max(after.free - before.free, before.own - after.own)
    # What it had taken of its own margin was scratch space, which waking does not need.
    left_to_others = before.total - before.own if before.own else before.free
    return max(0, freed - max(0, margin - left_to_others))
