"""One request's time in the engine: its counts, its abort, and its life in the background."""

import abc
import asyncio
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

import anyio

from ..host.concurrency import resolve
from ..host.holds import Hold
from ..protocols.tokens import Usage
from .hooks import Faults, now

_SUBMITTING_SECONDS = 1.0  # an admitted request is taken to be tokenizing for at most this long
_STOP_EVERY = 0.02
_STOP_TIMEOUT = 60  # far beyond any engine step: an engine that is silent this long has died

# How an engine's hooks know which request is calling them.
current_job: ContextVar["Job | None"] = ContextVar("admission_job", default=None)


class Job(abc.ABC):
    """What one HTTP request has put into the engine. A fault of it never reaches the request."""

    # Whether cancelling the app is a safe way to keep it from submitting more.
    cancels_at_once = False
    submitted: float | None = None
    _background: asyncio.Task[Any] | None = None  # the engine's, which outlives the app's

    @abc.abstractmethod
    def counts(self) -> Usage:
        """Those that the engine has so far."""

    @abc.abstractmethod
    async def abort(self) -> None:
        """Ends what was submitted up to now, and returns when the engine has let go of it."""

    def admit(self, jobs: set["Job"], faults: Faults, hold: Callable[[], Hold]) -> None:
        """It is one of `jobs` until it ends."""
        self._admitted, self._jobs, self._faults, self._hold = now(), jobs, faults, hold
        jobs.add(self)

    def is_submitting(self, time: float) -> bool:
        return self.submitted is None and time - self._admitted < _SUBMITTING_SECONDS

    def make_current(self) -> None:
        self._token = current_job.set(self)

    def end(self) -> None:
        current_job.reset(self._token)
        if self._background is None:
            self._jobs.discard(self)

    def follow(self, background: asyncio.Task[Any], cancel: Callable[[], Awaitable[Any]]) -> None:
        """Keeps the permit until the engine has finished the response, or it is cancelled."""

        async def follow(hold: Hold, unwanted: asyncio.Future[None]) -> None:
            try:
                await asyncio.wait([background, unwanted], return_when=asyncio.FIRST_COMPLETED)
                if not background.done():
                    try:
                        await cancel()
                    except Exception as error:
                        message = "The engine did not cancel a response."
                        self._faults.log.warn("engine_failed", message, error)
                    await asyncio.wait([background])
                await self.stop_with(background)  # a cancel returns before the engine has let go
            finally:
                hold.release()
                self._jobs.discard(self)

        if self._background is None and self in self._jobs:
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
            return self.counts()
        return Usage()

    async def stop_with(self, app: asyncio.Task[Any]) -> None:
        """Stops what is in the engine, and whatever the app still submits before it returns.

        A response in the background is meant to outlive its client, and is left alone."""
        try:
            while self._background in (None, app):
                app_returned = app.done()
                with anyio.fail_after(_STOP_TIMEOUT):
                    await self.abort()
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
        if job := current_job.get():
            job.follow(task, lambda: self._responses.cancel_responses(response_id))
