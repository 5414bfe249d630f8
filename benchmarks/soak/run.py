"""One soak of one server, and its checks."""

import asyncio
import json
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import uvloop

from ..playback import in_virtual_time
from .clients import Clients
from .networks import InVirtualTime, OverSockets
from .plans import plans
from .server import ARRIVALS, LOG
from .settings import METERED, POLICIES, TOKENS_A_MINUTE

# What may grow. The gate's recent history varies in size, and the allocator keeps some of its peak.
ALLOWANCE = {"tasks": 0, "descriptors": 0, "blocks": 3000, "resident_bytes": 8 << 20}
# After a shorter warm-up than this, that history is still filling.
_FULL_WARM_UP = 50_000
_BLOCKS_A_REQUEST_WHILE_FILLING = 30
_BLOCKS_OF_A_FULL_HISTORY = 90_000
# RUN_TIMEOUT and cancels end holds, and some of the app's steps are slower than the target.
# One gate's policy is `fifo`, which is warned of.
_EXPECTED_WARNINGS = {"hold_ended", "target_out_of_reach", "setting_without_effect"}
_SECONDS_TO_FALL_IDLE = 20

# What must have happened, as the log tells it. The app and the clients count more.
_IN_THE_LOG = {
    "a preemption": lambda line: line["preemptions"] > 0,
    "a second preemption": lambda line: line["preemptions"] > 1,
    "a wait for a class": lambda line: line["waited_for"] == "class",
    "a wait for a target": lambda line: line["waited_for"] == "pace",
    "a target met": lambda line: line["within_target"] is True,
    "a target missed": lambda line: line["within_target"] is False,
    "a quota's refusal": lambda line: line["reason"] == "quota",
    "a run timeout": lambda line: line["reason"] == "run_timeout",
    "a call completed": lambda line: (line["method"], line["outcome"]) == ("CALL", "completed"),
    "a call refused": lambda line: (line["method"], line["outcome"]) == ("CALL", "rejected"),
    "a call that failed": lambda line: (line["method"], line["outcome"]) == ("CALL", "failed"),
}
EVENTS = (
    *_IN_THE_LOG,
    *("a reload", "a limit lowered below what ran", "told of an operator's cancel"),
    *("the total reached", "a class's cap reached", "a tenant's cap reached"),
    *("a reservation reached", "answered after a preemption"),
    *("answered after a keep-alive", "refused after a keep-alive"),
)


class Result(NamedTuple):
    failures: dict  # by the name of the check
    before: dict
    after: dict
    endings: Counter  # of outcome, reason and phase
    events: Counter


def soak(seed, requests, faults=(), is_virtual=False, settle_seconds=10):
    """In virtual time, this process is the server, so it should have no other middleware."""
    warm_up = _FULL_WARM_UP if requests >= 2 * _FULL_WARM_UP else requests // 5
    allowance = dict(ALLOWANCE)
    if warm_up < _FULL_WARM_UP:
        filling = _BLOCKS_A_REQUEST_WHILE_FILLING * requests
        allowance["blocks"] += min(filling, _BLOCKS_OF_A_FULL_HISTORY)
    run, network = (in_virtual_time, InVirtualTime) if is_virtual else (uvloop.run, OverSockets)

    async def play(folder):
        async with network.open(folder, faults) as server:

            async def is_idle():
                return not await server.get("/busy")

            async def has_settled():
                after.update(await server.get("/census"))
                return not after["left"] and not _growth(before, after, allowance)

            clients, after = Clients(server.connect), {}
            began = (await server.get("/census"))["seconds"]
            await clients.play(plans(f"warm-{seed}", warm_up))
            await _until(is_idle, _SECONDS_TO_FALL_IDLE)
            before = await server.get("/census")
            await server.get("/warm")
            await clients.play(plans(seed, requests - warm_up))
            await server.get("/rest")
            await _until(is_idle, _SECONDS_TO_FALL_IDLE)
            short = await clients.policies_short_of_permits()
            fell_idle = await _until(is_idle, _SECONDS_TO_FALL_IDLE)
            await _until(has_settled, settle_seconds, every=0.5)
            after["seconds"] -= began
            return clients, before, after, short, fell_idle

    with tempfile.TemporaryDirectory() as folder:
        clients, before, after, short, fell_idle = run(play(folder))
        log = _Log(folder)

    events = log.events + clients.seen + Counter(after["seen"])
    # Each gate's bucket is full at the start, and may be a little in debt at the end.
    quota = len(POLICIES) * TOKENS_A_MINUTE * (1.1 + after["seconds"] / 60)
    failures = {
        "limit": after["over"],
        "quota": log.metered_tokens > quota and f"{log.metered_tokens:,} of {quota:,.0f} tokens",
        "permits": short,
        "left": after["left"] or (not fell_idle and "it never fell idle"),
        "lines": [f"no line for {id_}" for id_, owed in log.owed.items() if owed > 0][:10]
        + [f"a line too many for {id_}" for id_, owed in log.owed.items() if owed < 0][:10],
        "replies": clients.wrong_replies,
        "errors": after["errors"] + sorted(log.warnings),
        "never seen": [event for event in EVENTS if not events[event]],
        **_growth(before, after, allowance),
    }
    failures = {name: found for name, found in failures.items() if found}
    return Result(failures, before, after, log.endings, events)


async def _until(look, seconds, every=0.01):
    loop = asyncio.get_running_loop()
    give_up = loop.time() + seconds
    while not (is_so := await look()) and loop.time() < give_up:
        await asyncio.sleep(every)
    return is_so


def _growth(before, after, allowance):
    return {
        name: f"from {before[name]:,} to {after[name]:,}"
        for name, allowed in allowance.items()
        if after[name] - before[name] > allowed
    }


class _Log:
    def __init__(self, folder):
        self.owed = Counter(Path(folder, ARRIVALS).read_text().split())  # lines, by request
        self.endings, self.events, self.warnings = Counter(), Counter(), set()
        self.metered_tokens = 0
        with Path(folder, LOG).open() as lines:
            for line in map(json.loads, lines):
                self.events["a reload"] += line["event"] == "reloaded"
                if line["event"] == "request":
                    self._count(line)
                elif line["event"] == "warning" and line["code"] not in _EXPECTED_WARNINGS:
                    self.warnings.add(f"{line['code']}: {line['message']}")

    def _count(self, line):
        self.owed[line["path" if line["method"] == "CALL" else "request_id"]] -= 1
        self.endings[line["outcome"], line["reason"], line["phase"]] += 1
        self.events.update(event for event, holds in _IN_THE_LOG.items() if holds(line))
        if (line["tenant"], line["outcome"]) == (METERED, "completed"):
            self.metered_tokens += (line["prompt_tokens"] or 0) + (line["completion_tokens"] or 0)
