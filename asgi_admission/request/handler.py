"""Takes one gated request from its first byte to its log line.

It tells the request's `Lifecycle` what happens, and does what that returns.
"""

import asyncio
import contextlib
import functools
import math
from collections.abc import Callable

import anyio
from msgspec import Struct
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..process.concurrency import call_on, resolve, running_loop
from ..process.workers import litserve_index
from ..protocols.prompt import read_prompt
from ..protocols.refusal import status_of
from ..scheduler.preemption import MAX_PREEMPTIONS
from ..telemetry.record import LiveRow
from .answers import Answers
from .classify import Demand
from .context import LiveRequest, current, put_in_state
from .receive import BodyRefused, Delivery, Receiver
from .record import Account
from .send import Sender
from .services import Services
from .state import Action, Actions, Client, Lifecycle, Mode, State
from .work import AppRun, Holds, current_holds

_LINGER = 0.1
_SPECS_WITHOUT_RAISING_SEND = ("2.0", "2.1", "2.2", "2.3")


class Route(Struct, frozen=True):
    name: str
    mode: Mode
    # For work that is no HTTP request: what stands in for the app, and what the work needs.
    app: ASGIApp | None = None
    demand: Demand | None = None


class Handler:
    # Set only when there is one, so that a waiter stays small.
    _run: AppRun | None = None
    _delivery: Delivery | None = None
    _holds: Holds | None = None
    _classifying: anyio.CancelScope | None = None
    _answers: Answers | None = None
    _engine_stop: asyncio.Task[None] | None = None
    _answering: asyncio.Task[None] | None = None
    _stopped: asyncio.Future[None] | None = None
    _linger: asyncio.TimerHandle | None = None
    _told_at = _runs_until = math.inf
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
                if self._run is not None:  # it was cancelled just after a preemption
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
            if self._run is None:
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
        try:
            if services.controller.gate.draining:
                raise BodyRefused("draining")
            body = await self._receiver.read_body(account.caller.body_length(), account.arrived)
        except BodyRefused as refused:
            return self._act(life.refused(refused.code))
        if body is None:
            return self._connection_closed()
        self._act(life.body_read())
        if services.memory is None and not services.charge and services.assessor.is_instant(body):
            prompt = read_prompt(body, self._scope["path"], account.caller.body_encoding())
            account.describe(self._scope, prompt, self._route.demand)
        else:
            await self._classify(body)
        if services.budget.is_short and self._would_crowd_out_the_urgent():
            self._act(life.refused("queue_full"))
            services.controller.refund(account.ticket)
        self._act(life.classified())
        if life.state is State.QUEUED:
            await self._queue()
        return None

    def _would_crowd_out_the_urgent(self) -> bool:
        """A body has to be held before its class is known, so the last room is kept for them."""
        classes = self._services.controller.gate.lines.classes
        own = classes.get(self._account.ticket.request_class)
        if own is None or not own.waiting or self._life.state is not State.CLASSIFYING:
            return False
        return any(each.rules.priority < own.rules.priority for each in list(classes.values()))

    async def _queue(self) -> None:
        services, ticket = self._services, self._account.ticket
        rules = services.settings.classes.get(ticket.request_class)
        may_yield = bool(rules and rules.preemptible and self._account.is_http)
        preemptions = ticket.preemptions + ticket.is_running  # the gate has yet to count this one
        self._receiver.keeps_body = may_yield and preemptions < MAX_PREEMPTIONS
        on_preempt = self._preempt_soon if self._receiver.keeps_body else None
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
        self._run = self._holds = self._delivery = self._engine_stop = None
        self._told_at = self._runs_until = math.inf
        self._sender = self.answers.sender = self._new_sender(self._sender.server_send)

    async def _classify(self, body: bytes) -> None:
        services, account, scope = self._services, self._account, self._scope
        assessor = services.assessor
        self._receiver.watch(self._connection_closed)
        with anyio.CancelScope() as self._classifying:
            prompt = await assessor.prompt(body, scope["path"], account.caller.body_encoding())
            if assessor.would_wait and self._route.demand is None:
                self._wait_as_in_the_queue(self._classifying)
            if self._life.state is State.CLASSIFYING:
                demand = self._route.demand or await assessor.demand(scope, body)
                account.describe(scope, prompt, demand)
                if services.memory is not None:
                    await services.memory.fresh_reading()
                if services.charge is not None:
                    await services.charge(account.ticket)
        if self._classifying.cancelled_caught:
            self._act(self._life.refused("queue_timeout"))
        self._classifying = None
        if self._life.state is not State.CLASSIFYING:
            services.controller.refund(account.ticket)

    def _wait_as_in_the_queue(self, waiting: anyio.CancelScope) -> None:
        """For a thread to call the hook in."""
        services, settings = self._services, self._services.settings
        if services.assessor.waiting >= services.controller.gate.queue.shared_room:
            self._act(self._life.refused("queue_full"))
        else:
            waiting.deadline = anyio.current_time() + settings.queue_timeout

    # While the app runs

    async def _run_app(self) -> None:
        services, account = self._services, self._account
        # Routers change the scope, and a preempted request needs it again as it was.
        scope = _copy_of(self._scope) if self._receiver.keeps_body else self._scope
        if scope is self._scope and account.caller.header(b"origin"):
            self.answers.keep_scope()
        account.silent_since = services.now()
        self._runs_until = account.silent_since + (services.settings.run_timeout or math.inf)
        self._holds = Holds(self._hold_released)
        request = LiveRequest(
            account.record.request_id, self._holds, services.log, self.loop, services.pool
        )
        account.request, self._delivery = request, self._receiver.deliver()
        put_in_state(scope, request)
        if account.is_http and not services.engine.is_generic:
            account.job = services.engine.begin(scope, request.hold, account.in_background)
        if self._life.mode == "wait" and litserve_index() is not None:
            # Its worker goes on whatever happens here, so the stream must too, to show its end.
            scope["asgi"] = {**scope.get("asgi", {}), "spec_version": "2.4"}
        elif scope.get("asgi", {}).get("spec_version", "2.0") not in _SPECS_WITHOUT_RAISING_SEND:
            # From 2.4 on, apps stop listening for the disconnect and expect `send` to raise.
            scope["asgi"] = {**scope["asgi"], "spec_version": "2.3"}
        run = self._run = self._sender.run = AppRun(self._returned)
        run.start(self.loop, functools.partial(self._call_app, scope))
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

    async def _call_app(self, scope: Scope) -> None:
        request, job = self._account.request, self._account.job
        assert request is not None
        assert self._delivery is not None
        request_token, holds_token = current.set(request), current_holds.set(self._holds)
        if job is not None:
            job.make_current()
        try:
            if not self._sender.is_muted:
                app = self._route.app or self._services.app
                await app(scope, self._delivery.receive, self._sender.send)
        finally:
            current.reset(request_token)
            current_holds.reset(holds_token)
            if job is not None:
                job.end()

    def _clean_up(self) -> list[asyncio.Task[None]]:
        """Returns the tasks that are yet to end."""
        self._receiver.release_body()
        watcher, run = self._receiver.stop_watching(), self._run
        if run is None:
            self._act(self._life.returned())
        elif run.task.done():
            run.note_end()
        else:
            run.task.add_done_callback(lambda _: run.note_end())
        keepalive = self._answers and self._answers.stop_keeping_alive()
        tasks = (watcher, run and run.task, self._engine_stop, self._answering, keepalive)
        return [task for task in tasks if task and not task.done()]

    # Events that come by a callback

    def _connection_closed(self) -> None:
        life = self._life
        if life.has_response_to_give:
            self._act(life.connection_closed(self._account.response.has_ended()))
        elif self._delivery is not None:
            self._delivery.close()

    def _response_began(self, start: Message) -> None:
        if self._receiver.keeps_body:
            self._services.controller.spare(self._account.ticket)
            self._receiver.release_body()
        if self._run is not None and self._account.caller.header(b"origin"):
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

    def _hold_released(self) -> None:
        call_on(self.loop, self._see_if_work_has_stopped)

    def _see_if_work_has_stopped(self) -> None:
        if self._holds is None or self._holds.try_to_stop():
            account, now = self._account, self._services.now()
            progress = self._services.live.progress
            if self._told_at < math.inf:  # being cut short is no progress
                progress.note(self.progressed_at)
                if self._life.phase == "streaming" and account.silent_since is not None:
                    progress.note_silence(account.silent_since, now)
            elif self._holds is not None:
                progress.note(now)
            account.stopped_at, account.silent_since = now, None
            self._act(self._life.work_stopped())

    # For `Live`

    @property
    def is_running(self) -> bool:
        return self._account.request is not None

    def check_timeouts(self, now: float) -> float:
        settings, receiver = self._services.settings, self._receiver
        reading_due = sending_due = math.inf
        if receiver.is_reading and receiver.heard_at is not None:
            reading_due = receiver.heard_at + settings.body_timeout
            if now >= reading_due:
                receiver.time_out()
        if self._sender.sending_since:
            sending_due = min(self._sender.sending_since.values()) + settings.send_timeout
            if now >= sending_due:
                self._act(self._life.client_lost(False, "slow_client"))
                self._sender.mute()
        if now >= self._runs_until:
            self._runs_until = math.inf
            self._dismiss("run_timeout")
        return min(reading_due, sending_due, self._runs_until, self._account.check_for_stall(now))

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
        return (self._account.response.last_chunk_at and self._account.silent_since) or -math.inf

    def is_stuck(self, now: float) -> bool:
        account, limit = self._account, self._services.settings.stall_warning
        if self._told_at < math.inf:
            return account.stopped_at is None and now - self._told_at >= limit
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
        if self._engine_stop is None or self._engine_stop.done():  # the server does wait for that
            self._act(self._life.shutting_down())

    # Actions

    def _act(self, actions: Actions) -> None:
        for action in actions:
            _ACTIONS[action](self)

    def _note_departure(self) -> None:
        self._account.left_at = self._services.now()

    def _hang_up(self) -> None:
        self._sender.mute()
        if self._delivery is not None:
            self._delivery.close()

    def _stop_classifying(self) -> None:
        if self._classifying is not None:
            self._classifying.cancel()

    def _stop_engine(self) -> None:
        if (job := self._account.job) and self._holds and self._run and not self._engine_stop:
            hold = self._holds.pool_job()
            self._engine_stop = self.loop.create_task(job.stop_with(self._run.task))
            self._engine_stop.add_done_callback(lambda _: hold.release())

    def _tell_app(self) -> None:
        if self._run is not None and self._run.task is not None:
            self._run.note_generator()
        if request := self._account.request:
            request.holds.count_pool_jobs()
            request.turn_flag()

    def _cancel_after_grace(self) -> None:
        job, grace = self._account.job, self._services.settings.disconnect_grace
        self._told_at = min(self._told_at, self._services.now())
        if self._run is not None and job is not None and job.cancels_at_once:
            self._run.may_clean_up = False  # SGLang's sleeps for 2 s, and aborts what we have
            self._run.cancel_after(0)
        elif self._run is not None and self._holds is not None:
            holds = self._holds
            # A WSGI thread needs the app's task to take its output, or it blocks for ever.
            self._run.cancel_after(grace, self._has_heard, lambda: holds.has_wsgi_thread)

    def _has_heard(self) -> bool:
        """An app that knows, and has fallen silent, is cleaning up."""
        request, delivery = self._account.request, self._delivery
        return bool((request and request.has_heard) or (delivery and delivery.was_heard))

    def _answer_for_the_app(self) -> None:
        if not self._sender.has_begun:
            code = self._life.reason or ""
            self._account.record.status = status_of(code, self._services.settings.reject_status)
        self._answering = self.loop.create_task(self.answers.break_in(self._life.reason or ""))

    def _end_holds(self) -> None:
        def end() -> None:
            if holds is not None and holds.end_holds(self._dismissed_for):
                self._services.log.warn("hold_ended", "A hold() was ended, to free its permit.")

        holds, job = self._holds, self._account.job
        if job is not None:
            job.cancel_background()
        is_stopping = self._life.outcome is not None or job is not None
        self._told_at = min(self._told_at, self._services.now())
        self.loop.call_later(self._services.settings.disconnect_grace * is_stopping, end)

    def _wake(self) -> None:
        if self._stopped is not None:
            resolve(self._stopped)

    def _cancel_now(self) -> None:
        if self._run is not None:
            self._run.cancel_for_the_server()

    def _end_response(self) -> None:
        response, holds = self._account.response, self._holds
        response.close()
        if self._run is not None:
            self._run.spare()
        if holds is not None:
            holds.app_is_done = True
            if self._life.outcome == "failed" or response.status >= 500 or response.status == 408:
                holds.count_pool_jobs()  # such as one that the app gave up waiting for
        self._see_if_work_has_stopped()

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
