"""What each process of a file store writes down, and how an ask is decided from it. No I/O."""

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import msgspec

from .base import (
    FORMAT,
    PLACE_SECONDS,
    Change,
    ClassLimits,
    Decision,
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

    def leaves_more_than(self, old: "Place") -> bool:
        is_smaller = (
            self.tokens < old.tokens or self.memory < old.memory or self.permits < old.permits
        )
        return is_smaller or (self.request_class, self.at_cap) != (old.request_class, old.at_cap)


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

    @property
    def has_places(self) -> bool:
        return self.pool_place is not None or bool(self.tenant_turns or self.class_places)

    def drop_expired_places(self, now: float) -> None:
        if not 0 <= now - self.settled_at < PLACE_SECONDS:
            self.pool_place, self.tenant_turns, self.class_places = None, {}, {}


class _Header(msgspec.Struct):
    format: int


# Not JSON, which cannot say that a time is infinitely long ago.
encode = msgspec.msgpack.encode
_header_decoder = msgspec.msgpack.Decoder(_Header)
_record_decoder = msgspec.msgpack.Decoder(ProcessRecord)


def decode(content: bytes) -> ProcessRecord:
    if (found := _header_decoder.decode(content).format) != FORMAT:
        raise UnknownFormat(
            f"another process keeps its record in format {found}, and this version of "
            f"asgi-admission knows only format {FORMAT}: give each version its own directory"
        )
    return _record_decoder.decode(content)


class Settlement:
    """One change to a process's record. What it is given stays as it was."""

    def __init__(
        self,
        record: ProcessRecord,
        held: Mapping[str, SharedClaim],
        others: Sequence[ProcessRecord],
        now: float,
    ) -> None:
        self.record = copy.copy(record)
        self.record.tenants, self.record.classes = Counter(record.tenants), Counter(record.classes)
        self.held = dict(held)
        self.freed = False
        self._others = others
        self._pool = [other for other in others if other.pool == record.pool]
        for each in (self.record, *others):
            each.drop_expired_places(now)
        self.record.settled_at = now

    def apply(self, change: Change) -> Receipt:
        for claim in change.release:
            self.freed |= self._release(claim) or not claim.permits
        for claim in change.register:
            self._hold(claim)
        self._keep_places(change)
        if change.memory is not None:
            self._share_memory(change.memory)
        decisions = [self._ask(claim, change.limits) for claim in change.ask]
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
            self.held[claim.id] = claim
            self._count(claim, 1)

    def _release(self, claim: SharedClaim) -> bool:
        if (held := self.held.pop(claim.id, None)) is not None:
            self._count(held, -1)
        return held is not None

    def _count(self, claim: SharedClaim, step: int) -> None:
        record = self.record
        record.permits += step * claim.permits
        record.tokens += step * claim.tokens
        for counts, name in ((record.tenants, claim.tenant), (record.classes, claim.request_class)):
            counts[key := digest(name)] += step * claim.permits
            if not counts[key]:
                del counts[key]

    def _share_memory(self, new: MemoryShare) -> None:
        old, self.record.memory = self.record.memory, new
        if old is not None:
            self.freed |= new.promised < old.promised or new.untaken < old.untaken

    # Asks

    def _ask(self, claim: SharedClaim, limits: PoolLimits) -> Decision:
        if claim.id in self.held:
            return "granted"
        if not claim.permits:
            fits = self._memory_fits(claim, self._turn_in_pool(None))
            return self._promise_memory(claim) if fits else "memory"
        tenant, name = digest(claim.tenant), digest(claim.request_class)
        own = limits.classes.get(claim.request_class, ClassLimits())
        reserved = {digest(n): each.reserved for n, each in limits.classes.items() if each.reserved}
        reserved.pop(name, None)
        if limits.permits is not None:
            whole = limits.permits - sum(reserved.values())
            claim = replace(claim, permits=_at_most(whole, claim.permits))
        if _passes(claim.tenant_cap, self._taken_by_tenant(tenant), claim.permits):
            return self._wait_for_tenant(claim)

        turn = self._turn_in_pool(name)
        ahead = self._places_ahead(turn)
        running = self._running_in_class(name)
        if _passes(own.cap, running + _wanted(ahead, name), claim.permits):
            return self._wait_for_class(claim, at_cap=True)
        ahead = [place for place in ahead if not place.at_cap]
        if is_covered := running + _wanted(ahead, name) + claim.permits <= own.reserved:
            turn, ahead, reserved = 0, [], {}

        decision = self._decide_in_pool(claim, limits, reserved, ahead)
        if decision == "class":
            return self._wait_for_class(claim, at_cap=False)
        if decision == "granted" and self._memory_fits(claim, turn):
            return self._grant(claim, is_covered)
        self._wait_in_pool(claim)
        return "memory" if decision == "granted" else decision

    def _decide_in_pool(
        self,
        claim: SharedClaim,
        limits: PoolLimits,
        reserved: Mapping[str, int],
        ahead: Sequence[Place],
    ) -> Decision:
        """`reserved` is by other classes."""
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
        return "granted"

    def _memory_fits(self, claim: SharedClaim, turn: float) -> bool:
        if claim.memory is None or (share := self.record.memory) is None:
            return True
        places = (other.pool_place for other in self._on_our_cards())
        needed_ahead = sum(place.memory for place in places if place and place.turn < turn)
        return claim.memory + needed_ahead + self._untaken_elsewhere() <= share.available

    def _grant(self, claim: SharedClaim, is_reserved: bool) -> Decision:
        self._hold(claim)
        name, in_pool = digest(claim.request_class), self.record.pool_place
        if in_pool and (not is_reserved or in_pool.request_class == name):
            self._set_pool_place(None)
        self._set_class_place(name, None)
        self.freed |= self.record.tenant_turns.pop(digest(claim.tenant), None) is not None
        return self._promise_memory(claim)

    def _promise_memory(self, claim: SharedClaim) -> Decision:
        if claim.memory and (share := self.record.memory):
            self.record.memory = replace(
                share,
                available=share.available - claim.memory,
                promised=share.promised + claim.memory,
                untaken=share.untaken + claim.memory,
            )
        return "granted"

    # Our places

    def _keep_places(self, change: Change) -> None:
        record = self.record
        if not change.keep_pool_place:
            self._set_pool_place(None)
        before = len(record.tenant_turns) + len(record.class_places)
        tenants = record.tenant_turns.keys() & map(digest, change.keep_tenant_places)
        classes = record.class_places.keys() & map(digest, change.keep_class_places)
        record.tenant_turns = {tenant: record.tenant_turns[tenant] for tenant in tenants}
        record.tenant_wants = {tenant: record.tenant_wants[tenant] for tenant in tenants}
        record.class_places = {name: record.class_places[name] for name in classes}
        self.freed |= len(tenants) + len(classes) < before

    def _wait_for_tenant(self, claim: SharedClaim) -> Decision:
        record, tenant, name = self.record, digest(claim.tenant), digest(claim.request_class)
        record.tenant_turns[tenant] = record.tenant_turns.get(tenant) or self._next_turn()
        self.freed |= claim.permits < record.tenant_wants.get(tenant, 0)
        record.tenant_wants[tenant] = claim.permits
        if (place := record.class_places.get(name)) and place.tenant == tenant:
            self._set_class_place(name, None)
        return "tenant"

    def _wait_for_class(self, claim: SharedClaim, at_cap: bool) -> Decision:
        name, in_pool = digest(claim.request_class), self.record.pool_place
        old = self.record.class_places.get(name)
        if in_pool and in_pool.request_class == name:
            old = in_pool
            self._set_pool_place(None)
        turn = old.turn if old else self._next_turn()
        new = Place(turn, 0, 0, claim.permits, name, digest(claim.tenant), at_cap)
        self._set_class_place(name, new)
        return "class"

    def _wait_in_pool(self, claim: SharedClaim) -> None:
        name = digest(claim.request_class)
        turn = self._turn_in_pool(name)
        turn = self._next_turn() if turn == _LAST else int(turn)
        self._set_class_place(name, None)
        self._set_pool_place(Place(turn, claim.tokens, claim.memory or 0, claim.permits, name))

    def _set_pool_place(self, new: Place | None) -> None:
        old, self.record.pool_place = self.record.pool_place, new
        self.freed |= old is not None and (new is None or new.leaves_more_than(old))

    def _set_class_place(self, name: str, new: Place | None) -> None:
        old = self.record.class_places.pop(name, None)
        if new is not None:
            self.record.class_places[name] = new
        self.freed |= old is not None and (new is None or new.leaves_more_than(old))

    def _turn_in_pool(self, name: str | None) -> float:
        ours = (self.record.pool_place, self.record.class_places.get(name) if name else None)
        return min((place.turn for place in ours if place), default=_LAST)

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


def _at_most(limit: int, permits: int) -> int:
    return max(1, min(limit, permits))


def _passes(cap: int | None, taken: int, permits: int) -> bool:
    return cap is not None and taken + _at_most(cap, permits) > cap


def _wanted(places: Sequence[Place], name: str) -> int:
    return sum(place.permits for place in places if place.request_class == name)
