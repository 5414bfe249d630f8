"""The life of one gated request: receiving, queued, running, streaming.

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
from starlette.types import Message, Receive, Scope, Send

from ..gate.ticket import State
from ..layers import is_behind_base_http
from ..observe.record import Record
from ..observe.status import LiveRow
from ..threads import call_on
from ..wire.prompt import read_prompt, skim_prompt
from ..wire.refusal import refusal
from ..wire.reply import BATCH_BYTES
from .account import Account
from .answers import answer_nobody, refusal_messages
from .caller import sane_id
from .inbound import BodyRefused, Inbound
from .outbound import Outbound, hear_disconnects
from .pools import watch_thread_pools
from .request import LiveRequest, current, put_in_state
from .response import is_last
from .run import AppRun
from .shared import Shared
from .work import Work

Mode = Literal["cancel", "wait", "release"]  # what a disconnect does
_LONG_SILENCE = 0.02
_LINGER = 0.1  # after the last chunk, for an exception right behind it


class Route(Struct, frozen=True):
    name: str
    mode: Mode


class Exchange(Struct, eq=False):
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
    _dropped_since_cancel: int = 0
    _left_after_end_at: float | None = None

    @classmethod
    def open(
        cls, shared: Shared, route: Route, scope: Scope, receive: Receive, send: Send
    ) -> "Exchange":
        loop, account = asyncio.get_running_loop(), Account.open(shared, scope, route.name)
        inbound = Inbound(receive, shared.budget, asyncio.current_task(loop))
        outbound = Outbound(send, loop, shared.turns)
        return cls(loop, shared, scope, route.mode, account, account.record, inbound, outbound)

    async def serve(self, receive: Receive) -> None:
        self._shared.live.add(self)
        try:
            if await self._get_permit():
                await self._run_app()
            # BaseHTTPMiddleware raises if nothing is sent, even to a client that has left.
            if self._record.status is None and is_behind_base_http(self._scope, receive):
                await self._answer_departed_client()
        except asyncio.CancelledError:
            self._server_cancelled()
            raise
        except Exception as error:
            if self._run is None:
                self._failed(error)
            raise
        finally:
            try:
                if unfinished := self._clean_up():
                    with anyio.CancelScope(shield=True):
                        await asyncio.wait(unfinished)
            finally:
                self._dropping = self._served = True
                self._inbound.close()

    # Before the app is called

    async def _get_permit(self) -> bool:
        shared, account = self._shared, self._account
        if shared.engine.checks_keys and (answer := await shared.engine.own_refusal(self._scope)):
            await self._answer(answer)
            return False
        try:
            if shared.door.gate.draining:
                raise BodyRefused("draining")
            body = await self._inbound.read_body(account.caller.body_length(), account.arrived)
        except BodyRefused as refused:
            await self._refuse(refused.code)
            return False
        if body is None:
            self._client_lost()
        elif shared.memory is not None or not shared.assessor.is_instant(body):
            await self._assess(body)
        elif self._passes_through(body):
            return True
        else:
            account.describe(read_prompt(body, self._scope["path"]), None)
        if not self._dropping:
            self._record.phase = "queued"
            if decision := shared.door.enter(account.ticket):
                self._inbound.watch(self._connection_closed)
                await decision
        if account.ticket.refusal and not self._dropping:
            await self._refuse(account.ticket.refusal)
        return account.ticket.state is State.RUNNING

    def _passes_through(self, body: bytes) -> bool:
        door = self._shared.door
        prompt = door.gate.counts_only_permits and skim_prompt(body, self._scope["path"])
        if not (prompt and door.pass_through(self._account.ticket)):
            return False
        self._account.describe_briefly(prompt, body)
        return True

    async def _assess(self, body: bytes) -> None:
        assessor, memory = self._shared.assessor, self._shared.memory
        self._inbound.watch(self._connection_closed)
        with anyio.CancelScope() as self._assessing:
            prompt = await assessor.prompt(body, self._scope["path"])
            self._account.describe(prompt, await assessor.demand(self._scope, body))
            if memory is not None:
                await memory.fresh_reading()
        self._assessing = None

    async def _refuse(self, code: str) -> None:
        self._account.end_as("rejected", code)
        shared, ticket = self._shared, self._account.ticket
        if shared.memory is not None:
            shared.memory.note_refusal(ticket, self._record.request_id)
        status, receive = shared.settings.reject_status, self._inbound.receive
        refused = refusal(code, self._scope["path"], status, ticket.retry_after)
        await self._answer(await refusal_messages(refused, self._scope, receive, shared.cors))

    async def _answer(self, messages: list[Message]) -> None:
        await self._inbound.discard_body(self._account.caller, self._connection_closed)
        if not self._inbound.body_ended and self._scope.get("http_version", "1.1") < "2":
            messages[0]["headers"] = [*messages[0]["headers"], (b"connection", b"close")]
        for message in messages:
            await self._send(message)

    async def _answer_departed_client(self) -> None:
        async def send(message: Message) -> None:
            await self._outbound.send(message, time.monotonic())

        if self._record.outcome == "disconnected":
            await answer_nobody(self._scope, self._inbound.receive, send)

    # While the app runs

    async def _run_app(self) -> None:
        scope, account = self._scope, self._account
        self._record.phase, account.silent_since = "running", time.monotonic()
        self._work = Work(self._hold_released)
        self._request = LiveRequest(
            self._record.request_id, self._work, self._shared.log, self.loop
        )
        put_in_state(scope, self._request)
        # A job in the background is meant to outlive its client.
        if not (self._shared.engine.is_generic or account.in_background):
            account.job = self._shared.engine.begin(scope)
        if self._mode == "cancel" or self._record.stream:
            self._could_be_cancelled()
        if scope.get("asgi", {}).get("spec_version", "2.0") not in ("2.0", "2.1", "2.2", "2.3"):
            # From 2.4 on, apps stop listening for the disconnect and expect `send` to raise.
            scope["asgi"] = {**scope["asgi"], "spec_version": "2.3"}
        run = self._run = AppRun(self._app_returned, anyio.CancelScope())
        run.start(self.loop, self._call_app)
        if not run.task.done():  # with eager tasks, it may be
            await self._inbound.listen(self._connection_closed)
        if not run.task.done():
            await asyncio.wait([run.task])
            run.note_end()
        run.pass_on_context()
        if run.error is not None:
            raise run.error

    async def _call_app(self) -> None:
        assert self._request is not None
        token, job = current.set(self._request), self._account.job
        if job is not None:
            job.make_current()
        try:
            if not self._dropping:
                await self._shared.app(self._scope, self._inbound.receive, self._send)
        finally:
            current.reset(token)
            if job is not None:
                job.end()

    async def _send(self, message: Message) -> None:
        now, account, outbound = time.monotonic(), self._account, self._outbound
        batch = account.response.batch
        if batch is not None and message.get("more_body") and not self._dropping:
            # The path of nearly every token. It is `Outbound.send`, written out to save a call.
            body, task = message.get("body", b""), asyncio.current_task(self.loop)
            if len(body) < BATCH_BYTES:
                batch += body
            else:
                account.response.note_chunk(body, now)
            account.silent_since = outbound.sending_since[task] = now
            try:
                await outbound.server_send(message)
                self._record.bytes_sent += len(body)
            except BaseException as error:
                del outbound.sending_since[task]
                if not outbound.means_lost(error, task):
                    raise
                self._client_lost()
            else:
                del outbound.sending_since[task]
                if self._dropping:
                    outbound.take_back(task)
            if len(batch) > BATCH_BYTES:
                account.response.catch_up()
        elif message["type"] == "http.response.start":
            await self._send_start(message, now)
            if self._record.phase != "streaming":
                return
        elif is_last(message):
            await self._send_last(message, now)
            return
        else:
            size = account.response.note(message, False, now)
            if self._dropping:
                await self._drop()
            else:
                account.silent_since = account.silent_since and now
                self._count(size, await outbound.send(message, now))
        if now > outbound.look_up_at and outbound.is_hogging(now):
            await hear_disconnects()
            outbound.is_hogging(now)  # the next step is measured from this turn

    async def _send_start(self, message: Message, now: float) -> None:
        account, record, response = self._account, self._record, self._account.response
        # If it has blocked the loop, clients may have left unheard. An engine never blocks.
        if self._run and now - (account.silent_since or now) > _LONG_SILENCE and not account.job:
            await hear_disconnects()
        message = {**message, "headers": list(message.get("headers", ()))}
        response.note_start(message, account.ticket.size.choices, now)
        if response.own_id is None:
            message["headers"].append((b"x-request-id", record.request_id.encode()))
        else:  # the log must have the id that the client sees
            record.request_id = sane_id(response.own_id) or record.request_id
        if self._dropping:
            await self._drop()
            return
        if self._run is not None:
            account.silent_since = now
            if response.length is None:
                record.phase = "streaming"
                self._could_be_cancelled()  # Starlette itself cancels a stream whose client left
        if await self._outbound.send(message, now):
            record.status = message["status"]
        else:
            self._client_lost()

    async def _send_last(self, message: Message, now: float) -> None:
        account = self._account
        self._only_last_chunk_left = account.response.has_ended()
        size = account.response.note(message, True, now)
        # Before the send, since servers report a finished response as a disconnect too.
        self._last_chunk = True
        self._end_app_part()
        if account.span is not None:
            account.annotate_span(self._request)
        if self._record.phase == "streaming" and not self._dropping:
            with anyio.CancelScope(shield=True):  # Starlette takes that report for a real one
                self._count(size, await self._outbound.send(message, now))
        elif not self._dropping:
            self._count(size, await self._outbound.send(message, now))
        if not (self._linger or self._just_sent_last or self._line_due):
            if not self._is_interrupted():
                account.ended_at = time.monotonic()
            self._just_sent_last = True
            self.loop.call_soon(self._after_last_chunk)

    def _after_last_chunk(self) -> None:
        """By now the app has nearly always returned, and the server has ended our listening."""
        self._just_sent_last = False
        if self._line_due:
            self._inbound.stop_listening()
        else:
            self._linger = self.loop.call_later(_LINGER, self._make_line_due)

    def _count(self, size: int, was_sent: bool) -> None:
        if was_sent:
            self._record.bytes_sent += size
        else:
            self._client_lost()

    def _could_be_cancelled(self) -> None:
        if self._account.job is None and self._mode != "release":
            watch_thread_pools()

    async def _drop(self) -> None:
        if self._left_after_end_at is not None:
            left_for = time.monotonic() - self._left_after_end_at
            if not self._account.response.has_ended():  # it was the end of one turn only
                self._abandoned(None, self._left_after_end_at)
            elif left_for > self._shared.settings.disconnect_grace:  # keep-alives, for ever
                self._interrupt()
        if self._run is not None and self._run.cancelled:
            # A generator that never awaits gives the cancel nowhere else to land.
            self._dropped_since_cancel += 1
            if self._dropped_since_cancel > 1:
                await anyio.lowlevel.checkpoint()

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
        return self._account.row(self._request, now)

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
