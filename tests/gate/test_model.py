"""Any sequence of events keeps the gate's promises, judged only by the decisions it returns."""

import math
from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from asgi_admission.gate.permits import EngineQueue
from asgi_admission.gate.policies import POLICIES
from asgi_admission.gate.rules import Rules
from asgi_admission.gate.scheduler import Gate
from asgi_admission.gate.ticket import Served, Size, State, Ticket

COUNTS = st.none() | st.integers(0, 500)


class GateMachine(RuleBasedStateMachine):
    @initialize(
        rules=st.builds(
            Rules,
            max_queue=st.integers(0, 6),
            queue_timeout=st.sampled_from([0, 5, 50]),
            starvation_timeout=st.sampled_from([0, 3, 100]),
            policy=st.sampled_from(list(POLICIES)),
            token_budget=st.sampled_from([None, None, 100]),
            tenant_max_concurrent=st.sampled_from([None, 1, 2]),
            tenant_weights=st.just({"a": 3}),
        ),
        limit=st.integers(1, 4),
    )
    def build(self, rules, limit):
        self.rules, self.limit, self.now = rules, limit, 0.0
        self.gate = Gate(rules, limit)
        self.gate.permits.reserve = 2
        self.tickets, self.waiting, self.peaks = [], [], {}
        self.engine_may_hold = False

    def note(self, decided):
        for ticket in decided:
            self.waiting.remove(ticket)  # so it is decided once
            if ticket.state is State.RUNNING:
                assert not self.gate.draining
                if self.rules.policy == "fifo":
                    earlier = [t for t in self.waiting if t.number < ticket.number]
                    assert all(t.tenant != ticket.tenant for t in earlier)
                self.peaks[ticket] = 0
                self.peaks = {t: max(peak, len(self.peaks)) for t, peak in self.peaks.items()}
            else:
                assert ticket.state is State.REFUSED
                assert ticket.refusal != "deadline" or ticket.deadline < math.inf
                assert 0 <= ticket.retry_after < math.inf

    @rule(
        arrivals=st.lists(
            st.tuples(
                st.sampled_from("abc"),
                st.integers(-1, 1),
                st.sampled_from([0, 10, 60, 500]),
                st.sampled_from([math.inf, math.inf, 1, 10]),
            ),
            min_size=1,
            max_size=4,
        )
    )
    def arrive(self, arrivals):
        for tenant, priority, tokens, timeout in arrivals:
            size = Size(text=5, prompts=1)
            ticket = Ticket("/", tenant, priority, size, tokens, finish_by=self.now + timeout)
            idle = not self.peaks and not self.gate.draining
            self.tickets.append(ticket)
            self.waiting.append(ticket)
            self.note(self.gate.arrive(ticket, self.now))
            assert ticket.state is State.RUNNING or not idle

    @precondition(lambda self: self.tickets)
    @rule(
        which=st.integers(0, 100),
        among=st.sampled_from(["peaks", "peaks", "waiting", "tickets"]),
        served=st.builds(
            Served, st.sampled_from(["completed", "abandoned", "failed"]), COUNTS, COUNTS
        ),
    )
    def leave(self, which, among, served):
        candidates = list(getattr(self, among)) or self.tickets
        ticket = candidates[which % len(candidates)]
        self.peaks.pop(ticket, None)
        if ticket in self.waiting:
            self.waiting.remove(ticket)
        self.note(self.gate.leave(ticket, served, self.now))

    @rule(seconds=st.sampled_from([0.1, 1, 5]), timer_is_late=st.booleans())
    def pass_time(self, seconds, timer_is_late):
        self.now += seconds
        if not timer_is_late and self.gate.next_tick() <= self.now:
            self.note(self.gate.tick(self.now))
            assert self.gate.next_tick() > self.now
        for ticket in [] if timer_is_late else self.waiting:
            assert self.now < min(ticket.deadline, ticket.arrived + self.rules.queue_timeout)

    @rule(length=st.integers(0, 3), standing=st.booleans())
    def read_engine(self, length, standing):
        self.engine_may_hold = standing
        self.note(self.gate.read_engine(EngineQueue(length, standing), self.now))

    @precondition(lambda self: len(self.tickets) > 25)
    @rule()
    def drain(self):
        self.note(self.gate.drain(self.now))
        assert not self.waiting

    @invariant()
    def limits_hold(self):
        assert len(self.gate.permits) == len(self.peaks) <= self.limit
        assert self.gate.queued == len(self.waiting) <= self.rules.max_queue
        for ticket, peak in self.peaks.items():
            assert self.gate.permits.peak_since(ticket) == peak
        if self.rules.token_budget and len(self.peaks) > 1:
            assert sum(t.declared_tokens for t in self.peaks) <= self.rules.token_budget

    @invariant()
    def no_permit_is_idle_without_cause(self):
        running = Counter(ticket.tenant for ticket in self.peaks)
        cap = self.rules.tenant_max_concurrent or self.limit
        assert max(running.values(), default=0) <= cap
        if any(running[ticket.tenant] < cap for ticket in self.waiting):
            held_back = self.rules.token_budget or self.engine_may_hold
            assert len(self.peaks) >= (1 if held_back else self.limit)


TestGate = GateMachine.TestCase
TestGate.settings = settings(max_examples=200, stateful_step_count=40)
