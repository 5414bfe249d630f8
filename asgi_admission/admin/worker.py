"""One worker's part of the status. Workers swap theirs through a store."""

import itertools
from collections.abc import Iterable

from msgspec import Struct

from ..control.assembly import Limits
from ..gate.rules import DEFAULT
from ..gate.ticket import RequestClass, Tenant
from ..host.workers import Identity
from ..request.services import Services
from ..telemetry.record import milliseconds
from ..telemetry.status import CacheStatus, ConfigWarning, LeaseRow, LiveRow, NotHolding
from ..telemetry.totals import Totals
from .leases import Leases

_WAITERS_ASKED = 500  # what they wait for. The gate stands still meanwhile


class RejectedChange(Struct):
    """Of the config file, as its warning has it."""

    code: ConfigWarning
    message: str


class MirrorStatus(Struct):
    """Of the prefix cache. It has only counts, and nothing of a prompt."""

    tokens: float
    declared_tokens: float
    tokens_in_use: float
    warm: int
    waiting: int
    recent_prompt_tokens: float
    recent_cached_tokens: float
    not_holding: NotHolding | None


class WorkerStatus(Struct):
    worker: str
    server: str  # workers of one server answer on one port
    in_flight: int
    queued: int
    tokens_in_flight: int
    oldest_wait_ms: float | None
    stalled: int
    promised_bytes: int
    leased_bytes: int
    dropped_lines: int
    totals: Totals
    live: int
    requests: list[LiveRow]
    leases: list[LeaseRow]
    buffered_bytes: int
    # Running and waiting, of those that have any.
    classes: dict[str, tuple[int, int]]
    tenants: dict[str, tuple[int, int]]
    limit: tuple[int, str]
    tokens_left: dict[str, int]  # of the quotas that are not full, as this worker knows them
    # A new field needs a default, since a store outlasts an upgrade.
    waiting_for: list[str] = []
    rejected_change: RejectedChange | None = None
    mirror: MirrorStatus | None = None
    recomputed_tokens: int = 0
    cache_holds: int = 0
    cache_held_seconds: float = 0


def read_worker(
    services: Services,
    identity: Identity,
    leases: Leases | None,
    rejected_change: RejectedChange | None,
    rows: int,
) -> WorkerStatus:
    """With up to so many `rows` of live requests. Any thread may call it."""
    gate, limits, now = services.controller.gate, services.controller.limits, services.now()
    live = list(services.live.requests)
    # Those that run come first, since a long queue must not hide a wedged request.
    running = [request for request in live if request.is_running]
    waiting = (request for request in live if not request.is_running)
    shown = [each.row(now) for each in itertools.islice(itertools.chain(running, waiting), rows)]
    for row in shown:
        row.worker = identity.worker
    tokens_left = {
        name: int(level)
        for name, own in (gate.rules.tenants.items() if rows else ())
        if (size := own.tokens_per_minute)
        and (level := limits.quotas.level(name, size, now)) < size
    }
    api_processes = services.engine.capacity.api_processes if services.engine.capacity else 1
    with services.controller.lock:
        oldest, listed = gate.queue.oldest(), gate.rules.tenants
        blockers = map(gate.waiting_for, itertools.islice(gate.queue.requests, _WAITERS_ASKED))
        return WorkerStatus(
            worker=identity.worker,
            server=identity.server,
            in_flight=gate.permits.taken,
            queued=gate.queued + services.assessor.waiting,
            tokens_in_flight=limits.tokens.taken,
            oldest_wait_ms=milliseconds(oldest.arrived if oldest else None, now),
            stalled=sum(request.is_stalled(now) for request in running),
            promised_bytes=limits.memory.requests.promised if limits.memory else 0,
            leased_bytes=limits.memory.leases.promised if limits.memory else 0,
            dropped_lines=services.log.dropped,
            totals=services.totals,
            live=len(live),
            requests=shown,
            leases=leases.rows() if leases else [],
            buffered_bytes=services.budget.taken,
            classes=_in_use(gate.lines.classes.values()),
            tenants=_in_use(t for t in gate.lines.tenants.values() if t.name.lower() in listed),
            limit=limits.limit(now),
            tokens_left=tokens_left,
            waiting_for=sorted({blocker for blocker in blockers if blocker}),
            rejected_change=rejected_change,
            mirror=_read_mirror(limits, api_processes, now),
            recomputed_tokens=limits.conversations.recomputed_tokens,
            cache_holds=limits.holds.count,
            cache_held_seconds=limits.holds.seconds,
        )


def _read_mirror(limits: Limits, api_processes: int, now: float) -> MirrorStatus | None:
    """Under the controller's lock. An engine's API processes each show a share of its cache."""
    conversations = limits.conversations
    if not conversations.is_in_use:
        return None
    return MirrorStatus(
        tokens=conversations.size.tokens / api_processes,
        declared_tokens=conversations.size.told / api_processes,
        tokens_in_use=limits.room.tokens_in_use(now),
        warm=len(limits.room.residents(now)),
        waiting=len(limits.holds.held),
        recent_prompt_tokens=conversations.lately.prompt,
        recent_cached_tokens=conversations.lately.cached,
        not_holding=_why_not_holding(limits),
    )


def _why_not_holding(limits: Limits) -> NotHolding | None:
    rules = limits.gate.rules
    if rules.never_waits:
        return "observe" if rules.observes else "disaggregated"
    if rules.why_cache_holds_nothing:
        return "several_processes"
    classes = map(rules.of_class, (DEFAULT, *rules.classes))
    if all(each.policy == "fifo" or each.cache_wait == 0 for each in classes):
        return "settings"
    if limits.conversations.size.misses_anyway:
        return "misses"
    return None if limits.holds.is_on else "no_conversations"


def sum_of_mirrors(of_workers: Iterable[MirrorStatus | None]) -> CacheStatus | None:
    if not (mirrors := [each for each in of_workers if each]):
        return None
    prompt = sum(each.recent_prompt_tokens for each in mirrors)
    cached = sum(each.recent_cached_tokens for each in mirrors)
    # A worker that has seen no conversation has nothing to say of those that have.
    reasons = (each.not_holding for each in mirrors if each.not_holding != "no_conversations")
    return CacheStatus(
        tokens=round(sum(each.tokens for each in mirrors)),
        declared_tokens=round(sum(each.declared_tokens for each in mirrors)),
        tokens_in_use=round(sum(each.tokens_in_use for each in mirrors)),
        warm=sum(each.warm for each in mirrors),
        waiting=sum(each.waiting for each in mirrors),
        cached_share=round(cached / prompt, 4) if prompt else None,
        not_holding=next(reasons, "no_conversations"),
    )


def running_and_waiting(name: str, counts: Iterable[dict[str, tuple[int, int]]]) -> tuple[int, int]:
    """Of one class or tenant, over several workers' counts."""
    known = [each[name] for each in counts if name in each]
    return sum(running for running, _ in known), sum(waiting for _, waiting in known)


def _in_use(groups: Iterable[RequestClass | Tenant]) -> dict[str, tuple[int, int]]:
    counts: dict[str, tuple[int, int]] = {}
    for each in groups:
        if each.running or each.waiting:
            running, waiting = counts.get(name := each.name.lower(), (0, 0))
            counts[name] = running + each.running, waiting + each.waiting
    return counts
