"""The soak's clients. Each uploads, reads and leaves as its plan says, and checks what it got."""

import asyncio
import contextlib
import json
import re
from collections import Counter

from .plans import Plan
from .settings import AT_REST, MAX_BODY, PATIENCE_MS, POLICIES, TENANTS, TOKEN_BUDGET

CLIENTS = 64
_GIVE_UP_SECONDS = 30  # far beyond every timeout of the server's
_MARK = re.compile(rb"<(\S+) (\d+) (\d+)>")  # the request, which run of the app, and which piece
_MARKER_AFTER_AN_ERROR = re.compile(rb'(data: {"error": [^\n]*\n\n)data: \[DONE]')
# One that reads on gets exactly one of these: the end of a stream, a whole reply, or an error.
_ENDING = re.compile(rb'data: \[DONE]|{"choices":\[{"message"|{"error":')
_SOUND_APPS = (
    "answers",
    "streams",
    "streams_through_starlette",
    "uses_a_thread",
    "holds_on",
    "admits_within",
)


class Clients:
    def __init__(self, connect):
        self._connect = connect
        self.seen = Counter()
        self.wrong_replies = []

    async def play(self, plans):
        async def client():
            for plan in plans:  # one iterator for all
                with contextlib.closing(self._connect(plan)) as connection:
                    visit = _Visit(connection, plan)
                    with contextlib.suppress(ConnectionError):
                        await _within(_GIVE_UP_SECONDS, getattr(visit, plan.client)(), plan)
                self._check(plan, bytes(visit.received))

        await asyncio.gather(*(client() for _ in range(CLIENTS)))

    def _check(self, plan, reply):
        reply = _MARKER_AFTER_AN_ERROR.sub(rb"\1", reply)
        marks = [(id_.decode(), int(run), int(piece)) for id_, run, piece in _MARK.findall(reply)]
        run = marks[0][1] if marks else 0
        is_in_order = marks == [(plan.id, run, piece) for piece in range(len(marks))]
        is_cut = plan.app.startswith("streams") and b"[DONE]" in reply and len(marks) != plan.steps
        is_wrong = not is_in_order or is_cut or reply.count(b"HTTP/1.1 ") > 1
        if plan.client == "reads" and plan.app in _SOUND_APPS and plan.cancel != "server":
            is_wrong |= len(_ENDING.findall(reply)) != 1
        if is_wrong and len(self.wrong_replies) < 10:
            self.wrong_replies.append((plan, reply[:1000]))
        was_kept_alive = b": keep-alive\n\n" in reply
        self.seen["answered after a keep-alive"] += was_kept_alive and bool(marks)
        self.seen["refused after a keep-alive"] += (
            was_kept_alive and not marks and b"data:" in reply
        )
        self.seen["answered after a preemption"] += run > 1
        self.seen["told of an operator's cancel"] += b'"cancelled"' in reply

    async def policies_short_of_permits(self):
        # A second try, because a pause of the machine can outlast the short queue timeout.
        return [
            policy
            for policy in POLICIES
            if not await self._admits_its_limit(policy, f"full-{policy}")
            and not await self._admits_its_limit(policy, f"full-{policy}-again")
        ]

    async def _admits_its_limit(self, policy, name):
        """Takes all permits, nearly all tokens, and the whole cap of each tenant and of a class."""
        limit, cap = AT_REST.total, AT_REST.tenant
        for first in range(0, len(TENANTS), limit // cap):
            with contextlib.ExitStack() as stack:
                for place in range(limit):
                    plan = Plan(
                        f"{name}-{first}-{place}",
                        policy,
                        "keeps_its_permit",
                        tenant=TENANTS[(first + place // cap) % len(TENANTS)],
                        request_class="batch" if place < AT_REST.batch else "urgent",
                        max_tokens=TOKEN_BUDGET // limit - 25,
                    )
                    connection = stack.enter_context(contextlib.closing(self._connect(plan)))
                    visit = _Visit(connection, plan)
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

    def __init__(self, connection, plan):
        self._connection, self._plan = connection, plan
        self.received = bytearray()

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
            f"x-class: {plan.request_class}\r\n"
            f"x-plan: {json.dumps(plan)}\r\ncontent-length: {len(body)}\r\n\r\n"
        )
        await self._connection.send((head + body[: int(len(body) * share)]).encode())

    async def _read(self, most=1 << 16):
        self.received += (data := await self._connection.read(most))
        return data

    async def _read_to_the_end(self):
        while await self._read():
            pass
