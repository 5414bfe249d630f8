"""Takes one gated request from its first byte, through the gate, to the app."""

import asyncio
import time

import anyio
from msgspec import Struct
from starlette.types import Message, Receive, Scope, Send

from ..gate.ticket import State
from ..layers import is_behind_base_http
from ..wire.prompt import read_prompt, skim_prompt
from ..wire.refusal import refusal
from .account import Account
from .answers import answer_nobody, refusal_messages
from .inbound import BodyRefused, Inbound
from .life import Mode
from .outbound import Outbound
from .request import LiveRequest, current, put_in_state
from .run import AppRun
from .sending import Sending
from .shared import Shared
from .work import Work


class Route(Struct, frozen=True):
    name: str
    mode: Mode


class Exchange(Sending):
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
