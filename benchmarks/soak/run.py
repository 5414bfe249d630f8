"""One soak of one server, and its checks."""

import contextlib
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import httpx
import uvloop

from tests.processes import ServerProcess, eventually

from .clients import play, policies_short_of_permits
from .plans import LIMIT, plans

WARM_UP_SHARE = 0.2
# What may grow. The gate's recent history varies in size, and the allocator keeps some of its peak.
ALLOWANCE = {"tasks": 0, "descriptors": 0, "blocks": 3000, "resident_bytes": 8 << 20}
# After a shorter warm-up than this, that history is still filling.
_FULL_WARM_UP = 4000
_WHILE_FILLING = ALLOWANCE | {"blocks": 20_000}


class Result(NamedTuple):
    failures: dict  # by the name of the check
    before: dict
    after: dict
    endings: Counter  # of outcome, reason and phase


def soak(seed, requests, faults=(), settle_seconds=10):
    warm_up = int(requests * WARM_UP_SHARE)
    allowance = ALLOWANCE if warm_up >= _FULL_WARM_UP else _WHILE_FILLING
    with tempfile.TemporaryDirectory() as folder, _Server(folder, faults) as server:
        uvloop.run(play(server.port, plans(f"warm-{seed}", warm_up)))
        short_before, before = server.at_rest("before")
        server.get("/warm")
        uvloop.run(play(server.port, plans(seed, requests - warm_up)))
        short_after, after = server.at_rest("after")

        def has_settled():
            after.update(server.get("/census"))
            return not _growth(before, after, allowance) and server.owes_no_line()

        with contextlib.suppress(AssertionError):  # the checks below say what has not
            eventually(has_settled, settle_seconds)
        arrivals, lines = server.arrivals(), server.lines()
        warnings = [line["code"] for line in server.lines("warning")]
        # Every policy is given the same headers, whether or not it reads them.
        warnings = [code for code in warnings if code != "setting_without_effect"]

    logged = Counter(line["request_id"] for line in lines)
    failures = {
        "limit": {policy: peak for policy, peak in after["peaks"].items() if peak > LIMIT},
        "permits": short_before + short_after,
        "lines": [f"no line for {id_}" for id_ in Counter(arrivals) - logged][:10]
        + [f"a line too many for {id_}" for id_ in logged - Counter(arrivals)][:10],
        "errors": after["errors"] + warnings,
        **_growth(before, after, allowance),
    }
    endings = Counter((line["outcome"], line["reason"], line["phase"]) for line in lines)
    return Result(
        {name: found for name, found in failures.items() if found}, before, after, endings
    )


def _growth(before, after, allowance):
    return {
        name: f"from {before[name]:,} to {after[name]:,}"
        for name, allowed in allowance.items()
        if after[name] - before[name] > allowed
    }


class _Server(ServerProcess):
    def __init__(self, folder, faults):
        self._arrivals = Path(folder, "arrivals")
        command = [sys.executable, "-m", f"{__package__}.server", "{port}", self._arrivals, *faults]
        super().__init__(command, folder)
        # With one connection throughout, the census always counts the same for itself.
        self._client = httpx.Client(base_url=self.url, timeout=60, trust_env=False)

    def stop(self):
        self._client.close()
        super().stop()

    def get(self, path):
        return self._client.get(path).json()

    def arrivals(self):
        return self._arrivals.read_text().split()

    def owes_no_line(self):
        return self._log.read_bytes().count(b'"event":"request"') >= len(self.arrivals())

    def at_rest(self, name):
        """The policies that are short of permits, and the census."""
        self._wait_until_idle()
        short = uvloop.run(policies_short_of_permits(self.port, name))
        self._wait_until_idle()
        return short, self.get("/census")

    def _wait_until_idle(self):
        eventually(lambda: not self.get("/busy"))
