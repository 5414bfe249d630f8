"""Puts the status together, from this worker and from those that share its store."""

import concurrent.futures
import contextlib
import itertools
import json
import time
from asyncio import wrap_future
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import get_args

import msgspec

from ..gate.rules import DEFAULT, Rules
from ..gpu.reclaim import Evictor, describe_neighbours
from ..gpu.watch import Watch
from ..host.concurrency import in_background, off_the_loop, weakly
from ..host.workers import Identity
from ..request.services import Services
from ..stores.base import Census
from ..stores.link import StoreLink
from ..telemetry.record import Outcome
from ..telemetry.status import (
    ClassStatus,
    ConsumerStatus,
    DetailedStatus,
    GateStatus,
    IdlePermits,
    LimitSource,
    LimitStatus,
    MemoryStatus,
    ServerStatus,
    StoreStatus,
    TenantStatus,
)
from .leases import Leases
from .worker import RejectedChange, WorkerStatus, read_worker, running_and_waiting, sum_of_mirrors

MAX_ROWS = 500
_MAX_SHARED_ROWS = 100
_MAX_QUOTAS_READ = 100


@dataclass(frozen=True)
class Pool:
    workers: list[WorkerStatus]  # this one comes first
    in_flight: int
    tokens: int

    @classmethod
    def of(cls, workers: list[WorkerStatus]) -> "Pool":
        permits = sum(each.in_flight for each in workers)
        return cls(workers, permits, sum(each.tokens_in_flight for each in workers))

    @property
    def siblings(self) -> list[WorkerStatus]:
        """The workers of this server."""
        return [each for each in self.workers if each.server == self.workers[0].server]

    @property
    def rejected_change(self) -> RejectedChange | None:
        return next((each.rejected_change for each in self.workers if each.rejected_change), None)


@dataclass
class StatusReader:
    services: Services
    routes: tuple[str, ...]
    identity: Identity
    watch: Watch | None
    evictor: Evictor | None
    leases: Leases | None
    link: StoreLink | None
    rejected_change: RejectedChange | None = None  # until the file is mended

    def __post_init__(self) -> None:
        self.inner: Callable[[], list[StatusReader]] = list  # of other middlewares on the same app
        self._counting: concurrent.futures.Future[Census] | None = None
        self._last_shared = b""
        self._shared_at = 0.0
        if self.link is not None:
            self.link.report = weakly(self._to_share, None)

    # Gathering the workers

    async def pool(self, with_details: bool = False) -> Pool:
        if with_details and self.evictor is not None:
            await self.evictor.first_survey()
        census, here = await self._census(), self.own_pool(with_details)
        if census is None:
            return here
        workers, inner = here.workers, Pool.of(here.workers[1:])
        for encoded in census.reports:
            with contextlib.suppress(msgspec.DecodeError):  # a later release's
                workers.append(msgspec.json.decode(encoded, type=WorkerStatus))
        if with_details and any(each.tokens_left for each in workers):
            await off_the_loop("quotas", lambda: self._read_quotas(workers))
        return Pool(workers, census.permits + inner.in_flight, census.tokens + inner.tokens)

    def own_pool(self, with_details: bool = False) -> Pool:
        """Without the store. An inner middleware that shares ours is in the store's count."""
        inner = [each for each in self.inner() if each.services.pool != self.services.pool]
        workers = [each._read(MAX_ROWS if with_details else 0) for each in (self, *inner)]
        for number, each in enumerate(workers[1:], 2):
            each.worker += f"#{number}"
        return Pool.of(workers)

    def _read(self, rows: int) -> WorkerStatus:
        return read_worker(self.services, self.identity, self.leases, self.rejected_change, rows)

    async def _census(self) -> Census | None:
        if self.link is None or not self.link.is_reachable:
            return None
        # The routes are open, so callers share a call rather than start a thread each.
        if self._counting is None or self._counting.done():
            self._counting = in_background("census", self.link.store.census)
        with contextlib.suppress(Exception):  # the link reports a store that is down
            return await wrap_future(self._counting)
        return None

    def _read_quotas(self, workers: list[WorkerStatus]) -> None:
        """A worker knows a quota only as of its own last request, and the store as of anybody's."""
        assert self.link is not None
        levels = {}
        names = dict.fromkeys(name for each in workers for name in each.tokens_left)
        with contextlib.suppress(Exception):  # the link reports a store that is down
            for name in itertools.islice(names, _MAX_QUOTAS_READ):
                if size := self.rules.of_tenant(name).tokens_per_minute:
                    levels[name] = int(self.link.store.charge(name, 0, size)[1])
        for each in workers:
            each.tokens_left |= levels

    def _to_share(self) -> bytes | None:
        encoded = as_json(self._read(_MAX_SHARED_ROWS if self.services.settings.admin_token else 0))
        # Now and then even an unchanged one, since a store that restarts has lost it.
        if encoded == self._last_shared and time.monotonic() < self._shared_at + 1:
            return None
        self._last_shared, self._shared_at = encoded, time.monotonic()
        return encoded

    # Summing them up

    @property
    def rules(self) -> Rules:
        return self.services.controller.gate.rules

    @property
    def is_draining(self) -> bool:
        """While it only observes, a drain refuses nobody."""
        return self.services.controller.gate.draining and not self.services.settings.observe

    def summary(self, pool: Pool) -> ServerStatus:
        settings, workers = self.services.settings, pool.workers
        gates = [each._gate() for each in (self, *self.inner())]
        max_concurrent = sum(gate.max_concurrent for gate in gates)
        limit, classes = self._limit(workers, max_concurrent), self._classes(workers)
        outcomes = Counter(dict.fromkeys(get_args(Outcome), 0))
        for each in workers:
            outcomes.update({k: sum(v.values()) for k, v in each.totals.requests.items()})
        waits = [each.oldest_wait_ms for each in workers if each.oldest_wait_ms is not None]
        return ServerStatus(
            in_flight=pool.in_flight,
            queued=sum(each.queued for each in workers),
            max_concurrent=max_concurrent,
            max_queue=settings.max_queue,
            tokens_in_flight=self.rules.token_budget and pool.tokens,
            token_budget=self.rules.token_budget,
            policy=self.rules.policy,
            draining=self.is_draining,
            oldest_wait_ms=max(waits, default=None),
            stalled=sum(each.stalled for each in workers),
            engine=self.services.engine.engine.name,
            workers=len(workers) - len(gates) + 1,
            shared=self._store(),
            outcomes=dict(outcomes),
            completion_tokens=sum(each.totals.completion_tokens for each in workers),
            memory=self._memory(pool.siblings),
            limit=limit,
            buffered_bytes=sum(each.buffered_bytes for each in workers),
            classes=classes,
            gates=gates,
            max_concurrent_source=self._limit_source(),
            idle=self._idle(limit.permits - pool.in_flight, workers, classes),
            observe=settings.observe,
            config_rejected=pool.rejected_change.code if pool.rejected_change else None,
            cache=sum_of_mirrors(each.mirror for each in workers),
        )

    def details(self, pool: Pool) -> DetailedStatus:
        rows = [row for each in pool.workers for row in each.requests]
        rows.sort(key=lambda row: (row.phase in ("receiving", "queued"), -(row.age_ms or 0)))
        rows, neighbours = rows[:MAX_ROWS], describe_neighbours(self.evictor)
        return DetailedStatus(
            **msgspec.structs.asdict(self.summary(pool)),
            requests=rows,
            requests_omitted=sum(each.live for each in pool.workers) - len(rows),
            consumers=msgspec.convert(neighbours["consumers"], dict[str, ConsumerStatus]),
            not_reclaimable_bytes=neighbours["not_reclaimable_bytes"],
            leases=[lease for each in pool.workers for lease in each.leases],
            tenants=self._tenants(pool.workers),
            config_error=pool.rejected_change.message if pool.rejected_change else None,
        )

    def _gate(self) -> GateStatus:
        gate = self.services.controller.gate
        size = gate.permits.size if self.rules.finds_limit else self.rules.max_concurrent
        return GateStatus(self.routes, gate.permits.taken, gate.queued, size)

    def _limit_source(self) -> LimitSource:
        if "max_concurrent" in self.rules.from_engine:
            return "engine"
        if self.rules.finds_limit:
            return "found"
        return "default" if self.services.settings.max_concurrent is None else "setting"

    def _limit(self, workers: list[WorkerStatus], max_concurrent: int) -> LimitStatus:
        """Each worker has its own. Where the ceiling is a total, it bounds their sum."""
        sizes, reasons = zip(*(each.limit for each in workers), strict=True)
        is_total = self._limit_source() != "engine"
        return LimitStatus(
            min(sum(sizes), max_concurrent) if is_total else sum(sizes),
            next((reason for reason in reasons if reason != "max_concurrent"), "max_concurrent"),
        )

    def _idle(
        self, free: int, workers: list[WorkerStatus], classes: dict[str, ClassStatus]
    ) -> IdlePermits | None:
        waiting_for = sorted({blocker for each in workers for blocker in each.waiting_for})
        if free <= 0 or not waiting_for:
            return None
        if "class" not in waiting_for:
            return IdlePermits(free, waiting_for, reserved={}, slack=0)
        reserved = {
            name: unused
            for name, each in classes.items()
            if not each.waiting
            and (unused := self.rules.of_class(name).reserved - each.running) > 0
        }
        slack = min(self.rules.slack or 0, max(0, free - sum(reserved.values())))
        return IdlePermits(free, waiting_for, reserved, slack if reserved or slack == free else 0)

    def _classes(self, workers: list[WorkerStatus]) -> dict[str, ClassStatus]:
        rules, classes = self.rules, {}
        in_use = (name for each in workers for name in each.classes)  # if no longer listed
        for name in dict.fromkeys((DEFAULT, *rules.classes, *in_use)):
            ended = [totals for each in workers if (totals := each.totals.classes.get(name))]
            within = sum(totals.within_target for totals in ended)
            judged = within + sum(totals.missed_target for totals in ended)
            own = rules.of_class(name)
            classes[name] = ClassStatus(
                *running_and_waiting(name, (each.classes for each in workers)),
                paused=own.max_concurrent == 0,
                priority=own.priority,
                within_target=round(within / judged, 4) if judged else None,
            )
        return classes

    def _tenants(self, workers: list[WorkerStatus]) -> dict[str, TenantStatus]:
        return {
            self.services.classifier.shown(name): TenantStatus(
                *running_and_waiting(name, (each.tenants for each in workers)),
                paused=own.max_concurrent == 0,
                tokens_left=own.tokens_per_minute
                and min(each.tokens_left.get(name, own.tokens_per_minute) for each in workers),
            )
            for name, own in self.rules.tenants.items()
            if name != DEFAULT
        }

    def _store(self) -> StoreStatus | None:
        sharing, pool = self.services.controller.limits.sharing, self.services.settings.pool
        if self.link is None or sharing is None:
            return None
        return StoreStatus(self.link.store.name, pool, available=sharing.mode == "store")

    def _memory(self, siblings: list[WorkerStatus]) -> MemoryStatus | None:
        if self.watch is None or not self.watch.is_in_use:
            return None
        reading = self.watch.latest and self.watch.latest.reading
        return MemoryStatus(
            source=self.watch.device.name,
            total_bytes=reading.total if reading else None,
            free_bytes=reading.free if reading else None,
            promised_bytes=sum(each.promised_bytes for each in siblings),
            leased_bytes=sum(each.leased_bytes for each in siblings),
            headroom_bytes=self.services.settings.headroom,
        )


def as_json(value: object) -> bytes:
    """Pure ASCII, so that a client's text stays text in a terminal."""
    return json.dumps(msgspec.to_builtins(value), separators=(",", ":")).encode()
