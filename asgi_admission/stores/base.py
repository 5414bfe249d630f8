"""What a store does for one process.

Every call blocks, is made from a thread, and raises if a wait passes the timeout. Neither
`settle` nor `beat` is called twice at once, but any other two calls may overlap.

So that no process starves, those that were told to wait hold *places*: one in their pool's line,
one for each tenant that got `tenant`, and one for each class that got `class`. A place keeps its
age until it is granted or given up, and expires `PLACE_SECONDS` after its process last settled.
"Ahead" means the older places of other processes, or all of them for a process with no place. A
place ahead counts as the permits that it waits for. The first of these that holds decides an ask:

    tenant   it would pass its tenant's cap, counted over all pools
    class    it would pass its class's cap, counted over the pool
    class    it would pass the pool's permits, less those that other classes have reserved and do
             not use; and such a permit is free
    permit   the same, but no such permit is free
    tokens   it would pass the pool's budget; unless nothing runs and nothing is ahead
    memory   with what others on the card have yet to take, and what places ahead on the card
             need, `MemoryShare.available` is passed (only where `shares_memory`)

An ask needs at most the whole of a cap, and takes at most the permits that others have not
reserved. A limit of 0 admits nothing. An ask that its class's reservation covers, with that
class's places ahead, passes every place and every other reservation.

A class that waits at its cap is in the way of no other. One that waits for an unreserved permit
takes its turn for it with the pool's line, or a busy process would get them all. Between `class`
and the decisions below it, a class's place moves and keeps its age. A grant gives up its tenant's
and its class's place, and the pool's unless it came from a reservation and that place is another
class's. `tenant` gives up a class's place that this tenant took, or two processes could each hold
the place that the other needs.
"""

import contextlib
import hashlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from ..host.concurrency import in_background

FORMAT = 1
PLACE_SECONDS = 1.0
_LISTEN_AGAIN_SECONDS = 0.25

Decision = Literal["granted", "tenant", "class", "permit", "tokens", "memory"]
Line = tuple[Literal["pool", "tenant", "class"], str]  # where a place is; with a name, or ""
POOL_LINE: Line = ("pool", "")


class Forgotten(Exception):
    """The store does not know this process, or one of its permits. It has to join again."""


@dataclass(frozen=True)
class Membership:
    process: str  # unique, and safe as a file's name
    pool: str
    ttl: float  # how long its claims outlive it
    timeout: float


@dataclass(frozen=True, slots=True)
class ClassLimits:
    cap: int | None = None
    reserved: int = 0  # left free by other classes, if the pool's permits are shared


@dataclass(frozen=True, slots=True)
class PoolLimits:
    """Totals, as the asking process has them now. None: not shared."""

    permits: int | None = None
    tokens: int | None = None
    classes: Mapping[str, ClassLimits] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class SharedClaim:
    """What one request or lease takes of the shared limits."""

    id: str  # unique in the store, and without a "+"
    tenant: str
    tokens: int
    memory: int | None = None  # None: not checked
    permits: int = 1  # with 0, only memory is checked, and it takes no place
    request_class: str = "default"
    tenant_cap: int | None = None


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

    # (tenant, tokens, per_minute): given back to a quota, or taken from it if negative.
    refunds: Sequence[tuple[str, int, int]] = ()
    release: Sequence[SharedClaim] = ()  # harmless for one that is not held
    register: Sequence[SharedClaim] = ()  # already running: held whatever the limits say
    keep: frozenset[Line] = frozenset()  # its places in other lines are given up
    # It replaces the last one. A grant adds its memory to `promised` and `untaken`, and takes it
    # from `available`.
    memory: MemoryShare | None = None
    ask: Sequence[SharedClaim] = ()
    limits: PoolLimits = PoolLimits()  # for these asks


@dataclass(frozen=True, slots=True)
class Receipt:
    decisions: Sequence[Decision]  # one for each ask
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


class Store(ABC):
    name: str
    shares_memory = False

    def __init__(self, membership: Membership) -> None:
        self.membership = membership
        self._closed = threading.Event()

    @abstractmethod
    def join(self, held: Sequence[SharedClaim]) -> None:
        """Makes this process known, with exactly these permits and no places."""

    @abstractmethod
    def settle(self, change: Change) -> Receipt:
        """One round trip. If it frees a permit, memory or a place, waiting processes are woken."""

    @abstractmethod
    def beat(
        self, held: Sequence[SharedClaim], note: bytes, report: bytes | None
    ) -> Sequence[bytes]:
        """Renews this process and those of `held` that the store still has; it never brings back
        a released one. Returns the notes of the pool's other live processes, one for each
        (empty if it has left none). With no `report`, the last one stands."""

    @abstractmethod
    def charge(self, tenant: str, tokens: int, per_minute: int) -> tuple[bool, float]:
        """One round trip: whether the tenant's quota has paid, and its level after that.

        A quota is a bucket of `per_minute` tokens (1 or more), refilled evenly, for all pools.
        It pays if it holds `tokens` or is full, so its level can be negative. It outlives every
        process, and expires once it is full. No `join` is needed."""

    @abstractmethod
    def agree_on_secret(self, proposal: bytes) -> bytes:
        """The first that was proposed to the store, in any pool. No `join` is needed."""

    @abstractmethod
    def census(self) -> Census: ...

    def listen(self, wake: Callable[[], None]) -> None:
        """Until `close`, calls `wake` from a thread when asking again may be worthwhile."""

        def relay() -> None:
            while not self._closed.is_set():
                # Reporting a store that is down is left to the calls that fail on it.
                with contextlib.suppress(Exception):
                    for _ in self._wakeups():
                        wake()
                self._closed.wait(_LISTEN_AGAIN_SECONDS)

        in_background("wake", relay)

    @contextlib.contextmanager
    def eviction_turn(self) -> Iterator[bool]:
        """Whether this process may evict now. It does not wait."""
        yield True

    def close(self) -> None:
        """Leaves, and frees what it holds. It never raises."""
        self._closed.set()
        with contextlib.suppress(Exception):
            self._leave()

    @abstractmethod
    def _wakeups(self) -> Iterator[None]:
        """Once as soon as it listens, for what it has missed, and then for each wake-up."""

    @abstractmethod
    def _leave(self) -> None:
        """It also ends `_wakeups`."""


def digest(name: str) -> str:
    """A pool's or a tenant's name, which is any text, in a form that is safe to store."""
    return hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:32]
