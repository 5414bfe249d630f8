"""What a store does for one process.

Every call blocks, is made from a thread, and either ends within the timeout or raises. `settle`
is never called twice at once, but `beat` and `census` may run beside it.

So that no process starves, those that were told to wait hold *places*: one in their pool's line,
and one in the line of each tenant that was at its cap. A place keeps its age until it is granted
or given up, and expires `PLACE_SECONDS` after its process last settled. "Ahead" means the older
places of other processes, or all of them for a process with no place in that line. An ask is
decided by the first of these that holds:

    tenant   the tenant's permits in all pools, plus places ahead in its line, reach the cap
    permit   the pool's permits, plus places ahead in its line, reach the limit
    tokens   with those of the pool's permits and of the places ahead, the budget is passed;
             unless there are no such permits and no such places
    memory   with what others on the card have yet to take, and what places ahead on the card
             need, `MemoryShare.available` is passed (only where `shares_memory`)

`tenant` takes a place in the tenant's line; the others take one in the pool's, which notes the
ask's tokens and memory. A grant gives up both places.
"""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal, Protocol

FORMAT = 1
PLACE_SECONDS = 1.0

Verdict = Literal["granted", "tenant", "permit", "tokens", "memory"]


class Forgotten(Exception):
    """The store does not know this process, or one of its permits. It has to join again."""


@dataclass(frozen=True)
class Membership:
    process: str  # unique, and safe as a file's name
    pool: str
    ttl: float  # how long its entries outlive it
    timeout: float
    # None: not shared.
    permits: int | None
    tokens: int | None
    tenant_permits: int | None


@dataclass(frozen=True, slots=True)
class Entry:
    id: str  # unique in the store
    tenant: str
    tokens: int
    memory: int | None = None  # None: not checked
    permit: bool = True  # without one, only memory is checked, and it takes no place


@dataclass(frozen=True, slots=True)
class MemoryShare:
    """One process's view of its cards. Times are `time.monotonic()`, which a machine shares."""

    cards: frozenset[str]
    available: int  # free, less the headroom and `untaken`; it can be negative
    read_at: float
    promised: int
    # For a process whose reading is older than `taken_at`, all of `promised` is yet to be taken.
    untaken: int
    taken_at: float


@dataclass(frozen=True, slots=True)
class Change:
    """Applied atomically, in this order."""

    release: Sequence[Entry] = ()  # harmless for one that is not held
    register: Sequence[Entry] = ()  # already running: held whatever the limits say
    keep_pool_place: bool = False
    keep_tenant_places: frozenset[str] = frozenset()
    # It replaces the last one. A grant adds its memory to `promised` and `untaken`, and takes it
    # from `available`.
    memory: MemoryShare | None = None
    ask: Sequence[Entry] = ()


@dataclass(frozen=True, slots=True)
class Answer:
    verdicts: Sequence[Verdict]  # one for each ask
    retry_in: float | None = None  # until the first permit or place in the way may expire
    # Of other processes on the same cards, in any pool.
    promised_elsewhere: int = 0
    untaken_elsewhere: int = 0


@dataclass(frozen=True, slots=True)
class Census:
    """Of the pool."""

    permits: int
    tokens: int
    reports: Sequence[bytes]  # the latest of each other live process that has made one


class Store(Protocol):
    name: str
    shares_memory: bool

    def join(self, held: Sequence[Entry]) -> None:
        """Makes this process known, with exactly these permits and no places."""

    def settle(self, change: Change) -> Answer:
        """One round trip. If it frees a permit, memory or a place, waiting processes are woken."""

    def beat(self, held: Sequence[Entry], note: bytes, report: bytes | None) -> Sequence[bytes]:
        """Renews this process and those of `held` that the store still has; it never brings back
        a released one. Returns the notes of the pool's other live processes, one for each
        (empty if it has left none). With no `report`, the last one stands."""

    def census(self) -> Census: ...

    def listen(self, wake: Callable[[], None]) -> None:
        """Until `close`, calls `wake` from a thread of the store's when asking again may be
        worthwhile. It never raises, and never blocks."""

    def eviction_turn(self) -> AbstractContextManager[bool]:
        """Whether this process may evict now. It does not wait."""

    def close(self) -> None:
        """Leaves, and frees what it holds. It never raises."""


def digest(name: str) -> str:
    """A pool's or a tenant's name, which is any text, in a form that is safe to store."""
    return hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:32]
