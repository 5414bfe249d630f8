"""One request's time in the engine: its counts, its abort, and its life in the background."""

import asyncio
from collections.abc import Callable
from typing import Any

import anyio

from ..host.concurrency import resolve
from ..host.holds import Hold
from ..protocols.tokens import Usage
from .base import Cancel, Engine, Job, current_job
from .faults import Faults

_STOP_EVERY = 0.02
_STOP_TIMEOUT = 60  # far beyond any engine step: an engine that is silent this long has died


class LinkedJob:
    """A job whose faults never reach the request."""

    def __init__(self, job: Job, engine: Engine, faults: Faults, hold: Callable[[], Hold]) -> None:
        self.cancels_at_once = job.cancels_at_once
        self._job, self._engine, self._faults, self._hold = job, engine, faults, hold
        self._background: asyncio.Task[Any] | None = None
        job.on_background = self._follow
        engine.jobs.add(job)

    def make_current(self) -> None:
        self._token = current_job.set(self._job)

    def end(self) -> None:
        current_job.reset(self._token)
        if self._background is None:
            self._end()

    def _end(self) -> None:
        self._job.on_background = None  # no cycle is left for the collector
        self._engine.jobs.discard(self._job)

    def _follow(self, background: "asyncio.Task[Any]", cancel: Cancel) -> None:
        """Keeps the permit until the engine has finished the response, or it is cancelled."""

        async def follow(hold: Hold, unwanted: "asyncio.Future[None]") -> None:
            try:
                await asyncio.wait([background, unwanted], return_when=asyncio.FIRST_COMPLETED)
                if not background.done():
                    try:
                        await cancel()
                    except Exception as error:
                        self._faults.log.warn(
                            "engine_failed", "The engine did not cancel a response.", error
                        )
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
        with self._faults.guarded("jobs"):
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
                await asyncio.wait([app], timeout=_STOP_EVERY)
        except Exception as error:
            self._faults.log.warn("engine_failed", "The engine did not confirm an abort.", error)


def note_background_tasks(app_state: object) -> None:
    """Both engines keep a background response's task in a dictionary, by the response's id."""
    if responses := getattr(app_state, "openai_serving_responses", None):
        responses.background_tasks = _NotingTasks(responses)


class _NotingTasks(dict[str, asyncio.Task[Any]]):
    def __init__(self, responses: Any) -> None:
        super().__init__(responses.background_tasks)
        self._responses = responses

    def __setitem__(self, response_id: str, task: asyncio.Task[Any]) -> None:
        super().__setitem__(response_id, task)
        if (job := current_job.get()) and job.on_background:
            job.on_background(task, lambda: self._responses.cancel_responses(response_id))
