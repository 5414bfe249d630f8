"""What each process of a file store writes down, and how an ask is decided from it. No I/O."""

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import msgspec

from .base import (
    FORMAT,
    PLACE_SECONDS,
    Answer,
    Change,
    Entry,
    Membership,
    MemoryShare,
    Verdict,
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


class Record(msgspec.Struct):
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

    @property
    def has_places(self) -> bool:
        return self.pool_place is not None or bool(self.tenant_turns)

    def drop_expired_places(self, now: float) -> None:
        if not 0 <= now - self.settled_at < PLACE_SECONDS:
            self.pool_place, self.tenant_turns = None, {}


class _Header(msgspec.Struct):
    format: int


# Not JSON, which cannot say that a time is infinitely long ago.
encode = msgspec.msgpack.encode
_header_decoder = msgspec.msgpack.Decoder(_Header)
_record_decoder = msgspec.msgpack.Decoder(Record)


def decode(content: bytes) -> Record:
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
        membership: Membership,
        record: Record,
        held: Mapping[str, Entry],
        others: Sequence[Record],
        now: float,
    ) -> None:
        self.record = copy.copy(record)
        self.record.tenants = Counter(record.tenants)
        self.held = dict(held)
        self.freed = False
        self._limits = membership
        self._others = others
        self._pool = [other for other in others if other.pool == record.pool]
        for each in (self.record, *others):
            each.drop_expired_places(now)
        self.record.settled_at = now

    def apply(self, change: Change) -> Answer:
        for entry in change.release:
            self.freed |= self._release(entry) or not entry.permit
        for entry in change.register:
            self._hold(entry)
        self._keep_places(change.keep_pool_place, change.keep_tenant_places)
        if change.memory is not None:
            self._share_memory(change.memory)
        verdicts = [self._ask(entry) for entry in change.ask]
        must_wait = any(verdict != "granted" for verdict in verdicts)
        return Answer(
            verdicts,
            min(DEATH_CHECK_SECONDS, self._limits.ttl / 2) if must_wait else None,
            sum(other.memory.promised for other in self._on_our_cards() if other.memory),
            self._untaken_elsewhere(),
        )

    def _hold(self, entry: Entry) -> None:
        if entry.permit:
            self._release(entry)
            self.held[entry.id] = entry
            self._count(entry, 1)

    def _release(self, entry: Entry) -> bool:
        if (held := self.held.pop(entry.id, None)) is not None:
            self._count(held, -1)
        return held is not None

    def _count(self, entry: Entry, step: int) -> None:
        record, tenant = self.record, digest(entry.tenant)
        record.permits += step
        record.tokens += step * entry.tokens
        record.tenants[tenant] += step
        if not record.tenants[tenant]:
            del record.tenants[tenant]

    def _keep_places(self, in_pool: bool, of_tenants: frozenset[str]) -> None:
        if not in_pool:
            self._set_pool_place(None)
        turns, kept = self.record.tenant_turns, set(map(digest, of_tenants))
        self.record.tenant_turns = {tenant: turns[tenant] for tenant in kept & turns.keys()}
        self.freed |= len(self.record.tenant_turns) < len(turns)

    def _set_pool_place(self, new: Place | None) -> None:
        old, self.record.pool_place = self.record.pool_place, new
        if old is not None:
            self.freed |= new is None or new.tokens < old.tokens or new.memory < old.memory

    def _share_memory(self, new: MemoryShare) -> None:
        old, self.record.memory = self.record.memory, new
        if old is not None:
            self.freed |= new.promised < old.promised or new.untaken < old.untaken

    def _ask(self, entry: Entry) -> Verdict:
        if entry.id in self.held:
            return "granted"
        record, tenant = self.record, digest(entry.tenant)
        verdict = self._decide(entry, tenant)
        if verdict == "granted":
            self._grant(entry, tenant)
        elif verdict == "tenant":
            record.tenant_turns[tenant] = record.tenant_turns.get(tenant) or self._next_turn()
        elif entry.permit:
            turn = record.pool_place.turn if record.pool_place else self._next_turn()
            self._set_pool_place(Place(turn, entry.tokens, entry.memory or 0))
        return verdict

    def _grant(self, entry: Entry, tenant: str) -> None:
        if entry.permit:
            self._hold(entry)
            self._set_pool_place(None)
            self.freed |= self.record.tenant_turns.pop(tenant, None) is not None
        if entry.memory and (share := self.record.memory):
            self.record.memory = replace(
                share,
                available=share.available - entry.memory,
                promised=share.promised + entry.memory,
                untaken=share.untaken + entry.memory,
            )

    def _decide(self, entry: Entry, tenant: str) -> Verdict:
        if entry.permit:
            limits, pool = self._limits, (self.record, *self._pool)
            if limits.tenant_permits is not None and self._taken(tenant) >= limits.tenant_permits:
                return "tenant"
            ahead = self._places_ahead(self._pool)
            permits = sum(each.permits for each in pool) + len(ahead)
            if limits.permits is not None and permits >= limits.permits:
                return "permit"
            tokens = sum(each.tokens for each in pool) + sum(place.tokens for place in ahead)
            if limits.tokens is not None and permits and tokens + entry.tokens > limits.tokens:
                return "tokens"
        if entry.memory is not None and (share := self.record.memory):
            needed_ahead = sum(place.memory for place in self._places_ahead(self._on_our_cards()))
            if entry.memory + needed_ahead + self._untaken_elsewhere() > share.available:
                return "memory"
        return "granted"

    def _taken(self, tenant: str) -> int:
        turn = self.record.tenant_turns.get(tenant, _LAST)
        ahead = sum(other.tenant_turns.get(tenant, _LAST) < turn for other in self._others)
        return ahead + sum(each.tenants.get(tenant, 0) for each in (self.record, *self._others))

    def _places_ahead(self, others: Sequence[Record]) -> list[Place]:
        turn = self.record.pool_place.turn if self.record.pool_place else _LAST
        return [place for other in others if (place := other.pool_place) and place.turn < turn]

    def _next_turn(self) -> int:
        self.record.last_turn = 1 + max(each.last_turn for each in (self.record, *self._others))
        return self.record.last_turn

    def _on_our_cards(self) -> list[Record]:
        ours = self.record.memory.cards if self.record.memory else frozenset()
        return [other for other in self._others if other.memory and other.memory.cards & ours]

    def _untaken_elsewhere(self) -> int:
        read_at = self.record.memory.read_at if self.record.memory else 0.0
        return sum(
            theirs.promised if read_at < theirs.taken_at else theirs.untaken
            for other in self._on_our_cards()
            if (theirs := other.memory)
        )
