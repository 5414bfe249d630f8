"""Takes one gated request from its first byte to its log line.

It tells the request's `Lifecycle` what happens, and does what that returns.
"""

import asyncio
import contextlib
import functools
import math
from typing import Any

import anyio
from starlette.types import Message, Receive, Scope, Send

from ..host.app_run import AppRun
from ..host.concurrency import call_on, resolve, running_loop
from ..host.holds import Holds
from ..protocols.prompt import is_quick_to_read, read_prompt
from ..protocols.refusal import status_of
from ..telemetry.status import LiveRow
from .account import Account
from .answers import Answers
from .classify import Demand
from .closing import served, write_line
from .context import LiveRequest, current, put_in_state
from .receive import BodyRefused, Receiver
from .send import Sender, is_client_gone
from .services import Route, Services
from .state import Actions, Lifecycle
from .stopping import Stopping

_LINGER = 0.1
_SPECS_WITHOUT_RAISING_SEND = ("2.0", "2.1", "2.2", "2.3")


class Handler:
    def __init__(
        self, services: Services, route: Route, scope: Scope, receive: Receive, send: Send
    ) -> None:
        self.loop = loop = asyncio.get_running_loop()
        self._services, self._route, self._scope = services, route, scope
        self._server_receive, is_observed = receive, services.settings.observe
        self._life = Lifecycle("observe" if is_observed else route.on_disconnect)
        self.account = Account.open(services, self._life, scope, route)
        self._receiver = Receiver(
            receive,
            services.budget,
            services.live.client_time,
            loop,
            asyncio.current_task(loop),
            self.account.ticket.tenant,
            is_observed,
            self._connection_closed,
            self._crowded_out,
        )
        self._beat = services.live.beat_of(loop)
        self._sender = self._new_sender(send)
        self._classifying: anyio.CancelScope | None = None
        self._answers: Answers | None = None
        self._answering: asyncio.Task[None] | None = None
        self._stopped: asyncio.Future[None] | None = None
        self._dismissed_for = ""
        # Of one call of the app. Only preemption makes a second.
        self._run: AppRun | None = None
        self._request: LiveRequest
        self._stopping: Stopping | None = None
        self._runs_until = math.inf

    async def serve(self) -> None:
        life = self._life
        self._services.live.add(self, self._beat)
        try:
            await self._take_in()
            if life.state == "QUEUED":
                await self._queue()
            while life.state == "RUNNING":
                await self._run_app()
                if life.state in ("PREEMPTED", "QUEUED"):
                    await self._queue_again()
            if life.state == "REFUSING":
                if self._run is not None:  # it was cancelled just after a preemption
                    self._start_over()
                await self.answers.refuse(life.reason or "")
            elif life.outcome == "disconnected" and self.account.status is None:
                if not self._sender.has_begun_for_nobody:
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
        is_waiting = self._life.client == "PRESENT" and self._answering is None
        if is_waiting and self._answers is not None and self._answers.has_only_kept_alive:
            await self._answers.break_in("exception")

    def _clean_up(self) -> list[asyncio.Task[Any]]:
        """Returns the tasks that are yet to end."""
        self._receiver.release_body()
        if self._run is None:
            self._act(self._life.returned())
        else:
            self._run.note_end()
        tasks = (
            self._receiver.stop_watching(),
            self._stop_keeping_alive(),
            self._run.task if self._run else None,
            self._stopping.engine_stop if self._stopping else None,
            self._answering,
        )
        return [task for task in filter(None, tasks) if not task.done()]

    @property
    def answers(self) -> Answers:
        if self._answers is None:
            self._answers = Answers(
                self._services, dict(self._scope), self.account, self._receiver, self._sender
            )
        return self._answers

    @property
    def refusal(self) -> tuple[str, float | None]:
        """Why it was refused or stopped, and the hint in seconds."""
        return self._life.reason or "cancelled", self.answers.retry_after

    def _new_sender(self, send: Send) -> Sender:
        return Sender(
            send,
            self.loop,
            self._services.now,
            self._services.live,
            self._beat,
            self._life,
            self.account,
            self.account.response,
            self._act,
            self._response_began,
        )

    # On the way to the queue

    async def _take_in(self) -> None:
        services, account, life, scope = self._services, self.account, self._life, self._scope
        if not self._receiver.is_observed:
            checks_key = services.engine.checks_keys and account.is_http
            if checks_key and (answer := await services.engine.own_refusal(scope)):
                life.refused(None)
                return await self.answers.send(answer)
            if services.controller.gate.draining:
                return life.refused("draining")
        length = account.caller.body_length(scope.get("http_version", "1.1"))
        try:
            body = await self._receiver.read_body(length)
        except BodyRefused as refused:
            return life.refused(refused.code)
        if body is None:
            return self._connection_closed()
        life.body_read()
        encoding, hashes = account.caller.body_encoding(), services.controller.wants_pieces
        has_steps = services.memory or services.charge or services.assessor.hook is not None
        if not has_steps and is_quick_to_read(body, encoding):
            prompt = read_prompt(body, scope["path"], encoding, hashes)
            account.describe(scope, prompt, self._route.demand)
        else:
            await self._classify(body, encoding, hashes)
        if services.budget.is_short and self._would_crowd_out_the_urgent():
            life.refused("queue_full")
            services.controller.refund(account.ticket)
        return life.classified()

    async def _classify(self, body: bytes, encoding: str, hashes: bool) -> None:
        services, account, scope = self._services, self.account, self._scope
        assessor, demand = services.assessor, self._route.demand
        if not self._receiver.is_observed:  # else it goes to the app even if its client leaves
            self._receiver.watch()
        with anyio.CancelScope() as self._classifying:
            prompt = await assessor.prompt(body, scope["path"], encoding, hashes)
            if assessor.would_wait and demand is None:
                if self._receiver.is_observed:
                    demand = Demand()
                else:
                    self._wait_as_in_the_queue(self._classifying)
            if self._life.state == "CLASSIFYING":
                account.describe(scope, prompt, demand or await assessor.demand(scope, body))
                if services.memory is not None and not self._receiver.is_observed:
                    await services.memory.fresh_reading()
                if services.charge is not None:
                    await services.charge(account.ticket)
        if self._classifying.cancelled_caught:
            self._life.refused("queue_timeout")
        self._classifying = None
        if self._life.state != "CLASSIFYING":
            services.controller.refund(account.ticket)

    def _wait_as_in_the_queue(self, waiting: anyio.CancelScope) -> None:
        """For a thread to call the hook in."""
        services = self._services
        if services.assessor.waiting >= services.controller.gate.queue.shared_room:
            self._life.refused("queue_full")
        elif (timeout := services.settings.queue_timeout) is not None:
            waiting.deadline = anyio.current_time() + timeout

    def _would_crowd_out_the_urgent(self) -> bool:
        """A body has to be held before its class is known, so the last room is kept for them."""
        classes = self._services.controller.gate.lines.classes
        own = classes.get(self.account.ticket.request_class)
        if own is None or not own.waiting or self._life.state != "CLASSIFYING":
            return False
        return any(each.rules.priority < own.rules.priority for each in list(classes.values()))

    # In the queue

    async def _queue(self) -> None:
        services, account = self._services, self.account
        ticket, settings = account.ticket, services.settings
        # A file can make its class preemptible while it waits.
        may_yield = (settings.classes or settings.config) and account.is_http
        on_preempt = self._preempt_soon if may_yield and not self._receiver.is_observed else None
        if settings.keepalive and account.may_be_kept_alive and not self._receiver.is_observed:
            self.answers.keep_alive(self._scope, settings.keepalive)
        if decision := services.controller.enter(ticket, on_preempt):
            self._receiver.watch()
            await decision
        if ticket.refusal is None:
            self._receiver.keeps_body = ticket.can_be_preempted
            self._life.granted()
        else:
            self._life.refused(ticket.refusal)
            if services.memory is not None:
                services.memory.note_refusal(ticket, account.request_id)

    def _stop_keeping_alive(self) -> asyncio.Task[None] | None:
        if self._answers is None or self._answers.keepalive is None:
            return None
        self._answers.keepalive.task.cancel()
        return self._answers.keepalive.task

    async def _queue_again(self) -> None:
        if self._life.state == "PREEMPTED":
            self._stopped = self.loop.create_future()
            await self._stopped
        if self._life.state == "QUEUED":
            self._start_over()
            await self._queue()

    def _start_over(self) -> None:
        self.account.start_over()
        self._run = self._stopping = None
        self._runs_until = math.inf
        self._sender = self.answers.sender = self._new_sender(self._sender.server_send)

    # While the app runs

    async def _run_app(self) -> None:
        # Routers change the scope, and a preempted request needs it again as it was.
        scope = _copy_of(self._scope) if self._receiver.keeps_body else self._scope
        if self._answers is None and self.account.caller.header(b"origin"):
            self._answers = self.answers  # with a copy of its own
        self._prepare(scope)  # if this raises, there is no task to clean up after
        self._run = self._sender.run = run = AppRun(self._returned)
        run.task = self.loop.create_task(run.run(functools.partial(self._call_app, run, scope)))
        if not run.task.done():  # with eager tasks, it may be
            await self._receiver.listen()
        if not run.task.done():
            await asyncio.wait([run.task])
            run.note_end()
        if self._life.state in ("PREEMPTED", "QUEUED", "REFUSING"):
            return
        run.pass_on_context()
        if run.error is not None and self._answering is None:
            raise run.error

    def _prepare(self, scope: Scope) -> None:
        services, account = self._services, self.account
        account.request = self._request = LiveRequest(
            account.request_id, Holds(self._hold_released), services.log, self.loop, services.pool
        )
        account.response.silent_since = now = services.now()
        if services.settings.run_timeout:
            self._runs_until = now + services.settings.run_timeout
        put_in_state(scope, self._request)
        self._receiver.deliver()
        if services.engine.is_generic:  # an engine never blocks the loop
            services.live.quicken(self.loop, self._beat, now)
        elif account.is_http:
            account.job = services.engine.begin(scope, self._request.hold, account.in_background)
        # From 2.4 on, apps stop listening for the disconnect and expect `send` to raise.
        raises = scope.get("asgi", {}).get("spec_version", "2.0") not in _SPECS_WITHOUT_RAISING_SEND
        if self._life.on_disconnect in ("auto", "observe"):
            self._sender.server_raises = raises
        elif raises or self._route.reads_to_the_end:
            spec = "2.4" if self._route.reads_to_the_end else "2.3"
            scope["asgi"] = {**scope.get("asgi", {}), "spec_version": spec}

    async def _call_app(self, run: AppRun, scope: Scope) -> None:
        app, job, sender = self._route.app or self._services.app, self.account.job, self._sender
        token = current.set(self._request)
        if job is not None:
            job.make_current()
        try:
            if not sender.is_muted or self._life.on_disconnect == "observe":
                await app(scope, self._receiver.receive, sender.send)
        except Exception as error:
            if not is_client_gone(error):  # a server, too, ignores what its own `send` raised
                raise
        finally:
            run.close_plain_generator()
            current.reset(token)
            if job is not None:
                job.end()

    # Events that come by a callback

    def _connection_closed(self) -> None:
        if self._life.has_response_to_give:
            self._act(self._life.connection_closed(self.account.response.has_ended()))
        else:
            self._receiver.hang_up()

    def _crowded_out(self) -> None:
        self._act(self._life.crowded_out())

    def _response_began(self, start: Message) -> None:
        if self._receiver.keeps_body:
            self._services.controller.spare(self.account.ticket)
            self._receiver.stop_keeping_body()
        if self._run is not None and self.account.caller.header(b"origin"):
            self._services.cors.note(self._scope, start)

    def _preempt_soon(self) -> None:
        """Not within the gate's pass, and not before the server's task has seen the grant."""
        with contextlib.suppress(RuntimeError):  # its loop is closed
            self.loop.call_soon_threadsafe(self._preempt)

    def _preempt(self) -> None:
        if self._life.state == "QUEUED" and self.account.ticket.is_running:
            self._preempt_soon()
        elif not self._sender.has_begun:
            self._act(self._life.preempted())

    def _returned(self, error: BaseException | None) -> None:
        if isinstance(error, asyncio.CancelledError):
            self._act(self._life.cancelled())
        elif error is not None:
            self.account.note_error(error)
        # By then, the server's report of the finished response has nearly always ended it.
        self.loop.call_soon(self._receiver.stop_listening)
        if self._answers is not None and self._life.state != "PREEMPTING":
            self._stop_keeping_alive()
        self._act(self._life.returned(raised=error is not None))

    def _hold_released(self) -> None:
        call_on(self.loop, self._see_if_work_has_stopped)

    def _see_if_work_has_stopped(self) -> None:
        if self._request.holds.try_to_stop():
            self.account.note_stop()
            self._act(self._life.work_stopped())

    def _linger(self) -> None:
        if self._life.state != "DONE":
            self.loop.call_later(_LINGER, self._stop_lingering)

    def _stop_lingering(self) -> None:
        self._act(self._life.linger_over())

    # For a WebSocket

    async def forward(self, message: Message) -> bool:
        """Its own message, under SEND_TIMEOUT. Whether the app may go on sending."""
        now, left_at = self._services.now(), self.account.left_at
        is_late = left_at is not None and now - left_at > self._services.settings.disconnect_grace
        if is_late and self._life.on_disconnect == "auto":
            return False
        return await self._sender.forward(message, now)

    def dismiss(self, reason: str) -> bool:
        """Whether it is being stopped."""
        if not self._receiver.is_observed:
            self._dismissed_for = reason  # its line may have been written with another
            self._act(self._life.dismissed(reason))
        return not self._receiver.is_observed

    # For `Live`

    @property
    def is_running(self) -> bool:
        return self.account.request is not None

    def check_timeouts(self, now: float) -> float:
        stall_due = self.account.check_for_stall(now)
        if self._receiver.is_observed:
            return stall_due
        settings, receiver = self._services.settings, self._receiver
        blocked, reading_due, sending_due = self._services.live.blocked, math.inf, math.inf
        if receiver.is_reading and receiver.heard_at is not None:
            reading_due = receiver.heard_at + blocked + settings.body_timeout
            if now >= reading_due:
                receiver.refuse("body_timeout")
        if self._sender.sending_since:
            sending_due = min(self._sender.sending_since.values()) + blocked + settings.send_timeout
            if now >= sending_due:
                self._act(self._life.client_lost(False, "slow_client"))
                self._sender.mute()
        if now >= self._runs_until:
            self._runs_until = math.inf
            self.dismiss("run_timeout")
        return min(reading_due, sending_due, self._runs_until, stall_due)

    def observe(self) -> None:
        self._receiver.is_observed = True
        self._life.observe()

    def cancel_if(self, request_id: str | None, tenant: str | None) -> bool:
        account = self.account
        tenants = (None, account.ticket.tenant.lower(), (account.tenant or "").lower())
        if self._receiver.is_observed or request_id not in (None, account.request_id):
            return False
        if tenant in tenants:
            call_on(self.loop, lambda: self.dismiss("cancelled"))
        return tenant in tenants

    @property
    def progressed_at(self) -> float:
        return self.account.progressed_at

    def is_stuck(self, now: float) -> bool:
        account, limit = self.account, self._services.settings.stall_warning
        if account.told_at < math.inf:
            return account.stopped_at is None and now - account.told_at >= limit
        is_flowing = self._life.state == "STREAMING" and not self._sender.sending_since
        return account.is_stalled(now) and (is_flowing or account.job is not None)

    def row(self, now: float) -> LiveRow:
        return self.account.row(now, on_its_loop=running_loop() is self.loop)

    def is_stalled(self, now: float) -> bool:
        return self.account.is_stalled(now)

    async def give_up(self) -> None:
        if not self.account.is_http:
            self.dismiss("cancelled")
            self._stop_lingering()
            self.write_owed_line()

    def write_owed_line(self) -> None:
        engine_stop = self._stopping and self._stopping.engine_stop
        if not engine_stop or engine_stop.done():  # the server does wait for that
            self._act(self._life.shutting_down())

    # What the lifecycle asks for

    def _act(self, actions: Actions) -> None:
        account = self.account
        for action in actions:
            match action:
                case "END_RESPONSE":
                    self._end_response()
                case "LEAVE_GATE":
                    peak = self._services.controller.leave(account.ticket, served(account))
                    account.peak_in_flight = peak
                case "START_LINGER":
                    self.loop.call_soon(self._linger)  # by when most apps have returned
                case "WRITE_LINE":
                    write_line(account)
                case "FORGET":
                    self._services.live.requests.pop(self, None)
                case "LET_GO":
                    self._sender.let_go()
                    self._receiver.let_go()
                case "STOP_LINGERING":
                    self._stop_lingering()
                case "HANG_UP":
                    self._sender.mute()
                    self._receiver.hang_up()
                case "NOTE_DEPARTURE":
                    account.left_at = self._services.now()
                    self._stop_keeping_alive()
                case "STOP_CLASSIFYING" if self._classifying is not None:
                    self._classifying.cancel()
                case "ANSWER_FOR_THE_APP":
                    self._answer_for_the_app(self._life.reason or "")
                case "WAKE" if self._stopped is not None:
                    resolve(self._stopped)
                case "STOP_ENGINE" if stopping := self._means_to_stop():
                    stopping.stop_engine()
                case "TELL_APP" if stopping := self._means_to_stop():
                    stopping.tell_app()
                case "CANCEL_AFTER_GRACE" if stopping := self._means_to_stop():
                    stopping.cancel_after_grace()
                case "END_HOLDS" if stopping := self._means_to_stop():
                    stopping.end_holds(self._dismissed_for)
                case "CANCEL_NOW" if self._run is not None:
                    self._run.cancel_for_the_server()

    def _means_to_stop(self) -> Stopping | None:
        if self._stopping is None and (run := self._run) is not None:
            self._stopping = Stopping(self.account, self._receiver, self._request, run, self.loop)
        return self._stopping

    def _end_response(self) -> None:
        if self.account.stopped_at is not None:  # with its last chunk
            return None
        self.account.response.close()
        if self._run is None:
            return self._act(self._life.work_stopped())
        self._run.spare()
        holds = self._request.holds
        holds.app_is_done = True
        if self._life.outcome == "failed" or self.account.response.is_apps_failure:
            holds.pool_jobs_count = True  # such as one that the app gave up waiting for
        return self._see_if_work_has_stopped()

    def _answer_for_the_app(self, code: str) -> None:
        if not self._sender.has_begun:
            self.account.status = status_of(code, self._services.settings.reject_status)
        self._answering = self.loop.create_task(self.answers.break_in(code))


def _copy_of(scope: Scope) -> Scope:
    return {**scope, "headers": list(scope["headers"]), "state": dict(scope.get("state", ()))}
