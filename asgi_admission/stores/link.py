"""Between the gate and a store. Two threads do all the talking: one asks and releases, and one
renews, so that neither a slow store nor a blocked event loop holds the other up.

    joining --(join)--> up --(any fault)--> down --(join)--> rejoining --(a grace)--> up

While down or rejoining, the fallback applies. The grace lets every process register its running
work before anybody trusts the store's count again.
"""

import asyncio
import concurrent.futures
import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal

import anyio

from ..controller import Controller
from ..gate.sharing import Decider
from ..gate.ticket import Blocker, Quota, Ticket, TicketState
from ..host.concurrency import in_background, running_future
from ..telemetry.log import Log
from .base import (
    PLACE_SECONDS,
    POOL_LINE,
    Change,
    ClassLimits,
    Forgotten,
    Line,
    Membership,
    MemoryShare,
    PoolLimits,
    Receipt,
    SharedClaim,
    Store,
)

_RETRY_PAUSE = 0.1
_GRACE = 0.5  # beyond a timeout, which another process may still be sitting out
_ASK_AGAIN = PLACE_SECONDS / 4  # it keeps our places, and makes up for a lost wake-up
_LONGEST_BEAT = 0.25
# A release reaches the store just after its client has the last chunk. With no queue to wait in,
# that client's next request is asked about again for this long.
_SECOND_CHANCE = 0.02


class StoreLink:
    def __init__(
        self,
        store: Store,
        member: Membership,
        controller: Controller,
        log: Log,
        fallback: Literal["local", "reject"],
        processes: int,
    ) -> None:
        assert controller.limits.sharing is not None
        self.store = store
        self.processes = processes  # as last seen
        self.is_reachable = False
        # What this process tells the others, and what it does with their notes.
        self.note: Callable[[], bytes] = bytes
        self.report: Callable[[], bytes | None] = lambda: None
        self.on_notes: Callable[[Sequence[bytes]], None] = lambda notes: None
        self.cards: Callable[[], frozenset[str]] = frozenset
        self._member, self._fallback = member, fallback
        self._controller, self._log = controller, log
        self._gate, self._sharing = controller.gate, controller.limits.sharing
        self._memory, self._quotas = controller.limits.memory, controller.limits.quotas
        self._work, self._stopped, self._left = (threading.Event() for _ in range(3))
        self._beating = threading.Lock()
        self._fault: BaseException | None = None
        self._trust_at = self._ask_again_at = math.inf
        self._woken = False
        self._places: frozenset[Line] = frozenset()  # the lines in which we may have one
        self._chargers = concurrent.futures.ThreadPoolExecutor(4, "admission-quota")
        self._told_memory: tuple[int, int] | None = None

    def start(self) -> concurrent.futures.Future[None]:
        """Done once the store has answered, or failed to."""
        self._controller.observers.append(self._gate_changed)
        started = running_future()
        in_background("store", functools.partial(self._run, started))
        return started

    def stop(self) -> None:
        self._stopped.set()
        self._work.set()

    def wait_until_left(self) -> None:
        self._left.wait(self._member.timeout)

    async def charge(self, ticket: Ticket) -> None:
        """To its tenant's quota in the store. While that is down, the gate's own share pays."""
        with self._controller.lock:
            size = self._gate.rules.of_tenant(ticket.tenant).tokens_per_minute
            tokens = round(self._controller.limits.price(ticket))
        if not size or self._sharing.mode != "store" or self._gate.rules.observes:
            return
        call = functools.partial(self.store.charge, ticket.tenant, tokens, size)
        try:
            with anyio.CancelScope(shield=True):  # or nobody would know what to give back
                is_paid, level = await asyncio.wrap_future(self._chargers.submit(call))
        except Exception as error:
            self._note_fault(error)
        else:
            ticket.quota = Quota(size, level, tokens if is_paid else None, is_shared=True)

    def beat(self) -> None:
        """Renews the permits, and swaps notes with the other processes. It blocks."""
        with self._beating:
            if not self.is_reachable:
                return
            with self._controller.lock:
                held = self._entries(
                    t for t in self._gate.permits if t not in self._sharing.unregistered
                )
            note, report = b"", None
            with self._sparing_the_permits():
                note, report = self.note(), self.report()
            try:
                notes = self.store.beat(held, note, report)
            except Exception as error:
                self._note_fault(error)
                return
            self.processes = self._sharing.processes = len(notes) + 1
            with self._sparing_the_permits():
                self.on_notes(notes)

    @contextlib.contextmanager
    def _sparing_the_permits(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._log.warn("status_failed", "Notes could not be swapped with other workers.", error)

    def _run(self, started: concurrent.futures.Future[None]) -> None:
        try:
            self._join()
            self.beat()
        except Exception as error:
            self._go_down(error)
        self.store.listen(self._wake)
        in_background("renewal", self._keep_beating)
        started.set_result(None)
        while not self._stopped.is_set():
            try:
                self._serve() if self.is_reachable else self._rejoin()
            except Exception as error:
                self._go_down(error)
        with self._beating:
            self.is_reachable = False
            self.store.close()
        self._left.set()

    def _keep_beating(self) -> None:
        while not self._stopped.wait(min(_LONGEST_BEAT, self._member.ttl / 4)):
            self.beat()

    # While it is up

    def _wake(self) -> None:
        self._woken = True
        self._work.set()

    def _gate_changed(self) -> None:
        if self._has_news() or (self._gate.has_waiters and math.isinf(self._ask_again_at)):
            self._work.set()

    def _has_news(self) -> bool:
        sharing = self._sharing
        has_asks = sharing.newcomers or sharing.has_unasked_waiter
        if has_asks or sharing.released or sharing.unregistered or self._quotas.refunds:
            return True
        # A waiter that its tenant holds up must not keep the pool's next permit from others.
        if POOL_LINE in self._places and sharing.wanted is None:
            return True
        gives_up_places = bool(self._places) and not self._gate.has_waiters
        return gives_up_places or self._memory_figures() not in (None, self._told_memory)

    def _serve(self) -> None:
        due = min(self._trust_at, self._ask_again_at)
        self._work.wait(min(max(0, due - self._controller.now()), _ASK_AGAIN))
        self._work.clear()
        if self._fault is not None:
            raise self._fault
        now = self._controller.now()
        if now >= self._trust_at:
            self._come_back()
        with self._controller.lock:
            asks_again = self._ask_again_if_due(now)
            if not (self._has_news() or asks_again):
                return
            asked = self._sharing.asks()
            change = self._take_change(asked)
        answer = self.store.settle(change)
        if answer.retry_in is not None:
            pause = min(answer.retry_in + 0.002, _ASK_AGAIN)
            self._ask_again_at = min(self._ask_again_at, self._controller.now() + pause)
        self._controller.step(functools.partial(self._apply, asked, change, answer))
        if self._woken:
            self._work.set()
        elif any(ticket.state is TicketState.ASKING for ticket in asked):
            self._stopped.wait(_SECOND_CHANCE / 4)

    def _ask_again_if_due(self, now: float) -> bool:
        sharing = self._sharing
        if not self._gate.has_waiters:
            self._woken, self._ask_again_at = False, math.inf
            return False
        # A store does not wake us for our own release.
        self._woken |= any(ticket.state is TicketState.GONE for ticket in sharing.released)
        if not (self._woken or now >= self._ask_again_at or math.isinf(self._ask_again_at)):
            return False
        # Each line gets asked about before the first is again, or the last might never be.
        if sharing.has_unasked_waiter and math.isfinite(self._ask_again_at):
            return False
        self._woken, self._ask_again_at = False, now + _ASK_AGAIN
        self._controller.step(self._controller.limits.ask_store_again)
        return True

    def _take_change(self, asked: list[Ticket]) -> Change:
        sharing = self._sharing
        ended, started = set(sharing.released), sharing.unregistered
        sharing.released, sharing.unregistered = [], []
        refunds, self._quotas.refunds = self._quotas.refunds, []
        return Change(
            refunds=[(tenant, round(tokens), size) for tenant, tokens, size in refunds],
            release=self._entries(ticket for ticket in ended if ticket.lease is None),
            register=self._entries(t for t in started if t not in ended and t.lease is None),
            keep=frozenset(filter(self._waits_in, self._places)),
            memory=self._memory_share(),
            ask=self._entries(asked),
            limits=self._limits(),
        )

    def _waits_in(self, line: Line) -> bool:
        """A place that is not being asked for would only be in the way of other processes."""
        (kind, name), lines, is_asking = line, self._gate.lines, self._sharing.wanted is not None
        if kind == "pool":
            return is_asking
        group = lines.tenants.get(name) if kind == "tenant" else lines.classes[name]
        return bool(group and group.waiting and (is_asking or group.held))

    def _limits(self) -> PoolLimits:
        rules = self._gate.rules
        return PoolLimits(
            None if "max_concurrent" in rules.from_engine else rules.max_concurrent,
            None if "token_budget" in rules.from_engine else rules.token_budget,
            {
                name: ClassLimits(each.max_concurrent, each.reserved)
                for name, each in rules.classes.items()
            },
        )

    def _apply(
        self, asked: list[Ticket], change: Change, answer: Receipt, now: float
    ) -> list[Ticket]:
        if (memory := self._memory) is not None:
            memory.promised_elsewhere = answer.promised_elsewhere
            memory.untaken_elsewhere = answer.untaken_elsewhere
        blockers: list[Blocker | None] = [None if v == "granted" else v for v in answer.decisions]
        answers = list(zip(asked, blockers, strict=True))
        self._places = change.keep | {_line_of(t, blocker) for t, blocker in answers if blocker}
        if change.memory is not None:  # as the store has it now
            granted = sum(c.memory or 0 for c, b in zip(change.ask, blockers, strict=True) if not b)
            self._told_memory = (change.memory.promised + granted, change.memory.untaken + granted)
        if not self._gate.rules.max_queue:
            answers = [(t, b) for t, b in answers if not (b and now < t.arrived + _SECOND_CHANCE)]
        return self._controller.limits.hear_store(answers, now)

    def _entries(self, tickets: Iterable[Ticket]) -> list[SharedClaim]:
        return [
            SharedClaim(
                f"{self._member.process}:{ticket.number}",
                ticket.tenant,
                ticket.claim.tokens,
                self._claimed_memory(ticket),
                permits=ticket.claim.permits,
                request_class=ticket.request_class,
                tenant_cap=self._gate.rules.of_tenant(ticket.tenant).max_concurrent,
            )
            for ticket in tickets
        ]

    def _claimed_memory(self, ticket: Ticket) -> int | None:
        memory = self._memory
        if memory is None or memory.reading is None or ticket.claim.memory is None:
            return None
        return max(0, ticket.claim.memory - memory.hidden_cache(ticket))

    def _memory_figures(self) -> tuple[int, int] | None:
        """What is promised, and what of that is untaken, if the store is to know."""
        memory = self._memory
        if memory is None or memory.reading is None or not self.store.shares_memory:
            return None
        # Where we cannot tell our growth from another worker's, we must not claim it as ours.
        return memory.promised, memory.untaken if memory.reading.own_is_exact else memory.promised

    def _memory_share(self) -> MemoryShare | None:
        if (memory := self._memory) is None or (told := self._memory_figures()) is None:
            return None
        return MemoryShare(self.cards(), memory.available, memory.read_at, *told, memory.taken_at)

    # Faults

    def _note_fault(self, error: Exception) -> None:
        """Of another thread's, for the one that asks to deal with."""
        self._fault = error
        self._work.set()

    def _join(self) -> None:
        with self._beating:
            with self._controller.lock:
                held = self._entries(self._gate.permits)
                self._sharing.unregistered, self._sharing.released = [], []
            self.store.join(held)
            # The store has kept our promises, and some may have ended since.
            self._fault, self._told_memory, self.is_reachable = None, None, True

    def _rejoin(self) -> None:
        self._stopped.wait(_RETRY_PAUSE)
        with contextlib.suppress(Exception):
            self._join()
            self._trust_at = self._controller.now() + self._member.timeout + _GRACE

    def _go_down(self, error: BaseException) -> None:
        self.is_reachable, self._trust_at = False, math.inf
        if self._sharing.mode != "store":
            return
        cause = "has lost this process's permits" if isinstance(error, Forgotten) else "is down"
        effect = f"this process keeps to 1/{self.processes} of the limits"
        effect = "requests are refused" if self._fallback == "reject" else effect
        self._say("shared_unavailable", f"{cause}: {effect}", type(error).__name__)
        self._controller.step(functools.partial(self._set_mode, self._fallback))

    def _come_back(self) -> None:
        self._trust_at = math.inf
        self._say("shared_recovered", "is back: the limits are shared again", None)
        self._controller.step(functools.partial(self._set_mode, "store"))

    def _set_mode(self, mode: Decider, now: float) -> list[Ticket]:
        return self._controller.limits.fall_back(mode, self.processes, now)

    def _say(self, code: str, what: str, error_type: str | None) -> None:
        message = f"The {self.store.name} store {what}."
        self._log.emit("warning", {"code": code, "message": message, "error_type": error_type})


def _line_of(ticket: Ticket, blocker: Blocker) -> Line:
    if blocker == "tenant":
        return "tenant", ticket.tenant
    return ("class", ticket.request_class) if blocker == "class" else POOL_LINE
