"""The state of one gated request, and how it ends.

Three things happen once each, in any order: the app's part ends (its last chunk, or its return),
the request is interrupted (the client leaves, or the server cancels), and the last hold is
released. `_settle` looks after each of them whether the permit and the log line are due.
"""

import asyncio
import math
import time
from typing import Literal

import anyio
from msgspec import Struct
from starlette.types import Scope

from ..gate.ticket import State
from ..observe.record import Record
from ..observe.status import LiveRow
from ..threads import call_on, running_loop
from .account import Account
from .inbound import Inbound
from .outbound import Outbound
from .request import LiveRequest
from .run import AppRun
from .shared import Shared
from .work import Work

Mode = Literal["cancel", "wait", "release"]  # what a disconnect does
_LINGER = 0.1  # after the last chunk, for an exception right behind it


class Life(Struct, eq=False):
    """It and its parts are structs, since those are the cheapest objects to make."""

    loop: asyncio.AbstractEventLoop
    _shared: Shared
    _scope: Scope
    _mode: Mode
    _account: Account
    _record: Record
    _inbound: Inbound
    _outbound: Outbound
    # Made at admission, so that a waiter stays small.
    _work: Work | None = None
    _request: LiveRequest | None = None
    _run: AppRun | None = None

    _assessing: anyio.CancelScope | None = None
    _engine_stop: asyncio.Task[None] | None = None
    _linger: asyncio.TimerHandle | None = None
    _just_sent_last: bool = False
    _last_chunk: bool = False
    _only_last_chunk_left: bool = False
    _app_part_over: bool = False
    _line_due: bool = False
    _served: bool = False
    _dropping: bool = False
    _left_after_end_at: float | None = None

    # For `Live`

    @property
    def is_running(self) -> bool:
        return self._request is not None

    def check_timeouts(self, now: float) -> float:
        settings, account = self._shared.settings, self._account
        reading_due = sending_due = stall_due = math.inf
        if self._inbound.is_reading and self._inbound.heard_at is not None:
            reading_due = self._inbound.heard_at + settings.body_timeout
            if now >= reading_due:
                self._inbound.time_out()
        if self._outbound.sending_since:
            sending_due = min(self._outbound.sending_since.values()) + settings.send_timeout
            if now >= sending_due:
                self._client_lost("slow_client")
                self._outbound.abandon()
        if account.silent_since is not None and not (account.stalled or account.stopped_at):
            stall_due = account.silent_since + settings.stall_warning
            if now >= stall_due:
                account.warn_of_stall(now)
        return min(reading_due, sending_due, stall_due)

    def row(self, now: float) -> LiveRow:
        return self._account.row(self._request, now, on_its_loop=running_loop() is self.loop)

    def is_stalled(self, now: float) -> bool:
        return self._account.is_stalled(now)

    def write_owed_line(self) -> None:
        if self._served:
            self._write_line()

    # Interruptions

    def _is_interrupted(self) -> bool:
        return self._request is not None and self._request.disconnected

    def _connection_closed(self) -> None:
        if not self._last_chunk:
            self._client_lost()

    def _client_lost(self, reason: str | None = None) -> None:
        if self._dropping:
            return
        self._dropping = True
        self._outbound.abandon()
        if self._last_chunk:  # it could not be sent; the work is over all the same
            if reason or not self._only_last_chunk_left:
                self._account.end_as("disconnected", reason)
        elif reason or not self._account.response.has_ended():
            self._abandoned(reason, time.monotonic())
        else:
            self._left_after_end_at = time.monotonic()
        self._inbound.close()

    def _abandoned(self, reason: str | None, when: float) -> None:
        account = self._account
        account.end_as("disconnected", reason)
        account.left_at = when
        self._interrupt()

    def _server_cancelled(self) -> None:
        is_sending_last = self._last_chunk and not (
            self._linger or self._just_sent_last or self._line_due
        )
        if not self._app_part_over or is_sending_last:
            self._account.end_as("failed", "cancelled")
        self._dropping = True
        self._outbound.abandon()
        if not self._app_part_over:
            self._interrupt()
        self._inbound.close()
        if self._run is not None:
            self._run.cancel()

    def _interrupt(self) -> None:
        run, work, request = self._run, self._work, self._request
        if run is None or work is None or request is None:
            if self._assessing is not None:
                self._assessing.cancel()
            self._give_back()
            return
        if request.disconnected or work.stopped:
            return
        work.count_pool_jobs()
        grace, job = self._shared.settings.disconnect_grace, self._account.job
        if job is not None and (self._mode != "wait" or self._record.reason == "cancelled"):
            hold = work.hold()
            self._engine_stop = self.loop.create_task(job.stop_with(run.task))
            self._engine_stop.add_done_callback(lambda _: hold.release())
            grace = 0 if job.cancels_at_once else grace
        request.turn_flag()
        if self._mode == "release" and self._record.outcome == "disconnected":
            self._give_back()
        elif self._mode == "cancel" and not self._app_part_over:
            run.cancel_after(grace)

    # The end

    def _after_last_chunk(self) -> None:
        """By now the app has nearly always returned, and the server has ended our listening."""
        self._just_sent_last = False
        if self._line_due:
            self._inbound.stop_listening()
        else:
            self._linger = self.loop.call_later(_LINGER, self._make_line_due)

    def _app_returned(self, error: BaseException | None) -> None:
        if isinstance(error, asyncio.CancelledError):
            self._server_cancelled()
        elif error is not None:
            self._failed(error)
        elif not (self._last_chunk or self._dropping):
            self._account.end_as("failed", "truncated")
        if not self._just_sent_last:
            self._inbound.stop_listening()
        self._line_due = True
        self._end_app_part()

    def _failed(self, error: BaseException) -> None:
        # Task groups wrap what their one child raised.
        while len(inner := list(getattr(error, "exceptions", ()))) == 1:
            error = inner[0]
        self._record.error_type = type(error).__name__
        self._account.end_as("failed", "exception")

    def _end_app_part(self) -> None:
        response = self._account.response
        if not self._app_part_over:
            self._app_part_over = True
            response.close()
            if self._run is not None:
                self._run.spare()
        if self._work and (self._record.outcome == "failed" or response.status >= 500):
            self._work.count_pool_jobs()  # such as one that the app gave up waiting for
        self._settle()

    def _hold_released(self) -> None:
        call_on(self.loop, self._settle)

    def _make_line_due(self) -> None:
        self._line_due = True
        self._settle()

    def _settle(self) -> None:
        account = self._account
        stopped = account.stopped_at is not None
        if self._app_part_over and not stopped and (not self._work or self._work.try_to_stop()):
            stopped, account.stopped_at, account.silent_since = True, time.monotonic(), None
            self._give_back()
        # An interrupted request's line says how long its work went on, so it waits for that.
        if self._line_due and (stopped or not self._is_interrupted()):
            self._write_line()
            if stopped:
                self._shared.live.requests.pop(self, None)

    def _write_line(self) -> None:
        if self._account.written:
            return
        if self._linger is not None:
            self._linger.cancel()
        if self._record.peak_in_flight is None:
            self._record.peak_in_flight = self._shared.door.peak_in_flight(self._account.ticket)
        self._account.write(self._request)

    def _give_back(self) -> None:
        ticket = self._account.ticket
        if ticket.state in (State.RUNNING, State.WAITING, State.ASKING):
            served = self._account.served(self._request)
            self._record.peak_in_flight = self._shared.door.leave(ticket, served)

    def _clean_up(self) -> list[asyncio.Task[None]]:
        """Returns the tasks that are yet to end."""
        self._inbound.release_body()
        watcher, run = self._inbound.stop_watching(), self._run
        if run is None:
            self._line_due = True
            self._end_app_part()
        elif run.task.done():
            run.note_end()
            if watcher is None and self._engine_stop is None:
                return []
        else:
            run.task.add_done_callback(lambda _: run.note_end())
        tasks = (watcher, run.task if run else None, self._engine_stop)
        return [task for task in tasks if task and not task.done()]
