"""Finds the engine and talks to it. A hook that fails gives one warning, and is then left out."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from contextvars import Context
from typing import Any, Protocol

import anyio
from starlette.types import ASGIApp, Message, Scope

from ..controller import Controller
from ..gate.limits import EngineQueue
from ..host.concurrency import resolve
from ..protocols.tokens import Usage
from ..telemetry.log import Log
from .background import note_background_tasks
from .base import Cancel, Capacity, Engine, Job, Options, current_job, now
from .load import add_to_gauge, rewriting
from .server_state import ServerState, Sleep
from .sglang import SGLang
from .vllm import VLLM
from .vllm_sleep import ReadMemory, Sleeper, noting_eviction
from .watch import EngineWatch

_READ_EVERY = 0.02
_MAX_SHARE_OF_LOOP = 0.02  # a reading looks at every running request
_STOP_TIMEOUT = 60  # far beyond any engine step: an engine that is silent this long has died
_WITHOUT = {
    "sizing": "the permits are not taken from its batch size",
    "jobs": "abandoned requests are stopped and tokens are counted in the generic way",
    "queue": "requests are not held back for its own queue",
    "authentication": "requests with a wrong key wait in the queue",
    "options": "its priorities and a split of prefill and decode are not taken into account",
    "background": "responses in the background do not keep their permits",
    "load": "its reports of its load leave out the requests that wait here",
    "health": "its death is not noticed",
    "sleep": "requests reach it while it is asleep",
}
_LAST_PRIORITY = 2**53 - 1  # the largest integer that every reader of JSON keeps exactly


class Hold(Protocol):
    def release(self) -> None: ...


def find_engine(outer_app: object, inner_app: ASGIApp) -> Engine:
    return VLLM.find(outer_app, inner_app) or SGLang.find(outer_app) or Engine()


class EngineLink:
    def __init__(self, engine: Engine, log: Log) -> None:
        self.engine = engine
        self.capacity: Capacity | None = None
        self.checks_keys = type(engine).own_refusal is not Engine.own_refusal
        self.is_generic = type(engine) is Engine
        self.on_reading: Callable[[EngineQueue], None] = lambda queue: None
        self.log = log
        self.server = ServerState()
        self.live_jobs = 0
        self.reading_since: float | None = None  # while the engine has yet to give its queue
        self._options = Options()
        self._broken: set[str] = set()
        self._watch: EngineWatch | None = None
        self._reader: asyncio.Task[None] | None = None

    async def connect(self) -> None:
        with self.guarded("jobs"):
            self.engine.hook_jobs(self._report)
        with self.guarded("sizing"):
            self.capacity = await self.engine.capacity()
        with self.guarded("options"):
            self._options = self.engine.options()
        with self.guarded("background"):
            note_background_tasks(self.engine.app_state)
        if self.capacity is not None and self.capacity.api_processes > 1:
            try:
                self.server.share()
            except Exception as error:
                self._broken.add("processes")
                self.log.warn(
                    "engine_hook_missing",
                    "The API processes cannot share a file in the temporary folder, so each "
                    "reports only its own waiters, and knows only of a sleep that it was told of.",
                    error,
                )

    def start(self, controller: Controller, read_memory: ReadMemory) -> None:
        if self.is_generic:
            return
        sleeper = None
        if isinstance(self.engine, VLLM):
            with self.guarded("sleep"):
                sleeper = Sleeper(self.engine.client, self.server, read_memory, self.log)
        self._watch = EngineWatch(self, controller, sleeper)
        if self.capacity is not None:
            with self.guarded("load"):
                self.engine.hook_load(self._watch.all_waiting, self.capacity)
        if self.must_not_wait:
            self.log.warn(
                "engine_disaggregated",
                f"{self.engine.name} has prefill and decode on separate nodes, where a wait can "
                "lose a request's KV cache or block the pair. So no limit makes a request wait "
                "here. Requests are still logged, and stopped when their clients leave.",
            )

    def stop(self) -> None:
        if self._watch is not None:
            self._watch.stop()
            self.server.leave()

    # What the engine was started with

    @property
    def must_not_wait(self) -> bool:
        return self._options.is_disaggregated

    @property
    def own_keepalive(self) -> float | None:
        return self._options.keepalive

    @property
    def orders_by_priority(self) -> bool:
        return self._options.priorities is not None

    def priority_of(
        self, body_priority: int | None, header: Callable[[bytes], bytes | None]
    ) -> int:
        """Lower first, whichever way the engine counts. `header` takes a lower-case name."""
        if (priorities := self._options.priorities) is None:
            return 0
        priority = priorities.default if body_priority is None else body_priority
        if priorities.header and (stated := header(priorities.header)):
            with contextlib.suppress(ValueError):
                priority = int(stated)
        if priority is None:
            return _LAST_PRIORITY
        priority = priority if priorities.lower_first else -priority
        return max(-_LAST_PRIORITY, min(priority, _LAST_PRIORITY))

    # How it is now

    @property
    def is_dead(self) -> bool:
        try:  # it is asked for each request, and `guarded` would cost more than the answer
            return self.engine.is_dead()
        except Exception as error:
            self._report("health", error)
            return False

    @property
    def is_asleep(self) -> bool:
        return self.server.sleep is not Sleep.AWAKE

    @property
    def is_resting(self) -> bool:
        """It makes no tokens, as it was told."""
        return self.is_asleep or self.engine.is_paused()

    def progress(self) -> int | None:
        """A count that grows while the engine makes tokens, for any of its API processes."""
        if not (self.is_generic or "jobs" in self._broken):
            with self.guarded("jobs"):
                self.server.add_progress(self.engine.take_progress())
                return self.server.all_progress()
        return None

    @property
    def reads_queue(self) -> bool:
        return self.capacity is not None and not self._broken & {"jobs", "queue"}

    def describe(self) -> dict[str, object]:
        found = dataclasses.asdict(self.capacity) if self.capacity else {}
        slack = {"slack": self.capacity.slack} if self.capacity else {}
        name = {"name": self.engine.name, "version": self.engine.version}
        return {**name, **found, **slack, "missing": sorted(self._broken)}

    # Its own routes

    def around(self, method: str, path: str, app: ASGIApp) -> ASGIApp:
        """The app, with what we add to this route of the engine's."""
        route, is_vllm = (method, path.rstrip("/")), isinstance(self.engine, VLLM)
        if route == ("GET", "/metrics") and not self.is_generic:
            return rewriting(app, self._add_to_metrics)
        if route == ("GET", "/load") and is_vllm:
            return rewriting(app, self._add_to_server_load)
        return noting_eviction(app) if route == ("POST", "/sleep") and is_vllm else app

    def _add_to_metrics(self, page: bytes) -> bytes:
        with self.guarded("load"):
            if self._watch is not None and (waiting := self._watch.all_waiting().sequences):
                for gauge in self.engine.waiting_gauges:
                    page = add_to_gauge(page, gauge, waiting)
        return page

    def _add_to_server_load(self, body: bytes) -> bytes:
        with self.guarded("load"):
            if self._watch is not None and isinstance(self.engine, VLLM):
                return self.engine.add_to_server_load(body, len(self._watch.own_waiters()))
        return body

    # A request

    async def own_refusal(self, scope: Scope) -> list[Message]:
        if "authentication" not in self._broken:
            with self.guarded("authentication"):
                return await self.engine.own_refusal(scope)
        return []

    def begin(
        self, scope: Scope, hold: Callable[[], Hold], in_background: bool
    ) -> "LinkedJob | None":
        job = None
        # Unless we can see it go into the background, we would abort it when its client leaves.
        if "jobs" not in self._broken and not (in_background and "background" in self._broken):
            with self.guarded("jobs"):
                job = self.engine.begin(scope)
        if job is None:
            return None
        self.live_jobs += 1
        if self.reads_queue and (self._reader is None or self._reader.done()):
            self._reader = Context().run(asyncio.create_task, self._read_queue())
        return LinkedJob(job, self, hold)

    def job_ended(self) -> None:
        self.live_jobs -= 1

    @contextlib.contextmanager
    def guarded(self, feature: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._report(feature, error)

    def warn(self, message: str, error: BaseException) -> None:
        self.log.warn("engine_failed", message, error)

    def _report(self, feature: str, error: BaseException) -> None:
        if feature not in self._broken:
            self._broken.add(feature)
            missing = getattr(error, "name", None)
            cause = f"has no `{missing}`" if missing else "does not answer as expected"
            engine = f"{self.engine.name} {self.engine.version or '(unknown version)'}"
            self.log.warn("engine_hook_missing", f"{engine} {cause}: {_WITHOUT[feature]}.", error)

    async def _read_queue(self) -> None:
        assert self.capacity is not None
        pause = _READ_EVERY
        while True:
            await asyncio.sleep(pause)
            reading, began = None, time.thread_time()
            self.reading_since = now()
            with self.guarded("queue"):
                reading = await self.engine.queue(self.capacity)
            self.reading_since = None
            pause = max(_READ_EVERY, (time.thread_time() - began) / _MAX_SHARE_OF_LOOP)
            self.on_reading(reading or EngineQueue(0, standing=False))
            if not (self.live_jobs and self.reads_queue):
                return


class LinkedJob:
    """A job whose faults never reach the request."""

    def __init__(self, job: Job, link: EngineLink, hold: Callable[[], Hold]) -> None:
        self.cancels_at_once = job.cancels_at_once
        self._job = job
        self._link = link
        self._hold = hold
        self._background: asyncio.Task[Any] | None = None
        job.on_background = self._follow

    def make_current(self) -> None:
        self._token = current_job.set(self._job)

    def end(self) -> None:
        current_job.reset(self._token)
        if self._background is None:
            self._end()

    def _end(self) -> None:
        self._job.on_background = None  # no cycle is left for the collector
        self._job.end()
        self._link.job_ended()

    def _follow(self, background: "asyncio.Task[Any]", cancel: Cancel) -> None:
        """Keeps the permit until the engine has finished the response, or it is cancelled."""

        async def follow(hold: Hold, unwanted: "asyncio.Future[None]") -> None:
            try:
                await asyncio.wait([background, unwanted], return_when=asyncio.FIRST_COMPLETED)
                if not background.done():
                    try:
                        await cancel()
                    except Exception as error:
                        self._link.warn("The engine did not cancel a response.", error)
                    await asyncio.wait([background])
                await self.stop_with(background)  # a cancel returns before the engine has let go
            finally:
                hold.release()
                self._end()

        if self._background is None:
            self._background = background
            self._unwanted = background.get_loop().create_future()
            self._follower = asyncio.create_task(follow(self._hold(), self._unwanted))

    def cancel_background(self) -> None:
        """As its client's `/cancel` would. Without a response in the background, nothing."""
        if self._background is not None:
            resolve(self._unwanted)

    def usage(self) -> Usage:
        if self._background is not None and not self._background.done():
            return Usage()  # the line is written now, and would pass a part off as the whole
        with self._link.guarded("jobs"):
            return self._job.usage()
        return Usage()

    async def stop_with(self, app: "asyncio.Task[Any]") -> None:
        """Stops what is in the engine, and whatever the app still submits before it returns.

        A response in the background is meant to outlive its client, and is left alone."""
        try:
            while self._background in (None, app):
                app_returned = app.done()
                with anyio.fail_after(_STOP_TIMEOUT):
                    await self._job.stop()
                if app_returned:
                    return
                await asyncio.wait([app], timeout=_READ_EVERY)
        except Exception as error:
            self._link.warn("The engine did not confirm an abort.", error)
