"""Faults to plant, which show that the soak's checks can fail."""

import asyncio
import os

from asgi_admission import current_request

from .settings import IN_TURN, METERED, TENANTS, TOKENS_A_MINUTE

FAULTS = (
    *("total", "class", "tenant", "reservation", "quota", "keepalive"),
    *("permit", "line", "twice", "task", "descriptor", "memory", "exception"),
)


class Faults:
    """Those of the settings are there from the start, and the others once the warm-up is over."""

    def __init__(self, names):
        self.is_warm = False
        self._names = set(names)
        self._leaked = []

    def loosened(self, settings):
        policy, classes, tenants = settings["policy"], settings["classes"], settings["tenants"]
        if "total" in self._names and policy == "fifo":
            settings["max_concurrent"] += 1
        if "class" in self._names:  # as if no reload could lower it
            classes["batch"]["max_concurrent"] = min(IN_TURN[0].batch, settings["max_concurrent"])
        if "tenant" in self._names and policy == "fair":
            del settings["tenant_max_concurrent"]
        if "reservation" in self._names and policy == "shortest_first":
            del classes["urgent"]["reserved"]
        if "quota" in self._names:
            tenants[METERED]["tokens_per_minute"] = 1000 * TOKENS_A_MINUTE
        if "keepalive" in self._names:
            del settings["keepalive"]
        return settings

    async def around(self, gate, scope, receive, send):
        if self._once("line"):
            return  # a request that no line tells of
        if self._once("task"):
            self._leaked.append(asyncio.create_task(asyncio.Event().wait()))
        if self._once("descriptor"):
            os.open(os.devnull, os.O_RDONLY)
        if self.is_warm and "memory" in self._names:
            self._leaked.append([bytearray(400) for _ in range(40)])
        await gate(scope, receive, send)
        if self._once("exception"):
            raise KeyError("planted")

    def inside(self, app):
        async def faulty_app(scope, receive, send):
            async def stuttering_send(message):
                if message.get("more_body"):
                    await send(message)
                await send(message)

            plan = scope["plan"]
            # Neither a timeout nor a cancel will end this hold.
            is_spared = (plan.policy, plan.tenant, plan.cancel) == ("priority", TENANTS[0], None)
            if is_spared and plan.request_class == "urgent" and self._once("permit"):
                self._leaked.append(current_request().hold())
            stutters = "twice" in self._names and plan.app == "streams"
            await app(scope, receive, stuttering_send if stutters else send)

        return faulty_app if self._names else app

    def _once(self, name):
        is_due = self.is_warm and name in self._names
        if is_due:
            self._names.remove(name)
        return is_due
