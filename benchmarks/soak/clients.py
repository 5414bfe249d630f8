"""The soak's clients. Each uploads, reads and leaves as its plan says."""

import asyncio
import contextlib
import json
import socket
import struct

from .plans import LIMIT, MAX_BODY, PATIENCE_MS, SETTINGS, TENANT_CAP, TENANTS, TOKEN_BUDGET, Plan

CLIENTS = 64
_GIVE_UP_SECONDS = 30  # far beyond every timeout of the server's


async def play(port, plans):
    async def client():
        for plan in plans:  # one iterator for all
            async with _Visit(port, plan) as visit:
                with contextlib.suppress(ConnectionError):
                    await _within(_GIVE_UP_SECONDS, getattr(visit, plan.client)(), plan)

    await asyncio.gather(*(client() for _ in range(CLIENTS)))


async def policies_short_of_permits(port, name):
    # A second try, because a pause of the machine can outlast the short queue timeout.
    return [
        policy
        for policy in SETTINGS
        if not await _admits_its_limit(port, policy, f"{name}-{policy}")
        and not await _admits_its_limit(port, policy, f"{name}-{policy}-again")
    ]


async def _admits_its_limit(port, policy, name):
    """Takes all permits, nearly all tokens, and each tenant's whole cap."""
    for first in range(0, len(TENANTS), LIMIT // TENANT_CAP):
        async with contextlib.AsyncExitStack() as stack:
            for place in range(LIMIT):
                plan = Plan(
                    f"{name}-{first}-{place}",
                    policy,
                    "keeps_its_permit",
                    tenant=TENANTS[(first + place // TENANT_CAP) % len(TENANTS)],
                    max_tokens=TOKEN_BUDGET // LIMIT - 25,
                )
                visit = await stack.enter_async_context(_Visit(port, plan))
                if not await _within(_GIVE_UP_SECONDS, visit.is_admitted(), plan):
                    return False
    return True


async def _within(seconds, awaitable, plan):
    try:
        return await asyncio.wait_for(awaitable, seconds)
    except asyncio.TimeoutError:
        raise AssertionError(f"no end to {plan}") from None


class _Visit:
    """Has a method for each `client` of a plan."""

    def __init__(self, port, plan):
        self._port, self._plan, self._loop = port, plan, asyncio.get_running_loop()

    async def __aenter__(self):
        self._socket = socket.socket()
        if self._plan.app == "floods":
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)
        if self._plan.resets:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._socket.connect(("127.0.0.1", self._port))  # on loopback it does not wait
        self._socket.setblocking(False)
        return self

    async def __aexit__(self, *exception):
        self._socket.close()

    async def reads(self, **request):
        await self._upload(**request)
        await self._read_to_the_end()

    async def sends_too_much(self):
        await self.reads(prompt_bytes=MAX_BODY)

    async def declares_a_timeout(self):
        await self.reads(header=f"x-stainless-read-timeout: {0.005 + self._plan.point / 10}\r\n")

    async def leaves_after_a_time(self):
        await self._upload()
        await asyncio.sleep(self._plan.point**2 * 0.1)

    async def leaves_after_some_bytes(self):
        await self._upload()
        wanted = int(self._plan.point * (100_000 if self._plan.app == "floods" else 600)) + 1
        while wanted > 0 and (data := await self._read(wanted)):
            wanted -= len(data)

    async def leaves_while_uploading(self):
        await self._upload(share=self._plan.point)
        await asyncio.sleep(0.002)

    async def stalls_while_uploading(self):
        await self._upload(share=self._plan.point)
        await self._read()

    async def reads_slowly(self):
        await self._upload()
        while await self._read():
            await asyncio.sleep(self._plan.point * 0.005)

    async def does_not_read(self):
        await self._upload()
        await self._read(1)
        await asyncio.sleep(self._plan.point * 4 * PATIENCE_MS / 1000)

    async def is_admitted(self):
        await self._upload()
        return (await self._read()).startswith(b"HTTP/1.1 200")

    async def _upload(self, share=1, prompt_bytes=None, header=""):
        plan = self._plan
        messages = [{"role": "user", "content": "x" * (prompt_bytes or plan.prompt_bytes)}]
        options = {"max_tokens": plan.max_tokens, "ignore_eos": True}
        body = json.dumps({"messages": messages, "stream": "stream" in plan.app, **options})
        head = (
            f"POST /v1/chat/completions HTTP/1.1\r\nhost: soak\r\nconnection: close\r\n{header}"
            f"x-request-id: {plan.id}\r\nx-tenant: {plan.tenant}\r\nx-priority: {plan.priority}\r\n"
            f"x-plan: {json.dumps(plan)}\r\ncontent-length: {len(body)}\r\n\r\n"
        )
        await self._loop.sock_sendall(
            self._socket, (head + body[: int(len(body) * share)]).encode()
        )

    async def _read(self, most=1 << 16):
        return await self._loop.sock_recv(self._socket, most)

    async def _read_to_the_end(self):
        while await self._read():
            pass
