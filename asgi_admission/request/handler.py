"""Takes one gated request from its first byte to its log line.

It tells the request's `Lifecycle` what happens, and does what that returns.
"""

import asyncio
import contextlib
import math
from collections.abc import Callable

import anyio
from msgspec import Struct
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..host.concurrency import call_on, resolve, running_loop
from ..protocols.refusal import status_of
from ..telemetry.status import LiveRow
from .answers import Answers
from .attempt import Attempt
from .classify import Demand
from .intake import Intake
from .receive import Receiver
from .record import Account
from .send import Sender
from .services import Services
from .state import Action, Actions, Client, Lifecycle, Mode, State

_LINGER = 0.1


class Route(Struct, frozen=True):
    name: str
    mode: Mode
    # For work that is no HTTP request: what stands in for the app, and what the work needs.
    app: ASGIApp | None = None
    demand: Demand | None = None


class Handler:
    # Set only when there is one, so that a waiter stays small.
    _intake: Intake | None = None
    _attempt: Attempt | None = None
    _answers: Answers | None = None
    _answering: asyncio.Task[None] | None = None
    _stopped: asyncio.Future[None] | None = None
    _linger: asyncio.TimerHandle | None = None
    _dismissed_for = ""

    def __init__(
        self, services: Services, route: Route, scope: Scope, receive: Receive, send: Send
    ) -> None:
        self.loop = loop = asyncio.get_running_loop()
        self._services, self._route, self._scope = services, route, scope
        self._server_receive = receive
        self._life = Lifecycle(route.mode)
        self._account = Account.open(services, self._life, scope, route.name)
        self._account.is_http = route.app is None
        task = asyncio.current_task(loop)
        self._receiver = Receiver(receive, services.budget, services.now, loop, task)
        self._sender = self._new_sender(send)

    async def serve(self) -> None:
        life = self._life
        self._services.live.add(self)
        try:
            await self._admit()
            while life.state is State.RUNNING:
                await self._run_app()
                if life.state in (State.PREEMPTED, State.QUEUED):
                    await self._queue_again()
            if life.state is State.REFUSING:
                if self._attempt is not None:  # it was cancelled just after a preemption
                    self._start_over()
                await self.answers.refuse(life.reason or "")
            elif life.outcome == "disconnected" and self._account.record.status is None:
                await self.answers.answer_nobody(self._server_receive)
            elif self._answers is not None:
                await self._explain_silence()
        except asyncio.CancelledError:
            self._act(life.cancelled())
            raise
        except Exception as error:
            if self._attempt is None:
                self._returned(error)
            await self._explain_silence()
            raise
        finally:
            try:
                if unfinished := self._clean_up():
                    with anyio.CancelScope(shield=True):
                        await asyncio.wait(unfinished)
            finally:
                self._act(life.server_returned())

    async def _explain_silence(self) -> None:
        """After a keep-alive's 200, the server cannot send its 500 for an app that failed."""
        is_waiting = self._life.client is Client.PRESENT and self._answering is None
        if is_waiting and self._answers is not None and self._answers.has_only_kept_alive:
            await self._answers.break_in("exception")

    @property
    def answers(self) -> Answers:
        if self._answers is None:
            parts = (self._account, self._receiver, self._sender, self._connection_closed)
            self._answers = Answers(self._services, self._scope, *parts)
        return self._answers

    @property
    def refusal(self) -> tuple[str, float | None]:
        """Why it was refused or stopped, and the hint in seconds."""
        return self._life.reason or "cancelled", self.answers.retry_after

    def _new_sender(self, send: Send) -> Sender:
        services, account = self._services, self._account
        parts = (self._life, account, account.response, self._act, self._response_began)
        return Sender(send, self.loop, services, *parts)

    # Before the app is called

    async def _admit(self) -> None:
        services, account, life = self._services, self._account, self._life
        checks_key = services.engine.checks_keys and account.is_http
        if checks_key and (answer := await services.engine.own_refusal(self._scope)):
            self._act(life.refused(None))
            return await self.answers.send(answer)
        parts = (life, account, self._receiver, self._act, self._connection_closed)
        self._intake = Intake(services, *parts)
        await self._intake.take_in(self._scope, self._route.demand)
        self._intake = None
        if life.state is State.QUEUED:
            await self._queue()
        return None

    async def _queue(self) -> None:
        services, ticket = self._services, self._account.ticket
        # A file can make its class preemptible while it waits.
        may_yield = services.settings.classes or services.settings.config
        on_preempt = self._preempt_soon if may_yield and self._account.is_http else None
        keepalive = services.settings.keepalive
        keepalive = keepalive if keepalive and self._account.wants_events else None
        if keepalive and services.now() + keepalive < ticket.answer_by:
            ticket.answer_by = math.inf  # a client's limit on silence will never be reached
        if decision := services.controller.enter(ticket, on_preempt):
            self._receiver.watch(self._connection_closed)
            if keepalive:
                self.answers.keep_alive(keepalive)
            await decision
            if self._answers is not None and not self._account.kept_alive:
                self._answers.stop_keeping_alive()  # so its response can have its own status
        if ticket.refusal is None:
            self._receiver.keeps_body = ticket.can_be_preempted
            self._act(self._life.granted())
        else:
            self._act(self._life.refused(ticket.refusal))
            if services.memory is not None:
                services.memory.note_refusal(ticket, self._account.record.request_id)

    async def _queue_again(self) -> None:
        if self._life.state is State.PREEMPTED:
            self._stopped = self.loop.create_future()
            await self._stopped
        if self._life.state is State.QUEUED:
            self._start_over()
            await self._queue()

    def _start_over(self) -> None:
        self._account.start_over()
        self._attempt = None
        self._sender = self.answers.sender = self._new_sender(self._sender.server_send)

    # While the app runs

    async def _run_app(self) -> None:
        services, account = self._services, self._account
        # Routers change the scope, and a preempted request needs it again as it was.
        scope = _copy_of(self._scope) if self._receiver.keeps_body else self._scope
        if scope is self._scope and account.caller.header(b"origin"):
            self.answers.keep_scope()
        parts = (self._receiver.deliver(), self._returned, self._work_stopped)
        attempt = Attempt(services, self._life, account, *parts)
        attempt.prepare(scope)  # if this raises, there is no task to clean up after
        self._attempt, run = attempt, attempt.run
        attempt.start(self._route.app or services.app, scope, self._sender)
        if not run.task.done():  # with eager tasks, it may be
            await self._receiver.listen(self._connection_closed)
        if not run.task.done():
            await asyncio.wait([run.task])
            run.note_end()
        if self._life.state in (State.PREEMPTED, State.QUEUED, State.REFUSING):
            return
        run.pass_on_context()
        if run.error is not None and self._answering is None:
            raise run.error

    def _clean_up(self) -> list[asyncio.Task[None]]:
        """Returns the tasks that are yet to end."""
        self._receiver.release_body()
        tasks = [self._receiver.stop_watching()]
        if (attempt := self._attempt) is None:
            self._act(self._life.returned())
        else:
            attempt.run.note_end_once_done()
            tasks += [attempt.run.task, attempt.engine_stop]
        tasks += [self._answering, self._answers.stop_keeping_alive() if self._answers else None]
        return [task for task in tasks if task and not task.done()]

    # Events that come by a callback

    def _connection_closed(self) -> None:
        life = self._life
        if life.has_response_to_give:
            self._act(life.connection_closed(self._account.response.has_ended()))
        elif self._attempt is not None:
            self._attempt.delivery.close()

    def _response_began(self, start: Message) -> None:
        if self._receiver.keeps_body:
            self._services.controller.spare(self._account.ticket)
            self._receiver.release_body()
        if self._attempt is not None and self._account.caller.header(b"origin"):
            self._services.cors.note(self._scope, start)

    def _preempt_soon(self) -> None:
        """Not within the gate's pass, and not before the server's task has seen the grant."""
        with contextlib.suppress(RuntimeError):  # its loop is closed
            self.loop.call_soon_threadsafe(self._preempt)

    def _preempt(self) -> None:
        if self._life.state is State.QUEUED and self._account.ticket.is_running:
            self._preempt_soon()
        elif not self._sender.has_begun:
            self._act(self._life.preempted())

    async def forward(self, message: Message) -> bool:
        """A WebSocket's own message, under SEND_TIMEOUT. Whether the server took it."""
        return await self._sender.forward(message, self._services.now())

    def take_leaving_for_success(self) -> None:
        self._account.leaving_is_success = True

    def _returned(self, error: BaseException | None) -> None:
        if isinstance(error, asyncio.CancelledError):
            self._act(self._life.cancelled())
        elif error is not None:
            self._account.note_error(error)
        # By then, the server's report of the finished response has nearly always ended it.
        self.loop.call_soon(self._receiver.stop_listening)
        if self._answers is not None and self._life.state is not State.PREEMPTING:
            self._answers.stop_keeping_alive()
        self._act(self._life.returned(raised=error is not None))

    def _work_stopped(self) -> None:
        self._act(self._life.work_stopped())

    # For `Live`

    @property
    def is_running(self) -> bool:
        return self._account.request is not None

    def check_timeouts(self, now: float) -> float:
        settings, receiver = self._services.settings, self._receiver
        reading_due = sending_due = running_due = math.inf
        if receiver.is_reading and receiver.heard_at is not None:
            reading_due = receiver.heard_at + settings.body_timeout
            if now >= reading_due:
                receiver.time_out()
        if self._sender.sending_since:
            sending_due = min(self._sender.sending_since.values()) + settings.send_timeout
            if now >= sending_due:
                self._act(self._life.client_lost(False, "slow_client"))
                self._sender.mute()
        if (attempt := self._attempt) is not None:
            if now >= attempt.runs_until:
                attempt.runs_until = math.inf
                self._dismiss("run_timeout")
            running_due = attempt.runs_until
        return min(reading_due, sending_due, running_due, self._account.check_for_stall(now))

    def excuse(self, seconds: float, now: float) -> None:
        self._receiver.excuse(seconds, now)
        for task, since in self._sender.sending_since.items():
            self._sender.sending_since[task] = min(now, since + seconds)

    def cancel_if(self, request_id: str | None, tenant: str | None) -> bool:
        record = self._account.record
        is_meant = request_id in (None, record.request_id) and tenant in (
            None,
            (record.tenant or "").lower(),
        )
        if is_meant:
            call_on(self.loop, lambda: self._dismiss("cancelled"))
        return is_meant

    def _dismiss(self, reason: str) -> None:
        self._dismissed_for = reason  # its line may have been written with another
        self._act(self._life.dismissed(reason))

    @property
    def progressed_at(self) -> float:
        return self._account.progressed_at

    def is_stuck(self, now: float) -> bool:
        account, limit = self._account, self._services.settings.stall_warning
        if self._attempt is not None and self._attempt.told_at < math.inf:
            return account.stopped_at is None and now - self._attempt.told_at >= limit
        is_flowing = self._life.state is State.STREAMING and not self._sender.sending_since
        return account.is_stalled(now) and (is_flowing or account.job is not None)

    def row(self, now: float) -> LiveRow:
        return self._account.row(now, on_its_loop=running_loop() is self.loop)

    def is_stalled(self, now: float) -> bool:
        return self._account.is_stalled(now)

    async def give_up(self) -> None:
        if not self._account.is_http:
            self._dismiss("cancelled")
            self._act(self._life.linger_over())
            self.write_owed_line()

    def write_owed_line(self) -> None:
        engine_stop = self._attempt.engine_stop if self._attempt else None
        if engine_stop is None or engine_stop.done():  # the server does wait for that
            self._act(self._life.shutting_down())

    # Actions

    def _act(self, actions: Actions) -> None:
        for action in actions:
            _ACTIONS[action](self)

    def _note_departure(self) -> None:
        self._account.left_at = self._services.now()

    def _hang_up(self) -> None:
        self._sender.mute()
        if self._attempt is not None:
            self._attempt.delivery.close()

    def _stop_classifying(self) -> None:
        if self._intake is not None:
            self._intake.stop_classifying()

    def _stop_engine(self) -> None:
        if self._attempt is not None:
            self._attempt.stop_engine()

    def _tell_app(self) -> None:
        if self._attempt is not None:
            self._attempt.tell_app()

    def _cancel_after_grace(self) -> None:
        if self._attempt is not None:
            self._attempt.cancel_after_grace()

    def _answer_for_the_app(self) -> None:
        if not self._sender.has_begun:
            code = self._life.reason or ""
            self._account.record.status = status_of(code, self._services.settings.reject_status)
        self._answering = self.loop.create_task(self.answers.break_in(self._life.reason or ""))

    def _end_holds(self) -> None:
        if self._attempt is not None:
            self._attempt.end_holds(self._dismissed_for)

    def _wake(self) -> None:
        if self._stopped is not None:
            resolve(self._stopped)

    def _cancel_now(self) -> None:
        if self._attempt is not None:
            self._attempt.cancel_now()

    def _end_response(self) -> None:
        self._account.response.close()
        if self._attempt is None:
            self._work_stopped()
        else:
            self._attempt.end_response()

    def _start_linger(self) -> None:
        self._linger = self.loop.call_later(_LINGER, self._stop_lingering)

    def _stop_lingering(self) -> None:
        self._act(self._life.linger_over())

    def _leave_gate(self) -> None:
        account = self._account
        peak = self._services.controller.leave(account.ticket, account.served())
        account.record.peak_in_flight = peak

    def _write_line(self) -> None:
        if self._linger is not None:
            self._linger.cancel()
        self._account.write()

    def _forget(self) -> None:
        self._services.live.requests.pop(self, None)


def _copy_of(scope: Scope) -> Scope:
    return {**scope, "headers": list(scope["headers"]), "state": dict(scope.get("state", ()))}


_ACTIONS: dict[Action, Callable[[Handler], None]] = {
    action: getattr(Handler, f"_{action.name.lower()}") for action in Action
}
