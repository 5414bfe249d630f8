"""What each process of a file store writes down, and how an ask is decided from it. No I/O."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import msgspec

from .base import (
    FORMAT,
    PLACE_SECONDS,
    POOL_LINE,
    Change,
    ClassLimits,
    Decision,
    Line,
    MemoryShare,
    PoolLimits,
    Receipt,
    SharedClaim,
    digest,
)

# A death wakes nobody, so a waiting process looks this often.
DEATH_CHECK_SECONDS = 0.1
_LAST = float("inf")


class UnknownFormat(Exception):
    """A live process uses the directory with a version that this one cannot read."""


class Place(msgspec.Struct, frozen=True):
    turn: int  # lower is older, across all lines
    tokens: int
    memory: int
    permits: int
    request_class: str
    # Only of a class's place:
    tenant: str | None = None
    at_cap: bool = False


class ProcessRecord(msgspec.Struct):
    """Tenants and classes are digests."""

    format: int
    pool: str
    permits: int = 0
    tokens: int = 0
    tenants: dict[str, int] = {}
    memory: MemoryShare | None = None
    settled_at: float = 0.0
    last_turn: int = 0
    pool_place: Place | None = None
    tenant_turns: dict[str, int] = {}
    tenant_wants: dict[str, int] = {}  # the permits that each of those places waits for
    classes: dict[str, int] = {}
    class_places: dict[str, Place] = {}

    def places(self) -> set[Place | tuple[str, int] | None]:
        for_tenants = ((tenant, self.tenant_wants[tenant]) for tenant in self.tenant_turns)
        return {self.pool_place, *self.class_places.values(), *for_tenants} - {None}

    def drop_expired_places(self, now: float) -> None:
        if not 0 <= now - self.settled_at < PLACE_SECONDS:
            self.pool_place, self.tenant_turns, self.class_places = None, {}, {}


# Not JSON, which cannot say that a time is infinitely long ago.
encode = msgspec.msgpack.encode


class _Header(msgspec.Struct):
    format: int


def decode(content: bytes) -> ProcessRecord:
    if (found := msgspec.msgpack.decode(content, type=_Header).format) != FORMAT:
        raise UnknownFormat(
            f"another process keeps its record in format {found}, and this version of "
            f"asgi-admission knows only format {FORMAT}: give each version its own directory"
        )
    return msgspec.msgpack.decode(content, type=ProcessRecord)


class Ledger:
    """Keeps this process's record."""

    def __init__(self, pool: str, memory: MemoryShare | None = None) -> None:
        self.record = ProcessRecord(FORMAT, digest(pool), memory=memory)
        self.record.tenants, self.record.classes = Counter(), Counter()
        self.has_freed = False  # anything that others may wait for, in the last change
        self._held: dict[str, SharedClaim] = {}

    def apply(self, change: Change, others: Collection[ProcessRecord], now: float) -> Receipt:
        record = self.record
        self._others, self._pool = others, [each for each in others if each.pool == record.pool]
        for each in (record, *others):
            each.drop_expired_places(now)
        places, old, new = record.places(), record.memory, change.memory
        record.settled_at, record.memory = now, new or old
        for claim in change.release:
            self._release(claim)
        for claim in change.register:
            self._hold(claim)
        self._keep_places(change.keep)
        decisions = [self._ask(claim, change.limits) for claim in change.ask]
        frees_memory = old and new and (new.promised < old.promised or new.untaken < old.untaken)
        self.has_freed = bool(change.release or places - record.places() or frees_memory)
        must_wait = any(decision != "granted" for decision in decisions)
        return Receipt(
            decisions,
            DEATH_CHECK_SECONDS if must_wait else None,
            sum(other.memory.promised for other in self._on_our_cards() if other.memory),
            self._untaken_elsewhere(),
        )

    # What is held

    def _hold(self, claim: SharedClaim) -> None:
        if claim.permits:
            self._release(claim)
            self._held[claim.id] = claim
            self._count(claim, 1)

    def _release(self, claim: SharedClaim) -> None:
        if held := self._held.pop(claim.id, None):
            self._count(held, -1)

    def _count(self, claim: SharedClaim, step: int) -> None:
        record = self.record
        record.permits += step * claim.permits
        record.tokens += step * claim.tokens
        for counts, name in ((record.tenants, claim.tenant), (record.classes, claim.request_class)):
            counts[key := digest(name)] += step * claim.permits
            if not counts[key]:
                del counts[key]

    # Asks

    def _ask(self, claim: SharedClaim, limits: PoolLimits) -> Decision:
        if claim.id in self._held:
            return "granted"
        if not claim.permits:
            return self._promise_memory(claim, _oldest(self.record.pool_place))
        record, tenant, name = self.record, digest(claim.tenant), digest(claim.request_class)
        own = limits.classes.get(claim.request_class, ClassLimits())
        reserved = {digest(n): each.reserved for n, each in limits.classes.items() if each.reserved}
        reserved.pop(name, None)
        if limits.permits is not None:
            whole = limits.permits - sum(reserved.values())
            claim = replace(claim, permits=_at_most(whole, claim.permits))
        if _passes(claim.tenant_cap, self._taken_by_tenant(tenant), claim.permits):
            return self._wait_for_tenant(claim)

        turn = _oldest(record.pool_place, record.class_places.get(name))
        ahead = self._places_ahead(turn)
        running = self._running_in_class(name)
        if _passes(own.cap, running + _wanted(ahead, name), claim.permits):
            return self._wait_for_class(claim, at_cap=True)
        ahead = [place for place in ahead if not place.at_cap]
        if is_covered := running + _wanted(ahead, name) + claim.permits <= own.reserved:
            turn, ahead, reserved = 0, [], {}

        decision = self._shortage(claim, limits, reserved, ahead)
        decision = decision or self._promise_memory(claim, turn)
        if decision == "class":
            return self._wait_for_class(claim, at_cap=False)
        if decision == "granted":
            self._hold(claim)
            self._give_up_places(name, of_any_class=not is_covered)
            record.tenant_turns.pop(tenant, None)
        else:
            turn = self._give_up_places(name, of_any_class=True) or self._next_turn()
            record.pool_place = Place(turn, claim.tokens, claim.memory or 0, claim.permits, name)
        return decision

    def _shortage(
        self,
        claim: SharedClaim,
        limits: PoolLimits,
        reserved: Mapping[str, int],
        ahead: Sequence[Place],
    ) -> Decision | None:
        """Of the pool's permits or tokens. `reserved` is by other classes."""
        pool = (self.record, *self._pool)
        running = sum(each.permits for each in pool)
        taken = running + sum(place.permits for place in ahead)
        if limits.permits is not None:
            unused = {name: n - self._running_in_class(name) for name, n in reserved.items()}
            set_aside = sum(max(0, n - _wanted(ahead, name)) for name, n in unused.items())
            if taken + set_aside + claim.permits > limits.permits:
                is_one_free = running < limits.permits and any(n > 0 for n in unused.values())
                return "class" if is_one_free else "permit"
        tokens = sum(each.tokens for each in pool) + sum(place.tokens for place in ahead)
        if limits.tokens is not None and taken and tokens + claim.tokens > limits.tokens:
            return "tokens"
        return None

    def _promise_memory(self, claim: SharedClaim, turn: float) -> Decision:
        if claim.memory is None or (share := self.record.memory) is None:
            return "granted"
        places = (other.pool_place for other in self._on_our_cards())
        needed_ahead = sum(place.memory for place in places if place and place.turn < turn)
        if claim.memory + needed_ahead + self._untaken_elsewhere() > share.available:
            return "memory"
        self.record.memory = replace(
            share,
            available=share.available - claim.memory,
            promised=share.promised + claim.memory,
            untaken=share.untaken + claim.memory,
        )
        return "granted"

    # Our places

    def _keep_places(self, lines: Collection[Line]) -> None:
        record = self.record
        tenants = record.tenant_turns.keys() & {digest(n) for kind, n in lines if kind == "tenant"}
        classes = record.class_places.keys() & {digest(n) for kind, n in lines if kind == "class"}
        record.pool_place = record.pool_place if POOL_LINE in lines else None
        record.tenant_turns = {tenant: record.tenant_turns[tenant] for tenant in tenants}
        record.tenant_wants = {tenant: record.tenant_wants[tenant] for tenant in tenants}
        record.class_places = {name: record.class_places[name] for name in classes}

    def _wait_for_tenant(self, claim: SharedClaim) -> Decision:
        record, tenant, name = self.record, digest(claim.tenant), digest(claim.request_class)
        record.tenant_turns[tenant] = record.tenant_turns.get(tenant) or self._next_turn()
        record.tenant_wants[tenant] = claim.permits
        if (place := record.class_places.get(name)) and place.tenant == tenant:
            del record.class_places[name]
        return "tenant"

    def _wait_for_class(self, claim: SharedClaim, at_cap: bool) -> Decision:
        tenant, name = digest(claim.tenant), digest(claim.request_class)
        turn = self._give_up_places(name, of_any_class=False) or self._next_turn()
        self.record.class_places[name] = Place(turn, 0, 0, claim.permits, name, tenant, at_cap)
        return "class"

    def _give_up_places(self, name: str, of_any_class: bool) -> int | None:
        """A class's own place, and the pool's. Returns the older turn, for the place to come."""
        given_up = [self.record.class_places.pop(name, None)]
        if (in_pool := self.record.pool_place) and (of_any_class or in_pool.request_class == name):
            given_up.append(in_pool)
            self.record.pool_place = None
        return min((place.turn for place in given_up if place), default=None)

    # What all processes have

    def _taken_by_tenant(self, tenant: str) -> int:
        turn = self.record.tenant_turns.get(tenant, _LAST)
        ahead = (other for other in self._others if other.tenant_turns.get(tenant, _LAST) < turn)
        running = sum(each.tenants.get(tenant, 0) for each in (self.record, *self._others))
        return running + sum(other.tenant_wants[tenant] for other in ahead)

    def _running_in_class(self, name: str) -> int:
        return sum(each.classes.get(name, 0) for each in (self.record, *self._pool))

    def _places_ahead(self, turn: float) -> list[Place]:
        places = (
            p for other in self._pool for p in (other.pool_place, *other.class_places.values())
        )
        return [place for place in places if place and place.turn < turn]

    def _next_turn(self) -> int:
        self.record.last_turn = 1 + max(each.last_turn for each in (self.record, *self._others))
        return self.record.last_turn

    def _on_our_cards(self) -> list[ProcessRecord]:
        ours = self.record.memory.cards if self.record.memory else frozenset()
        return [other for other in self._others if other.memory and other.memory.cards & ours]

    def _untaken_elsewhere(self) -> int:
        read_at = self.record.memory.read_at if self.record.memory else 0.0
        return sum(
            theirs.promised if read_at < theirs.taken_at else theirs.untaken
            for other in self._on_our_cards()
            if (theirs := other.memory)
        )


def _oldest(*places: Place | None) -> float:
    return min((place.turn for place in places if place), default=_LAST)


def _at_most(limit: int, permits: int) -> int:
    return max(1, min(limit, permits))


def _passes(cap: int | None, taken: int, permits: int) -> bool:
    return cap is not None and taken + _at_most(cap, permits) > cap


def _wanted(places: Sequence[Place], name: str) -> int:
    return sum(place.permits for place in places if place.request_class == name)
