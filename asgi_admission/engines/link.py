"""Finds the engine and talks to it. A hook that fails gives one warning, and is then left out."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from contextvars import Context

import anyio
from starlette.types import ASGIApp, Message, Scope

from ..protocols.tokens import Usage
from ..scheduler.limits import EngineQueue
from ..telemetry.log import Log
from .base import Capacity, Engine, Job, current_job
from .sglang import SGLang
from .vllm import VLLM

_READ_EVERY = 0.02
_MAX_SHARE_OF_LOOP = 0.02  # a reading looks at every running request
_STOP_TIMEOUT = 60  # far beyond any engine step: an engine that is silent this long has died
_WITHOUT = {
    "sizing": "the permits are not taken from its batch size",
    "jobs": "abandoned requests are stopped and tokens are counted in the generic way",
    "queue": "requests are not held back for its own queue",
    "authentication": "requests with a wrong key wait in the queue",
}


def find_engine(outer_app: object, inner_app: ASGIApp) -> Engine:
    return VLLM.find(outer_app, inner_app) or SGLang.find(outer_app) or Engine()


class EngineLink:
    def __init__(self, engine: Engine, log: Log) -> None:
        self.engine = engine
        self.capacity: Capacity | None = None
        self.checks_keys = type(engine).own_refusal is not Engine.own_refusal
        self.is_generic = type(engine) is Engine
        self.on_reading: Callable[[EngineQueue], None] = lambda queue: None
        self._log = log
        self._broken: set[str] = set()
        self._live_jobs = 0
        self._reader: asyncio.Task[None] | None = None

    async def connect(self) -> None:
        with self.guarded("jobs"):
            self.engine.hook_jobs(self._report)
        with self.guarded("sizing"):
            self.capacity = await self.engine.capacity()

    @property
    def reads_queue(self) -> bool:
        return self.capacity is not None and not self._broken & {"jobs", "queue"}

    def describe(self) -> dict[str, object]:
        found = dataclasses.asdict(self.capacity) if self.capacity else {}
        slack = {"slack": self.capacity.slack} if self.capacity else {}
        name = {"name": self.engine.name, "version": self.engine.version}
        return {**name, **found, **slack, "missing": sorted(self._broken)}

    async def own_refusal(self, scope: Scope) -> list[Message]:
        if "authentication" not in self._broken:
            with self.guarded("authentication"):
                return await self.engine.own_refusal(scope)
        return []

    def begin(self, scope: Scope) -> "LinkedJob | None":
        job = None
        if "jobs" not in self._broken:
            with self.guarded("jobs"):
                job = self.engine.begin(scope)
        if job is None:
            return None
        self._live_jobs += 1
        if self.reads_queue and (self._reader is None or self._reader.done()):
            self._reader = Context().run(asyncio.create_task, self._read_queue())
        return LinkedJob(job, self)

    def job_ended(self) -> None:
        self._live_jobs -= 1

    @contextlib.contextmanager
    def guarded(self, feature: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._report(feature, error)

    def warn(self, message: str, error: BaseException) -> None:
        self._log.warn("engine_failed", message, error)

    def _report(self, feature: str, error: BaseException) -> None:
        if feature not in self._broken:
            self._broken.add(feature)
            missing = getattr(error, "name", None)
            cause = f"has no `{missing}`" if missing else "does not answer as expected"
            engine = f"{self.engine.name} {self.engine.version or '(unknown version)'}"
            self._log.warn("engine_hook_missing", f"{engine} {cause}: {_WITHOUT[feature]}.", error)

    async def _read_queue(self) -> None:
        assert self.capacity is not None
        pause = _READ_EVERY
        while True:
            await asyncio.sleep(pause)
            reading, began = None, time.thread_time()
            with self.guarded("queue"):
                reading = await self.engine.queue(self.capacity)
            pause = max(_READ_EVERY, (time.thread_time() - began) / _MAX_SHARE_OF_LOOP)
            self.on_reading(reading or EngineQueue(0, standing=False))
            if not (self._live_jobs and self.reads_queue):
                return


class LinkedJob:
    """A job whose faults never reach the request."""

    def __init__(self, job: Job, link: EngineLink) -> None:
        self.cancels_at_once = job.cancels_at_once
        self._job = job
        self._link = link

    def make_current(self) -> None:
        self._token = current_job.set(self._job)

    def end(self) -> None:
        current_job.reset(self._token)
        self._job.end()
        self._link.job_ended()

    def usage(self) -> Usage:
        with self._link.guarded("jobs"):
            return self._job.usage()
        return Usage()

    async def stop_with(self, app: "asyncio.Task[None]") -> None:
        """Stops what is in the engine, and whatever the app still submits before it returns."""
        try:
            while True:
                app_returned = app.done()
                with anyio.fail_after(_STOP_TIMEOUT):
                    await self._job.stop()
                if app_returned:
                    return
                await asyncio.wait([app], timeout=_READ_EVERY)
        except Exception as error:
            self._link.warn("The engine did not confirm an abort.", error)
