"""Takes one gated request from its first byte to its log line.

It tells the request's `Lifecycle` what happens, and does what that returns.
"""

import asyncio
import math
from collections.abc import Callable

import anyio
from msgspec import Struct
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from ..process.concurrency import call_on, running_loop
from ..protocols.layers import is_behind_base_http
from ..protocols.prompt import read_prompt
from ..protocols.refusal import refusal, refusal_messages
from ..telemetry.record import LiveRow
from .context import LiveRequest, current, put_in_state
from .receive import BodyRefused, Receiver
from .record import Account
from .send import Sender
from .services import Services
from .state import Action, Actions, Client, Lifecycle, Mode, State
from .work import AppRun, Holds, current_holds, watch_thread_pools

_LINGER = 0.1
_SPECS_WITHOUT_RAISING_SEND = ("2.0", "2.1", "2.2", "2.3")


class Route(Struct, frozen=True):
    name: str
    mode: Mode


class Handler:
    # Set only when there is one, so that a waiter stays small.
    _run: AppRun | None = None
    _holds: Holds | None = None
    _classifying: anyio.CancelScope | None = None
    _engine_stop: asyncio.Task[None] | None = None
    _linger: asyncio.TimerHandle | None = None

    def __init__(
        self, services: Services, route: Route, scope: Scope, receive: Receive, send: Send
    ) -> None:
        self.loop = loop = asyncio.get_running_loop()
        self._services, self._scope, self._server_receive = services, scope, receive
        self._life = life = Lifecycle(route.mode)
        self._account = account = Account.open(services, life, scope, route.name)
        self._receiver = Receiver(
            receive, services.budget, services.now, asyncio.current_task(loop)
        )
        self._sender = Sender(send, loop, services, life, account, self._act)

    async def serve(self) -> None:
        life = self._life
        self._services.live.add(self)
        try:
            await self._get_permit()
            if life.state is State.RUNNING:
                await self._run_app()
            if life.outcome == "disconnected" and self._account.record.status is None:
                await self._answer_nobody()
        except asyncio.CancelledError:
            self._act(life.cancelled())
            raise
        except Exception as error:
            if self._run is None:
                self._returned(error)
            raise
        finally:
            try:
                if unfinished := self._clean_up():
                    with anyio.CancelScope(shield=True):
                        await asyncio.wait(unfinished)
            finally:
                self._act(life.server_returned())

    # Before the app is called

    async def _get_permit(self) -> None:
        services, account, life = self._services, self._account, self._life
        if services.engine.checks_keys and (own := await services.engine.own_refusal(self._scope)):
            self._act(life.refused(None))
            return await self._answer(own)
        try:
            if services.controller.gate.draining:
                raise BodyRefused("draining")
            body = await self._receiver.read_body(account.caller.body_length(), account.arrived)
        except BodyRefused as refused:
            return await self._refuse(refused.code)
        if body is None:
            return self._connection_closed()
        self._act(life.body_read())
        if services.memory is None and services.assessor.is_instant(body):
            account.describe(read_prompt(body, self._scope["path"]), None)
        else:
            await self._classify(body)
        self._act(life.classified())
        if life.state is State.QUEUED and (decision := services.controller.enter(account.ticket)):
            self._receiver.watch(self._connection_closed)
            await decision
        if account.ticket.refusal is None:
            return self._act(life.granted())
        if life.state is State.QUEUED:
            await self._refuse(account.ticket.refusal)
        return None

    async def _classify(self, body: bytes) -> None:
        assessor, memory = self._services.assessor, self._services.memory
        self._receiver.watch(self._connection_closed)
        with anyio.CancelScope() as self._classifying:
            prompt = await assessor.prompt(body, self._scope["path"])
            self._account.describe(prompt, await assessor.demand(self._scope, body))
            if memory is not None:
                await memory.fresh_reading()
        self._classifying = None

    async def _refuse(self, code: str) -> None:
        services, ticket, scope = self._services, self._account.ticket, self._scope
        self._act(self._life.refused(code))
        if services.memory is not None:
            services.memory.note_refusal(ticket, self._account.record.request_id)
        refused = refusal(code, scope["path"], services.settings.reject_status, ticket.retry_after)
        receive = self._receiver.receive
        await self._answer(await refusal_messages(refused, scope, receive, services.cors))

    async def _answer(self, messages: list[Message]) -> None:
        await self._receiver.discard_body(self._account.caller, self._connection_closed)
        if not self._receiver.body_ended and self._scope.get("http_version", "1.1") < "2":
            messages[0]["headers"] = [*messages[0]["headers"], (b"connection", b"close")]
        for message in messages:
            await self._sender.send(message)

    async def _answer_nobody(self) -> None:
        """BaseHTTPMiddleware raises if nothing is sent, even to a client that has left."""

        async def send(message: Message) -> None:
            await self._sender.forward(message, self._services.now())

        if is_behind_base_http(self._scope, self._server_receive):
            await Response(status_code=499)(self._scope, self._receiver.receive, send)

    # While the app runs

    async def _run_app(self) -> None:
        services, scope, account = self._services, self._scope, self._account
        mode, account.silent_since = self._life.mode, services.now()
        self._holds = Holds(self._hold_released)
        request = LiveRequest(account.record.request_id, self._holds, services.log, self.loop)
        account.request = request
        put_in_state(scope, request)
        if not services.engine.is_generic:
            account.job = services.engine.begin(scope, request.hold, account.in_background)
        if account.job is None and (mode == "cancel" or (mode == "wait" and account.record.stream)):
            watch_thread_pools()
        if scope.get("asgi", {}).get("spec_version", "2.0") not in _SPECS_WITHOUT_RAISING_SEND:
            # From 2.4 on, apps stop listening for the disconnect and expect `send` to raise.
            scope["asgi"] = {**scope["asgi"], "spec_version": "2.3"}
        run = self._run = self._sender.run = AppRun(self._returned, anyio.CancelScope())
        run.start(self.loop, self._call_app)
        if not run.task.done():  # with eager tasks, it may be
            await self._receiver.listen(self._connection_closed)
        if not run.task.done():
            await asyncio.wait([run.task])
            run.note_end()
        run.pass_on_context()
        if run.error is not None:
            raise run.error

    async def _call_app(self) -> None:
        request, job = self._account.request, self._account.job
        assert request is not None
        request_token, holds_token = current.set(request), current_holds.set(self._holds)
        if job is not None:
            job.make_current()
        try:
            if self._life.client is Client.PRESENT:
                await self._services.app(self._scope, self._receiver.receive, self._sender.send)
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
        tasks = (watcher, run.task if run else None, self._engine_stop)
        return [task for task in tasks if task and not task.done()]

    # Events that come by a callback

    def _connection_closed(self) -> None:
        life = self._life
        if life.has_response_to_give:
            self._act(life.connection_closed(self._account.response.has_ended()))

    def _returned(self, error: BaseException | None) -> None:
        if isinstance(error, asyncio.CancelledError):
            self._act(self._life.cancelled())
        elif error is not None:
            self._account.note_error(error)
        # By then, the server's report of the finished response has nearly always ended it.
        self.loop.call_soon(self._receiver.stop_listening)
        self._act(self._life.returned(raised=error is not None))

    def _hold_released(self) -> None:
        call_on(self.loop, self._see_if_work_has_stopped)

    def _see_if_work_has_stopped(self) -> None:
        if self._holds is None or self._holds.try_to_stop():
            self._account.stopped_at, self._account.silent_since = self._services.now(), None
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
                self._sender.end_blocked_sends()
        return min(reading_due, sending_due, self._account.check_for_stall(now))

    def row(self, now: float) -> LiveRow:
        return self._account.row(now, on_its_loop=running_loop() is self.loop)

    def is_stalled(self, now: float) -> bool:
        return self._account.is_stalled(now)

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
        self._sender.end_blocked_sends()
        self._receiver.close()

    def _stop_classifying(self) -> None:
        if self._classifying is not None:
            self._classifying.cancel()

    def _stop_engine(self) -> None:
        if (job := self._account.job) and self._holds and self._run:
            hold = self._holds.hold()
            self._engine_stop = self.loop.create_task(job.stop_with(self._run.task))
            self._engine_stop.add_done_callback(lambda _: hold.release())

    def _tell_app(self) -> None:
        if request := self._account.request:
            request.holds.count_pool_jobs()
            request.turn_flag()

    def _cancel_after_grace(self) -> None:
        job, grace = self._account.job, self._services.settings.disconnect_grace
        if self._run is not None:
            self._run.cancel_after(0 if job and job.cancels_at_once else grace)

    def _cancel_now(self) -> None:
        if self._run is not None:
            self._run.cancel()

    def _end_response(self) -> None:
        response, holds = self._account.response, self._holds
        response.close()
        if self._run is not None:
            self._run.spare()
        if holds is not None:
            holds.app_is_done = True
            if self._life.outcome == "failed" or response.status >= 500:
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


_ACTIONS: dict[Action, Callable[[Handler], None]] = {
    action: getattr(Handler, f"_{action.name.lower()}") for action in Action
}
