"""Any sequence of events keeps all the limits together, judged by the decisions returned."""

import math
from collections import Counter
from dataclasses import replace

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from asgi_admission.control.assembly import Limits
from asgi_admission.gate.limits import EngineQueue
from asgi_admission.gate.memory import Memory, Reading
from asgi_admission.gate.policies import POLICIES
from asgi_admission.gate.rules import ClassRules, Rules, TenantRules
from asgi_admission.gate.sharing import Sharing
from asgi_admission.gate.ticket import Served, Size, Ticket, TicketState

CARD = 10  # beside the model and the headroom
CLASSES = st.dictionaries(
    st.sampled_from(["default", "x", "y"]),
    st.builds(
        ClassRules,
        priority=st.integers(0, 1),
        reserved=st.sampled_from([0, 0, 1]),
        max_concurrent=st.sampled_from([None, None, 0, 1, 2]),
        preemptible=st.booleans(),
        policy=st.sampled_from([None, "fair"]),
        ttft_target=st.sampled_from([None, None, None, 1]),
    ),
)
TENANTS = st.sampled_from([{}, {"b": TenantRules(2, 1)}, {"c": TenantRules(tokens_per_minute=99)}])
COUNTS = st.none() | st.integers(0, 500)


class GateMachine(RuleBasedStateMachine):
    @initialize(
        rules=st.builds(
            Rules,
            max_concurrent=st.integers(1, 4),
            classes=st.just({}) | CLASSES,
            tenants=TENANTS,
            engine_reserve=st.just(2),
            max_queue=st.integers(0, 6),
            queue_timeout=st.sampled_from([0, 5, 50]),
            starvation_timeout=st.sampled_from([0, 3, 100]),
            policy=st.sampled_from(list(POLICIES)),
            token_budget=st.sampled_from([None, None, 100]),
            tenant_max_concurrent=st.sampled_from([None, 1, 2]),
            tenant_weights=st.just({"a": 3}),
        ),
        has_memory=st.booleans(),
        is_shared=st.booleans(),
    )
    def build(self, rules, has_memory, is_shared):
        self.rules, self.now = rules, 0.0
        self.memory = Memory(1, lambda ticket: ticket.declared_memory) if has_memory else None
        self.sharing = Sharing(shares_memory=True) if is_shared else None
        self.limits = Limits(rules, self.memory, self.sharing)
        self.gate = self.limits.gate
        self.leases, self.in_store, self.stranger, self.processes = [], set(), 0, 1
        self.tickets, self.waiting, self.peaks = [], [], {}
        self.engine_may_hold, self.preempted = False, []
        self.is_plain = not (has_memory or is_shared or rules.classes)
        self.read_memory(0)

    @property
    def is_cut_off(self):
        return self.sharing and self.sharing.mode == "local"

    def in_force(self, total):
        return total and (max(1, total // self.processes) if self.is_cut_off else total)

    def cap_of(self, group):
        return math.inf if group.max_concurrent is None else self.in_force(group.max_concurrent)

    def check_start(self, ticket):
        rules, running = self.rules, [*self.peaks, ticket]
        if self.sharing and self.sharing.mode == "store":
            assert ticket in self.in_store
        if self.memory:
            needs = sum(each.declared_memory for each in (*running, *self.leases))
            assert needs <= CARD
        if ticket.lease:
            return
        assert len(running) <= self.in_force(rules.max_concurrent)
        of_tenant = sum(each.tenant == ticket.tenant for each in running)
        assert of_tenant <= self.cap_of(rules.of_tenant(ticket.tenant))
        of_class = Counter(each.request_class for each in running)
        own = rules.of_class(ticket.request_class)
        assert of_class[ticket.request_class] <= self.cap_of(own)
        if of_class[ticket.request_class] > own.reserved and not self.is_cut_off:
            unused = (max(0, each.reserved - of_class[n]) for n, each in rules.classes.items())
            assert len(running) + sum(unused) <= rules.max_concurrent
        if rules.token_budget and self.peaks:
            assert sum(t.declared_tokens for t in running) <= self.in_force(rules.token_budget)

    def note(self, decided):
        for ticket in decided:
            self.waiting.remove(ticket)  # so it is decided once
            if ticket.state is TicketState.RUNNING:
                assert not self.gate.draining
                self.check_start(ticket)
                if ticket.lease:
                    self.leases.append(ticket)
                    continue
                if self.rules.policy == "fifo" and self.is_plain:
                    earlier = [t for t in self.waiting if t.number < ticket.number]
                    assert all(t.tenant != ticket.tenant for t in earlier)
                self.peaks[ticket] = 0
                self.peaks = {t: max(peak, len(self.peaks)) for t, peak in self.peaks.items()}
            else:
                assert ticket.state is TicketState.REFUSED
                assert (
                    ticket.refusal != "deadline" or ticket.deadline < math.inf or not self.is_plain
                )
                assert 0 <= ticket.retry_after < math.inf

    @rule(
        arrivals=st.lists(
            st.tuples(
                st.sampled_from("abc"),
                st.integers(-1, 1),
                st.sampled_from([0, 10, 60, 500]),
                st.sampled_from([math.inf, math.inf, 1, 10]),
                st.sampled_from([1, 1, 4, 9, 11]),
                st.sampled_from(["default", "x", "y"]),
            ),
            min_size=1,
            max_size=4,
        )
    )
    def arrive(self, arrivals):
        for tenant, priority, tokens, timeout, need, name in arrivals:
            size = Size(text=5, prompts=1)
            ticket = Ticket("/", tenant, priority, size, tokens, finish_by=self.now + timeout)
            ticket.declared_memory, ticket.request_class, ticket.can_be_preempted = need, name, True
            idle = self.is_plain and not (self.peaks or self.gate.draining)
            self.tickets.append(ticket)
            self.waiting.append(ticket)
            self.note(self.gate.arrive(ticket, self.now))
            assert ticket.state is TicketState.RUNNING or ticket.refusal == "quota" or not idle

    @precondition(lambda self: self.tickets)
    @rule(
        which=st.integers(0, 100),
        among=st.sampled_from(["peaks", "peaks", "waiting", "leases", "tickets"]),
        served=st.builds(
            Served, st.sampled_from(["completed", "abandoned", "failed"]), COUNTS, COUNTS
        ),
    )
    def leave(self, which, among, served):
        candidates = list(getattr(self, among)) or self.tickets
        ticket = candidates[which % len(candidates)]
        self.peaks.pop(ticket, None)
        for place in (self.waiting, self.leases):
            if ticket in place:
                place.remove(ticket)
        self.note(self.gate.leave(ticket, served, self.now))

    @rule(seconds=st.sampled_from([0.1, 1, 5]), timer_is_late=st.booleans())
    def pass_time(self, seconds, timer_is_late):
        self.now += seconds
        if not timer_is_late and self.gate.next_tick() <= self.now:
            self.note(self.gate.decide(self.now))
            assert self.gate.next_tick() > self.now
        for ticket in [] if timer_is_late else self.waiting:
            timeout = math.inf if ticket.lease else ticket.queued_at + self.rules.queue_timeout
            assert self.now < min(ticket.deadline, timeout) or ticket.state is TicketState.ASKING

    @precondition(lambda self: self.memory)
    @rule(need=st.integers(1, 11), wait=st.sampled_from([0, 3]))
    def lease(self, need, wait):
        ticket = Ticket(declared_memory=need, lease="render", finish_by=self.now + wait)
        self.tickets.append(ticket)
        self.waiting.append(ticket)
        self.note(self.gate.arrive(ticket, self.now))

    @rule(stranger=st.sampled_from([0, 0, 5]))
    def read_memory(self, stranger):
        if self.memory:
            self.stranger = stranger
            reading = Reading(CARD + 3, CARD + 1 - stranger, 2, True, strangers={7: stranger})
            self.limits.read_memory(reading, self.now)
            self.note(self.gate.decide(self.now))

    @rule()
    def stop_the_preempted(self):
        self.preempted += self.gate.preemption.take_orders()
        while self.preempted:
            if (ticket := self.preempted.pop()) in self.peaks:
                assert ticket.preemptions < 2
                del self.peaks[ticket]
                self.waiting.append(ticket)
                self.note(self.gate.requeue(ticket, self.now))

    @rule(permits=st.integers(1, 4), cap=st.sampled_from([None, 1, 2]), classes=st.none() | CLASSES)
    def resize(self, permits, cap, classes):
        if classes is not None:
            self.rules, self.is_plain = replace(self.rules, classes=classes), False
        self.rules = replace(self.rules, max_concurrent=permits, tenant_max_concurrent=cap)
        self.limits.resize(self.rules)
        self.note(self.gate.decide(self.now))

    @precondition(lambda self: self.sharing and self.sharing.mode == "store")
    @rule(answer=st.sampled_from([None, None, None, "permit", "tenant", "memory"]))
    def store_answers(self, answer):
        sharing = self.sharing
        self.note(self.limits.ask_store_again(self.now))
        self.in_store = (self.in_store | {*sharing.unregistered}) - {*sharing.released}
        sharing.unregistered, sharing.released = [], []
        assert self.in_store == {*self.peaks, *self.leases}, "the store is told of every end"
        answers = [(t, "memory" if t.lease and answer else answer) for t in sharing.asks()]
        self.in_store |= {ticket for ticket, blocker in answers if blocker is None}
        self.note(self.limits.hear_store(answers, self.now))

    @precondition(lambda self: self.sharing)
    @rule(mode=st.sampled_from(["store", "store", "local", "reject"]), processes=st.integers(1, 3))
    def store_comes_or_goes(self, mode, processes):
        self.processes = processes
        self.note(self.limits.fall_back(mode, processes, self.now))

    @rule(length=st.integers(0, 3), standing=st.booleans())
    def read_engine(self, length, standing):
        self.engine_may_hold = standing
        self.limits.backlog.read(EngineQueue(length, standing))
        self.note(self.gate.decide(self.now))

    @precondition(lambda self: len(self.tickets) > 25)
    @rule()
    def drain(self):
        self.note(self.gate.drain(self.now))
        assert not self.waiting

    @property
    def requests_in_queue(self):
        return [t for t in self.waiting if t.state is TicketState.WAITING and not t.lease]

    @invariant()
    def what_is_taken_is_what_runs(self):
        assert self.gate.permits.taken == len(self.peaks)
        tokens = sum(ticket.declared_tokens for ticket in self.peaks)
        assert self.limits.tokens.taken == (tokens if self.rules.token_budget else 0)
        assert self.gate.queued == len(self.requests_in_queue)
        assert sum(not t.preemptions for t in self.requests_in_queue) <= self.rules.max_queue
        assert set(self.gate.lines.tenants) == {
            t.tenant for t in (*self.peaks, *self.waiting) if not t.lease
        }
        for ticket, peak in self.peaks.items():
            assert self.gate.permits.peak_since(ticket) == peak
        if self.memory:
            holders = (*self.peaks, *self.leases)
            assert self.memory.promised == sum(ticket.declared_memory for ticket in holders)

    @invariant()
    def no_permit_is_idle_without_cause(self):
        running = Counter(ticket.tenant for ticket in self.peaks)
        of_class, rules = Counter(ticket.request_class for ticket in self.peaks), self.rules
        if self.sharing and self.sharing.mode == "store":
            return
        if self.memory and (self.stranger or self.leases or self.gate.leases.waiting):
            return
        if any(each.reserved for each in rules.classes.values()):
            return
        if any(
            running[ticket.tenant] < self.cap_of(rules.of_tenant(ticket.tenant))
            and of_class[ticket.request_class] < self.cap_of(rules.of_class(ticket.request_class))
            for ticket in self.requests_in_queue
        ):
            held_back = self.rules.token_budget or self.engine_may_hold or self.memory
            held_back = held_back or self.limits.overload.size or self.limits.pace.is_in_use
            assert len(self.peaks) >= (1 if held_back else self.in_force(self.rules.max_concurrent))


TestGate = GateMachine.TestCase
TestGate.settings = settings(max_examples=100, stateful_step_count=40, phases=[Phase.generate])
