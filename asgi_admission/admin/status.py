"""What is happening now, in this worker and in those that share its store."""

import concurrent.futures
import contextlib
import itertools
import json
import math
import time
from asyncio import wrap_future
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, get_args

import msgspec

from ..gate.rules import DEFAULT
from ..gpu.reclaim import Evictor, describe_neighbours
from ..gpu.watch import Watch
from ..host.concurrency import in_background, off_the_loop, weakly
from ..host.workers import Identity
from ..request.services import Services
from ..stores.base import Census
from ..stores.link import StoreLink
from ..telemetry.record import Outcome, Report, milliseconds
from .leases import Leases

MAX_ROWS = 500
_MAX_SHARED_ROWS = 100
_MAX_QUOTAS_READ = 100


@dataclass(frozen=True)
class Pool:
    """This worker's report comes first."""

    reports: list[Report]
    in_flight: int
    tokens: int


@dataclass
class Status:
    services: Services
    routes: tuple[str, ...]
    identity: Identity
    watch: Watch | None
    evictor: Evictor | None
    leases: Leases | None
    link: StoreLink | None

    def __post_init__(self) -> None:
        self._counting: concurrent.futures.Future[Census] | None = None
        self.inner: Callable[[], list[Status]] = list  # of other middlewares on the same app
        self._engine_progress: tuple[int | None, float] = None, -math.inf  # and since when
        self._last_shared = b""
        self._shared_at = 0.0
        if self.link is not None:
            self.link.report = weakly(self._report_to_share, None)

    async def pool(self, with_details: bool) -> Pool:
        if with_details and self.evictor is not None:
            await self.evictor.first_survey()
        census, pool = await self._census(), self.own_pool(with_details)
        if census is None:
            return pool
        reports, own = pool.reports, pool.reports[0]
        for encoded in census.reports:
            with contextlib.suppress(msgspec.DecodeError):  # a later release's
                reports.append(msgspec.json.decode(encoded, type=Report))
        if with_details and any(report.tokens_left for report in reports):
            await off_the_loop("quotas", lambda: self._read_quotas(reports))
        inner_permits, inner_tokens = (
            pool.in_flight - own.in_flight,
            pool.tokens - own.tokens_in_flight,
        )
        return Pool(reports, census.permits + inner_permits, census.tokens + inner_tokens)

    def own_pool(self, with_details: bool = False) -> Pool:
        """Without the store. An inner middleware that shares ours is in the store's count."""
        inner = [each for each in self.inner() if each.services.pool != self.services.pool]
        reports = [each.report(MAX_ROWS * with_details) for each in (self, *inner)]
        for number, report in enumerate(reports[1:], 2):
            report.worker += f"#{number}"
        permits = sum(report.in_flight for report in reports)
        return Pool(reports, permits, sum(report.tokens_in_flight for report in reports))

    def report(self, rows: int) -> Report:
        services, gate, now = self.services, self.services.controller.gate, self.services.now()
        live, limits = list(services.live.requests), services.controller.limits
        with services.controller.lock:
            oldest = gate.queue.oldest()
            in_flight, queued, tokens = gate.permits.taken, gate.queued, limits.tokens.taken
            limit, listed = limits.limit(now), gate.rules.tenants
            classes = _in_use(gate.lines.classes.values())
            present = gate.lines.tenants.values()
            tenants = _in_use(each for each in present if each.name.lower() in listed)
        tokens_left = {
            name: int(level)
            for name, own in (listed.items() if rows else ())
            if (size := own.tokens_per_minute)
            and (level := limits.quotas.level(name, size, now)) < size
        }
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
            queued=queued + services.assessor.waiting,
            tokens_in_flight=tokens,
            oldest_wait_ms=milliseconds(oldest.arrived if oldest else None, now),
            stalled=sum(request.is_stalled(now) for request in running),
            promised_bytes=limits.memory.requests.promised if limits.memory else 0,
            leased_bytes=limits.memory.leases.promised if limits.memory else 0,
            dropped_lines=services.log.dropped,
            totals=services.totals,
            live=len(live),
            requests=shown,
            buffered_bytes=services.budget.taken,
            classes=classes,
            tenants=tenants,
            limit=limit,
            tokens_left=tokens_left,
            leases=self.leases.rows() if self.leases else [],
        )

    def totals(self, pool: Pool) -> dict[str, Any]:
        gate, settings, reports = (
            self.services.controller.gate,
            self.services.settings,
            pool.reports,
        )
        statuses = [self, *self.inner()]
        outcomes = Counter(dict.fromkeys(get_args(Outcome), 0))
        for report in reports:
            outcomes.update({k: sum(v.values()) for k, v in report.totals.requests.items()})
        waits = [report.oldest_wait_ms for report in reports if report.oldest_wait_ms is not None]
        return {
            "in_flight": pool.in_flight,
            "queued": sum(report.queued for report in reports),
            "max_concurrent": sum(each.permits for each in statuses),
            "max_queue": settings.max_queue,
            "tokens_in_flight": gate.rules.token_budget and pool.tokens,
            "token_budget": gate.rules.token_budget,
            "policy": "priority" if gate.rules.policy == "priority" else settings.policy,
            "draining": gate.draining,
            "oldest_wait_ms": max(waits, default=None),
            "stalled": sum(report.stalled for report in reports),
            "engine": self.services.engine.engine.name,
            "workers": len(reports) - len(statuses) + 1,
            "shared": self._store(),
            "outcomes": dict(outcomes),
            "completion_tokens": sum(report.totals.completion_tokens for report in reports),
            "memory": self._memory(pool),
            "limit": self._limit(pool),
            "buffered_bytes": sum(report.buffered_bytes for report in reports),
            "classes": self._classes(reports),
            "gates": [each._gate() for each in statuses],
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
            "tenants": self._tenants(pool.reports),
        }

    def siblings(self, pool: Pool) -> list[Report]:
        return [report for report in pool.reports if report.server == self.identity.server]

    @property
    def permits(self) -> int:
        return self.services.controller.gate.rules.max_concurrent

    def why_not_live(self) -> str | None:
        services, now = self.services, self.services.now()
        if services.engine.is_dead:
            return "engine_dead"
        count = services.engine.progress()
        if count != self._engine_progress[0] or services.engine.is_resting:
            self._engine_progress = count, now
        requests, past = list(services.live.requests), services.live.progress
        times = (past.last_at, self._engine_progress[1], *(r.progressed_at for r in requests))
        if now - max(times) < (limit := services.settings.stall_warning):
            return None
        is_stuck = past.has_been_silent(limit, now) or any(r.is_stuck(now) for r in requests)
        return "stalled" if is_stuck else None

    def _limit(self, pool: Pool) -> dict[str, Any]:
        """Each worker finds its own. Where the ceiling is a total, it bounds their sum."""
        rules = self.services.controller.gate.rules
        limits = [report.limit or (self.permits, "max_concurrent") for report in pool.reports]
        permits = sum(permits for permits, _ in limits)
        if "max_concurrent" not in rules.from_engine:
            permits = min(permits, sum(each.permits for each in (self, *self.inner())))
        reasons = (reason for _, reason in limits if reason != "max_concurrent")
        return {"permits": permits, "reason": next(reasons, "max_concurrent")}

    def _gate(self) -> dict[str, Any]:
        """Of this middleware, in this worker."""
        gate = self.services.controller.gate
        figures = {"in_flight": gate.permits.taken, "queued": gate.queued}
        return {"routes": self.routes, **figures, "max_concurrent": self.permits}

    def _classes(self, reports: list[Report]) -> dict[str, Any]:
        rules, classes = self.services.controller.gate.rules, {}
        in_use = (name for each in reports for name in each.classes)  # if no longer listed
        for name in dict.fromkeys((DEFAULT, *rules.classes, *in_use)):
            ended = [totals for each in reports if (totals := each.totals.classes.get(name))]
            within = sum(totals.within_target for totals in ended)
            judged = within + sum(totals.missed_target for totals in ended)
            own = rules.of_class(name)
            classes[name] = {
                **_running_and_waiting(each.classes.get(name) for each in reports),
                "priority": own.priority,
                "paused": own.max_concurrent == 0,
                "within_target": round(within / judged, 4) if judged else None,
            }
        return classes

    def _tenants(self, reports: list[Report]) -> dict[str, Any]:
        gate = self.services.controller.gate
        return {
            name: {
                **_running_and_waiting(each.tenants.get(name) for each in reports),
                "paused": own.max_concurrent == 0,
                "tokens_left": own.tokens_per_minute
                and min(each.tokens_left.get(name, own.tokens_per_minute) for each in reports),
            }
            for name, own in gate.rules.tenants.items()
            if name != DEFAULT
        }

    def _store(self) -> dict[str, Any] | None:
        sharing = self.services.controller.limits.sharing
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

    def _read_quotas(self, reports: list[Report]) -> None:
        """A worker knows a quota only as of its own last request, and the store as of anybody's."""
        assert self.link is not None
        rules, levels = self.services.controller.gate.rules, {}
        names = dict.fromkeys(name for report in reports for name in report.tokens_left)
        with contextlib.suppress(Exception):  # the link reports a store that is down
            for name in itertools.islice(names, _MAX_QUOTAS_READ):
                if size := rules.of_tenant(name).tokens_per_minute:
                    levels[name] = int(self.link.store.charge(name, 0, size)[1])
        for report in reports:
            report.tokens_left |= levels

    def _report_to_share(self) -> bytes | None:
        rows = _MAX_SHARED_ROWS if self.services.settings.admin_token else 0
        encoded = as_json(self.report(rows))
        # Now and then even an unchanged one, since a store that restarts has lost it.
        if encoded == self._last_shared and time.monotonic() < self._shared_at + 1:
            return None
        self._last_shared, self._shared_at = encoded, time.monotonic()
        return encoded


def _in_use(groups: Iterable[Any]) -> dict[str, tuple[int, int]]:
    counts: dict[str, tuple[int, int]] = {}
    for each in groups:
        if each.running or each.waiting:
            running, waiting = counts.get(name := each.name.lower(), (0, 0))
            counts[name] = running + each.running, waiting + each.waiting
    return counts


def _running_and_waiting(counts: Iterable[tuple[int, int] | None]) -> dict[str, int]:
    known = [each for each in counts if each]
    return {"running": sum(each[0] for each in known), "waiting": sum(each[1] for each in known)}


def as_json(value: object) -> bytes:
    """Pure ASCII, so that a client's text stays text in a terminal."""
    return json.dumps(msgspec.to_builtins(value), separators=(",", ":")).encode()
