"""The means to stop one call of the app. The request's `Lifecycle` says which to use, and when."""

import asyncio
from dataclasses import dataclass

from ..host.app_run import AppRun
from .account import Account
from .context import LiveRequest
from .receive import Receiver


@dataclass
class Stopping:
    _account: Account
    _receiver: Receiver
    _request: LiveRequest
    _run: AppRun
    _loop: asyncio.AbstractEventLoop
    engine_stop: asyncio.Task[None] | None = None

    def stop_engine(self) -> None:
        if (job := self._account.job) and not self.engine_stop:
            hold = self._request.holds.pool_job()
            self.engine_stop = self._loop.create_task(job.stop_with(self._run.task))
            self.engine_stop.add_done_callback(lambda _: hold.release())

    def tell_app(self) -> None:
        on_disconnect = self._account.life.on_disconnect
        if on_disconnect == "auto":
            self._note_time()
        elif on_disconnect != "observe" and self._run.task is not None:
            self._run.close_generators_at_the_end(self._request.holds)
        self._request.holds.pool_jobs_count = True
        self._request.turn_flag()

    def cancel_after_grace(self) -> None:
        job, request, run = self._account.job, self._request, self._run
        self._note_time()
        run.close_generators_at_the_end(request.holds)
        if job is not None and job.cancels_at_once:
            run.may_clean_up = False  # SGLang's sleeps for 2 s, and aborts what we have
            return run.cancel_after(0)
        return run.cancel_after(
            self._account.services.settings.disconnect_grace,
            # An app that knows, and has fallen silent, is cleaning up.
            is_cleaning_up=lambda: request.has_heard or self._receiver.was_heard,
            # A WSGI thread needs the app's task to take its output, or it blocks for ever.
            must_go_on=lambda: request.holds.has_wsgi_thread,
        )

    def end_holds(self, reason: str) -> None:
        services, job = self._account.services, self._account.job

        def end() -> None:
            if self._request.holds.end_holds(reason):
                services.log.warn("hold_ended", "A hold() was ended, to free its permit.")

        if job is not None:
            job.cancel_background()
        self._note_time()
        is_stopping = self._account.life.outcome is not None or job is not None
        self._loop.call_later(services.settings.disconnect_grace * is_stopping, end)

    def _note_time(self) -> None:
        self._account.told_at = min(self._account.told_at, self._account.services.now())
