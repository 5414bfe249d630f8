"""A request's way to the queue: its body is read, and it gets its cost and class."""

from collections.abc import Callable

import anyio
from msgspec import Struct
from starlette.types import Scope

from ..protocols.prompt import read_prompt
from .classify import Demand
from .receive import BodyRefused, Receiver
from .record import Account
from .services import Services
from .state import Actions, Lifecycle, State


class Intake(Struct, eq=False):
    _services: Services
    _life: Lifecycle
    _account: Account
    _receiver: Receiver
    _act: Callable[[Actions], None]
    _on_close: Callable[[], None]
    _classifying: anyio.CancelScope | None = None

    async def take_in(self, scope: Scope, demand: Demand | None) -> None:
        services, account, life = self._services, self._account, self._life
        try:
            if services.controller.gate.draining:
                raise BodyRefused("draining")
            body = await self._receiver.read_body(account.caller.body_length(), account.arrived)
        except BodyRefused as refused:
            return self._act(life.refused(refused.code))
        if body is None:
            return self._on_close()
        self._act(life.body_read())
        if services.memory is None and not services.charge and services.assessor.is_instant(body):
            prompt = read_prompt(body, scope["path"], account.caller.body_encoding())
            account.describe(scope, prompt, demand)
        else:
            await self._classify(scope, body, demand)
        if services.budget.is_short and self._would_crowd_out_the_urgent():
            self._act(life.refused("queue_full"))
            services.controller.refund(account.ticket)
        return self._act(life.classified())

    def stop_classifying(self) -> None:
        if self._classifying is not None:
            self._classifying.cancel()

    async def _classify(self, scope: Scope, body: bytes, demand: Demand | None) -> None:
        services, account, assessor = self._services, self._account, self._services.assessor
        self._receiver.watch(self._on_close)
        with anyio.CancelScope() as self._classifying:
            prompt = await assessor.prompt(body, scope["path"], account.caller.body_encoding())
            if assessor.would_wait and demand is None:
                self._wait_as_in_the_queue(self._classifying)
            if self._life.state is State.CLASSIFYING:
                account.describe(scope, prompt, demand or await assessor.demand(scope, body))
                if services.memory is not None:
                    await services.memory.fresh_reading()
                if services.charge is not None:
                    await services.charge(account.ticket)
        if self._classifying.cancelled_caught:
            self._act(self._life.refused("queue_timeout"))
        if self._life.state is not State.CLASSIFYING:
            services.controller.refund(account.ticket)

    def _wait_as_in_the_queue(self, waiting: anyio.CancelScope) -> None:
        """For a thread to call the hook in."""
        services = self._services
        if services.assessor.waiting >= services.controller.gate.queue.shared_room:
            self._act(self._life.refused("queue_full"))
        elif (timeout := services.settings.queue_timeout) is not None:
            waiting.deadline = anyio.current_time() + timeout

    def _would_crowd_out_the_urgent(self) -> bool:
        """A body has to be held before its class is known, so the last room is kept for them."""
        classes = self._services.controller.gate.lines.classes
        own = classes.get(self._account.ticket.request_class)
        if own is None or not own.waiting or self._life.state is not State.CLASSIFYING:
            return False
        return any(each.rules.priority < own.rules.priority for each in list(classes.values()))
