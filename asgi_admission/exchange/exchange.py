"""The life of one gated request: receiving, queued, running, streaming.

Three things happen once each, in any order: the app's part ends (its last chunk, or its return),
the request is interrupted (the client leaves, or the server cancels), and the last hold is
released. `_settle` looks after each of them whether the permit and the log line are due.
"""

import asyncio
import contextlib
import time
from typing import Literal

import anyio
from starlette.types import Message, Receive, Scope, Send

from ..gate.ticket import State
from ..layers import is_base_http
from ..observe.record import milliseconds
from ..wire.refusal import refusal
from .account import Account
from .answers import answer_nobody, refusal_messages
from .caller import Caller, sane_id
from .door import call_on
from .inbound import BodyRefused, Inbound
from .outbound import Outbound, hear_disconnects
from .pools import current_work, watch_thread_pools
from .request import LiveRequest, current, put_in_state
from .response import is_last
from .run import AppRun
from .shared import Shared
from .watchdog import Watchdog
from .work import Work

Mode = Literal["cancel", "wait", "release"]
_LONG_SILENCE = 0.02
_LINGER = 0.1  # after the last chunk, for an exception right behind it


class Exchange:
    def __init__(self, shared: Shared, scope: Scope, receive: Receive, send: Send, mode: Mode):
        settings, caller = shared.settings, Caller(scope)
        self._shared, self._scope, self._mode = shared, scope, mode
        self._loop = asyncio.get_running_loop()
        self._account = Account(scope, caller, settings, shared.log)
        self._record = self._account.record
        self._inbound = Inbound(receive, caller.headers, shared.budget, self._connection_closed)
        self._outbound = Outbound(send, settings.send_timeout, self._client_lost)
        self._work = Work(on_release=lambda: call_on(self._loop, self._settle))
        self._request = LiveRequest(self._record.request_id, self._work, shared.log)
        self._stall = Watchdog(settings.stall_warning, self._warn_of_stall)
        # One on a parent app shows only in the `receive` that it hands down.
        self._must_answer = shared.must_always_answer or is_base_http(receive)
        self._admission = anyio.CancelScope()
        self._run: AppRun | None = None
        self._engine_stop: asyncio.Task[None] | None = None
        self._linger: asyncio.TimerHandle | None = None
        self._last_chunk = self._only_last_chunk_left = False
        self._app_part_over = False
        self._line_due = False
        self._dropping = False
        self._dropped_since_cancel = 0
        self._left_after_end_at: float | None = None
        self._stopped_at: float | None = None

    async def serve(self) -> None:
        try:
            if await self._get_permit():
                await self._run_app()
            if self._must_answer and self._record.status is None:
                await self._answer_departed_client()
        except asyncio.CancelledError:
            self._server_cancelled()
            raise
        except Exception as error:
            if self._run is None:
                self._failed(error)
            raise
        finally:
            await self._clean_up()

    # Before the app is called

    async def _get_permit(self) -> bool:
        if answer := await self._shared.engine.own_refusal(self._scope):
            await self._answer(answer)
            return False
        try:
            with self._admission:
                await self._receive_and_wait()
        except BodyRefused as refused:
            await self._refuse(refused.code)
            return False
        if self._dropping:
            return False
        if code := self._account.ticket.refusal:
            await self._refuse(code)
        return self._account.ticket.state is State.RUNNING

    async def _receive_and_wait(self) -> None:
        shared = self._shared
        if shared.door.gate.draining:
            raise BodyRefused("draining")
        body = await self._inbound.read_body(shared.settings.body_timeout)
        if body is None:
            return
        prompt = await shared.assessor.prompt(body, self._scope["path"])
        self._account.describe(prompt, await shared.assessor.demand(self._scope, body))
        if not self._dropping:
            self._record.phase = "queued"
            await shared.door.enter(self._account.ticket)

    async def _refuse(self, code: str) -> None:
        self._account.end_as("rejected", code)
        shared, wait = self._shared, self._account.ticket.retry_after
        refused = refusal(code, self._scope["path"], shared.settings.reject_status, wait)
        receive = self._inbound.receive
        await self._answer(await refusal_messages(refused, self._scope, receive, shared.cors))

    async def _answer(self, messages: list[Message]) -> None:
        await self._inbound.discard_body()
        if not self._inbound.body_ended and self._scope.get("http_version", "1.1") < "2":
            messages[0]["headers"] = [*messages[0]["headers"], (b"connection", b"close")]
        for message in messages:
            await self._send(message)

    async def _answer_departed_client(self) -> None:
        async def send(message: Message) -> None:
            await self._outbound.send(message)

        if self._record.outcome == "disconnected":
            await answer_nobody(self._scope, self._inbound.receive, send)

    # While the app runs

    async def _run_app(self) -> None:
        self._record.phase = "running"
        self._stall.restart(time.monotonic())
        put_in_state(self._scope, self._request)
        if not self._account.in_background:  # such a job is meant to outlive its client
            self._account.job = self._shared.engine.begin(self._scope)
        if self._mode == "cancel" or self._record.stream:
            self._could_be_cancelled()
        if self._scope.get("asgi", {}).get("spec_version", "2.0") not in ("2.0", "2.1", "2.2"):
            # From 2.4 on, apps stop listening for the disconnect and expect `send` to raise.
            self._scope["asgi"] = {**self._scope["asgi"], "spec_version": "2.3"}
        run = self._run = AppRun(self._call_app, self._app_returned)
        await asyncio.wait([run.task])
        run.pass_on_context()
        if run.error is not None:
            raise run.error

    async def _call_app(self) -> None:
        request_token, work_token = current.set(self._request), current_work.set(self._work)
        job = self._account.job
        try:
            with job.as_current() if job else contextlib.nullcontext():
                if not self._dropping:
                    await self._shared.app(self._scope, self._inbound.receive, self._send)
        finally:
            current.reset(request_token)
            current_work.reset(work_token)

    async def _send(self, message: Message) -> None:
        starting = message["type"] == "http.response.start"
        if starting and self._may_have_blocked_the_loop():
            await hear_disconnects()
        now, last = time.monotonic(), is_last(message)
        if starting:
            message = {**message, "headers": list(message.get("headers", ()))}
        if last:
            self._only_last_chunk_left = self._account.response.has_ended()
        size = self._account.response.note(message, now)
        if starting:
            self._response_starting(message)
        if last:
            # Before the send, since servers report a finished response as a disconnect too.
            self._last_chunk = True
            self._end_app_part()
        elif self._run is not None and not self._work.stopped:
            self._stall.restart(now)

        if self._dropping:
            await self._drop(last)
        elif await self._outbound.send(message):
            self._record.bytes_sent += size
            if starting:
                self._record.status = message["status"]
        if not last:
            await self._outbound.let_others_run()
            self._outbound.returning_to_app()
        elif self._linger is None and not self._line_due:
            if not self._request.disconnected:
                self._account.ended_at = time.monotonic()
            self._linger = self._loop.call_later(_LINGER, self._make_line_due)

    def _may_have_blocked_the_loop(self) -> bool:
        """Then its own client and the waiters' may have left unheard. An engine never blocks."""
        ran_for = time.monotonic() - self._account.ticket.started
        return self._run is not None and self._account.job is None and ran_for > _LONG_SILENCE

    def _response_starting(self, message: Message) -> None:
        response = self._account.response
        if "x-request-id" in response.headers:  # the log must have the id that the client sees
            own_id = sane_id(response.headers["x-request-id"])
            self._record.request_id = own_id or self._record.request_id
        else:
            message["headers"].append((b"x-request-id", self._record.request_id.encode()))
        if self._run is not None and not self._dropping and response.length is None:
            self._record.phase = "streaming"
            self._could_be_cancelled()  # Starlette itself cancels a stream whose client left

    def _could_be_cancelled(self) -> None:
        if self._account.job is None and self._mode != "release":
            watch_thread_pools()

    async def _drop(self, last: bool) -> None:
        if self._left_after_end_at is not None and not last:
            left_for = time.monotonic() - self._left_after_end_at
            if not self._account.response.has_ended():  # it was the end of one turn only
                self._abandoned(None, self._left_after_end_at)
            elif left_for > self._shared.settings.disconnect_grace:  # keep-alives, for ever
                self._interrupt()
        if self._run is not None and self._run.cancelled and not last:
            # A generator that never awaits gives the cancel nowhere else to land.
            self._dropped_since_cancel += 1
            if self._dropped_since_cancel > 1:
                await anyio.lowlevel.checkpoint()

    def _warn_of_stall(self) -> None:
        names = ("request_id", "method", "path", "model", "tenant", "phase", "bytes_sent")
        fields = {name: getattr(self._record, name) for name in names}
        silent = milliseconds(0, self._shared.settings.stall_warning)
        stall = {"silent_ms": silent, "disconnected": self._request.disconnected}
        self._shared.log.emit("stalled", {**fields, **stall})

    # Interruptions

    def _connection_closed(self) -> None:
        if not self._last_chunk:
            self._client_lost(None)

    def _client_lost(self, reason: str | None) -> None:
        if self._dropping:
            return
        self._dropping = True
        self._outbound.abandon()
        response = self._account.response
        if self._last_chunk:  # it could not be sent; the work is over all the same
            if reason or not self._only_last_chunk_left:
                self._account.end_as("disconnected", reason)
        elif reason or not response.has_ended():
            self._abandoned(reason, time.monotonic())
        else:
            self._left_after_end_at = time.monotonic()
        self._inbound.close()

    def _abandoned(self, reason: str | None, when: float) -> None:
        self._account.end_as("disconnected", reason)
        self._account.left_at = when
        self._interrupt()

    def _server_cancelled(self) -> None:
        if not self._app_part_over or (self._last_chunk and self._linger is None):
            self._account.end_as("failed", "cancelled")
        self._dropping = True
        self._outbound.abandon()
        if not self._app_part_over:
            self._interrupt()
        self._inbound.close()
        if self._run is not None:
            self._run.cancel()

    def _interrupt(self) -> None:
        if self._run is None:
            self._admission.cancel()
            self._give_back()
            return
        if self._request.disconnected or self._work.stopped:
            return
        self._work.count_pool_jobs()
        grace, job = self._shared.settings.disconnect_grace, self._account.job
        if job is not None and (self._mode != "wait" or self._record.reason == "cancelled"):
            hold = self._work.hold()
            self._engine_stop = self._loop.create_task(job.stop_with(self._run.task))
            self._engine_stop.add_done_callback(lambda _: hold.release())
            grace = 0 if job.cancels_at_once else grace
        self._request.turn_flag()
        if self._mode == "release" and self._record.outcome == "disconnected":
            self._give_back()
        elif self._mode == "cancel" and not self._app_part_over:
            self._run.cancel_after(grace)

    # The end

    def _app_returned(self, error: BaseException | None) -> None:
        if isinstance(error, asyncio.CancelledError):
            self._server_cancelled()
        elif error is not None:
            self._failed(error)
        elif not (self._last_chunk or self._dropping):
            self._account.end_as("failed", "truncated")
        self._line_due = True
        self._end_app_part()

    def _failed(self, error: BaseException) -> None:
        # Task groups wrap what their one child raised.
        while len(inner := list(getattr(error, "exceptions", ()))) == 1:
            error = inner[0]
        self._record.error_type = type(error).__name__
        self._account.end_as("failed", "exception")

    def _end_app_part(self) -> None:
        self._app_part_over = True
        self._account.response.close()
        if self._record.outcome == "failed" or (self._account.response.status or 0) >= 500:
            self._work.count_pool_jobs()  # such as one that the app gave up waiting for
        if self._run is not None:
            self._run.spare()
        self._settle()

    def _make_line_due(self) -> None:
        self._line_due = True
        self._settle()

    def _settle(self) -> None:
        if self._app_part_over and self._work.try_to_stop():
            self._stopped_at = time.monotonic()
            self._stall.close()
            self._give_back()
        # An interrupted request's line says how long its work went on, so it waits for that.
        if self._line_due and (self._work.stopped or not self._request.disconnected):
            self._write_line()

    def _write_line(self) -> None:
        self._shared.owed_lines.discard(self._write_line)
        if self._linger is not None:
            self._linger.cancel()
        peak = self._shared.door.peak_in_flight(self._account.ticket)
        self._record.peak_in_flight = self._record.peak_in_flight or peak
        self._account.write(self._request, self._stopped_at)

    def _give_back(self) -> None:
        ticket, door = self._account.ticket, self._shared.door
        if ticket.state in (State.WAITING, State.RUNNING):
            self._record.peak_in_flight = door.peak_in_flight(ticket)
            door.leave(ticket, self._account.served(self._request))

    async def _clean_up(self) -> None:
        self._inbound.release_body()
        if self._run is None:
            self._line_due = True
            self._end_app_part()
        tasks = (self._inbound.stop_watching(), self._run and self._run.task, self._engine_stop)
        try:
            if unfinished := [task for task in tasks if task and not task.done()]:
                with anyio.CancelScope(shield=True):
                    await asyncio.wait(unfinished)
        finally:
            self._dropping = True
            self._inbound.close()
            self._outbound.close()
            if not self._account.written:
                self._shared.owed_lines.add(self._write_line)
