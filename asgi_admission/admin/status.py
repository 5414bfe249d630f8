"""What is happening now, in this worker and in those that share its store."""

import concurrent.futures
import contextlib
import itertools
import json
import time
from asyncio import wrap_future
from collections import Counter
from dataclasses import dataclass
from typing import Any, get_args

import msgspec

from ..gpu.reclaim import Evictor, describe_neighbours
from ..gpu.watch import Watch
from ..process.concurrency import in_background
from ..process.workers import Identity
from ..request.services import Services
from ..stores.base import Census
from ..stores.link import StoreLink
from ..telemetry.record import Outcome, Report, milliseconds
from .leases import Leases

MAX_ROWS = 500
_MAX_SHARED_ROWS = 100


@dataclass(frozen=True)
class Pool:
    """This worker's report comes first."""

    reports: list[Report]
    in_flight: int
    tokens: int


@dataclass
class Status:
    services: Services
    identity: Identity
    watch: Watch | None
    evictor: Evictor | None
    leases: Leases | None
    link: StoreLink | None

    def __post_init__(self) -> None:
        self._counting: concurrent.futures.Future[Census] | None = None
        self._last_shared = b""
        self._shared_at = 0.0
        if self.link is not None:
            self.link.report = self._report_to_share

    async def pool(self, with_details: bool) -> Pool:
        if with_details and self.evictor is not None:
            await self.evictor.first_survey()
        census = await self._census()
        own = self.report(MAX_ROWS if with_details else 0)
        if census is None:
            return Pool([own], own.in_flight, own.tokens_in_flight)
        reports = [own]
        for encoded in census.reports:
            with contextlib.suppress(msgspec.DecodeError):  # a later release's
                reports.append(msgspec.json.decode(encoded, type=Report))
        return Pool(reports, census.permits, census.tokens)

    def report(self, rows: int) -> Report:
        services, gate, now = self.services, self.services.controller.gate, self.services.now()
        live = list(services.live.requests)
        with services.controller.lock:
            oldest = gate.queue.oldest()
            in_flight, queued, tokens = gate.permits.taken, gate.queued, gate.tokens.taken
        # Those that run come first, since a long queue must not hide a wedged request.
        running = [request for request in live if request.is_running]
        waiting = (request for request in live if not request.is_running)
        shown = [r.row(now) for r in itertools.islice(itertools.chain(running, waiting), rows)]
        for row in shown:
            row.worker = self.identity.worker
        return Report(
            worker=self.identity.worker,
            server=self.identity.server,
            in_flight=in_flight,
            queued=queued,
            tokens_in_flight=tokens,
            oldest_wait_ms=milliseconds(oldest.arrived if oldest else None, now),
            stalled=sum(request.is_stalled(now) for request in running),
            promised_bytes=gate.memory.requests.promised if gate.memory else 0,
            leased_bytes=gate.memory.leases.promised if gate.memory else 0,
            dropped_lines=services.log.dropped,
            totals=services.totals,
            live=len(live),
            requests=shown,
            leases=self.leases.rows() if self.leases else [],
        )

    def totals(self, pool: Pool) -> dict[str, Any]:
        gate, settings, reports = (
            self.services.controller.gate,
            self.services.settings,
            pool.reports,
        )
        outcomes = Counter(dict.fromkeys(get_args(Outcome), 0))
        for report in reports:
            outcomes.update({k: sum(v.values()) for k, v in report.totals.requests.items()})
        waits = [report.oldest_wait_ms for report in reports if report.oldest_wait_ms is not None]
        return {
            "in_flight": pool.in_flight,
            "queued": sum(report.queued for report in reports),
            "max_concurrent": gate.rules.max_concurrent,
            "max_queue": settings.max_queue,
            "tokens_in_flight": gate.rules.token_budget and pool.tokens,
            "token_budget": gate.rules.token_budget,
            "policy": settings.policy,
            "draining": gate.draining,
            "oldest_wait_ms": max(waits, default=None),
            "stalled": sum(report.stalled for report in reports),
            "engine": self.services.engine.engine.name,
            "workers": len(reports),
            "shared": self._store(),
            "outcomes": dict(outcomes),
            "completion_tokens": sum(report.totals.completion_tokens for report in reports),
            "memory": self._memory(pool),
        }

    def details(self, pool: Pool) -> dict[str, Any]:
        rows = [row for report in pool.reports for row in report.requests]
        rows.sort(key=lambda row: (row.phase in ("receiving", "queued"), -(row.age_ms or 0)))
        rows = rows[:MAX_ROWS]
        return {
            "requests": rows,
            "requests_omitted": sum(report.live for report in pool.reports) - len(rows),
            **describe_neighbours(self.evictor),
            "leases": [lease for report in pool.reports for lease in report.leases],
        }

    def siblings(self, pool: Pool) -> list[Report]:
        return [report for report in pool.reports if report.server == self.identity.server]

    def _store(self) -> dict[str, Any] | None:
        sharing = self.services.controller.gate.sharing
        if self.link is None or sharing is None:
            return None
        pool = self.services.settings.pool
        return {"store": self.link.store.name, "pool": pool, "available": sharing.mode == "store"}

    def _memory(self, pool: Pool) -> dict[str, Any] | None:
        if self.watch is None or not self.watch.is_in_use:
            return None
        reading = self.watch.latest and self.watch.latest.reading
        return {
            "source": self.watch.device.name,
            "total_bytes": reading and reading.total,
            "free_bytes": reading and reading.free,
            "promised_bytes": sum(report.promised_bytes for report in self.siblings(pool)),
            "leased_bytes": sum(report.leased_bytes for report in self.siblings(pool)),
            "headroom_bytes": self.services.settings.headroom,
        }

    async def _census(self) -> Census | None:
        if self.link is None or not self.link.is_reachable:
            return None
        # The routes are open, so callers share a call rather than start a thread each.
        if self._counting is None or self._counting.done():
            self._counting = in_background("census", self.link.store.census)
        with contextlib.suppress(Exception):  # the link reports a store that is down
            return await wrap_future(self._counting)
        return None

    def _report_to_share(self) -> bytes | None:
        rows = _MAX_SHARED_ROWS if self.services.settings.admin_token else 0
        encoded = as_json(self.report(rows))
        # Now and then even an unchanged one, since a store that restarts has lost it.
        if encoded == self._last_shared and time.monotonic() < self._shared_at + 1:
            return None
        self._last_shared, self._shared_at = encoded, time.monotonic()
        return encoded


def as_json(value: object) -> bytes:
    """Pure ASCII, so that a client's text stays text in a terminal."""
    return json.dumps(msgspec.to_builtins(value), separators=(",", ":")).encode()
