"""Faults to plant, which show that the soak's checks can fail."""

import asyncio
import os

from asgi_admission import AdmissionMiddleware, current_request

from .plans import LIMIT, SETTINGS

FAULTS = ("limit", "permit", "line", "task", "descriptor", "memory", "exception")


class FaultyMiddleware:
    """It is sound until the warm-up is over. No two faults of the gate share a policy."""

    def __init__(self, app, policy, faults):
        self.is_warm = False
        self._app, self._policy, self._faults = app, policy, set(faults)
        self._leaked = []
        settings = {**SETTINGS[policy], "policy": policy}
        if "limit" in faults and policy == "fifo":
            settings["max_concurrent"] = LIMIT + 1
        self._middleware = AdmissionMiddleware(self._inside, **settings)

    async def __call__(self, scope, receive, send):
        if self._once("line", "fair"):
            return  # a request that no line tells of
        if self._once("task", "fair"):
            self._leaked.append(asyncio.create_task(asyncio.Event().wait()))
        if self._once("descriptor", "fair"):
            os.open(os.devnull, os.O_RDONLY)
        if self.is_warm and "memory" in self._faults:
            self._leaked.append([bytearray(400) for _ in range(200)])
        await self._middleware(scope, receive, send)
        if self._once("exception", "fair"):
            raise KeyError("planted")

    async def _inside(self, scope, receive, send):
        if self._once("permit", "priority"):
            self._leaked.append(current_request().hold())
        await self._app(scope, receive, send)

    def _once(self, fault, policy):
        is_due = self.is_warm and policy == self._policy and fault in self._faults
        if is_due:
            self._faults.remove(fault)
        return is_due
