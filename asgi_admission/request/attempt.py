"""One call of the app: what it is given, and how it is stopped. Only preemption makes a second."""

import asyncio
import contextvars
import functools
import math
import threading
from collections.abc import Callable
from typing import Any

from starlette.types import ASGIApp, Scope

from ..host.concurrency import call_on
from ..host.workers import litserve_index
from ..protocols.layers import plain_generator_of
from .context import LiveRequest, current, put_in_state
from .receive import Delivery
from .record import Account
from .send import Sender
from .services import Services
from .state import Lifecycle
from .work import AppRun, Hold, Holds, current_holds

_SPECS_WITHOUT_RAISING_SEND = ("2.0", "2.1", "2.2", "2.3")


class Attempt:
    engine_stop: asyncio.Task[None] | None = None
    told_at = math.inf  # to stop
    _to_close: tuple[Any, Hold] | None = None

    def __init__(
        self,
        services: Services,
        life: Lifecycle,
        account: Account,
        delivery: Delivery,
        on_return: Callable[[BaseException | None], None],
        on_work_stopped: Callable[[], None],
    ) -> None:
        self._services, self._life, self._account = services, life, account
        self._loop, self._on_work_stopped = asyncio.get_running_loop(), on_work_stopped
        self.delivery, self.run = delivery, AppRun(on_return)
        self._holds = Holds(self._hold_released)
        account.request = self._request = LiveRequest(
            account.record.request_id, self._holds, services.log, self._loop, services.pool
        )
        account.silent_since = services.now()
        self.runs_until = account.silent_since + (services.settings.run_timeout or math.inf)

    def prepare(self, scope: Scope) -> None:
        account, engine = self._account, self._services.engine
        put_in_state(scope, self._request)
        if account.is_http and not engine.is_generic:
            account.job = engine.begin(scope, self._request.hold, account.in_background)
        if self._life.mode == "wait" and litserve_index() is not None:
            # Its worker goes on whatever happens here, so the stream must too, to show its end.
            scope["asgi"] = {**scope.get("asgi", {}), "spec_version": "2.4"}
        elif scope.get("asgi", {}).get("spec_version", "2.0") not in _SPECS_WITHOUT_RAISING_SEND:
            # From 2.4 on, apps stop listening for the disconnect and expect `send` to raise.
            scope["asgi"] = {**scope["asgi"], "spec_version": "2.3"}

    def start(self, app: ASGIApp, scope: Scope, sender: Sender) -> None:
        sender.run = self.run
        self.run.start(self._loop, functools.partial(self._call, app, scope, sender))

    async def _call(self, app: ASGIApp, scope: Scope, sender: Sender) -> None:
        job = self._account.job
        request_token, holds_token = current.set(self._request), current_holds.set(self._holds)
        if job is not None:
            job.make_current()
        try:
            if not sender.is_muted:
                await app(scope, self.delivery.receive, sender.send)
        finally:
            if self._to_close is not None:
                _close_in_a_thread(*self._to_close)
                self._to_close = None
            current.reset(request_token)
            current_holds.reset(holds_token)
            if job is not None:
                job.end()

    # Stopping it

    def stop_engine(self) -> None:
        if (job := self._account.job) and not self.engine_stop:
            hold = self._holds.pool_job()
            self.engine_stop = self._loop.create_task(job.stop_with(self.run.task))
            self.engine_stop.add_done_callback(lambda _: hold.release())

    def tell_app(self) -> None:
        if self.run.task is not None:
            self.run.note_generator()
            if generator := plain_generator_of(self.run.task):
                self._to_close = self._to_close or (generator, self._holds.pool_job())
        self._holds.count_pool_jobs()
        self._request.turn_flag()

    def cancel_after_grace(self) -> None:
        job, grace = self._account.job, self._services.settings.disconnect_grace
        self.told_at = min(self.told_at, self._services.now())
        if job is not None and job.cancels_at_once:
            self.run.may_clean_up = False  # SGLang's sleeps for 2 s, and aborts what we have
            self.run.cancel_after(0)
        else:
            # A WSGI thread needs the app's task to take its output, or it blocks for ever.
            self.run.cancel_after(grace, self._has_heard, lambda: self._holds.has_wsgi_thread)

    def _has_heard(self) -> bool:
        """An app that knows, and has fallen silent, is cleaning up."""
        return self._request.has_heard or self.delivery.was_heard

    def cancel_now(self) -> None:
        self.run.cancel_for_the_server()

    def end_holds(self, reason: str) -> None:
        def end() -> None:
            if self._holds.end_holds(reason):
                self._services.log.warn("hold_ended", "A hold() was ended, to free its permit.")

        if (job := self._account.job) is not None:
            job.cancel_background()
        is_stopping = self._life.outcome is not None or job is not None
        self.told_at = min(self.told_at, self._services.now())
        self._loop.call_later(self._services.settings.disconnect_grace * is_stopping, end)

    # Seeing it stop

    def end_response(self) -> None:
        self.run.spare()
        self._holds.app_is_done = True
        if self._life.outcome == "failed" or self._account.response.is_apps_failure:
            self._holds.count_pool_jobs()  # such as one that the app gave up waiting for
        self._see_if_work_has_stopped()

    def _hold_released(self) -> None:
        call_on(self._loop, self._see_if_work_has_stopped)

    def _see_if_work_has_stopped(self) -> None:
        if not self._holds.try_to_stop():
            return
        account, progress, now = self._account, self._services.live.progress, self._services.now()
        if self.told_at < math.inf:  # being cut short is no progress
            progress.note(account.progressed_at)
            if self._life.phase == "streaming" and account.silent_since is not None:
                progress.note_silence(account.silent_since, now)
        else:
            progress.note(now)
        account.stopped_at, account.silent_since = now, None
        self._on_work_stopped()


def _close_in_a_thread(generator: Any, hold: Hold) -> None:
    """Not a pool's, which may be full. What it raises is only printed, as at a collection."""

    def close() -> None:
        with hold:
            if not generator.gi_running:
                generator.close()

    run = contextvars.copy_context().run
    threading.Thread(target=run, args=(close,), name="admission-close", daemon=False).start()
